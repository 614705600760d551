"""The recipe of apps/examples/airbench.py in PyTorch, under torch.compile and a CUDA graph.

It takes the same arguments, prints the same lines and times the same work: whitening, augmentation,
training and the test. A first run, which compiles, is not timed.
"""

import argparse
import gzip
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

RATES = (0.053, 0.053, 0.67, 0.24)  # the stem's bias, the other biases, the head, and Muon
SCORE_DIVISOR, WHITENED_IMAGES, PAD = 256, 1000, 2
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HALF = torch.bfloat16


def read_set(folder: Path, training: bool) -> tuple[Tensor, Tensor]:
    """Normalized images, and their labels."""
    if (folder / "test_batch.bin").exists():
        files = sorted(folder.glob("data_batch_*.bin" if training else "test_batch.bin"))
        rows = np.concatenate([np.fromfile(file, np.uint8) for file in files]).reshape(-1, 3073)
        pixels, labels = rows[:, 1:].reshape(-1, 3, 32, 32), rows[:, 0]
        mean, deviation = [125.3, 123.0, 113.9], [63.0, 62.1, 66.7]
    else:

        def idx(name: str, header: int) -> Any:
            file = folder / f"{'train' if training else 't10k'}-{name}-ubyte.gz"
            return np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8, offset=header)

        pixels, labels = idx("images-idx3", 16).reshape(-1, 1, 28, 28), idx("labels-idx1", 8)
        mean, deviation = [72.9], [90.0]
    images = torch.tensor(pixels, device=DEVICE).float()
    images -= torch.tensor(mean, device=DEVICE).view(-1, 1, 1)
    images /= torch.tensor(deviation, device=DEVICE).view(-1, 1, 1)
    return images.to(HALF), torch.tensor(labels, device=DEVICE).long()


class Net(nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self, channels: int, widths: list[int]) -> None:
        super().__init__()
        self.stem = nn.Conv2d(channels, 8 * channels, 2)
        self.stem.weight.requires_grad = False
        layers: list[nn.Module] = []
        for before, width in zip([8 * channels, *widths], widths, strict=False):
            for inputs, pool in ((before, [nn.MaxPool2d(2)]), (width, [])):
                norm = nn.BatchNorm2d(width, eps=1e-12, momentum=0.4)
                norm.weight.requires_grad = False
                conv = nn.Conv2d(inputs, width, 3, padding=1, bias=False)
                layers += [conv, *pool, norm, nn.GELU()]
        self.body = nn.Sequential(*layers, nn.MaxPool2d(3), nn.Flatten())
        self.head = nn.Linear(widths[-1], 10, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(DEVICE, HALF):
            x = functional.gelu(self.stem(x.contiguous(memory_format=torch.channels_last)))
            scores: Tensor = self.head(self.body(x))
        return scores.float() / SCORE_DIVISOR

    def reset(self) -> None:
        for layer in self.body:
            if isinstance(layer, nn.Conv2d | nn.BatchNorm2d):
                layer.reset_parameters()
        nn.init.normal_(self.head.weight)
        nn.init.zeros_(self.stem.get_parameter("bias"))
        for weights in self.filters():
            passed = torch.arange(min(weights.shape[:2]), device=DEVICE)
            weights.data[passed] = 0
            weights.data[passed, passed, 1, 1] = 1

    def filters(self) -> list[Tensor]:
        return [p for p in self.body.parameters() if p.ndim == 4]


def whiten(net: Net, images: Tensor) -> None:
    windows = images.float().unfold(2, 2, 1).unfold(3, 2, 1)
    patches = windows.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(0, 2)
    values, vectors = torch.linalg.eigh(patches.T @ patches / len(patches))
    filters = (vectors / (values + 5e-4).sqrt()).T.reshape(-1, images.shape[1], 2, 2)
    net.stem.weight.copy_(torch.cat([filters, -filters]))


def loss_of(net: Net, images: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(net(images), labels, label_smoothing=0.2, reduction="sum")


def muon(filters: list[Tensor], slopes: list[Tensor], momenta: list[Tensor], rate: Tensor) -> None:
    for weights, slope, momentum in zip(filters, slopes, momenta, strict=True):
        momentum.mul_(0.6).add_(slope)
        x = (slope + 0.6 * momentum).flatten(1)
        x = (x / x.norm()).to(HALF)
        for _ in range(3):
            gram = x @ x.T
            x = 3.4445 * x + (2.0315 * gram @ gram - 4.7750 * gram) @ x
        weights.mul_(len(weights) ** 0.5 / weights.norm()).sub_(rate * x.view(weights.shape))


def augmented(padded: Tensor, order: Tensor, mirrored: Tensor, shifts: Tensor) -> Tensor:
    """The epoch's images, channels last."""
    places = torch.arange(padded.shape[2] - 2 * PAD, device=DEVICE)
    rows = shifts[0, :, None] + places
    columns = shifts[1, :, None] + torch.where(mirrored[order, None], places.flip(0), places)
    pixels = padded.permute(0, 2, 3, 1)[order[:, None, None], rows[:, :, None], columns[:, None]]
    return pixels.permute(0, 3, 1, 2)


def predicted(net: Net, images: Tensor) -> Tensor:
    padded = functional.pad(images, (1, 1, 1, 1), "reflect")
    views = torch.cat([images, padded[..., :-2, :-2], padded[..., 2:, 2:]])
    scores = net(torch.cat([views, views.flip(3)])).unflatten(0, (2, 3, -1)).sum(0)
    best: Tensor = (2 * scores[0] + scores[1] + scores[2]).argmax(1)
    return best


def compiled(function: Callable[..., Any]) -> Any:
    return torch.compile(function, dynamic=False, disable=DEVICE == "cpu")


def captured(step: Callable[[], None]) -> Callable[[], None]:
    """Without a graph, the host cannot launch this step as fast as the GPU runs it."""
    if DEVICE == "cpu":
        step()
        return step
    with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call, unused-ignore]
        torch.cuda.synchronize()
        for _ in range(3):
            step()
        torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    replay: Callable[[], None] = graph.replay
    return replay


class Trainer:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.training, self.test = read_set(options.data, True), read_set(options.data, False)
        self.net = Net(self.training[0].shape[1], options.widths)
        self.net.to(DEVICE, memory_format=torch.channels_last)  # type: ignore[call-overload, unused-ignore]
        self.loss_of, self.muon = compiled(loss_of), compiled(muon)
        self.augmented, self.predicted = compiled(augmented), compiled(predicted)

        # What a step reads and keeps lies at fixed addresses, so that a CUDA graph can replay it.
        net, (images, labels) = self.net, self.training
        self.x = images[: options.batch].clone(memory_format=torch.channels_last)
        self.y = labels[: options.batch].clone()
        self.rates = torch.zeros(len(RATES), device=DEVICE)
        self.momenta = [torch.zeros_like(weights) for weights in net.filters()]
        biases = [p for p in net.body.parameters() if p.ndim == 1 and p.requires_grad]
        groups = zip(([net.stem.bias], biases, [net.head.weight]), self.rates, RATES, strict=False)
        self.sgd = torch.optim.SGD(
            [{"params": some, "lr": now, "weight_decay": 0.004 / top} for some, now, top in groups],
            momentum=0.85, nesterov=True, fused=True,
        )  # fmt: skip
        self.replay = captured(self.step)

    def step(self) -> None:
        self.net.zero_grad()
        self.loss_of(self.net, self.x, self.y).backward()
        self.sgd.step()
        filters = self.net.filters()
        with torch.no_grad():
            self.muon(filters, [p.grad for p in filters], self.momenta, self.rates[-1].clone())

    def train(self, steps: int) -> None:
        batch, (images, labels) = self.options.batch, self.training
        for momentum in [*self.momenta, *(s["momentum_buffer"] for s in self.sgd.state.values())]:
            momentum.zero_()
        epoch_steps = len(images) // batch
        rates = torch.outer(1 - torch.arange(steps) / steps, torch.tensor(RATES)).to(DEVICE)
        rates[3 * epoch_steps :, 0] = 0
        padded = functional.pad(images, (PAD,) * 4, "reflect")
        mirrored = torch.rand(len(images), device=DEVICE) < 0.5
        self.net.train()
        for step in range(steps):
            place = step % epoch_steps
            if place == 0:
                order, mirrored = torch.randperm(len(images), device=DEVICE), ~mirrored
                shifts = torch.randint(2 * PAD + 1, (2, len(images)), device=DEVICE)
                x, y = self.augmented(padded, order, mirrored, shifts), labels[order]
            part = slice(place * batch, (place + 1) * batch)
            self.x.copy_(x[part])
            self.y.copy_(y[part])
            self.rates.copy_(rates[step])
            self.replay()

    def run(self, seed: int, epochs: float) -> str:
        torch.manual_seed(seed)
        self.net.reset()
        steps = math.ceil(epochs * len(self.training[0]) / self.options.batch)
        self.net.head.weight.sum().item()  # waits for the device

        start = time.perf_counter()
        with torch.no_grad():
            whiten(self.net, self.training[0][:WHITENED_IMAGES])
        self.train(steps)
        self.net.eval()
        with torch.no_grad():
            parts = torch.split(self.test[0], max(self.options.batch // 4, 1))
            classes = torch.cat([self.predicted(self.net, part) for part in parts])
        accuracy = (classes == self.test[1]).float().mean().item()
        return f"{accuracy:.2%} after {steps} steps, in {time.perf_counter() - start:.2f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder of either data set")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--batch", type=int, default=2000)
    parser.add_argument("--widths", type=int, nargs=3, default=[64, 256, 256])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="a run for each")
    options = parser.parse_args()

    torch.backends.cudnn.benchmark = True
    trainer = Trainer(options)
    trainer.run(0, epochs=1.1)
    for seed in options.seeds:
        print(trainer.run(seed, options.epochs), flush=True)


if __name__ == "__main__":
    main()
