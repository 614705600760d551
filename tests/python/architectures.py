"""Holds torch.compile(backend="cortado") to eager PyTorch on torchvision's and timm's models.

Usage: architectures.py [--device cuda] [--bf16] [MODEL...]

Each model takes a training step and then predicts, in eager mode, compiled, and in float64 as the
reference. A deep net at a small batch magnifies rounding, so ours may be as far from the reference
as a few times eager's own distance. With --bf16, the first two run under autocast.
"""

import argparse
import contextlib
import copy
import io
import sys

import cortado.torch
import timm
import torch
import torchvision

TORCHVISION = """resnet18 resnet50 resnext50_32x4d vgg11_bn densenet121 squeezenet1_1 mobilenet_v2
    mobilenet_v3_small shufflenet_v2_x0_5 efficientnet_b0 regnet_y_400mf googlenet convnext_tiny
    swin_t vit_b_32 lraspp_mobilenet_v3_large""".split()
TIMM = """resnet26d tf_efficientnet_b0 convnext_atto vit_small_patch16_224 mixer_s32_224
    poolformer_s12 nf_regnet_b0 mobilevit_xxs""".split()
MODELS = TORCHVISION + ["timm/" + name for name in TIMM]
SIDE, BATCH = 64, 4
FLOOR, FACTOR = 2e-5, 4


def make_model(name):
    if name.startswith("timm/"):
        sized = {"img_size": SIDE} if name.startswith(("timm/vit", "timm/mixer")) else {}
        model = timm.create_model(name[5:], num_classes=10, drop_path_rate=0.1, **sized)
    else:
        settings = {
            "googlenet": {"init_weights": False, "aux_logits": False},
            "vit_b_32": {"image_size": SIDE},
            "lraspp_mobilenet_v3_large": {"weights_backbone": None},
        }
        model = torchvision.models.get_model(name, num_classes=10, **settings.get(name, {}))
    # Scales and heads that start at or near 0 would hide all that lies behind them.
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.abs().max() < 1e-3:
                parameter.normal_(std=0.1)
    return model


@contextlib.contextmanager
def masks_drawn_in(dtype):
    """So that float64 drops the same values."""
    bernoulli, dropout = torch.Tensor.bernoulli_, torch.nn.functional.dropout
    torch.Tensor.bernoulli_ = lambda x, p: x.copy_(bernoulli(torch.empty_like(x, dtype=dtype), p))
    torch.nn.functional.dropout = lambda x, *args, **kwargs: (
        x * dropout(torch.ones_like(x, dtype=dtype), *args, **kwargs)
    )
    try:
        yield
    finally:
        torch.Tensor.bernoulli_, torch.nn.functional.dropout = bernoulli, dropout


def results(model, run, x, bf16):
    def forward():
        with torch.autocast(x.device.type, torch.bfloat16, enabled=bf16):
            y = run(x)
        return y["out"] if isinstance(y, dict) else y

    torch.manual_seed(1)
    model.train()
    y = forward()
    (y * torch.arange(y.numel(), device=x.device).cos().view(y.shape)).sum().backward()
    model.eval()
    with torch.no_grad():
        predicted = forward()
    statistics = [each for each in model.buffers() if each.is_floating_point()] or [x.new_ones(1)]
    groups = [y], [each.grad for each in model.parameters()], statistics, [predicted]
    return [torch.cat([each.detach().double().flatten() for each in group]) for group in groups]


def check(name, device, bf16):
    torch.compiler.reset()
    torch.manual_seed(0)
    model, x = make_model(name).to(device), torch.randn(BATCH, 3, SIDE, SIDE, device=device)
    own = copy.deepcopy(model).double()
    with masks_drawn_in(torch.bfloat16 if bf16 else torch.float32):
        exact = results(own, own, x.double(), False)
    own = copy.deepcopy(model)
    eager = results(own, own, x, bf16)
    with contextlib.redirect_stdout(io.StringIO()), torch.autocast(device, torch.bfloat16, bf16):
        found = cortado.torch.explain(model, x)
    ours = results(model, torch.compile(model, backend="cortado"), x, bf16)

    line, passed = f"{name:28}", found.regions > 0
    for want, theirs, got in zip(exact, eager, ours, strict=True):
        errors = [((each - want).norm() / want.norm()).item() for each in (got, theirs)]
        passed &= errors[0] <= max(FLOOR, FACTOR * errors[1])
        line += f" {errors[0]:8.1e}/{errors[1]:7.1e}"
    line += f" {found.regions:7} {found.our_operations:5}/{found.operations:<4} {found.share:9.1%}"
    print(line + ("" if passed else "  FAILED"), flush=True)
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--bf16", action="store_true")
    given = parser.parse_args()
    torch.backends.cudnn.allow_tf32 = False
    errors = "".join(f"{x:>17}" for x in ("outputs", "gradients", "statistics", "prediction"))
    print(f"{'error: ours/eager':28}{errors} regions operations arithmetic")
    return int(not all([check(name, given.device, given.bf16) for name in given.models]))


if __name__ == "__main__":
    sys.exit(main())
