"""Times PyTorch's training step on a resident random batch, and prints the result as JSON.

Usage: pytorch_step.py MODEL BATCH bf16|fp16|tf32|fp32 eager|graph|compile cuda|cpu

The step is what `cortado bench` runs: forward, backward, and SGD with momentum and decay.
MODEL is resnet20, unet, vit_small (which needs timm), or one of torchvision's classifiers.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torchvision
from torch import Tensor, nn


def resnet20() -> Any:
    """As in models/resnet20, with 1x1 convolutions on the strided shortcuts."""
    width = 16
    layers = [nn.Conv2d(3, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU(True)]
    for outputs in (16, 16, 16, 32, 32, 32, 64, 64, 64):
        stride, shortcut = outputs // width, None
        if stride > 1:
            projection = nn.Conv2d(width, outputs, 1, stride, bias=False)
            shortcut = nn.Sequential(projection, nn.BatchNorm2d(outputs))
        layers.append(torchvision.models.resnet.BasicBlock(width, outputs, stride, shortcut))
        width = outputs
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))


class UNet(nn.Module):  # type: ignore[misc, unused-ignore]
    """As in models/unet."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        widths = (32, 64, 128, 256, 512)
        self.down = nn.ModuleList(self.pair(a, b) for a, b in pairwise((3, *widths)))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, 2) for w in widths[-2::-1])
        self.up = nn.ModuleList(self.pair(2 * w, w) for w in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], classes, 1)

    @staticmethod
    def pair(inputs: int, width: int) -> Any:
        layers = []
        for channels in inputs, width:
            convolution = nn.Conv2d(channels, width, 3, padding=1, bias=False)
            layers += [convolution, nn.BatchNorm2d(width), nn.ReLU(True)]
        return nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Any:
        skips: list[Tensor] = []
        for pair in self.down:
            x = pair(nn.functional.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for grow, pair, skip in zip(self.grow, self.up, skips[-2::-1], strict=True):
            x = pair(torch.cat([skip, grow(x)], 1))
        return self.head(x)


class Twin(NamedTuple):
    """The PyTorch module of a net in models/, and the sizes of its samples."""

    net: Any
    side: int = 224
    classes: int = 1000
    label_shape: tuple[int, ...] = ()


def twin_of(model: str) -> Twin:
    if model == "resnet20":
        return Twin(resnet20(), side=32, classes=10)
    if model == "unet":
        return Twin(UNet(8), side=256, classes=8, label_shape=(256, 256))
    if model == "vit_small":
        import timm

        # Ours takes the mean over the patches, after the last norm.
        pooling: dict[str, Any] = {"class_token": False, "global_pool": "avg", "fc_norm": False}
        return Twin(timm.create_model("vit_small_patch16_224", **pooling))
    net = torchvision.models.get_model(model)
    for module in net.modules():
        if isinstance(module, torchvision.ops.StochasticDepth):
            module.p = 0.0  # ours have none
    return Twin(net)


def make_step(
    model: str,
    batch: int,
    precision: str,
    mode: str,
    device: str,
    prepare: Callable[[Any], Any] = lambda net: net,
) -> Callable[[], None]:
    net, side, classes, label_shape = twin_of(model)
    net = prepare(net.to(device, memory_format=torch.channels_last))
    half = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision)
    images = torch.randn(batch, 3, side, side, device=device, dtype=half)
    images = images.contiguous(memory_format=torch.channels_last)
    labels = torch.randint(classes, (batch, *label_shape), device=device)
    sgd = torch.optim.SGD(net.parameters(), 1e-3, 0.9, weight_decay=1e-4, fused=True)
    forward = torch.compile(net) if mode == "compile" else net

    def step() -> None:
        sgd.zero_grad()
        with torch.autocast(device, half, enabled=half is not None, cache_enabled=False):
            loss = nn.functional.cross_entropy(forward(images), labels)
        loss.backward()
        sgd.step()

    return step


def median_seconds(step: Callable[[], None], wait: Callable[[], None]) -> float:
    def window(length: int) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(length):
            step()
        wait()
        return (time.perf_counter() - start) / length

    length = max(1, round(0.15 / window(3)))
    return statistics.median(window(length) for _ in range(7))


def measure_on_gpu(step: Callable[[], None], mode: str) -> dict[str, float]:
    # The first steps tune and compile. Capturing needs them to have run on a side stream.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            step()
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        step()
    torch.cuda.synchronize()
    peak = torch.cuda.max_memory_allocated()
    if mode != "eager":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        step = graph.replay
    return {"seconds": median_seconds(step, torch.cuda.synchronize), "peak_bytes": peak}


def main() -> None:
    if len(sys.argv) != 6:
        sys.exit(__doc__)
    model, batch, precision, mode, device = sys.argv[1:]
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision != "fp32"
    step = make_step(model, int(batch), precision, mode, device)
    if device == "cuda":
        result = measure_on_gpu(step, mode)
    else:
        step()
        result = {"seconds": median_seconds(step, lambda: None)}
    print(json.dumps({**result, "pytorch": torch.__version__}))


if __name__ == "__main__":
    main()
