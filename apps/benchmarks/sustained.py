"""Trains ResNet-50 for minutes from an LMDB, and watches its rate and its memory.

make   writes Fashion-MNIST's images, enlarged to raw 256x256 records, into FOLDER (6 GB)
train  trains on them at batch 256 in bf16, and then tests
"""

import argparse
import gzip
import re
import subprocess
import time
from pathlib import Path

from PIL import Image
from reproduce import ROOT, Failed, run

FASHION = Path("/usr/share/datasets/fashion-mnist")
RECORDS = {"train": 30000, "t10k": 2000}
BATCH, DISPLAY, SIDE = 256, 100, 28


def make(cortado: Path, folder: Path) -> None:
    for name, count in RECORDS.items():
        pixels = gzip.decompress((FASHION / f"{name}-images-idx3-ubyte.gz").read_bytes())[16:]
        labels = gzip.decompress((FASHION / f"{name}-labels-idx1-ubyte.gz").read_bytes())[8:]
        (folder / name).mkdir(parents=True)
        for i in range(count):
            image = Image.frombytes("L", (SIDE, SIDE), pixels[i * SIDE**2 : (i + 1) * SIDE**2])
            image.save(folder / name / f"{i}.png")
        listing = folder / f"{name}.txt"
        listing.write_text("".join(f"{i}.png {labels[i]}\n" for i in range(count)))
        resize = ("-resize_height", 256, "-resize_width", 256)
        run(
            cortado,
            "convert_imageset",
            *resize,
            f"{folder / name}/",
            listing,
            folder / f"{name}_db",
        )


def memory(process: int) -> str:
    """The host figure leaves out the database's pages, which belong to the file cache."""
    host = re.findall(r"RssAnon:\s+(\d+)", Path(f"/proc/{process}/status").read_text())
    device = run("nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader")
    return f"{int(host[0]) // 1024 if host else '?'} MiB on the host, {device.strip()} on the GPU"


def train(cortado: Path, folder: Path, iterations: int) -> None:
    settings = {
        "train_data": folder / "train_db",
        "test_data": folder / "t10k_db",
        "min_area": 0,
        "max_iter": iterations,
        "warmup_iter": iterations // 20,
        "display": DISPLAY,
        "test_interval": iterations,
        "test_iter": RECORDS["t10k"] // 50,
        "snapshot_prefix": folder / "resnet50",
    }
    command = [str(cortado), "train", "-gpu=0", "-precision=bf16", f"-batch={BATCH}"]
    command += [f"-solver={ROOT}/models/resnet50/solver.prototxt"]
    command += [f"-set={name}={value}" for name, value in settings.items()]
    log, start = folder / "log", time.monotonic()
    with open(log, "w") as output, subprocess.Popen(command, stderr=output) as process:
        while True:
            try:
                process.wait(timeout=30)
                break
            except subprocess.TimeoutExpired:
                print(f"{time.monotonic() - start:3.0f} s: {memory(process.pid)}", flush=True)
    if process.returncode != 0:
        raise Failed(log.read_text().splitlines()[-1])
    seconds = [float(text) for text in re.findall(r"iter/s, (\S+)s/", log.read_text())[2:]]
    rates = [DISPLAY * BATCH / window for window in seconds]
    print(f"{len(seconds) * DISPLAY * BATCH / sum(seconds):.0f} images/s over {sum(seconds):.0f} s")
    print(f"Windows of {DISPLAY} steps ran at {min(rates):.0f} to {max(rates):.0f}")
    print(*re.findall(r"Test net output #\d+: (.*)", log.read_text()), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("actions", nargs="+", choices=["make", "train"])
    parser.add_argument("--iterations", type=int, default=15600)
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    arguments = parser.parse_args()
    cortado, folder = arguments.build / "cortado", arguments.folder.resolve()
    if "make" in arguments.actions:
        make(cortado, folder)
    if "train" in arguments.actions:
        train(cortado, folder, arguments.iterations)


if __name__ == "__main__":
    main()
