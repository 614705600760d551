#!/usr/bin/env python3
"""Plans every benchmark of the suite for one described card. Needs no GPU.

Usage: cards_test.py CARD

Exits with 77 if the build lacks the card's engines.
"""

import json
import re
import subprocess
import sys

from support import BUILD, ROOT

SUITE = ROOT / "apps/benchmarks/suite.json"
HOPPERS = {"h100", "h200"}


def explain(card, entry):
    command = [BUILD / "cortado", "explain", "-target", card, "-json", "-"]
    command += ["-model", SUITE.parent / entry["model"], "-batch", str(entry["batch"])]
    command += ["-precision", "auto"]
    command += ["-memory_limit", f"{entry.get('memory_limit_mib', 0)}M"]
    return subprocess.run(command, capture_output=True, text=True)


def faults(card, entry, done):
    if done.returncode != 0:
        yield f"explain exited with {done.returncode}:\n{done.stderr}"
        return
    for launch in json.loads(done.stdout)["launches"]:
        engine = launch["choice"]["engine"]
        if engine.startswith("sm90") and card not in HOPPERS:
            yield f"a Hopper engine runs {launch['problem']}"
        large = launch["primitive"].startswith("conv_") and launch["flops"] > 1e9
        # A GeForce card's FP32 units have half the rate of its tensor cores, which a stem's three
        # channels cannot fill. So there either may win, and the card times both.
        offered = {other["engine"] for other in launch["others"] if not other["declined"]}
        is_stem = re.search(r" x=\w+\[\d+x3x", launch["problem"])
        contested = card.startswith("rtx") and is_stem and {"sm80", "direct"} <= offered
        if large and engine == "general" and not contested:
            yield f"no tensor cores run {launch['problem']}"
    # The suite's own limits are near the least that an H100's plans need.
    if "of memory, but" in done.stderr and "memory_limit_mib" not in entry:
        yield f"it does not fit the card:\n{done.stderr}"


def main(card):
    status = 0
    for entry in json.loads(SUITE.read_text())["benchmarks"]:
        done = explain(card, entry)
        if "this build has no" in done.stderr:
            print("Skipped: this build has no engines for", card)
            return 77
        for fault in faults(card, entry, done):
            print(f"{entry['name']} on {card}: {fault}")
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
