"""Trains ResNet-50 for a million images from JPEGs, and watches its rate and its memory.

make   writes Fashion-MNIST's images, enlarged to 256x256, into FOLDER (300 MB)
train  trains on them at batch 256 in bf16, and then tests
"""

import argparse
import gzip
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from PIL import Image
from reproduce import ROOT, Failed, run

FASHION = Path("/usr/share/datasets/fashion-mnist")
RECORDS = {"train": 30000, "t10k": 2000}
BATCH, DISPLAY, SIDE = 256, 100, 28


def make(folder: Path, name: str) -> None:
    pixels = gzip.decompress((FASHION / f"{name}-images-idx3-ubyte.gz").read_bytes())[16:]
    labels = gzip.decompress((FASHION / f"{name}-labels-idx1-ubyte.gz").read_bytes())[8:]
    for label in set(labels):
        (folder / name / str(label)).mkdir(parents=True, exist_ok=True)

    def write(i: int) -> None:
        image = Image.frombytes("L", (SIDE, SIDE), pixels[i * SIDE**2 : (i + 1) * SIDE**2])
        enlarged = image.resize((256, 256), Image.Resampling.BILINEAR).convert("RGB")
        enlarged.save(folder / name / str(labels[i]) / f"{i}.jpg", quality=92)

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, range(RECORDS[name])))


def memory(process: int) -> str:
    """The host figure leaves out mapped files, such as the program and its libraries."""
    host = re.findall(r"RssAnon:\s+(\d+)", Path(f"/proc/{process}/status").read_text())
    users = run("nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader")
    device = re.findall(rf"^{process}, (.*)", users, re.MULTILINE) or ["?"]
    return f"{int(host[0]) // 1024 if host else '?'} MiB on the host, {device[0]} on the GPU"


def train(cortado: Path, folder: Path, iterations: int) -> None:
    settings = {
        "train_data": folder / "train",
        "test_data": folder / "t10k",
        "min_area": 0.6,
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
                process.wait(timeout=10)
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
    parser.add_argument("--iterations", type=int, default=4000)
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    arguments = parser.parse_args()
    cortado, folder = arguments.build / "cortado", arguments.folder.resolve()
    if "make" in arguments.actions:
        for name in RECORDS:
            make(folder, name)
    if "train" in arguments.actions:
        train(cortado, folder, arguments.iterations)


if __name__ == "__main__":
    main()
