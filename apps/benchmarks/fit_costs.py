"""Fits the cost models' numbers to the times that a card took.

    build/cortado-opbench --set resnet50,random --candidates --no_cudnn --json times.json
    python3 apps/benchmarks/fit_costs.py h100=times.json

The numbers are the calls of fitted() in primitives/. Only the first command needs the card.
Some layers are left out of the fit, with all their passes, and its errors are given for those too.
"""

import argparse
import json
import os
import re
import subprocess
import zlib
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
CHOOSING = 2  # the weight of a candidate's error against its rivals', over that of its own

Vector = NDArray[np.float64]


@dataclass
class Timed:
    card: str
    problem: str
    times: dict[str, float]  # microseconds, by candidate

    def is_among(self, share: float) -> bool:
        """The same for each pass of a layer, on every card."""
        sizes = sorted(re.findall(r"\[(.*?)\]", self.problem))
        return zlib.crc32(" ".join(sizes).encode()) < share * 2**32


def read_times(argument: str) -> list[Timed]:
    card, _, path = argument.partition("=")
    rows = (
        Timed(card, row["problem"], {x["engine"]: x["us"] for x in row["candidates"] if "us" in x})
        for row in json.loads(Path(path).read_text())["problems"]
        if row.get("candidates")
    )
    return [row for row in rows if row.times]


def estimates(opbench: Path, rows: list[Timed], numbers: dict[str, float]) -> list[Vector]:
    """Of each row's candidates. Which are offered depends on the numbers; the others get NaN."""
    tried = " ".join(f"{name}={value}" for name, value in numbers.items())
    offers = {}
    for card in {row.card for row in rows}:
        problems = list(dict.fromkeys(row.problem for row in rows if row.card == card))
        listing = subprocess.run(
            [opbench, "--list", "--card", card, "--file", "-"],
            input="\n".join(problems),
            env={**os.environ, "CORTADO_FITTED": tried},
            check=True,
            capture_output=True,
            text=True,
        ).stdout
        blocks = re.split(r"^\w.*\n", listing, flags=re.MULTILINE)[1:]
        for problem, block in zip(problems, blocks, strict=True):
            offers[card, problem] = dict(ESTIMATE.findall(block))
    return [
        np.array([float(offers[row.card, row.problem].get(name, "nan")) for name in row.times])
        for row in rows
    ]


def errors(rows: list[Timed], estimated: list[Vector]) -> Vector:
    """The logarithm of each estimate over its time."""
    times = [time for row in rows for time in row.times.values()]
    return np.log(np.concatenate(estimated) / np.array(times, np.float64))


def penalties(rows: list[Timed], estimated: list[Vector]) -> Vector:
    """The errors, and then how far each lies from the others of its problem.

    Choices go by the second, and by the candidates that come near the fastest or seem to.
    """
    apart, absolute = [], []
    for row, guesses in zip(rows, estimated, strict=True):
        times = np.array(list(row.times.values()))
        error = np.log(guesses / times)
        nearness = np.minimum(times.min() / np.minimum(times, guesses), 1)
        weights = np.nan_to_num(nearness**2)
        error = np.nan_to_num(error)
        usual = weights @ error / max(weights.sum(), 1e-9)
        absolute.append(np.where(weights > 0, weights * error, np.nan))
        apart.append(np.where(weights > 0, CHOOSING * weights * (error - usual), np.nan))
    return np.concatenate(absolute + apart)


def fit(opbench: Path, rows: list[Timed], start: dict[str, float], rounds: int) -> dict[str, float]:
    """Gauss-Newton steps on the logarithms, which keeps every number positive."""

    def moved(by: Vector) -> dict[str, float]:
        return {name: start[name] * float(np.exp(x)) for name, x in zip(start, by, strict=True)}

    def errors_at(by: Vector) -> Vector:
        return penalties(rows, estimates(opbench, rows, moved(by)))

    axes = np.eye(len(start))
    by = np.zeros(len(start))
    for _ in range(rounds):
        here = errors_at(by)
        rises = [errors_at(by + NUDGE * axis) - here for axis in axes]
        slopes = np.nan_to_num(np.array(rises)) / NUDGE
        gradient = slopes @ np.nan_to_num(here) + RELUCTANCE * by
        by -= np.linalg.solve(slopes @ slopes.T + RELUCTANCE * axes, gradient)
    return moved(by)


def describe(opbench: Path, rows: list[Timed], numbers: dict[str, float]) -> str:
    """How far the estimates are out, and what choosing by them loses."""
    estimated = estimates(opbench, rows, numbers)
    error = np.sqrt(np.nanmean(errors(rows, estimated) ** 2))
    losses = []
    for row, guesses in zip(rows, estimated, strict=True):
        times = list(row.times.values())
        losses.append(np.log(times[np.argmin(np.nan_to_num(guesses, nan=np.inf))] / min(times)))
    usual, worst = np.expm1([np.mean(losses), max(losses)])
    return (
        f"root mean square error {np.expm1(error):.1%}; "
        f"the choice is {usual:.1%} slower than the best, and {worst:.0%} at most"
    )


def write_numbers(sources: dict[Path, str], numbers: dict[str, float]) -> None:
    def rewritten(call: re.Match[str]) -> str:
        if call[2] not in numbers:
            return call[0]
        return f"{call[1]}{float(f'{numbers[call[2]]:.3g}'):g}"

    for path, text in sources.items():
        if (new := CALL.sub(rewritten, text)) != text:
            path.write_text(new)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("runs", nargs="+", type=read_times, metavar="CARD=FILE")
    parser.add_argument("--opbench", type=Path, default=ROOT / "build/cortado-opbench")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--leave_out", type=float, default=0.2, help="this share of the layers")
    parser.add_argument("--only", default="", help="fit the numbers whose names match this pattern")
    parser.add_argument("--write", action="store_true", help="put the numbers into the sources")
    flags = parser.parse_args()

    rows = [row for run in flags.runs for row in run]
    inside = [row for row in rows if not row.is_among(flags.leave_out)]
    outside = [row for row in rows if row.is_among(flags.leave_out)]
    if not inside:
        parser.error("no times are left to fit; measure with --candidates, or lower --leave_out")
    sources = {path: path.read_text() for path in sorted((ROOT / "primitives/ops").rglob("*.*"))}
    start = {call[2]: float(call[3]) for text in sources.values() for call in CALL.finditer(text)}
    free = {name: value for name, value in start.items() if re.search(flags.only, name)}
    if not free:
        parser.error(f"no number's name matches --only {flags.only}")
    best = start | fit(flags.opbench, inside, free, flags.rounds)
    for name in free:
        print(f"{name:<32} {start[name]:>9.3g} -> {best[name]:.3g}")
    for title, some in ("in the fit", inside), ("left out", outside):
        if some:
            print(f"{len(some)} problems {title}")
            print("  before:", describe(flags.opbench, some, start))
            print("  after: ", describe(flags.opbench, some, best))
    if flags.write:
        write_numbers(sources, {name: best[name] for name in free})


if __name__ == "__main__":
    main()
