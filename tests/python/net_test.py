"""Net and Solver, against NumPy."""

import os
import signal
import tempfile
import threading
import unittest
from pathlib import Path
from unittest import mock

import cortado
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

LINEAR = """
force_backward: true
layer { name: "in" type: "Input" top: "x" input_param { shape { dim: [2, 3, 2, 2] } } }
layer { name: "conv" type: "Convolution" bottom: "x" top: "hidden"
        convolution_param { num_output: 4 kernel_size: 2 weight_filler { type: "xavier" } } }
layer { name: "relu" type: "ReLU" bottom: "hidden" top: "y" }
"""
NOISY = """
force_backward: true
layer { name: "in" type: "Input" top: "x" input_param { shape { dim: [50, 2] } } }
layer { name: "norm" type: "BatchNorm" bottom: "x" top: "normal" }
layer { name: "drop" type: "Dropout" bottom: "x" top: "y" loss_weight: 1 }
"""
CLASSIFIER = """
base_lr: 0.05 lr_policy: "fixed" momentum: 0.9 max_iter: 40 snapshot_prefix: "it" net_param {
layer { name: "data" type: "Data" top: "x" top: "label" transform_param { scale: 0.004 }
        data_param { source: "train" batch_size: 3 } }
layer { name: "fc" type: "InnerProduct" bottom: "x" top: "y" inner_product_param { num_output: 3 } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "y" bottom: "label" top: "loss" } }
"""
LENET = cortado.MODELS / "lenet"
RANDOM = np.random.default_rng(1)


class InScratchFolder(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(folder.name)

    def net(self, text, *arguments, **options):
        Path("net.prototxt").write_text(text)
        return cortado.Net("net.prototxt", *arguments, precision="fp32", **options)


class Fit(InScratchFolder):
    def test_a_folder_becomes_a_model(self):
        for name, shade in ("dark", 40), ("light", 200):
            Path("shades", name).mkdir(parents=True)
            for i in range(10):
                Path(f"shades/{name}/{i}.pgm").write_bytes(b"P5 8 8 255 " + bytes([shade + i] * 64))
        result = cortado.fit("shades", model="lenet", epochs=8, batch=4, device="cpu")
        self.assertEqual((result.folder, result.task), (Path("shades_run"), "classes"))
        self.assertEqual(result.measures["accuracy"], 1)
        net = cortado.Net(result.weights, device="cpu")
        self.assertEqual(net.predict("shades/light/0.pgm")[0].name, "light")
        with self.assertRaisesRegex(cortado.Error, "epochs is 0"):
            cortado.fit("shades", epochs=0)


class Net(InScratchFolder):
    def test_a_shipped_model_goes_by_name(self):
        self.assertEqual(cortado.Net("lenet").params["conv1"][0].shape[1], 1)
        offline = {"HF_HUB_OFFLINE": "1", "CORTADO_CACHE_DIR": "cache"}
        with (
            mock.patch.dict(os.environ, offline),
            self.assertRaisesRegex(cortado.Error, "as cache/hub/timm/resnet18.a1_in1k/model"),
        ):
            cortado.Net("resnet18")

    def test_both_passes_match_numpy_as_the_batch_changes(self):
        net = self.net(LINEAR)
        self.assertEqual((net.inputs, net.outputs), (["x"], ["y"]))
        self.assertEqual(list(net.blobs), ["x", "hidden", "y"])
        w = RANDOM.normal(size=(4, 3, 2, 2))
        net.params["conv"][0].data[...] = w
        for batch in (2, 5, 2):
            x, dy = RANDOM.normal(size=(batch, 3, 2, 2)), RANDOM.normal(size=(batch, 4, 1, 1))
            hidden = np.einsum("nchw,kchw->nk", x, w)[..., None, None]
            assert_allclose(net.forward(x=x)["y"], np.maximum(hidden, 0), atol=1e-5)
            assert_allclose(net.blobs["hidden"].data, hidden, atol=1e-5)
            dx = net.backward(y=dy)["x"]
            dhidden = (dy * (hidden > 0))[..., 0, 0]
            assert_allclose(dx, np.einsum("nk,kchw->nchw", dhidden, w), atol=1e-5)
            assert_allclose(net.blobs["hidden"].diff[..., 0, 0], dhidden, atol=1e-5)
            dw = np.einsum("nk,nchw->kchw", dhidden, x)
            assert_allclose(net.params["conv"][0].diff, dw, atol=1e-5)

    def test_arrays_that_the_caller_keeps_stay_connected(self):
        net = self.net(LINEAR)
        net.blobs["x"].reshape(1, 3, 2, 2)
        self.assertEqual(net.blobs["y"].shape, (1, 4, 1, 1))
        x, first_filter = net.blobs["x"].data, net.params["conv"][0].data[0]
        for value in (1, 2):
            x[...] = first_filter[...] = value
            self.assertEqual(net.forward()["y"].flat[0], 12 * value**2)

    def test_backward_is_of_the_last_forward_pass(self):
        net = self.net(NOISY, cortado.TRAIN)
        first = net.forward(x=np.ones((50, 2)))["y"]
        statistics = [each.data.copy() for each in net.params["norm"]]
        assert_array_equal(net.backward()["x"], first)
        for each, before in zip(net.params["norm"], statistics, strict=True):
            assert_array_equal(each.data, before)
        self.assertFalse(np.array_equal(net.forward()["y"], first))

    def test_weights_come_back_from_each_format(self):
        net = self.net(LINEAR, seed=1)
        for name in ("net.caffemodel", "net.safetensors"):
            net.save(name)
            loaded = self.net(LINEAR, name, seed=2)
            assert_array_equal(loaded.params["conv"][0].data, net.params["conv"][0].data)

    def test_memory_data_cycles(self):
        net = self.net("""layer { name: "data" type: "MemoryData" top: "x" top: "label"
                          memory_data_param { batch_size: 2 channels: 1 height: 1 width: 1 } }""")
        net.set_input_arrays(np.zeros((4, 1, 1, 1)), [0, 1, 2, 3])
        labels = [net.forward()["label"].ravel().tolist() for _ in range(3)]
        self.assertEqual(labels, [[0, 1], [2, 3], [0, 1]])

    def test_mistakes_are_named(self):
        net = self.net(LINEAR, keep=())
        net.forward()
        for words, mistake in {
            "missing.prototxt": lambda: cortado.Net("missing.prototxt"),
            "device is 'cuda'": lambda: self.net(LINEAR, device="cuda"),
            'no input "z"': lambda: net.forward(z=[1]),
            'no value for "hidden"': lambda: net.blobs["hidden"].data,
            '"y" is not an input': lambda: net.blobs["y"].reshape(1),
            "but its gradient is": lambda: net.backward(y=[1]),
            "call forward": lambda: self.net(LINEAR).backward(),
            '"conv"': lambda: net.forward(x=np.ones((2, 5, 2, 2))),
        }.items():
            with self.subTest(words), self.assertRaisesRegex(cortado.Error, words):
                mistake()


class TrainedNet(InScratchFolder):
    COLOURS = {"cat": (192, 0, 0), "dog": (0, 192, 0), "fox": (0, 0, 192)}

    def setUp(self):
        super().setUp()
        for name, colour in self.COLOURS.items():
            Path("train", name).mkdir(parents=True)
            Path("train", name, "0.ppm").write_bytes(b"P6 4 4 255\n" + bytes(colour) * 16)
        Path("solver").write_text(CLASSIFIER)
        self.solver = cortado.Solver("solver", precision="fp32")
        self.solver.solve()

    def test_weights_alone_keep_their_names_and_predict(self):
        os.rename("train", "new")
        cortado.Net("it_iter_40.caffemodel").save("again.safetensors")
        net = cortado.Net(weights="again.safetensors", precision="fp32")
        self.assertEqual(net.class_names, list(self.COLOURS))
        found = net.predict("new")
        self.assertEqual([each.name for each in found], list(self.COLOURS))
        assert_allclose(
            self.solver.net.predict(["new/dog/0.ppm"])[0].probabilities,
            found[1].probabilities,
            atol=1e-6,
        )
        large = np.array([np.full((9, 7, 3), rgb, np.uint8) for rgb in self.COLOURS.values()])
        for ours, theirs in zip(net.predict(large), found, strict=True):
            assert_allclose(ours.probabilities, theirs.probabilities, atol=1e-6)
        with self.assertRaisesRegex(cortado.Error, "must be uint8"):
            net.predict(large[0] / 255)
        with self.assertRaisesRegex(cortado.Error, "must be uint8"):
            net.predict(large[0].transpose(2, 0, 1))
        with self.assertRaisesRegex(cortado.Error, "train"):
            net.forward()

    def test_arrays_take_the_place_of_a_data_layer(self):
        net = cortado.Net("it_iter_40.caffemodel", precision="fp32")
        w, b = (each.data for each in net.params["fc"])
        x = RANDOM.normal(size=(5, 3, 4, 4))
        self.assertEqual(list(outputs := net.forward(x=x)), ["y"])
        assert_allclose(outputs["y"], x.reshape(5, -1) @ w.T + b, atol=1e-5)
        self.assertEqual(list(net.forward(x=x, label=np.zeros(5))), ["loss"])
        self.assertLess(net.forward()["loss"], 0.1)


class Solver(InScratchFolder):
    def test_a_loss_in_numpy_trains(self):
        Path("solver").write_text(
            f"base_lr: 0.1 lr_policy: 'fixed' momentum: 0.5 net_param {{ {LINEAR} }}".replace(
                '"ReLU"', '"Power"'
            )
        )
        solver = cortado.Solver("solver", precision="fp32", keep=())
        truth = RANDOM.normal(size=(4, 12))
        for _ in range(150):
            x = RANDOM.normal(size=(16, 3, 2, 2))
            error = solver.net.forward(x=x)["y"] - (x.reshape(16, 12) @ truth.T)[..., None, None]
            solver.net.backward(y=error / 16)
            solver.apply_update()
        self.assertEqual(solver.iter, 150)
        assert_allclose(solver.net.params["conv"][0].data.reshape(4, 12), truth, atol=1e-3)
        solver.net.backward(y=error)
        with self.assertRaisesRegex(cortado.Error, "apply_update"):
            solver.step(1)

    def lenet(self, **variables):
        variables = {"test_iter": 5, "warmup_iter": 10, **variables}
        return cortado.Solver(LENET / "solver.prototxt", variables=variables, deterministic=True)

    def test_lenet_learns_and_resumes(self):
        solver = self.lenet()
        weights = solver.net.params["fc2"][0].data
        first = weights.copy()
        solver.step(60)
        self.assertEqual(solver.iter, 60)
        self.assertFalse(np.array_equal(weights, first))
        self.assertLess(solver.net.blobs["loss"].data, 1.2)
        self.assertGreater(solver.test()["accuracy"], 0.6)
        self.assertGreater(solver.test_nets[0].forward()["accuracy"], 0.5)

        resumed = self.lenet()
        resumed.restore(solver.snapshot())
        solver.step(2)
        resumed.step(2)
        assert_array_equal(resumed.net.params["fc2"][0].data, weights)

    def test_a_step_on_the_callers_input_is_gradient_descent(self):
        Path("net.prototxt").write_text(LINEAR.replace('top: "y"', 'top: "y" loss_weight: 1'))
        Path("solver.prototxt").write_text(
            'net: "net.prototxt" base_lr: 0.5 lr_policy: "fixed" max_iter: 1 snapshot_prefix: "it"'
        )
        solver = cortado.Solver("solver.prototxt", precision="fp32")
        solver.net.blobs["x"].data[...] = 3
        solver.net.params["conv"][0].data[...] = 1
        solver.solve()
        assert_array_equal(solver.net.params["conv"][0].data, 1 - 0.5 * 2 * 3)
        self.assertTrue(Path("it_iter_1.caffemodel").exists())

    def test_ctrl_c_stops_training(self):
        # A shell's background jobs start with SIGINT ignored, and Python leaves it so.
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        self.addCleanup(signal.signal, signal.SIGINT, before)
        solver = self.lenet()
        solver.step(1)
        threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
        with self.assertRaises(KeyboardInterrupt):
            solver.step(10**6)
        solver.step(1)
