"""NetSpec, against the shipped prototxts and NumPy."""

import ast
from pathlib import Path

import cortado
import numpy as np
from net_test import RANDOM, InScratchFolder
from numpy.testing import assert_allclose

FASHION = Path("/usr/share/datasets/fashion-mnist")


def resnet20():
    n = cortado.NetSpec("ResNet-20")

    def data(files, **settings):
        return n.data(
            backend="IDX",
            source=FASHION / f"{files}-images-idx3-ubyte",
            label_source=FASHION / f"{files}-labels-idx1-ubyte",
            mean_value=72.9,
            std_value=90,
            **settings,
        )

    def conv_bn(x, conv, bn, width, kernel=3, stride=1):
        y = n.convolution(
            x,
            name=conv,
            num_output=width,
            kernel_size=kernel,
            stride=stride,
            pad=kernel // 2,
            bias_term=False,
            weight_filler={"type": "msra", "variance_norm": "FAN_OUT"},
        )
        y = n.batch_norm(y, name=bn, moving_average_fraction=0.9)
        return n.scale(y, name=f"{bn}.scale", bias_term=True)

    x, label = data("train", phase="TRAIN", batch_size=8, shuffle=True, pad=2, mirror=True)
    data("t10k", phase="TEST", batch_size=100)
    x = n.relu(conv_bn(x, "conv1", "bn1", 16))
    for stage, width in enumerate((16, 32, 64), 1):
        for block in range(3):
            name, stride = f"layer{stage}.{block}", 2 if stage > 1 and block == 0 else 1
            y = n.relu(conv_bn(x, f"{name}.conv1", f"{name}.bn1", width, stride=stride))
            y = conv_bn(y, f"{name}.conv2", f"{name}.bn2", width)
            if stride > 1:
                x = conv_bn(x, f"{name}.downsample.0", f"{name}.downsample.1", width, 1, stride)
            x = n.relu(y + x)
    x = n.pooling(x, pool="AVE", global_pooling=True)
    filler = {"type": "gaussian", "std": 0.01}
    scores = n.inner_product(x, name="fc", num_output=10, weight_filler=filler)
    n.softmax_with_loss(scores, label, name="loss")
    n.accuracy(scores, label, phase="TEST")
    return n


class Spec(InScratchFolder):
    def test_resnet20_trains_to_the_same_bytes_as_its_prototxt(self):
        fields = {"base_lr": 0.1, "momentum": 0.9, "weight_decay": 1e-4, "random_seed": 1}
        net = cortado.MODELS / "resnet20/net.prototxt"
        Path("solver").write_text(f'net: "{net}" lr_policy: "fixed"')
        for precision in ("fp32", "bf16"):
            options = {"precision": precision, "deterministic": True}
            written = cortado.Solver("solver", variables={**fields, "batch": 8}, **options)
            built = resnet20().solver(**fields, **options)
            for solver in (written, built):
                solver.step(5)
            self.assertEqual(list(built.net.params), list(written.net.params))
            for name, parameters in written.net.params.items():
                for ours, theirs in zip(built.net.params[name], parameters, strict=True):
                    self.assertEqual(ours.data.tobytes(), theirs.data.tobytes(), name)

    def test_arithmetic_broadcasts_as_numpy_does(self):
        n = cortado.NetSpec()
        a, b = n.input(name="a", shape=(2, 3, 4)), n.input(name="b", shape=(3, 1))
        y = np.float32(2) / (1 + b**2) - -a * b / 4
        self.assertEqual(y.shape, (2, 3, 4))
        x, w = RANDOM.normal(size=(2, 3, 4)), RANDOM.normal(size=(3, 1))
        Path("net.prototxt").write_text(n.prototxt())
        for net in (n.net(), cortado.Net("net.prototxt")):
            assert_allclose(net.forward(a=x, b=w)[y.name], 2 / (1 + w**2) + x * w / 4, atol=1e-5)

    def test_comparisons_give_masks(self):
        n = cortado.NetSpec()
        a, x = n.input(name="a", shape=(4,)), np.arange(4.0)
        formula = lambda v: 2**v * (v != 1) + (v == 3) - (v < 2) + 2 * (v >= 2)  # noqa: E731
        y = formula(a)
        assert_allclose(n.net().forward(a=x)[y.name], formula(x))
        self.assertRaises(TypeError, bool, a)
        with self.assertRaisesRegex(AttributeError, 'mean "convolution"'):
            n.conv2d(a)

    def test_a_second_backward_pass_is_not_taken_for_the_first(self):
        n = cortado.NetSpec()
        n.inner_product(n.input(name="x", shape=(1, 1)), name="y", num_output=1)
        solver, one = n.solver(base_lr=1), np.ones((1, 1))
        for _ in range(2):
            solver.net.forward(x=one)
            solver.net.backward(y=one)
        self.assertRaisesRegex(cortado.Error, "has run 2 times", solver.apply_update)

    def test_a_mistake_raises_at_its_line_and_leaves_the_net_as_it_was(self):
        n = cortado.NetSpec()
        x = n.input(shape=(2, 4, 8, 8))
        y = n.convolution(x, num_output=6, kernel_size=3)
        stale, dropped = n.tanh(x), n.dropout(x, phase="TRAIN")
        n.relu(n.dropout(stale, top=stale.name, phase="TRAIN"))
        column, row = n.input(shape=(4, 1)), n.input(shape=(4,))
        before = n.prototxt()
        for words, mistake in {
            "do not both divide": lambda: n.convolution(x, num_output=3, kernel_size=1, group=2),
            'Did you mean "pad"': lambda: n.convolution(x, num_output=4, padding=1),
            "does not broadcast": lambda: x + y,
            "column 5": lambda: n.formula(x, formula="x + z"),
            "MAX": lambda: n.pooling(x, pool="MAXIMUM"),
            "written over": lambda: n.relu(stale),
            "only TRAIN has": lambda: n.relu(dropped),
            "already": lambda: n.relu(x, name=y.name),
            "has no type": lambda: n.inner_product(x, num_output=1, weight_filler={"std": 1}),
            "kernel_h": lambda: n.pooling(x, kernel_size=(2, 3)),
            "each with each": lambda: column - row,
            "another NetSpec": lambda: cortado.NetSpec().relu(x),
        }.items():
            place = f"spec_test.py:{mistake.__code__.co_firstlineno}: "
            with self.subTest(words), self.assertRaisesRegex(cortado.Error, f"^{place}.*{words}"):
                mistake()
        self.assertEqual(n.prototxt(), before)
        self.assertEqual(n.convolution(x, num_output=2, kernel_size=5).shape, (2, 2, 4, 4))
        left, right = n.slice(y, slice_point=2)
        self.assertEqual((left.shape[1], right.shape[1]), (2, 4))

    def test_recipes_and_each_kind_of_prediction(self):
        image = np.uint8([[90, 110]])
        for name in "images", "masks":
            Path("set", name).mkdir(parents=True)
        Path("set/images/a.pgm").write_bytes(b"P5 2 1 255\n" + image.tobytes())
        Path("set/masks/a.pgm").write_bytes(b"P5 2 1 255\n\0\1")
        Path("tags.csv").write_text("file,cat,dog\nset/images/a.pgm,0,1\nset/images/a.pgm,1,0")
        Path("numbers.csv").write_text("file,age,weight\nset/images/a.pgm,0.5,2.5")

        def predict(source, loss, flat=True):
            n = cortado.NetSpec()
            x, label = n.image_data(source=source, batch_size=1, is_color=False, mean_value=100)
            x = n.bias(n.bias(x, name="frozen"), name="still")
            n.layer(loss, n.flatten(x) if flat else x, label)
            groups = [{"layer": ["still"], "only": "vectors", "lr_mult": 1e-12}]
            solver = n.solver(base_lr=1, freeze=["frozen"], param_group=groups, device="cpu")
            solver.step(1)
            return solver.net.predict(image)[0]

        self.assertEqual(predict("tags.csv", "SigmoidCrossEntropyLoss").tags, ["dog"])
        self.assertEqual(
            predict("numbers.csv", "EuclideanLoss").numbers, {"age": -10, "weight": 10}
        )
        self.assertEqual(
            predict("set", "SigmoidCrossEntropyLoss", flat=False).mask.tolist(), [[0, 1]]
        )

    def test_each_layer_has_a_typed_method(self):
        tree = ast.parse((Path(cortado.__file__).parent / "_layers.pyi").read_text())
        methods = {method.name: method for method in tree.body[-1].body}
        self.assertLessEqual({"batch_norm", "prelu", "tanh", "hdf5_data"}, methods.keys())
        self.assertLessEqual(methods.keys(), set(dir(cortado.NetSpec())))
        types = {a.arg: ast.unparse(a.annotation) for a in methods["pooling"].args.kwonlyargs}
        self.assertEqual(types["pool"], "Literal['MAX', 'AVE', 'STOCHASTIC']")
