"""Runs clang-tidy over the C++ files of a finished build, on every core.

Usage: tidy.py CACHE_FOLDER [PATH_PREFIX...]

Most of the time goes into headers, so a batch is checked as one unit. Each of its files is then
only parsed, to show that it compiles alone. What was clean with the same content, headers, flags
and checks is passed over.
"""

import functools
import hashlib
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build"
TIDY = ["clang-tidy-19", "--quiet"]
PARSE = ["clang++-19", "-fsyntax-only"]


def output_of(*command: str) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@functools.cache
def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def dependencies() -> dict[Path, list[Path]]:
    """For each source file, every file that the compiler read for it."""
    found = {}
    for record in output_of("ninja", "-C", str(BUILD), "-t", "deps").strip().split("\n\n"):
        paths = [Path(os.path.normpath(BUILD / line.strip())) for line in record.splitlines()[1:]]
        if paths:
            found[paths[0]] = paths
    return found


def sources_of(unit: Path) -> list[Path]:
    """The project's files in a unit of compilation: itself, or those that a batch includes."""
    if unit.parent.name == "batches":
        return [(unit.parent / name).resolve() for name in unit.read_text().split('"')[1::2]]
    return [unit] if unit.is_relative_to(ROOT) and not unit.is_relative_to(BUILD) else []


def clang_flags(flags: list[str], sources: list[Path]) -> list[str]:
    # Compiler warnings are the build's business, and the flags are g++'s.
    flags = [*flags, "-w"]
    if any("<omp.h>" in source.read_text() for source in sources):
        # Clang borrows g++'s header, less an attribute that it does not know.
        headers = output_of("g++", "-print-file-name=include").strip()
        flags += [f"-idirafter{headers}", "-D__malloc__(...)="]
    return flags


def check(command: list[str], stamp: Path | None) -> bool:
    done = subprocess.run(command, cwd=BUILD, capture_output=True, text=True)
    if done.returncode != 0:
        print(done.stdout or done.stderr, flush=True)
    elif stamp:
        stamp.touch()
    return done.returncode == 0


def main() -> int:
    cache, prefixes = Path(sys.argv[1]), tuple(sys.argv[2:]) or ("",)
    cache.mkdir(parents=True, exist_ok=True)
    settings = [*TIDY, output_of(TIDY[0], "--version"), digest(ROOT / ".clang-tidy")]
    reads = dependencies()

    files, stale = 0, []
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        unit = Path(entry["file"])
        flags = shlex.split(entry["command"].partition(" -o ")[0])[1:]
        inputs = [*settings, " ".join(flags).replace(str(ROOT), "")]
        inputs += sorted({digest(path) for path in reads.get(unit, [])})
        sources = sources_of(unit) if unit.suffix == ".cpp" else []
        names = [str(source.relative_to(ROOT)) for source in sources]
        if not any(name.startswith(prefixes) for name in names):
            continue
        files += len(sources)
        flags = clang_flags(flags, sources)
        commands = {" ".join(names): [*TIDY, str(unit), "--", *flags]}
        if len(sources) > 1:
            for name in names:
                commands[f"{name} alone"] = [*PARSE, str(ROOT / name), *flags]
        for name, command in commands.items():
            stamp = cache / hashlib.sha256("\n".join([name, *inputs]).encode()).hexdigest()
            if not stamp.exists():
                stale.append((command, stamp if unit in reads else None))

    stale.sort(key=lambda job: job[0][0] != TIDY[0])  # the long ones first
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        faulty = list(pool.map(lambda job: check(*job), stale)).count(False)
    print(f"clang-tidy: {files} files, {len(stale)} checks anew, {faulty} with findings")
    return 1 if faulty or not files else 0


if __name__ == "__main__":
    sys.exit(main())
