"""Times PyTorch's training step on a resident random batch, and prints the result as JSON.

Usage: pytorch_step.py MODEL BATCH bf16|fp16|tf32|fp32 eager|graph|compile cuda|cpu

The step is what `cortado bench` runs: forward, backward, and SGD with momentum and decay.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torchvision
from torch import nn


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


def make_step(
    model: str,
    batch: int,
    precision: str,
    mode: str,
    device: str,
    prepare: Callable[[Any], Any] = lambda net: net,
) -> Callable[[], None]:
    small = model == "resnet20"
    size, classes = (32, 10) if small else (224, 1000)
    net = resnet20() if small else torchvision.models.get_model(model)
    net = prepare(net.to(device, memory_format=torch.channels_last))
    half = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision)
    images = torch.randn(batch, 3, size, size, device=device, dtype=half)
    images = images.contiguous(memory_format=torch.channels_last)
    labels = torch.randint(classes, (batch,), device=device)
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
