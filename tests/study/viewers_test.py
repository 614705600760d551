"""Our files in the programs that open them. Needs Chromium, and TensorBoard in this Python."""

import json
import subprocess
import unittest
from html.parser import HTMLParser
from pathlib import Path

from support import ODD_NAME, ROOT, CommandTest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


class Page(HTMLParser):
    """A page after its script has run: its elements, as (tag, attributes, section), and text."""

    def __init__(self, path):
        super().__init__()
        self.elements, self.texts, self.section = [], [], None
        flags = "--headless --no-sandbox --disable-gpu --disable-background-networking --dump-dom"
        offline = "--host-resolver-rules=MAP * ~NOTFOUND"
        command = [
            "chromium",
            *flags.split(),
            offline,
            "--user-data-dir=browser",
            path.resolve().as_uri(),
        ]
        self.feed(subprocess.run(command, capture_output=True, text=True, timeout=120).stdout)

    def handle_starttag(self, tag, attrs):
        if tag == "section":
            self.section = dict(attrs)["id"]
        self.elements.append((tag, dict(attrs), self.section))

    def handle_data(self, data):
        self.texts.append(data)

    def find(self, section, tag, kind=None):
        return [
            attributes
            for name, attributes, within in self.elements
            if (within, name) == (section, tag) and kind in (None, attributes.get("class"))
        ]


class Viewers(CommandTest):
    def open_report(self, flags):
        self.cortado("report -seconds 0.05 " + flags)
        page = Page(Path("report.html"))
        for _, attributes, _ in page.elements:
            if attributes.get("src", "").startswith("data:image/jpeg;base64,"):
                continue
            self.assertFalse({"src", "href"} & attributes.keys(), attributes)
            self.assertNotRegex(
                " ".join(filter(None, attributes.values())), "NaN|Infinity|undefined"
            )
        return page

    def test_tensorboard_loads_what_the_metrics_file_holds(self):
        self.cortado("train -solver solver -metrics metrics.jsonl -tensorboard runs/toy")
        written = {}
        for line in map(json.loads, Path("metrics.jsonl").read_text().splitlines()):
            for name, value in line["values"].items():
                written.setdefault(name, []).append((line["iteration"], value))
        events = EventAccumulator("runs/toy").Reload()
        self.assertEqual(set(events.Tags()["scalars"]), set(written))
        self.assertIn("test/accuracy", written)
        for name, points in written.items():
            for event, (iteration, value) in zip(events.Scalars(name), points, strict=True):
                self.assertEqual(event.step, iteration)
                self.assertAlmostEqual(event.value, value, delta=1e-6 * abs(value))

    def test_report_draws_every_part_and_takes_names_as_text(self):
        self.cortado("train -solver solver")
        Path("log").write_text(self.log)
        page = self.open_report("-model odd -log log")
        self.assertEqual(len(page.find("loss", "polyline")), 2)
        self.assertEqual(len(page.find("accuracy", "circle")), 3)
        self.assertEqual(len(page.find("rate", "circle")), 4)
        self.assertEqual(
            len(page.find("arena", "rect")), len(self.json_of("explain -model odd")["placements"])
        )
        for section, tag, kind in (
            ("roofline", "circle", None),
            ("times", "rect", None),
            ("net", "rect", "fused"),
        ):
            self.assertTrue(page.find(section, tag, kind), section)
        self.assertIn(ODD_NAME, page.texts)
        self.assertNotIn("odd", [attributes.get("id") for _, attributes, _ in page.elements])

    def test_results_show_the_confusion_and_the_mistakes(self):
        # Both classes look alike, so some are mistaken.
        names = "plain", "<b id=odd>"
        for offset, name in enumerate(names):
            Path("set", name).mkdir(parents=True)
            for i in range(10):
                shade = 20 * i + offset
                Path(f"set/{name}/{i}.pgm").write_bytes(b"P5 8 8 255 " + bytes([shade] * 64))
        self.cortado("fit set -model lenet -epochs 1")
        results = self.json_of("test -weights set_run/best.caffemodel -data set")
        page = self.open_report("-weights set_run/best.caffemodel -data set")
        self.assertLessEqual(set(names), set(page.texts))
        self.assertNotIn("odd", [attributes.get("id") for _, attributes, _ in page.elements])
        self.assertEqual(len(page.find("confusion", "g", "cell")), len(results["confusion"]))
        self.assertEqual(len(page.find("labels", "tr")), 1 + len(results["labels"]))
        wrong = sum(count for truth, said, count in results["confusion"] if truth != said)
        self.assertGreater(wrong, 0)
        self.assertEqual(len(page.find("mistakes", "img")), min(wrong, 24))

    def test_resnet50_has_a_row_for_each_layer(self):
        flags = f"-model {ROOT}/models/resnet50/net.prototxt -batch 1 -set crop=32"
        layers = self.json_of("explain " + flags)["layers"]
        page = self.open_report(flags)
        self.assertGreaterEqual(len(page.find("net", "g", "layer")), len(layers))
        self.assertEqual(
            len(page.find("net", "path", "edge")), sum(len(x["bottoms"]) for x in layers)
        )
        self.assertLessEqual({layer["name"] for layer in layers}, set(page.texts))


if __name__ == "__main__":
    unittest.main()
