"""The Python programs of apps/examples."""

import subprocess
import sys
from pathlib import Path

from net_test import InScratchFolder
from spec_test import FASHION

EXAMPLES = Path(__file__).resolve().parents[2] / "apps/examples"


class Airbench(InScratchFolder):
    def test_a_narrow_net_learns_in_one_epoch(self):
        flags = ["--widths", "8", "8", "8", "--epochs", "1"]
        printed = subprocess.check_output(
            [sys.executable, EXAMPLES / "airbench.py", FASHION, *flags], text=True
        )
        self.assertIn("after 30 steps", printed)
        self.assertGreater(float(printed.partition("%")[0]), 40)  # chance is 10
