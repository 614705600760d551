"""What the ONNX tests share: running a model here and in onnxruntime, and comparing the two."""

import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import cortado
import numpy as np
import onnxruntime

ROOT = Path(__file__).resolve().parents[2]
COMMAND = os.environ.get("CORTADO", str(Path(sys.executable).parent / "cortado"))


def command(*arguments, folder=None):
    """Runs the command, and returns its stdout and its log."""
    done = subprocess.run(
        [COMMAND, *map(str, arguments)],
        cwd=folder,
        capture_output=True,
        text=True,
        env={**os.environ, "GLOG_minloglevel": "0"},
    )
    if done.returncode != 0:
        raise cortado.Error(done.stderr)
    return done.stdout, done.stderr


def session(path):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(str(path), options)


def theirs(path, inputs):
    runner = session(path)
    names = [output.name for output in runner.get_outputs()]
    return dict(zip(names, runner.run(None, inputs), strict=True))


def open_net(*files, **options):
    return cortado.Net(*files, device="cpu", precision="fp32", keep=(), **options)


def ours(path, inputs, **options):
    return open_net(path, **options).forward(**inputs)


def distance(found, wanted):
    """The largest difference, as a share of the largest value."""
    assert np.shape(found) == np.shape(wanted), (np.shape(found), np.shape(wanted))
    return float(np.abs(found - wanted).max() / np.abs(wanted).max())


class InFolder(unittest.TestCase):
    """Each test works in an empty folder."""

    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(folder.name)
        self.random = np.random.default_rng(0)

    def noise(self, *shape):
        return self.random.standard_normal(shape, np.float32)
