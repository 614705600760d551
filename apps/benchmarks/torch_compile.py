"""Compares torch.compile(backend="cortado") with Inductor, on one card in one run.

A step is an ordinary loop's, under autocast to bf16: forward, cross entropy, backward, and
torch.optim.SGD. Each contender has a process of its own, and empty caches. Inductor's figures are
those of its fastest mode that finishes in time. It fails if a target is missed: the model's
speed-up, no more memory, and a first step within a third of Inductor's.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from typing import Any

import torch
import torchvision
from pytorch_step import median_seconds

SPEEDUPS = {"resnet50": 1.6, "efficientnet_b0": 1.4, "convnext_tiny": 1.4, "vit_small": 1.2}
MODES = ["default", "reduce-overhead", "max-autotune"]
CACHES = ["TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CORTADO_CACHE_DIR"]
Figures = dict[str, float]


def measure(name: str, contender: str, given: argparse.Namespace) -> Figures:
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = contender != "cortado"  # ours chooses by its cost model
    if name == "vit_small":
        import timm

        net = timm.create_model("vit_small_patch16_224", img_size=given.side)
    else:
        net = torchvision.models.get_model(name)
    net = net.to(given.device, memory_format=torch.channels_last)
    images = torch.randn(given.batch, 3, given.side, given.side, device=given.device)
    images = images.contiguous(memory_format=torch.channels_last)
    labels = torch.randint(1000, (given.batch,), device=given.device)
    sgd = torch.optim.SGD(net.parameters(), 1e-3, 0.9, weight_decay=1e-4, fused=True)
    how = {"backend": "cortado"} if contender == "cortado" else {"mode": contender}
    model = torch.compile(net, **how)
    on_gpu = given.device == "cuda"
    wait = torch.cuda.synchronize if on_gpu else lambda: None

    def step() -> Any:
        sgd.zero_grad()
        with torch.autocast(given.device, torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        sgd.step()
        return loss.detach()

    wait()
    start = time.perf_counter()
    figures = {"loss": float(step())}
    wait()
    figures["first"] = time.perf_counter() - start
    # Inductor's CUDA graphs take their memory in the steps that follow.
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    for _ in range(given.warm_up):
        step()
    figures["seconds"] = median_seconds(step, wait)
    figures["bytes"] = torch.cuda.max_memory_allocated() if on_gpu else 0
    return figures


def measure_apart(name: str, contender: str, limit: float) -> Figures | None:
    command = [sys.executable, *sys.argv, "--only", name, contender]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        environment = {**os.environ, **{cache: f"{folder}/{cache}" for cache in CACHES}}
        try:
            done = subprocess.run(
                command, env=environment, stdout=subprocess.PIPE, timeout=limit, check=True
            )
        except subprocess.SubprocessError as error:
            print(f"{name:16} {contender:16} did not finish: {type(error).__name__}", flush=True)
            return None
    figures: Figures = json.loads(done.stdout.splitlines()[-1])
    print(
        f"{name:16} {contender:16} {1e3 * figures['seconds']:9.2f} {figures['bytes'] / 2**20:8.0f} "
        f"{figures['first']:13.1f} {figures['loss']:10.3f}",
        flush=True,
    )
    return figures


def compare(name: str, given: argparse.Namespace) -> bool:
    ours = measure_apart(name, "cortado", given.limit)
    peers = [found for mode in given.modes if (found := measure_apart(name, mode, given.limit))]
    if not ours or not peers:
        return False
    peer = min(peers, key=lambda figures: figures["seconds"])
    speedup, start = peer["seconds"] / ours["seconds"], ours["first"] / peer["first"]
    target = SPEEDUPS.get(name, 1)
    verdicts = {
        f"{speedup:.2f} times the speed (target {target})": speedup >= target,
        f"{start:.2f} of the first step (0.33)": start <= 1 / 3,
    }
    if peer["bytes"] > 0:
        memory = ours["bytes"] / peer["bytes"]
        verdicts[f"{memory:.2f} of the memory (1)"] = memory <= 1
    print(f"{name:16}", "; ".join(x + ("" if met else " MISSED") for x, met in verdicts.items()))
    return all(verdicts.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(SPEEDUPS), help="or torchvision's")
    parser.add_argument("--modes", nargs="+", default=MODES, help="Inductor's")
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--side", type=int, default=224)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--warm-up", type=int, default=10, help="steps")
    parser.add_argument("--limit", type=float, default=900, help="seconds for each contender")
    parser.add_argument("--only", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.only:
        print(json.dumps(measure(given.only[0], given.only[1], given)))
        return 0
    if given.device == "cuda" and not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU; try --device cpu")
    card = torch.cuda.get_device_name() if given.device == "cuda" else "the CPU"
    print(
        f"Batch {given.batch} of {given.side}x{given.side}, on {card}; PyTorch {torch.__version__}"
    )
    print(f"{'':33} {'step, ms':>9} {'MiB':>8} {'first step, s':>13} {'first loss':>10}")
    return int(not all([compare(name, given) for name in given.models]))


if __name__ == "__main__":
    sys.exit(main())
