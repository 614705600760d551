"""Trains a small net to a good accuracy in very few steps, on CIFAR-10 or Fashion-MNIST.

The method is Keller Jordan's airbench: a stem that whitens patches, filters that start as the
identity, Muon, flips that alternate from epoch to epoch, and a test on six views of each image.

    python airbench.py /usr/share/datasets/fashion-mnist
    python airbench.py cifar-10-batches-bin
"""

import argparse
import time
from pathlib import Path
from typing import Any

import cortado
import numpy as np
from numpy.typing import NDArray

BIAS_RATE, HEAD_RATE, MUON_RATE = 0.053, 0.67, 0.24
SCORE_DIVISOR, WHITENED_IMAGES = 256, 1000


def source(folder: Path, training: bool) -> dict[str, Any]:
    if (folder / "test_batch.bin").exists():
        return {
            "backend": "CIFAR10",
            "source": folder if training else folder / "test_batch.bin",
            "mean_value": [125.3, 123.0, 113.9],
            "std_value": [63.0, 62.1, 66.7],
        }
    part = "train" if training else "t10k"
    return {
        "backend": "IDX",
        "source": folder / f"{part}-images-idx3-ubyte",
        "label_source": folder / f"{part}-labels-idx1-ubyte",
        "mean_value": 72.9,
        "std_value": 90,
    }


def build(folder: Path, batch: int, widths: list[int]) -> cortado.NetSpec:
    n = cortado.NetSpec("airbench")
    x, label = n.data(
        name="data", phase="TRAIN", batch_size=batch, shuffle=True,
        pad=2, border="REFLECT", alternate_mirror=True, **source(folder, True),
    )  # fmt: skip
    n.data(name="data", phase="TEST", batch_size=max(batch // 4, 1), **source(folder, False))

    def conv(x: cortado.Top, name: str, width: int) -> Any:
        bound = (9 * x.shape[1]) ** -0.5
        filler = {"type": "uniform", "min": -bound, "max": bound}
        return n.convolution(
            x,
            name=name,
            num_output=width,
            kernel_size=3,
            pad=1,
            bias_term=False,
            weight_filler=filler,
        )

    def norm_and_gelu(x: cortado.Top) -> Any:
        unscaled = [{"lr_mult": 0}, {}]
        x = n.batch_norm(x, eps=1e-12, moving_average_fraction=0.6)
        return n.gelu(n.scale(x, bias_term=True, param=unscaled))

    def pool(x: cortado.Top, side: int) -> Any:
        return n.pooling(x, pool="MAX", kernel_size=side, stride=side, round_mode="FLOOR")

    x = n.views(x, shift=1)
    x = n.gelu(n.convolution(x, name="stem", num_output=8 * x.shape[1], kernel_size=2))
    for group, width in enumerate(widths):
        x = norm_and_gelu(pool(conv(x, f"body.{group}.0", width), 2))
        x = norm_and_gelu(conv(x, f"body.{group}.1", width))
    scores = n.inner_product(
        pool(x, 3), name="head", num_output=10, bias_term=False, weight_filler="gaussian"
    )
    scores = n.merge_views(scores / SCORE_DIVISOR, shift=1)
    n.softmax_with_loss(scores, label, name="loss", label_smoothing=0.2, normalization="NONE")
    n.accuracy(scores, label, name="accuracy", phase="TEST")
    return n


def first_images(folder: Path) -> NDArray[np.float32]:
    n = cortado.NetSpec()
    n.data(name="data", batch_size=WHITENED_IMAGES, **source(folder, True))
    return n.net(device="cpu").forward()["data"]


def whiten(net: cortado.Net, images: NDArray[np.float32]) -> None:
    """The stem gets the patches' principal directions, each with both signs."""
    windows = np.lib.stride_tricks.sliding_window_view(images, (2, 2), axis=(2, 3))
    moments = []
    for few in np.split(windows, WHITENED_IMAGES // 10):  # which fit in the CPU's cache
        patches = few.transpose(1, 4, 5, 0, 2, 3).reshape(4 * images.shape[1], -1)
        moments.append(patches @ patches.T / patches.shape[1])
    values, vectors = np.linalg.eigh(np.mean(moments, axis=0))
    filters = (vectors / np.sqrt(values + 5e-4)).T.reshape(-1, images.shape[1], 2, 2)
    net.params["stem"][0].data[...] = np.concatenate([filters, -filters])


def start_as_identities(net: cortado.Net) -> None:
    for name, (weights, *_) in net.params.items():
        if name.startswith("body"):
            passed = range(min(weights.shape[:2]))
            weights.data[passed] = 0
            weights.data[passed, passed, 1, 1] = 1


def prepare(options: argparse.Namespace, seed: int) -> cortado.Solver:
    head_mult = HEAD_RATE / BIAS_RATE
    solver = build(options.data, options.batch, options.widths).solver(
        type="Muon",
        muon={"layer": "body", "others": "Nesterov", "momentum": 0.6, "steps": 3,
              "scaling": "none", "normalize_weights": True},
        base_lr=BIAS_RATE,
        momentum=0.85,
        weight_decay=0.004 / BIAS_RATE,
        param_group=[
            {"layer": "body", "lr_mult": MUON_RATE / BIAS_RATE, "decay_mult": 0},
            {"layer": "head", "lr_mult": head_mult, "decay_mult": 1 / head_mult},
            {"layer": "stem", "only": "matrices", "lr_mult": 0},
            {"layer": "stem", "epochs": 3},
        ],
        lr_policy="poly",
        power=1,
        epochs=options.epochs,
        test_epochs=options.epochs + 1,
        test_initialization=False,
        snapshot_after_train=False,
        random_seed=seed,
        precision="auto",
        keep=(),
    )  # fmt: skip
    start_as_identities(solver.net)
    solver.step(0)  # compiles the step and the test
    return solver


def train(solver: cortado.Solver, images: NDArray[np.float32]) -> str:
    start = time.perf_counter()
    whiten(solver.net, images)
    solver.solve()
    accuracy = solver.test()["accuracy"]
    return f"{accuracy:.2%} after {solver.iter} steps, in {time.perf_counter() - start:.2f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder of either data set")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--batch", type=int, default=2000)
    parser.add_argument("--widths", type=int, nargs=3, default=[64, 256, 256])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="a run for each")
    options = parser.parse_args()
    images = first_images(options.data)
    for seed in options.seeds:
        print(train(prepare(options, seed), images), flush=True)


if __name__ == "__main__":
    main()
