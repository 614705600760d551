"""A net on another library's memory, which the back end for torch.compile stands on."""

import unittest

import numpy as np
from cortado import _native

NAMES = "x", "weights", "scale", "mean", "variance"
OPERATORS = [
    ("Gemm", "product", ["x", "weights"], "a", {"transB": 1}),
    (
        "cortado.BatchNorm",
        "norm",
        ["a", "scale", "", "mean", "variance"],
        "b",
        {"epsilon": 0.1, "momentum": 0.25, "training": 1},
    ),
    ("Gemm", "tied", ["b", "weights"], "y", {}),
]


def reference(x, weights, scale):
    a = x @ weights.T
    return (a - a.mean(0)) / np.sqrt(a.var(0) + 0.1) * scale @ weights


def numeric_gradient(loss, values):
    gradient = np.zeros(values.shape)
    for place in np.ndindex(values.shape):
        step = np.zeros(values.shape)
        step[place] = 1e-6
        gradient[place] = (loss(values + step) - loss(values - step)) / 2e-6
    return gradient


def loan(name, array, stored=False, has_gradient=True):
    return (
        name,
        "f32",
        array.shape,
        tuple(each // 4 for each in array.strides),
        stored,
        has_gradient,
    )


def addresses(*arrays):
    return [0 if array is None else array.ctypes.data for array in arrays]


class Hosted(unittest.TestCase):
    def setUp(self):
        self.random = np.random.default_rng(1)

    def normal(self, *shape):
        return self.random.standard_normal(shape, np.float32)

    def test_two_passes_wait_for_their_backward_halves(self):
        weights, scale = self.normal(3, 4).T, self.normal(4)
        stored = weights, scale, np.zeros(4, np.float32), np.zeros(4, np.float32)
        inputs = [loan("x", self.normal(5, 3))]
        inputs += [loan(NAMES[1 + i], x, True, i < 2) for i, x in enumerate(stored)]
        outputs = [loan("y", self.normal(5, 3))]
        net = _native.host(OPERATORS, inputs, outputs, None, "fp32", False, False)
        self.assertEqual(net.read_by_backward()[3:], [False, False])

        passes, mean, variance = [], 0, 0
        for _ in range(2):
            x, y, memory = (
                self.normal(5, 3),
                self.normal(5, 3),
                np.empty(net.arena_bytes + 256, "B"),
            )
            arena = memory[-memory.ctypes.data % 256 :]
            net.forward(addresses(x, *stored), addresses(y), arena.ctypes.data, 0, True)
            np.testing.assert_allclose(y, reference(x, weights, scale), atol=1e-5)
            mean += 0.25 * ((x @ weights.T).mean(0) - mean)
            variance += 0.25 * ((x @ weights.T).var(0, ddof=1) - variance)
            passes.append((x, arena))
        np.testing.assert_allclose(stored[2:], [mean, variance], atol=1e-5)

        for x, arena in passes:
            given, seed = [x, weights, scale], self.normal(5, 3)
            gradients = [np.full_like(each, np.nan) for each in given]
            places = (
                addresses(*given, None, None),
                addresses(seed),
                addresses(*gradients, None, None),
            )
            net.backward(*places, arena.ctypes.data, 0, True)
            for i, gradient in enumerate(gradients):

                def loss(values, i=i, given=given, seed=seed):
                    doubles = [each.astype(float) for each in given]
                    return (reference(*doubles[:i], values, *doubles[i + 1 :]) * seed).sum()

                np.testing.assert_allclose(gradient, numeric_gradient(loss, given[i]), atol=1e-4)

    def test_each_operator_that_is_refused_is_named(self):
        operators = [
            ("CumSum", "first", ["x"], "a", {}),
            ("cortado.Result", "first", ["a"], "b", {"sizes": [5, 3]}),
            ("cortado.Result", "second", ["b"], "y", {"sizes": [3, 5]}),
        ]
        ends = [loan("x", self.normal(5, 3))], [loan("y", self.normal(3, 5))]
        reasons = _native.host(operators, *ends, None, "fp32", False, False)
        self.assertEqual(list(reasons), ["first", "second"])
        self.assertIn("[5, 3] in place of [3, 5]", reasons["second"])
