"""Measures how fast images reach a GPU, on synthetic data of ImageNet's size.

make    writes JPEGs, and an LMDB of them as raw 256x256 images, into FOLDER
lmdb    trains ResNet-50 from the LMDB, against its rate on a batch that stays on the GPU
jpeg    feeds the JPEGs to a net that does next to nothing, against PyTorch's DataLoader
photos  writes 12-megapixel JPEGs, and feeds them to that net on the CPU, by CPU time
"""

import argparse
import multiprocessing
import os
import re
import resource
import shutil
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from reproduce import ROOT, run

CLASSES, FILES, RECORDS = 8, 2048, 4096
TRAINING_BATCH, LOADER_BATCH = 256, 64
DISPLAY = 25
CORES = len(os.sched_getaffinity(0))


def make_photo(path: Path) -> None:
    """Noise at every scale, which compresses to about the 110 KB of ImageNet's mean file."""
    random = np.random.default_rng(int(path.stem))
    size = (500, 375) if random.random() < 0.75 else (375, 500)
    pixels = np.full((size[1], size[0], 3), 128.0, np.float32)
    for scale, strength, channels in ((64, 50, 3), (16, 25, 3), (4, 25, 1), (1, 14, 1)):
        noise = random.integers(0, 256, (size[1] // scale, size[0] // scale, channels), np.uint8)
        layer = Image.fromarray(noise.squeeze()).resize(size, Image.Resampling.BILINEAR)
        pixels += (np.atleast_3d(np.asarray(layer, np.float32)) - 128) * (strength / 74)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, quality=92)


def make(cortado: Path, folder: Path) -> None:
    files = [folder / "jpeg" / str(i % CLASSES) / f"{i}.jpg" for i in range(FILES)]
    with multiprocessing.Pool(CORES) as pool:
        pool.map(make_photo, files)
    listing = folder / "list"
    listing.write_text("".join(f"{files[i % FILES]} {i % CLASSES}\n" for i in range(RECORDS)))
    resize = ("-resize_height", 256, "-resize_width", 256)
    run(cortado, "convert_imageset", *resize, "/", listing, folder / "lmdb")
    mean = sum(file.stat().st_size for file in files) / FILES
    print(f"{FILES} JPEGs of {mean / 1000:.0f} KB on average, and {RECORDS} raw records")


def log_of(cortado: Path, folder: Path, command: str, *flags: object) -> str:
    run(cortado, command, "-gpu", 0, "-precision", "bf16", "-log_dir", folder, *flags)
    return (folder / "cortado.INFO").read_text()


def training_rate(cortado: Path, folder: Path, net: Path, batch: int, *settings: str) -> float:
    """Images a second, after one window of iterations to warm up."""
    windows = 3 * TRAINING_BATCH // batch
    solver = folder / "solver"
    solver.write_text(
        f'net: "{net}" base_lr: 0.001 lr_policy: "fixed" momentum: 0.9 weight_decay: 0.0001 '
        f"display: {DISPLAY} max_iter: {(windows + 1) * DISPLAY + 1} snapshot_after_train: false "
        f'snapshot_prefix: "{folder}/snapshot"'
    )
    flags = [f"-set={setting}" for setting in (f"batch={batch}", *settings)]
    log = log_of(cortado, folder, "train", "-solver", solver, *flags)
    seconds = [float(text) for text in re.findall(r"iter/s, (\S+)s/", log)[2:]]
    return windows * DISPLAY * batch / sum(seconds)


def lmdb(cortado: Path, folder: Path) -> None:
    net, data = ROOT / "models/resnet50/net.prototxt", f"train_data={folder / 'lmdb'}"
    log = log_of(cortado, folder, "time", "-model", net, "-batch", TRAINING_BATCH, f"-set={data}")
    resident = float(re.findall(r"Throughput: (\S+)", log)[0])
    print(f"ResNet-50 on a resident batch: {resident:.0f} images/s", flush=True)
    for name, settings in (("from the LMDB", []), ("with a snapshot as well", ["snapshot=60"])):
        rate = training_rate(cortado, folder, net, TRAINING_BATCH, data, *settings)
        print(f"{name}: {rate:.0f} images/s, {rate / resident:.1%} of that", flush=True)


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


def jpeg(cortado: Path, folder: Path) -> None:
    net = idle_net(folder)
    ours = training_rate(cortado, folder, net, LOADER_BATCH, f"train_data={folder / 'jpeg'}")
    print(f"Cortado from JPEGs on {CORES} cores: {ours:.0f} images/s", flush=True)
    for name, as_floats in (("normalized floats", True), ("bytes", False)):
        rate = pytorch_rate(folder, as_floats)
        print(f"DataLoader, {name}: {rate:.0f} images/s; Cortado is {ours / rate:.2f}x", flush=True)


def photos(cortado: Path, folder: Path) -> None:
    count, batch, later_epochs = 32, 4, 200
    random = np.random.default_rng(0)
    smooth = Image.fromarray(random.integers(40, 215, (150, 200, 3), np.uint8)).resize((4000, 3000))
    noise = random.integers(-7, 8, (3000, 4000, 1), np.int16)
    folder.mkdir(parents=True, exist_ok=True)
    photo = Image.fromarray((np.asarray(smooth) + noise).clip(0, 255).astype(np.uint8))
    photo.save(folder / "photo.jpg", quality=88)
    for i in range(count):
        (folder / "photos" / str(i % CLASSES)).mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / "photo.jpg", folder / "photos" / str(i % CLASSES) / f"{i}.jpg")
    solver = folder / "solver"
    solver.write_text(
        f'net: "{idle_net(folder)}" base_lr: 0 lr_policy: "fixed" snapshot_after_train: false '
        f'snapshot_prefix: "{folder}/snapshot"'
    )
    os.environ.update(CORTADO_CACHE_DIR=str(folder / "cache"), OMP_NUM_THREADS="1")

    def seconds(epochs: int, *flags: str) -> float:
        shutil.rmtree(folder / "cache" / "photos", ignore_errors=True)
        settings = (f"epochs={epochs}", f"batch={batch}", f"train_data={folder / 'photos'}")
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
    actions = {"make": make, "lmdb": lmdb, "jpeg": jpeg, "photos": photos}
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
