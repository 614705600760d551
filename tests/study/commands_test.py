"""explain, profile, ablate, check, bench and the metrics files, on the CPU."""

import itertools
import json
import os
import re
import subprocess
import unittest
from pathlib import Path
from xml.etree import ElementTree

from support import BUILD, NET, ODD_NAME, ROOT, CommandTest


class Explain(CommandTest):
    def launches(self, flags=""):
        return self.json_of("explain -model net " + flags)["launches"]

    def test_counts_a_convolutions_work(self):
        conv2 = {x["primitive"]: x for x in self.launches() if x["layer"] == "conv2"}
        flops = 2 * (8 * 16 * 8 * 8) * (8 * 3 * 3)
        for name in "conv_fprop", "conv_dgrad", "conv_wgrad":
            self.assertEqual(conv2[name]["flops"], flops)
            self.assertEqual(conv2[name]["backward"], name != "conv_fprop")
        values = 8 * 8 * 10 * 10 + 16 * 8 * 3 * 3 + 16 + 8 * 16 * 8 * 8
        self.assertEqual(conv2["conv_fprop"]["bytes"], 4 * values)

    def test_says_what_was_fused_and_declined(self):
        self.assertRegex(self.cortado("explain -model net -layer relu"), r"in #\d+, the \w+ of bn")
        self.assertNotIn(" in #", self.cortado("explain -model net -no_fusion"))
        text = self.cortado("explain -model net -layer conv1")
        self.assertIn("not im2col: it is chosen only by name", text)
        self.assertNotIn("conv2", text)

    def test_starts_with_a_summary_that_fits_a_screen(self):
        line = "explain -model resnet18 -batch 2"
        summary, launches = self.cortado(line + " -summary"), self.json_of(line)["launches"]
        self.assertTrue(self.cortado(line).startswith(summary + "\ndata (Data)"))
        self.assertLessEqual(len(summary.splitlines()), 24)
        self.assertIn(f" layers in {len(launches)} launches", summary)
        for table in summary.split("\n\n")[1:]:
            rows = [row.split("|") for row in table.splitlines()[2:]]
            self.assertRegex(rows[-1][1], r"The other \d+")
            self.assertEqual(sum(int(row[2]) for row in rows), len(launches))
            self.assertAlmostEqual(sum(float(row[4].strip(" %")) for row in rows), 100, delta=0.5)

    def test_a_launch_is_credited_to_the_layers_whose_work_it_does(self):
        line = "explain -model resnet50 -batch 256 -precision bf16 -no_recompute"
        self.check_credits(self.json_of(line))
        self.need_cuda_engines()
        self.check_credits(self.json_of(line + " -target h100"))

    def check_credits(self, step):
        types = {layer["name"]: layer["type"] for layer in step["layers"]}
        self.assertIn("widening", str(step["launches"]))
        sums = [name for name in types if types[name] == "Eltwise"]
        for name in sums[:-1]:  # the last may join the pooling after it
            (launch,) = [x for x in step["launches"] if name in x["labels"]]
            self.assertTrue(launch["layer"].startswith(name + "."), (name, launch["labels"]))
            self.assertIn("activation=relu", launch["problem"])
        for launch in step["launches"]:
            if launch["primitive"].startswith(("conv_fprop", "conv_dgrad")):
                self.assertEqual(types[launch["layer"]], "Convolution", launch["labels"])
        credited = {label for launch in step["launches"] for label in launch["labels"]}
        self.assertEqual(set(types) - credited, {"features"})  # a view

    def test_buffers_that_live_together_do_not_overlap(self):
        step = self.json_of("explain -model net")
        self.assertLess(step["arena_bytes"], sum(p["bytes"] for p in step["placements"]))
        for a, b in itertools.combinations(step["placements"], 2):
            apart = a["last_step"] < b["first_step"] or b["last_step"] < a["first_step"]
            low, high = sorted((a, b), key=lambda p: p["offset"])
            self.assertTrue(apart or low["offset"] + low["bytes"] <= high["offset"], (a, b))

    def test_one_layer_takes_another_engine(self):
        launches = self.launches("-engine conv2=im2col")
        convolutions = [x for x in launches if x["primitive"].startswith("conv_")]
        self.assertEqual(
            {(x["layer"], x["choice"]["engine"]) for x in convolutions},
            {("conv1", "cpu"), ("conv2", "im2col")},
        )

    def test_auto_follows_the_device(self):
        Path("auto").write_text(NET + 'precision: "auto"')
        plain = self.json_of("explain -model net")["config"]
        self.assertNotIn("No precision", self.log)  # the CPU has nothing to gain
        self.assertEqual(self.json_of("explain -model auto")["config"], plain)
        self.need_cuda_engines()
        for card, precision in ("t4", "fp16"), ("a100", "bf16"), ("rtx5090", "bf16"):
            for flags in "-model auto", "-model net -precision auto":
                step = self.json_of(f"explain -target {card} {flags}")
                self.assertEqual(step["config"]["precision"], precision)
                self.assertNotIn("No precision", self.log)
        step = self.json_of("explain -target a100 -model auto -precision tf32")
        self.assertEqual(step["config"]["precision"], "tf32")
        self.assertNotIn("No precision", self.log)

    def test_the_log_says_what_auto_would_gain(self):
        self.need_cuda_engines()
        line = "explain -target l4 -model net -batch 512 -set width=256"
        narrow = self.json_of(line + " -precision bf16")
        wide = self.json_of(line)
        self.assertEqual(wide["config"]["precision"], "tf32")
        said = re.search(r"auto would give bf16, .* ([\d.]+) times as fast in (\d+)% of", self.log)
        seconds = [sum(each["seconds"] for each in step["launches"]) for step in (wide, narrow)]
        memory = [step["arena_bytes"] + step["fixed_bytes"] for step in (wide, narrow)]
        self.assertAlmostEqual(float(said[1]), seconds[0] / seconds[1], delta=0.051)
        self.assertAlmostEqual(int(said[2]), 100 * memory[1] / memory[0], delta=0.51)

    def test_every_shipped_net_says_auto(self):
        nets = [*ROOT.glob("models/*/net.prototxt"), *ROOT.glob("models/*/*_net.prototxt")]
        self.assertGreater(len(nets), 10)
        for net in nets:
            self.assertIn('\nprecision: "auto"\n', net.read_text(), net)

    def need_cuda_engines(self):
        line = [BUILD / "cortado", "explain", "-target", "t4", "-model", "net"]
        if "no CUDA engines" in subprocess.run(line, capture_output=True, text=True).stderr:
            self.skipTest("this build has no CUDA engines to plan with")

    def test_a_gpu_saves_the_memory_that_is_nearly_free(self):
        self.need_cuda_engines()
        line = f"explain -model {ROOT}/models/unet/net.prototxt -batch 16 -target a100"
        lean, full = self.json_of(line), self.json_of(line + " -no_recompute")
        repeated = [each["primitive"] for each in lean["launches"] if each["recomputed"]]
        self.assertFalse([name for name in repeated if name.startswith("conv")])
        self.assertLess(lean["arena_bytes"], 0.9 * full["arena_bytes"])
        self.assertLess(lean["fixed_bytes"], full["fixed_bytes"])
        seconds = [sum(each["seconds"] for each in step["launches"]) for step in (lean, full)]
        self.assertLess(seconds[0], 1.05 * seconds[1])

    def test_tensor_cores_of_any_card_take_the_same_fusions(self):
        self.need_cuda_engines()
        line = f"explain -model {ROOT}/models/resnet50/net.prototxt -batch 64 -no_recompute "
        for flags in "-target t4", "-target l4", "-target a100 -precision tf32":
            problems = [each["problem"] for each in self.json_of(line + flags)["launches"]]
            self.assertFalse([each for each in problems if each.startswith("moments")], flags)
            for form in "conv_wgrad_normalizing", "conv_dgrad_fused .*dscale=.*", ".* source2=":
                self.assertTrue(any(re.match(form, each) for each in problems), (flags, form))

    def test_attention_follows_the_precision(self):
        Path("attention").write_text("""
            layer { type: "Input" top: "x" input_param { shape { dim: [2, 9, 4] } } }
            layer { name: "qkv" type: "InnerProduct" bottom: "x" top: "qkv"
                    inner_product_param { axis: 2 num_output: 24 } }
            layer { type: "Attention" bottom: "qkv" top: "y" loss_weight: 1 }""")
        for precision, rounded in ("tf32", ["fwd", "bwd"]), ("fp32", []):
            text = self.cortado("explain -model attention -precision " + precision)
            self.assertEqual(re.findall(r"attention_(fwd|bwd) .* math=tf32", text), rounded)

    def test_bad_flags_are_explained(self):
        for flags, words in [
            ("-layer conv3", "Did you mean"),
            ("-engine cnv2=im2col", 'Did you mean "conv2"'),
            ("-engine fc=im2col", "it runs nothing in that layer"),
            ("-engine caller", "it runs nothing in this net"),
            ("-engine sm91", 'has no engine "sm91"'),
            ("-target h1000", "choose from t4, a100"),
            ("-json missing/step.json", "cannot write in the folder missing"),
        ]:
            self.refuses("explain -model net " + flags, words)
        self.refuses("profile -model net -seconds nan", "is not from 0 to", status=2)


class Profile(CommandTest):
    def test_parts_are_the_launches_and_the_trace_holds_them(self):
        step = self.json_of("profile -model net -seconds 0.2 -trace trace.json")
        timing, launches = step["timing"], step["launches"]
        total = sum(launch["seconds"] for launch in launches)
        self.assertGreater(total, 0)
        self.assertAlmostEqual(
            (timing["kernels"] + timing["copies"] + timing["cublas"]) / total, 1, delta=0.2
        )
        events = json.loads(Path("trace.json").read_text())["traceEvents"]
        slices = [e for e in events if "problem" in e["args"]]
        self.assertEqual([e["args"]["problem"] for e in slices], [x["problem"] for x in launches])
        for a, b in itertools.pairwise(slices):
            self.assertAlmostEqual(a["ts"] + a["dur"], b["ts"], places=6)
        self.assertAlmostEqual(sum(e["dur"] for e in slices) / total / 1e6, 1, places=3)

    def test_a_slow_layer_comes_first(self):
        text = self.cortado("profile -model net -seconds 0.1 -engine conv2=reference")
        rows = [line.split("|") for line in text.split("\n\n")[1].splitlines()[2:]]
        self.assertEqual({row[1].strip() for row in rows[:2]}, {"conv2", "conv2 backward"}, text)
        times = [float(row[3]) for row in rows]
        self.assertEqual(times, sorted(times, reverse=True), text)

    def test_ablation_saves_launches_and_memory_but_keeps_the_loss(self):
        stages = self.json_of("ablate -model net -seconds 0.01")["stages"]
        classic, implicit, fused, reused, recomputed = stages
        self.assertLess(fused["launches"], implicit["launches"])
        self.assertLess(implicit["peak_bytes"], classic["peak_bytes"])
        self.assertLess(reused["peak_bytes"], fused["peak_bytes"])
        self.assertLessEqual(recomputed["peak_bytes"], reused["peak_bytes"])
        for stage in stages:
            self.assertGreater(stage["seconds"], 0)
            self.assertAlmostEqual(stage["loss"], classic["loss"], places=4)


class Check(CommandTest):
    def test_sound_engines_and_precisions_agree(self):
        for flags in "", "-against reference", "-precision bf16", "-precision fp16", "-phase TEST":
            self.assertIn("They agree", self.cortado("check -model net " + flags))

    def test_names_the_in_place_layer_that_overflows(self):
        line = "check -model net -precision fp16 -no_fusion -set gain=1e5"
        self.refuses(line, "first part at gain (forward): only one side is finite")

    def test_names_the_layer_that_loses_its_digits(self):
        # bf16 cannot hold x + 200, and the error shows once the 200 is taken off again.
        shift = 'layer { name: "%s" type: "Power" bottom: "b" top: "b" power_param { shift: %d } }'
        squash = 'layer { name: "squash"'
        Path("net").write_text(
            NET.replace(squash, shift % ("up", 200) + shift % ("down", -200) + squash)
        )
        self.refuses("check -model net -precision bf16 -no_fusion", "first part at down (forward)")

    def test_a_gradient_that_cancels_to_rounding_is_no_alarm(self):
        # Batch norm takes the mean off, so the bias, which alone learns here, has no true gradient.
        frozen = NET.replace("bias_term: false", "").replace(
            'bottom: "x" top: "a"', 'bottom: "x" top: "a" param { lr_mult: 0 }'
        )
        Path("net").write_text(frozen)
        self.assertIn("They agree", self.cortado("check -model net -against reference"))

    def test_a_tolerance_replaces_the_limits(self):
        self.refuses("check -model net -precision bf16 -tolerance 1e-4", "first part at conv1")


class Bench(CommandTest):
    # Where time is not the subject, the tolerance is out of a busy machine's reach.
    LINE = "bench -model net -seconds 0.02 -baseline old.json -tolerance 100 "

    def setUp(self):
        super().setUp()
        self.old = self.json_of("bench -model net -seconds 0.02 -tolerance 100")
        self.write_baseline()

    def write_baseline(self, **changes):
        benchmark = {**self.old["benchmarks"][0], **changes}
        Path("old.json").write_text(json.dumps({**self.old, "benchmarks": [benchmark]}))

    def test_seeded_steps_learn_and_repeat(self):
        (old,), (new,) = self.old["benchmarks"], self.json_of(self.LINE)["benchmarks"]
        self.assertLess(old["loss"], 0.9 * old["first_loss"])
        for field in "config", "loss", "peak_bytes":
            self.assertEqual(new[field], old[field])
        self.assertEqual(new["primitives"]["conv_fprop"]["launches"], 2)
        self.assertEqual(new["seconds"], sorted(new["windows"])[len(new["windows"]) // 2])

    def test_a_slower_engine_is_caught_and_named(self):
        self.cortado("bench -model odd -seconds 0.05 -tolerance 100 -json odd.json")
        saved = json.loads(Path("odd.json").read_text())
        saved["benchmarks"][0].update(seconds=saved["benchmarks"][0]["cpu_seconds"], spread=0)
        Path("odd.json").write_text(json.dumps(saved))
        line = "bench -model odd -baseline odd.json -tolerance 2 -markdown out.md -junit out.xml"
        text = self.cortado(line, "-engine", ODD_NAME + "=reference", status=1)
        self.assertIn("Measuring again", self.log)
        self.assertRegex(text, r"the step is [\d.]+% slower")
        self.assertRegex(text, rf"\n  - {re.escape(ODD_NAME)} backward.*now .*conv_dgrad reference")
        case = ElementTree.parse("out.xml").find("testcase")
        self.assertEqual(case.get("name"), ODD_NAME)
        self.assertIn(ODD_NAME + " backward", case.find("failure").text)
        self.assertIn(r"| \</script>\<b id=odd>a\|b \& \*c\* |", Path("out.md").read_text())

    def test_a_noisy_or_stale_baseline_has_a_status_of_its_own(self):
        seconds = self.old["benchmarks"][0]["cpu_seconds"]
        self.write_baseline(seconds=seconds / 1000, spread=1.0)
        self.refuses(self.LINE, "in the baseline, its noise is", status=3)
        self.write_baseline(load=200)
        self.refuses(self.LINE, "in the baseline, other processes put a load", status=3)
        self.write_baseline(seconds=seconds * 1e6, spread=0.0)
        self.refuses(self.LINE + "-junit out.xml", "STALE BASELINE", status=4)
        self.assertEqual(ElementTree.parse("out.xml").getroot().get("errors"), "1")

    def share_a_core_with_a_busy_process(self):
        cores = os.sched_getaffinity(0)
        self.addCleanup(os.sched_setaffinity, 0, cores)
        os.sched_setaffinity(0, {min(cores)})
        busy = subprocess.Popen(["sh", "-c", "while :; do :; done"])
        self.addCleanup(busy.wait)
        self.addCleanup(busy.kill)

    def test_a_baseline_is_not_saved_under_a_steady_load(self):
        self.share_a_core_with_a_busy_process()
        kept = Path("old.json").read_text()
        self.refuses("bench -model net -seconds 0.3 -json old.json", "a load of", status=3)
        self.assertEqual(Path("old.json").read_text(), kept)

    def test_a_load_excuses_only_as_much_as_it_can_explain(self):
        self.share_a_core_with_a_busy_process()
        line = "bench -model net -seconds 0.3 "
        own = self.json_of(line + "-tolerance 100")["benchmarks"][0]["cpu_seconds"]
        # What the step would take on a quiet machine, give or take a neighbour's share of its core.
        self.write_baseline(seconds=own * 1.2, cpu_seconds=own * 1.2, spread=0.0, load=0.0)
        done = self.run_cortado(line + "-baseline old.json")
        self.assertIn(done.returncode, (0, 3, 4), done.stdout + done.stderr)
        self.write_baseline(seconds=own / 5, cpu_seconds=own / 5, spread=0.0, load=0.0)
        self.refuses(line + "-baseline old.json", "REGRESSED")

    def other_build(self, script):
        Path("other").write_text(f"#!/bin/bash\n{script}\n")
        Path("other").chmod(0o755)
        return "bench -model net -seconds 0.04 -against other "

    def test_against_another_build(self):
        line = self.other_build(f'exec {BUILD}/cortado "${{@/*=reference/--cpu}}"')
        self.assertIn("| ok ", self.cortado(line + "-tolerance 5 -set width=4 -batch 2"))
        text = self.cortado(line + "-engine conv2=reference", status=1)
        self.assertRegex(text, r"the step is [\d.]+% slower[^$]*\n  - conv2 backward")
        # This one's runs are by turns far slower and far faster than ours.
        for name, factor in ("slow", 1e4), ("fast", 1e-4):
            old = self.old["benchmarks"][0]
            times = {"windows": [old["cpu_seconds"] * factor], "cpu_seconds": 0}
            Path(name).write_text(json.dumps({**self.old, "benchmarks": [{**old, **times}]}))
        self.other_build("cat slow; mv slow was; mv fast slow; mv was fast")
        self.refuses(line + "-rounds 8", "TOO NOISY", status=3)
        self.assertIn("Round 8:", self.log)
        self.other_build(f'exec {BUILD}/cortado "$@" -batch 3')
        self.refuses(line, "the other build's batch is 3, not 8", status=2)
        self.other_build("echo no such flag >&2; exit 2")
        self.refuses(line, "other failed: no such flag", status=2)
        self.assertIn("Give -against a build", self.cortado(line, status=2))

    def test_feeding_is_timed_on_the_nets_own_data(self):
        Path("fed").write_text("""
          layer { name: "data" type: "Data" top: "x" top: "label"
                  data_param { source: "set" batch_size: 4 }
                  transform_param { resize: 4 crop_size: 4 scale: 0.01 } }
          layer { name: "fc" type: "InnerProduct" bottom: "x" top: "y"
                  inner_product_param { num_output: 2 } }
          layer { name: "loss" type: "SoftmaxWithLoss" bottom: "y" bottom: "label" top: "loss" }""")
        line = "bench -model fed -seconds 0.05 -tolerance 100 "
        self.refuses(line + "-feed", "that is not there")
        for name in "ab":
            Path("set", name).mkdir(parents=True)
            Path("set", name, "1.ppm").write_bytes(b"P6 200 200 255\n" + name.encode() * 120000)
        (resident,), (fed,) = (self.json_of(line + flag)["benchmarks"] for flag in ("", "-feed"))
        self.assertGreater(fed["cpu_seconds"], 5 * resident["cpu_seconds"])
        self.write_baseline(**fed)
        self.cortado(line + "-feed -baseline old.json")
        self.refuses(line + "-baseline old.json", "-feed is true, not false", status=2)

    def test_memory_growth_fails(self):
        self.refuses(self.LINE + "-no_reuse", "peak memory grew")

    def test_a_moved_loss_fails_but_rounding_does_not(self):
        self.write_baseline(peak_bytes=2**30)
        self.cortado(self.LINE + "-engine im2col -no_fusion")
        old = self.old["benchmarks"][0]
        gain = old["first_loss"] - old["loss"]
        self.write_baseline(loss=old["loss"] + 0.15 * gain)
        self.refuses(self.LINE, "the loss after 4 steps moved")
        self.write_baseline(first_loss=old["first_loss"] * 1.001)
        self.refuses(self.LINE, "the first loss moved")

    def test_another_card_or_config_exits_with_2(self):
        self.refuses(self.LINE + "-precision bf16", "precision is fp32, not bf16", status=2)
        self.refuses(self.LINE + "-batch 4", "batch is 8, not 4", status=2)
        self.refuses(self.LINE + "-set width=4", "other layers or settings", status=2)
        self.write_baseline(config={**self.old["benchmarks"][0]["config"], "device": "NVIDIA T4"})
        self.refuses(self.LINE + "-junit out.xml", "device is NVIDIA T4, not", status=2)
        self.assertEqual(ElementTree.parse("out.xml").getroot().get("errors"), "1")
        for text in "{", "[]", json.dumps({**self.old, "version": 2}):
            Path("old.json").write_text(text)
            self.refuses(self.LINE, "old.json: ", status=2)

    def test_the_baseline_is_not_overwritten(self):
        self.refuses(self.LINE + "-json ./old.json", "would overwrite the input old.json")

    def test_suite_with_a_net_that_has_no_data_or_loss(self):
        Path("deploy").write_text("""
          layer { name: "x" type: "Input" top: "x" input_param { shape { dim: [2, 3, 8, 8] } } }
          layer { name: "conv" type: "Convolution" bottom: "x" top: "y" convolution_param {
            num_output: 4 kernel_size: 3 weight_filler { type: "xavier" } } }""")
        entries = [
            {"name": "toy", "model": "../net"},
            {"name": "narrow", "model": "../net", "set": ["width=4"], "precision": "bf16"},
            {"name": "deploy", "model": "../deploy", "batch": 5},
        ]
        Path("in").mkdir()

        def write_suite():
            suite = {"format": "cortado-suite", "version": 1, "benchmarks": entries}
            Path("in/suite.json").write_text(json.dumps(suite))

        write_suite()
        line = "bench -suite in/suite.json -seconds 0.01 -tolerance 100 "
        toy, narrow, deploy = self.json_of(line)["benchmarks"]
        self.assertEqual(toy["loss"], self.old["benchmarks"][0]["loss"])
        self.assertEqual(narrow["config"]["precision"], "bf16")
        self.assertEqual(deploy["config"]["batch"], 5)
        self.assertLess(deploy["loss"], deploy["first_loss"])
        self.cortado(line + "-only toy -baseline old.json")
        self.refuses(line + "-baseline old.json", "deploy: NOT COMPARABLE", status=2)
        self.refuses(line + "-only vgg", "no benchmark's name holds that")
        entries[2]["bach"] = 1
        write_suite()
        self.refuses(line, 'benchmark 3: there is no setting "bach". Did you mean "batch"')


class Curves(CommandTest):
    def curves(self, log):
        page = self.cortado(f"report -log {log} -out -")
        return json.loads(re.search(r'id="data">(.*?)</script>', page)[1])["runs"][log]

    def test_the_log_and_the_metrics_file_tell_the_same(self):
        self.cortado("train -solver solver -metrics metrics.jsonl")
        Path("log").write_text(self.log)
        logged, written = self.curves("log"), self.curves("metrics.jsonl")
        self.assertEqual(written["rate"], [[0, 0.001], [5, 0.001], [10, 0.0005], [15, 0.0005]])
        self.assertEqual([point[0] for point in written["test/accuracy"]], [0, 10, 20])
        self.assertEqual(logged.keys(), written.keys())
        for name, points in written.items():
            for (i, a), (j, b) in zip(points, logged[name], strict=True):
                self.assertEqual(i, j)
                self.assertAlmostEqual(a, b, delta=1e-5 * abs(a))

    def test_a_resumed_run_appends_and_a_torn_line_is_passed_over(self):
        self.cortado("train -solver solver -metrics metrics.jsonl")
        whole = self.curves("metrics.jsonl")["train/loss"]
        with open("metrics.jsonl", "a") as file:
            file.write('{"version": 1, "itera')
        self.assertEqual(self.curves("metrics.jsonl")["train/loss"], whole)
        self.assertEqual(self.log.count("not a line of metrics"), 1)
        self.cortado(
            "train -solver solver -metrics metrics.jsonl -snapshot toy_iter_10.solverstate"
        )
        self.assertEqual(self.curves("metrics.jsonl")["train/loss"], whole)
        lines = map(json.loads, Path("metrics.jsonl").read_text().splitlines())
        self.assertEqual([line["iteration"] for line in lines].count(10), 4)

    def test_reads_caffes_lines(self):
        lines = [
            "solver.cpp:330] Iteration 0, Testing net (#1)",
            "solver.cpp:397]     Test net output #0: top-1 = 0.125",
            "solver.cpp:218] Iteration 0 (-nan iter/s, 0.2s/100 iters), loss = 2.5",
            "solver.cpp:237]     Train net output #0: loss = 2.5 (* 1 = 2.5 loss)",
            "sgd_solver.cpp:105] Iteration 0, lr = 1e-05",
            "solver.cpp:228] Iteration 100, loss = nan",
        ]
        Path("log").write_text("".join(f"I0101 10:00:00.000000 7 {line}\r\n" for line in lines))
        curves = self.curves("log")
        self.assertEqual(curves["loss"], [[0, 2.5], [100, None]])
        self.assertEqual(curves["test1/top-1"], [[0, 0.125]])
        self.assertEqual(curves["rate"], [[0, 1e-5]])
        self.refuses("report -log net", "holds no loss or test result")


if __name__ == "__main__":
    unittest.main()
