"""Compares cortado.torch with cuDNN inside torchvision's ResNet-50, on a GPU.

Usage: torch_convolutions.py accuracy|speed [bf16|fp16|tf32|fp32 [BATCH]]

accuracy: each convolution's three passes, on the operands of a real step, against double precision.
    Fails if an error of ours is over twice cuDNN's.
speed: the training step on each, in one process: eager, which a slow host can hold back, and as a
    CUDA graph. cuDNN chooses by timing, and we by cost model. Fails unless ours is faster in both.
"""

import copy
import sys

import cortado.torch
import torch
import torchvision
from pytorch_step import make_step, measure_on_gpu
from torch import Tensor, nn

TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
PASSES = ("fprop", "dgrad", "wgrad")


def operands_of_a_step(batch: int) -> list[tuple[str, nn.Conv2d, Tensor, Tensor]]:
    """Each convolution with its name, its input and its output's gradient."""
    net = torchvision.models.resnet50().to("cuda", memory_format=torch.channels_last)
    seen: list[tuple[str, nn.Conv2d, Tensor, Tensor]] = []
    hooks = [
        module.register_forward_hook(lambda m, x, y, name=name: seen.append((name, m, x[0], y)))
        for name, module in net.named_modules()
        if isinstance(module, nn.Conv2d)
    ]
    images = torch.randn(batch, 3, 224, 224, device="cuda").to(memory_format=torch.channels_last)
    loss = nn.functional.cross_entropy(net(images), torch.randint(1000, (batch,), device="cuda"))
    for hook in hooks:
        hook.remove()
    gradients = torch.autograd.grad(loss, [y for *_, y in seen])
    # Scaled as a loss scale would, to keep them in fp16's range.
    return [
        (name, module, x.detach(), dy / dy.abs().max())
        for (name, module, x, _), dy in zip(seen, gradients, strict=True)
    ]


def passes(module: nn.Module, x: Tensor, dy: Tensor) -> list[Tensor]:
    x = x.clone().requires_grad_()
    y = module(x)
    return [y, *torch.autograd.grad(y, [x, *module.parameters()], dy)]


def compare_accuracy(precision: str, batch: int) -> bool:
    dtype = TYPES.get(precision, torch.float32)
    worst = dict.fromkeys(PASSES, 0.0)
    print(f"{'relative error: ours / cuDNN':<28}" + "".join(f"{name:>22}" for name in PASSES))
    for name, module, x, dy in operands_of_a_step(batch):
        module, x, dy = module.to(dtype), x.to(dtype), dy.to(dtype)
        exact = passes(copy.deepcopy(module).double(), x.double(), dy.double())
        theirs = passes(module, x, dy)
        ours = passes(cortado.torch.convert(module), x, dy)
        line = f"{name:<28}"
        for key, want, *results in zip(PASSES, exact, ours, theirs, strict=True):
            errors = [((got - want).norm() / want.norm()).nan_to_num(1).item() for got in results]
            worst[key] = max(worst[key], errors[0] / errors[1])
            line += f"{errors[0]:12.2e} /{errors[1]:8.2e}"
        print(line)
    print(f"{'worst ratio':<28}" + "".join(f"{ratio:22.3f}" for ratio in worst.values()))
    return max(worst.values()) <= 2


def compare_speed(precision: str, batch: int) -> bool:
    modes, times = ("eager", "graph"), []
    print(f"{'ms':<8}" + "".join(f"{mode:>8}" for mode in modes))
    for name, prepare in (("Cortado", cortado.torch.convert), ("cuDNN", lambda net: net)):
        torch.backends.cudnn.benchmark = name == "cuDNN"
        step = make_step("resnet50", batch, precision, "eager", "cuda", prepare)
        times.append([measure_on_gpu(step, mode)["seconds"] for mode in modes])
        print(f"{name:<8}" + "".join(f"{1e3 * time:8.2f}" for time in times[-1]), flush=True)
    return all(ours < theirs for ours, theirs in zip(*times, strict=True))


def main() -> None:
    comparisons = {"accuracy": (compare_accuracy, 32), "speed": (compare_speed, 256)}
    if not 2 <= len(sys.argv) <= 4 or sys.argv[1] not in comparisons:
        sys.exit(__doc__)
    compare, batch = comparisons[sys.argv[1]]
    precision = sys.argv[2] if len(sys.argv) > 2 else "bf16"
    batch = int(sys.argv[3]) if len(sys.argv) > 3 else batch
    if precision not in (*TYPES, "tf32", "fp32"):
        sys.exit(__doc__)
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU")
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = precision != "fp32"
    print(
        f"ResNet-50, batch {batch}, {precision}, on {torch.cuda.get_device_name()}; "
        f"PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    )
    sys.exit(0 if compare(precision, batch) else 1)


if __name__ == "__main__":
    main()
