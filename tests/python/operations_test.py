"""cortado.run on NumPy's arrays."""

import unittest
from concurrent.futures import ThreadPoolExecutor

import cortado
import numpy as np
from cortado._operations import prepare
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

RANDOM = np.random.default_rng(1)


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


class Run(unittest.TestCase):
    def test_convolution_reads_and_writes_views_in_place(self):
        x, w = normal(2, 7, 7, 4).transpose(0, 3, 1, 2)[:, 1:], normal(5, 3, 3, 3)
        whole = np.zeros((2, 6, 3, 3), np.float32)
        cortado.run("conv_fprop", x=x, w=w, y=whole[:, 1:], stride=(2, 2), activation="relu")
        windows = sliding_window_view(x, (3, 3), (2, 3))[:, :, ::2, ::2]
        expected = np.maximum(np.einsum("ncpqrs,kcrs->nkpq", windows, w), 0)
        assert_allclose(whole[:, 1:], expected, atol=1e-5)
        assert_array_equal(whole[:, 0], 0)

    def test_attention(self):
        q, k, v, y = (normal(2, 3, 5, 8) for _ in range(4))
        engine = cortado.run("attention_fwd", q=q, k=k, v=v, y=y, causal="top_left", mask=None)
        self.assertEqual(engine, "cpu")
        weights = np.tril(np.exp(q @ k.swapaxes(2, 3) / 8**0.5))
        assert_allclose(y, weights / weights.sum(3, keepdims=True) @ v, atol=1e-5)

    def test_layer_norm(self):
        x, y, scale = normal(5, 12), normal(5, 12), normal(12)
        cortado.run("group_norm_fwd", x=x, y=y, scale=scale, epsilon=1e-12)
        centred = x - x.mean(1, keepdims=True)
        assert_allclose(y, centred / x.std(1, keepdims=True) * scale, atol=1e-5)

    def test_recurrent_layer(self):
        x, w, u = normal(4, 2, 3), normal(1, 5, 3), normal(1, 1, 5, 5)
        y, hn, saved = normal(4, 2, 5), normal(1, 1, 2, 5), normal(1, 4, 2, 1, 10)
        cortado.run("rnn_fwd", cell="tanh", x=x, w=w, u=u, y=y, hn=hn, saved=saved)
        h = np.zeros((2, 5))
        for step, output in zip(x, y, strict=True):
            h = np.tanh(step @ w[0].T + h @ u[0, 0].T)
            assert_allclose(output, h, atol=1e-5)
        cortado.run("rnn_fwd", cell="tanh", x=x, w=w, u=u, y=y, h0=hn, hn=hn, saved=saved)
        assert_allclose(y[0], np.tanh(x[0] @ w[0].T + h @ u[0, 0].T), atol=1e-5)

    def test_formulas_take_each_type(self):
        y = np.zeros(4, np.float16)
        small, large = np.arange(4, dtype=np.uint8), np.arange(4, dtype=np.int32) * 100
        cortado.run("pointwise", f="add(in0, in1)", in0=small, in1=large, y=y)
        assert_array_equal(y, [0, 101, 202, 303])

    def test_outputs_share_memory_only_where_an_operation_works_in_place(self):
        a, b, c = normal(4, 4), normal(4, 4), normal(4, 4)
        expected = a @ b + c
        cortado.run("matmul", a=a, b=b, c=c, addend=c)
        cortado.run("pointwise", f="add(in0,in0)", in0=c, y=c)
        assert_allclose(c, 2 * expected, atol=1e-5)
        cortado.run("pointwise", f="in0", in0=c[:, :2], y=c[:, 2:])
        assert_array_equal(c[:, :2], c[:, 2:])
        before = c.copy()
        for operation, fields in [
            ("matmul", {"a": c, "b": b, "c": c}),
            ("matmul", {"a": a, "b": b, "c": c, "addend": c.T}),
            ("pointwise", {"f": "in0", "in0": c[1:], "y": c[:-1]}),
            ("softmax_fwd", {"x": c, "y": c}),
        ]:
            with self.subTest(operation), self.assertRaisesRegex(cortado.Error, "overlaps"):
                cortado.run(operation, **fields)
        assert_array_equal(c, before)

    def test_threads_get_their_own_results(self):
        def product(size):
            a, c = np.full((size, size), 2, np.float32), np.zeros((size, size), np.float32)
            cortado.run("matmul", a=a, b=a, c=c)
            return set(c.flat)

        sizes = [30, 40, 50] * 8
        with ThreadPoolExecutor(4) as pool:
            self.assertEqual(list(pool.map(product, sizes)), [{4 * size} for size in sizes])

    def test_plans_are_bounded_but_one_that_is_held_lives_on(self):
        def resident_kib():
            with open("/proc/self/status") as status:
                return next(int(line.split()[1]) for line in status if line.startswith("RssAnon"))

        x, y, w = normal(15000), normal(15000), np.full((1, 1, 1), 2, np.float32)
        held = prepare("pointwise", {}, {"f": "add(in0,1)", "in0": x, "y": y})
        for n in range(1, 15001):
            cortado.run("conv_fprop", x=x[None, None, :n], w=w, y=y[None, None, :n])
            if n == 5000:
                before = resident_kib()
        self.assertLess(resident_kib() - before, 4096)
        assert_array_equal(y, 2 * x)
        held.run([x.ctypes.data, y.ctypes.data], 0, 0)
        assert_array_equal(y, x + 1)

    def test_only_a_gpus_tensor_is_told_the_stream(self):
        class Spy:
            def __init__(self, device_type):
                self.device_type, self.streams = device_type, set()

            def __dlpack_device__(self):
                return self.device_type, 0

            def __dlpack__(self, *, stream=None, **options):
                self.streams.add(stream)
                return normal(4).__dlpack__(**options)

        for device_type, stream, told in (2, 0, 1), (2, 2, 2), (13, 4096, 4096), (1, 4096, None):
            spy = Spy(device_type)
            cortado.run("pointwise", f="in0", in0=spy, y=normal(4), stream=stream)
            self.assertEqual(spy.streams, {told})

    def test_mistakes_are_named(self):
        x = normal(2, 3)
        frozen = np.broadcast_to(x, x.shape)
        for words, fields in {
            "x must be float32": {"x": x.astype(np.float64), "y": x},
            "negative stride": {"x": x[::-1], "y": x.copy()},
            "read-only|DLPack": {"x": x, "y": frozen},
            "no field 'axes'": {"x": x, "y": x.copy(), "axes": 1},
            "y must be an array": {"x": x, "y": "f32[2x3]"},
            "2x4": {"x": x, "y": normal(2, 4)},
            "sm90": {"x": x, "y": x.copy(), "engine": "sm90"},
        }.items():
            with self.subTest(words), self.assertRaisesRegex(cortado.Error, words):
                cortado.run("softmax_fwd", **fields)
        with self.assertRaisesRegex(cortado.Error, "softmax_fwd"):
            cortado.run("soft_max")
