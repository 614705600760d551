"""Fits the cost models' numbers to the times that a card took.

    build/cortado-opbench --set resnet50 --candidates --no_cudnn --json times.json
    python3 apps/benchmarks/fit_costs.py h100=times.json

The numbers are the calls of fitted() in primitives/. Only the first command needs the card.
"""

import argparse
import json
import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

ROOT = Path(__file__).resolve().parents[2]
CALL = re.compile(r'(fitted\(\s*"([\w.]+)",\s*)([0-9.e+-]+)')
ESTIMATE = re.compile(r"  (\S+) +([0-9.]+) us")
NUDGE = 0.05  # of a number's logarithm, to find a slope
# What moving a number by a factor of e costs, in squared errors of the estimates' logarithms. It
# holds in place the numbers that the times say little about.
RELUCTANCE = 0.5

Vector = NDArray[np.float64]


@dataclass
class Times:
    card: str
    by_problem: dict[str, dict[str, float]]  # microseconds, by candidate


def read_times(argument: str) -> Times:
    card, _, path = argument.partition("=")
    by_problem = {
        row["problem"]: {each["engine"]: each["us"] for each in row["candidates"] if "us" in each}
        for row in json.loads(Path(path).read_text())["problems"]
        if row.get("candidates")
    }
    return Times(card, by_problem)


def errors(opbench: Path, runs: list[Times], numbers: dict[str, float]) -> Vector:
    """The logarithm of each estimate over its time."""
    tried = " ".join(f"{name}={value}" for name, value in numbers.items())
    ratios = []
    for run in runs:
        listing = subprocess.run(
            [opbench, "--list", "--card", run.card, *run.by_problem],
            env={**os.environ, "CORTADO_FITTED": tried},
            check=True,
            capture_output=True,
            text=True,
        ).stdout
        blocks = re.split(r"^\w.*\n", listing, flags=re.MULTILINE)[1:]
        for times, block in zip(run.by_problem.values(), blocks, strict=True):
            estimates = dict(ESTIMATE.findall(block))
            # An engine offers only its best candidates, and which those are depends on the numbers.
            ratios += [float(estimates.get(name, "nan")) / time for name, time in times.items()]
    return np.log(np.array(ratios, np.float64))


def fit(opbench: Path, runs: list[Times], start: dict[str, float], rounds: int) -> dict[str, float]:
    """Gauss-Newton steps on the logarithms, which keeps every number positive."""

    def moved(by: Vector) -> dict[str, float]:
        return {name: start[name] * float(np.exp(x)) for name, x in zip(start, by, strict=True)}

    axes = np.eye(len(start))
    by = np.zeros(len(start))
    for _ in range(rounds):
        here = errors(opbench, runs, moved(by))
        rises = [errors(opbench, runs, moved(by + NUDGE * axis)) - here for axis in axes]
        slopes = np.nan_to_num(np.array(rises)) / NUDGE
        gradient = slopes @ np.nan_to_num(here) + RELUCTANCE * by
        by -= np.linalg.solve(slopes @ slopes.T + RELUCTANCE * axes, gradient)
    return moved(by)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("runs", nargs="+", type=read_times, metavar="CARD=FILE")
    parser.add_argument("--opbench", type=Path, default=ROOT / "build/cortado-opbench")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--write", action="store_true", help="put the numbers into the sources")
    flags = parser.parse_args()

    sources = {path: path.read_text() for path in sorted((ROOT / "primitives/ops").rglob("*.*"))}
    start = {call[2]: float(call[3]) for text in sources.values() for call in CALL.finditer(text)}
    best = fit(flags.opbench, flags.runs, start, flags.rounds)
    for name, value in best.items():
        print(f"{name:<32} {start[name]:>9.3g} -> {value:.3g}")
    for title, numbers in ("before", start), ("after", best):
        error = np.sqrt(np.nanmean(errors(flags.opbench, flags.runs, numbers) ** 2))
        print(f"root mean square error {title}: {np.expm1(error):.1%}")
    for path, text in sources.items():
        if flags.write and CALL.search(text):
            path.write_text(CALL.sub(lambda call: f"{call[1]}{best[call[2]]:.3g}", text))


if __name__ == "__main__":
    main()
