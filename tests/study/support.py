"""Running the real command in a scratch folder."""

import json
import os
import subprocess
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("CORTADO_BUILD", ROOT / "build"))

# Random images, a convolution with batch norm and an in-place ReLU, and a classifier.
NET = """
name: "Toy" variables { gain: 1 width: 8 }
layer { name: "data" type: "DummyData" top: "x" top: "label" dummy_data_param {
  shape { dim: [8, 4, 12, 12] } shape { dim: 8 }
  data_filler { type: "gaussian" } data_filler { type: "constant" value: 1 } } }
layer { name: "conv1" type: "Convolution" bottom: "x" top: "a" convolution_param {
  num_output: $width kernel_size: 3 bias_term: false weight_filler { type: "msra" } } }
layer { name: "bn" type: "BatchNorm" bottom: "a" top: "a" }
layer { name: "relu" type: "ReLU" bottom: "a" top: "a" }
layer { name: "conv2" type: "Convolution" bottom: "a" top: "b" convolution_param {
  num_output: 16 kernel_size: 3 weight_filler { type: "msra" } } }
layer { name: "gain" type: "Power" bottom: "b" top: "b" power_param { scale: $gain } }
layer { name: "squash" type: "TanH" bottom: "b" top: "c" }
layer { name: "fc" type: "InnerProduct" bottom: "c" top: "y" inner_product_param {
  num_output: 3 weight_filler { type: "xavier" } } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "y" bottom: "label" top: "loss" }
layer { name: "accuracy" type: "Accuracy" bottom: "y" bottom: "label" top: "accuracy"
  include { phase: TEST } }
"""
SOLVER = """
net: "net" base_lr: 0.001 lr_policy: "step" stepsize: 10 gamma: 0.5 max_iter: 20 display: 5
test_interval: 10 test_iter: 2 snapshot: 10 snapshot_prefix: "toy" random_seed: 1
"""
# A name that is markup in HTML, XML and Markdown.
ODD_NAME = "</script><b id=odd>a|b & *c*"


class CommandTest(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(folder.name)
        Path("net").write_text(NET)
        Path("odd").write_text(NET.replace('"conv2"', f'"{ODD_NAME}"').replace("Toy", ODD_NAME))
        Path("solver").write_text(SOLVER)

    def run_cortado(self, line, *more):
        words = [BUILD / "cortado", *line.split(), *more]
        if "-target" not in words:
            words.append("-cpu")
        # One thread, so that timings do not depend on the tests that run beside this one.
        env = {**os.environ, "OMP_NUM_THREADS": "1", "GLOG_minloglevel": "0"}
        return subprocess.run(words, capture_output=True, text=True, env=env, timeout=120)

    def cortado(self, line, *more, status=0):
        """Returns stdout, and leaves stderr in `self.log`."""
        done = self.run_cortado(line, *more)
        self.assertEqual(done.returncode, status, done.stdout + done.stderr)
        self.log = done.stderr
        return done.stdout

    def json_of(self, line):
        return json.loads(self.cortado(line + " -json -"))

    def refuses(self, line, words, status=1):
        output = self.cortado(line, status=status)
        self.assertIn(words, output + self.log)
