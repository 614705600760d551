"""The Python programs of apps/examples."""

import subprocess
import sys
from pathlib import Path

import numpy as np
from net_test import InScratchFolder

EXAMPLES = Path(__file__).resolve().parents[2] / "apps/examples"


class Airbench(InScratchFolder):
    def test_a_narrow_net_learns_in_cifars_format(self):
        random = np.random.default_rng(0)
        colours = random.integers(40, 216, (10, 3, 1))
        for name in [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]:
            labels = np.arange(200) % 10
            pixels = colours[labels] + random.integers(-40, 41, (200, 3, 1024))
            records = np.column_stack([labels, pixels.reshape(200, -1)])
            records.astype(np.uint8).tofile(f"{name}.bin")
        flags = ["--widths", "8", "16", "64", "--batch", "200", "--epochs", "12"]
        printed = subprocess.check_output(
            [sys.executable, EXAMPLES / "airbench.py", ".", *flags], text=True
        )
        self.assertIn("after 60 steps", printed)
        self.assertGreater(float(printed.partition("%")[0]), 90)
