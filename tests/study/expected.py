#!/usr/bin/env python3
"""Holds what is planned for an H100 to the figures in the repository. Needs no GPU.

Usage: expected.py [--refresh] [plans] [guide]

plans  each benchmark's launches, bytes moved and arena, against h100_plans.tsv
guide  the output of the commands in docs/tutorials/guide.md, against what it quotes

--refresh rewrites the files instead. Exits with 77 if the build has no CUDA engines.
"""

import difflib
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from support import BUILD, ROOT

SUITE = ROOT / "apps/benchmarks/suite.json"


def shell(command, folder):
    return subprocess.run(
        ["bash", "-o", "pipefail", "-c", command],
        cwd=folder,
        env={**os.environ, "GLOG_minloglevel": "2"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def output_of(command, folder):
    done = shell(command, folder)
    if done.returncode != 0 or not done.stdout:
        sys.exit(f"{command}\nexited with {done.returncode} and printed:\n{done.stdout}")
    return done.stdout


def plans(_, folder):
    lines = ["benchmark\tlaunches\tbytes_moved\tarena_bytes\n"]
    for entry in json.loads(SUITE.read_text())["benchmarks"]:
        command = (
            f"build/cortado explain -target h100 -json - -model apps/benchmarks/{entry['model']} "
            f"-batch {entry['batch']} -precision {entry['precision']} "
            f"-memory_limit {entry.get('memory_limit_mib', 0)}M"
        )
        step = json.loads(output_of(command, folder))
        moved = sum(launch["bytes"] for launch in step["launches"])
        lines.append(
            f"{entry['name']}\t{len(step['launches'])}\t{moved:.0f}\t{step['arena_bytes']}\n"
        )
    return "".join(lines)


def guide(text, folder):
    def rerun(block):
        commands = re.findall(r"^\$ ((?:.*\\\n)*.*)\n", block[1], re.MULTILINE)
        return "```console\n" + "".join(f"$ {c}\n{output_of(c, folder)}" for c in commands) + "```"

    text, count = re.subn(r"```console\n(.*?)```", rerun, text, flags=re.DOTALL)
    if count == 0:
        sys.exit("the guide has no console block")
    return text


CHECKS = {
    "plans": (ROOT / "tests/study/h100_plans.tsv", plans),
    "guide": (ROOT / "docs/tutorials/guide.md", guide),
}


def main(folder):
    names = [word for word in sys.argv[1:] if word != "--refresh"] or list(CHECKS)
    if not set(names) <= set(CHECKS):
        sys.exit(__doc__)
    # A stand-in for the root, which holds no data set and takes whatever the commands write.
    for name in "apps", "framework", "models", "primitives":
        (folder / name).symlink_to(ROOT / name)
    (folder / "build").symlink_to(BUILD.resolve())
    if (
        "no CUDA engines"
        in shell(
            "build/cortado explain -target h100 -model models/lenet/net.prototxt", folder
        ).stdout
    ):
        print("Skipped: this build has no CUDA engines to plan with")
        return 77

    status = 0
    for path, make in map(CHECKS.get, names):
        old = path.read_text()
        new = make(old, folder)
        sys.stdout.writelines(
            difflib.unified_diff(old.splitlines(True), new.splitlines(True), str(path), "now")
        )
        if "--refresh" in sys.argv:
            path.write_text(new)
        elif new != old:
            print("If the change is meant, run: tests/study/expected.py --refresh")
            status = 1
    return status


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch)))
