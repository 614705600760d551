"""ONNX's own node tests, for every operator that docs/reference/onnx.md claims.

Each case passes, or is refused for one of the limits that the page states. None may give a wrong
answer. A case's inputs are the net's inputs as far as we take them so, and else stored constants.
"""

import collections
import re
import warnings
from pathlib import Path

import cortado
import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases
from support import ROOT, InFolder, ours

PAGE = (ROOT / "docs/reference/onnx.md").read_text()
TYPES = {np.dtype(name) for name in ("float32", "bool", "int8", "uint8", "int32", "int64")}
LIMITS = (
    "no elements|size below 1|it has dilations|training mode|output . is not supported"
    "|cache of keys|softcap|it has a reduction|keeps the aspect ratio|tf_crop_and_resize"
    "|is integers|computes with integers|the attribute (left|right)_window_size"
)


def claimed_operators():
    table = PAGE.split("## Operators")[1].split("\n\n")[1]
    return {name for row in table.splitlines()[2:] for name in row.split("|")[2].split()}


def arrays(values):
    plain = (numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else v for v in values)
    return [np.asarray(v) if isinstance(v, np.generic) else v for v in plain]


def ways_to_feed(inputs):
    """Sets of the inputs to give at run time, from the most to none."""
    real = [i for i, value in enumerate(inputs) if value.dtype in (np.float32, np.bool_)]
    return sorted({tuple(real), tuple(real[:1]), ()}, key=len, reverse=True)


def run_case(case, inputs, fed, path):
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    names = [info.name for info in model.graph.input]
    for i, value in enumerate(inputs):
        if i not in fed:
            model.graph.initializer.append(numpy_helper.from_array(value, names[i]))
    path.write_bytes(model.SerializeToString())
    found = ours(path, {names[i]: inputs[i] for i in fed})
    return [found[info.name] for info in model.graph.output]


class NodeTests(InFolder):
    def test_every_claimed_operator(self):
        claimed = claimed_operators()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            cases = collect_testcases()
        passed, refused = collections.Counter(), 0
        path = Path("case.onnx")
        for case in cases:
            nodes = case.model.graph.node
            if len(nodes) != 1 or nodes[0].op_type not in claimed or "expanded" in case.name:
                continue
            inputs, wanted = map(arrays, case.data_sets[0])
            if not all(isinstance(v, np.ndarray) and v.dtype in TYPES for v in inputs + wanted):
                continue
            with self.subTest(case.name):
                reasons = []
                for fed in (ways := ways_to_feed(inputs)):
                    try:
                        found = run_case(case, inputs, fed, path)
                    except cortado.Error as error:
                        reasons.append(str(error))
                        continue
                    for mine, right in zip(found, wanted, strict=True):
                        self.assertEqual(mine.shape, right.shape)
                        np.testing.assert_allclose(mine, right, rtol=case.rtol, atol=case.atol)
                if len(reasons) < len(ways):
                    passed[nodes[0].op_type] += 1
                else:
                    self.assertRegex(reasons[-1], LIMITS)
                    refused += 1
        # ONNX tests casts only between types that we refuse; import_test.py has them instead.
        self.assertEqual(claimed - set(passed), {"Cast", "CastLike"})
        stated = re.search(r"(\d+) operators.*?(\d+) pass.*?(\d+) are refused", PAGE, re.DOTALL)
        self.assertEqual([len(claimed), passed.total(), refused], list(map(int, stated.groups())))
