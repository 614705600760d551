"""Measures how fast images reach a GPU, on synthetic data.

make    writes JPEGs of ImageNet's size, and 12-megapixel photos, into FOLDER: 2.6 GB
jpeg    trains ResNet-50 from the JPEGs, against its rate on a batch that stays on the GPU
photos  does so from the photos
lmdb    does so from an LMDB of the JPEGs as raw 256x256 images
loader  feeds the JPEGs to a net that does next to nothing, against PyTorch's DataLoader
copies  feeds a few photos to that net on the CPU, by CPU time

To give it fewer cores, run it under `taskset -c 0-3`.
"""

import argparse
import functools
import io
import os
import re
import resource
import shutil
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from reproduce import ROOT, run

RESNET50 = ROOT / "models/resnet50/net.prototxt"
CLASSES, PICTURES, FILES, RECORDS, PHOTOS = 8, 64, 16384, 4096, 256
BATCH, LOADER_BATCH = 256, 64
WINDOW = 16  # iterations
CORES = len(os.sched_getaffinity(0))


def small_jpeg(seed: int) -> bytes:
    """Noise at every scale, which compresses to about the 110 KB of ImageNet's mean file."""
    random = np.random.default_rng(seed)
    size = (500, 375) if random.random() < 0.75 else (375, 500)
    pixels = np.full((size[1], size[0], 3), 128.0, np.float32)
    for scale, strength, channels in ((64, 50, 3), (16, 25, 3), (4, 25, 1), (1, 14, 1)):
        noise = random.integers(0, 256, (size[1] // scale, size[0] // scale, channels), np.uint8)
        layer = Image.fromarray(noise.squeeze()).resize(size, Image.Resampling.BILINEAR)
        pixels += (np.atleast_3d(np.asarray(layer, np.float32)) - 128) * (strength / 74)
    return encoded(pixels, quality=92)


def large_jpeg() -> bytes:
    random = np.random.default_rng(0)
    smooth = Image.fromarray(random.integers(40, 215, (150, 200, 3), np.uint8)).resize((4000, 3000))
    return encoded(np.asarray(smooth) + random.integers(-7, 8, (3000, 4000, 1), np.int16), 88)


def encoded(pixels: NDArray[Any], quality: int) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=quality)
    return file.getvalue()


def write_set(folder: Path, pictures: list[bytes], count: int) -> None:
    """A comment after the start marker makes each file unlike all others."""

    def write_class(label: int) -> None:
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        for i in range(label, count, CLASSES):
            picture, comment = pictures[i % len(pictures)], b"\xff\xfe\0\x0a%08d" % i
            (folder / str(label) / f"{i}.jpg").write_bytes(picture[:2] + comment + picture[2:])

    with ThreadPoolExecutor() as pool:
        list(pool.map(write_class, range(CLASSES)))
    print(f"{folder.name}: {count} files of {np.mean([len(p) for p in pictures]) / 1000:.0f} KB")


def make(cortado: Path, folder: Path) -> None:
    with ThreadPoolExecutor() as pool:
        large = pool.submit(large_jpeg)
        write_set(folder / "jpeg", list(pool.map(small_jpeg, range(PICTURES))), FILES)
        write_set(folder / "photos", [large.result()], PHOTOS)


def log_of(cortado: Path, folder: Path, command: str, *flags: object) -> str:
    run(cortado, command, "-gpu", 0, "-precision", "bf16", "-log_dir", folder, *flags)
    return (folder / "cortado.INFO").read_text()


def rates(cortado: Path, folder: Path, net: Path, windows: int, *flags: str) -> list[float]:
    """Images a second in each window of iterations, by the wall clock."""
    solver = folder / "solver"
    solver.write_text(
        f'net: "{net}" base_lr: 0.001 lr_policy: "fixed" momentum: 0.9 weight_decay: 0.0001 '
        f"display: {WINDOW} max_iter: {windows * WINDOW + 1} snapshot_after_train: false "
        f'snapshot_prefix: "{folder}/snapshot"'
    )
    log = log_of(cortado, folder, "train", "-solver", solver, f"-set=batch={BATCH}", *flags)
    return [WINDOW * BATCH / float(text) for text in re.findall(r"iter/s, (\S+)s/", log)[1:]]


@functools.cache
def resident_rate(cortado: Path, folder: Path) -> float:
    """Over as many steps as a fed run takes: a card is faster until it reaches its power limit."""
    flags = ("-model", RESNET50, "-batch", BATCH, "-iterations", 2 * FILES // BATCH)
    log = log_of(cortado, folder, "time", *flags)
    rate = float(re.findall(r"Throughput: (\S+)", log)[0])
    print(f"ResNet-50 on a resident batch: {rate:.0f} images/s", flush=True)
    return rate


def report(name: str, windows: list[float], resident: float) -> None:
    rate = statistics.harmonic_mean(windows)
    print(
        f"{name}, on {CORES} cores: {rate:.0f} images/s, {rate / resident:.1%} of that "
        f"(windows from {min(windows):.0f} to {max(windows):.0f})",
        flush=True,
    )


def jpeg(cortado: Path, folder: Path) -> None:
    resident, epoch = resident_rate(cortado, folder), FILES // (WINDOW * BATCH)
    found = rates(cortado, folder, RESNET50, 2 * epoch, f"-set=train_data={folder / 'jpeg'}")
    report("From JPEGs, the first epoch", found[1:epoch], resident)
    report("From JPEGs, the second", found[epoch:], resident)


def photos(cortado: Path, folder: Path) -> None:
    resident = resident_rate(cortado, folder)
    found = rates(cortado, folder, RESNET50, 7, f"-set=train_data={folder / 'photos'}")
    report("From photos, later epochs", found[1:], resident)


def lmdb(cortado: Path, folder: Path) -> None:
    files = sorted((folder / "jpeg").glob("*/*.jpg"))[:: FILES // RECORDS]
    listing = folder / "list"
    listing.write_text("".join(f"{file} {file.parent.name}\n" for file in files))
    shutil.rmtree(folder / "lmdb", ignore_errors=True)
    resize = ("-resize_height", 256, "-resize_width", 256)
    run(cortado, "convert_imageset", *resize, "/", listing, folder / "lmdb")
    resident, data = resident_rate(cortado, folder), f"-set=train_data={folder / 'lmdb'}"
    for name, flags in (("From an LMDB", []), ("With a snapshot as well", ["-set=snapshot=60"])):
        report(name, rates(cortado, folder, RESNET50, 6, data, *flags)[1:], resident)


def pytorch_rate(folder: Path, as_floats: bool) -> float:
    import torch
    from torchvision import datasets, transforms

    steps: list[Any] = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
    if as_floats:
        steps += [transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.25] * 3)]
    else:
        steps.append(transforms.PILToTensor())
    images = datasets.ImageFolder(str(folder / "jpeg"), transforms.Compose(steps))
    # Each worker makes whole batches, so they arrive in rounds. The first round is not timed.
    rounds = 4
    sampler = torch.utils.data.RandomSampler(
        images, num_samples=(rounds + 1) * CORES * LOADER_BATCH
    )
    loader = torch.utils.data.DataLoader(
        images, LOADER_BATCH, sampler=sampler, num_workers=CORES, pin_memory=True
    )
    arrivals = []
    for batch, _ in loader:
        batch.cuda(non_blocking=True)
        arrivals.append(time.perf_counter())
    return rounds * CORES * LOADER_BATCH / (arrivals[-1] - arrivals[CORES - 1])


def idle_net(folder: Path) -> Path:
    net = folder / "net"
    net.write_text(f"""import: "{ROOT}/models/common/imagenet.prototxt"
        layer {{ name: "pool" type: "Pooling" bottom: "data" top: "corners"
                 pooling_param {{ pool: MAX kernel_size: 1 stride: 223 }} }}
        layer {{ name: "fc" type: "InnerProduct" bottom: "corners" top: "scores"
                 inner_product_param {{ num_output: {CLASSES}
                                        weight_filler {{ type: "constant" }} }} }}
        layer {{ name: "loss" type: "SoftmaxWithLoss" bottom: "scores" bottom: "label" }}""")
    return net


def loader(cortado: Path, folder: Path) -> None:
    found = rates(cortado, folder, idle_net(folder), 8, f"-set=train_data={folder / 'jpeg'}")
    ours = statistics.harmonic_mean(found[1:])
    print(f"Cortado from JPEGs on {CORES} cores: {ours:.0f} images/s", flush=True)
    for name, as_floats in (("normalized floats", True), ("bytes", False)):
        rate = pytorch_rate(folder, as_floats)
        print(f"DataLoader, {name}: {rate:.0f} images/s; Cortado is {ours / rate:.2f}x", flush=True)


def copies(cortado: Path, folder: Path) -> None:
    count, batch, later_epochs = 32, 4, 200
    write_set(folder / "few", [large_jpeg()], count)
    solver = folder / "solver"
    solver.write_text(
        f'net: "{idle_net(folder)}" base_lr: 0 lr_policy: "fixed" snapshot_after_train: false '
        f'snapshot_prefix: "{folder}/snapshot"'
    )
    os.environ.update(CORTADO_CACHE_DIR=str(folder / "cache"), OMP_NUM_THREADS="1")

    def seconds(epochs: int, *flags: str) -> float:
        shutil.rmtree(folder / "cache" / "photos", ignore_errors=True)
        settings = (f"epochs={epochs}", f"batch={batch}", f"train_data={folder / 'few'}")
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        run(cortado, "train", "-cpu", "-solver", solver, *flags, *(f"-set={s}" for s in settings))
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before

    for area in (0.08, 0.35):
        for place, limit in (("memory", []), ("disk", ["-memory_limit=16M"])):
            flags = (f"-set=min_area={area}", *limit)
            first = seconds(1, *flags)
            later = (seconds(1 + later_epochs, *flags) - first) / later_epochs
            rates = f"{count / first:.0f} images/s at first, then {count / later:.0f}"
            print(f"min_area {area}, copies in {place}: {rates}", flush=True)


def main() -> None:
    actions = {action.__name__: action for action in (make, jpeg, photos, lmdb, loader, copies)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("actions", nargs="+", choices=actions)
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    arguments = parser.parse_args()
    for action in arguments.actions:
        actions[action](arguments.build / "cortado", arguments.folder.resolve())


if __name__ == "__main__":
    main()
