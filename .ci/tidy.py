"""Runs clang-tidy over the C++ files of a finished build, on every core.

Usage: tidy.py CACHE_FOLDER [PATH_PREFIX...]

A file is passed over if it was clean with the same content, headers, flags and checks.
"""

import functools
import hashlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build"
# Compiler warnings are the build's business, and the flags are g++'s.
TIDY = ["clang-tidy-19", "--quiet", "--extra-arg=-w"]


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


def check(source: Path, stamp: Path | None) -> bool:
    command = [*TIDY, "-p", str(BUILD), str(source)]
    if "<omp.h>" in source.read_text():
        # Clang borrows g++'s header, less an attribute that it does not know.
        headers = output_of("g++", "-print-file-name=include").strip()
        command += [f"--extra-arg=-idirafter{headers}", "--extra-arg=-D__malloc__(...)="]
    done = subprocess.run(command, capture_output=True, text=True)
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

    stamps: dict[Path, Path | None] = {}
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        source = Path(entry["file"])
        ours = source.suffix == ".cpp" and not source.is_relative_to(BUILD)
        if not ours or not source.is_relative_to(ROOT):
            continue
        if not str(source.relative_to(ROOT)).startswith(prefixes):
            continue
        inputs = [*settings, entry["command"].replace(str(ROOT), "")]
        inputs += sorted({digest(path) for path in reads.get(source, [])})
        key = hashlib.sha256("\n".join(inputs).encode()).hexdigest()
        stamps[source] = cache / key if source in reads else None

    stale = {source: stamp for source, stamp in stamps.items() if not (stamp and stamp.exists())}
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        faulty = list(pool.map(check, stale.keys(), stale.values())).count(False)
    print(f"clang-tidy: {len(stamps)} files, {len(stale)} checked anew, {faulty} with findings")
    return 1 if faulty or not stamps else 0


if __name__ == "__main__":
    sys.exit(main())
