"""Holds the solver's recipes to PyTorch and timm, step by step. It is run by hand, as it needs them.

Usage: torch_recipes.py CORTADO [FLAGS]

The flags go to `cortado train` in place of -cpu, such as: -gpu 0
"""

import re
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import timm.layers
import timm.optim
import timm.utils
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

STEPS, BATCH, CLASSES = 6, 16, 3
CLASS_WEIGHTS = [0.5, 2.0, 1.0]
BLOCK = """
block {
  name: "conv"
  layer { name: $name type: "Convolution" bottom: $input top: $name
          convolution_param { num_output: $width kernel_size: $kernel bias_term: false
                              weight_filler { type: "msra" } } }
  layer { name: "${name}.act" type: "GELU" bottom: $name top: $name }
}
"""
NET = """
layer { name: "data" type: "Data" top: "x" top: "label" transform_param { scale: 0.00390625 }
        data_param { backend: IDX source: "images" label_source: "labels" batch_size: 16 } }
use { block: "conv" name: "stem" width: 8 kernel: 3 }
layer { name: "bn" type: "BatchNorm" bottom: "stem" top: "stem"
        batch_norm_param { moving_average_fraction: 0.9 } }
layer { name: "bn.scale" type: "Scale" bottom: "stem" top: "stem" scale_param { bias_term: true } }
use { block: "conv" name: "body.0" width: 8 kernel: 2 }
use { block: "conv" name: "body.1" width: 8 kernel: 2 }
use { block: "conv" name: "body.2" width: 12 kernel: 1 }
layer { name: "fc" type: "InnerProduct" bottom: "body.2" top: "fc"
        inner_product_param { num_output: 3 weight_filler { type: "xavier" }
                              bias_filler { type: "gaussian" std: 0.1 } } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "fc" bottom: "label" top: "loss"
        loss_param { %s } }
"""


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.bn = nn.Conv2d(1, 8, 3, bias=False), nn.BatchNorm2d(8)
        shapes = [(8, 8, 2), (8, 8, 2), (8, 12, 1)]
        self.body = nn.ModuleList(nn.Conv2d(*shape, bias=False) for shape in shapes)
        self.fc = nn.Linear(12 * 4 * 4, CLASSES)

    def forward(self, x):
        x = self.bn(functional.gelu(self.stem(x)))
        for conv in self.body:
            x = functional.gelu(conv(x))
        return self.fc(x.flatten(1))


def cortado(*arguments):
    command = [Path(sys.argv[1]).resolve(), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, cwd=SCRATCH)
    assert done.returncode == 0, done.stderr
    return done.stderr


def train(solver, *flags):
    (SCRATCH / "solver.prototxt").write_text(f"random_seed: 1 lr_policy: 'fixed' {BLOCK} {solver}")
    device = sys.argv[2:] or ["-cpu"]
    return cortado("train", "-solver", "solver.prototxt", "-precision", "fp32", *device, *flags)


def state_of(weights):
    cortado("convert_weights", weights, "state.safetensors")
    return {key: value.double() for key, value in load_file(SCRATCH / "state.safetensors").items()}


def expect(title, distance, tolerance):
    print(f"{title}: {distance:.1e}")
    assert distance < tolerance, title


def compare(title, settings, optimizers, loss="", criterion=None, decay=None, tolerance=1e-3):
    """After each step, how far each parameter is from theirs, as a share of how far that has come."""
    length = f"max_iter: {STEPS} snapshot: 1 snapshot_prefix: 'run'"
    train(f"{settings} {length} net_param {{ {NET % loss} }}", "-weights", "first.caffemodel")
    model, first = Net().double(), state_of("first.caffemodel")
    model.load_state_dict(first)
    steps, worst = optimizers(model), 0
    average = timm.utils.ModelEmaV3(model, decay=decay or 0, use_warmup=True, foreach=False)
    for t in range(STEPS):
        batch = slice(t * BATCH, (t + 1) * BATCH)
        model.zero_grad()
        (criterion or functional.cross_entropy)(
            model(IMAGES[batch] / 256), LABELS[batch]
        ).backward()
        for optimizer in steps:
            optimizer.step()
        average.update(model, step=t + 1)
        ours = state_of(f"run_iter_{t + 1}.caffemodel")
        for name, theirs in average.module.named_parameters():
            moved = (theirs - first[name]).norm().clamp(min=1e-9)
            worst = max(worst, ((ours[name] - theirs).norm() / moved).item())
    expect(title, worst, tolerance)


def apart_from_body(model):
    return [value for name, value in model.named_parameters() if not name.startswith("body")]


class AirbenchMuon:
    """In double precision. PyTorch's own works in bf16, and takes no filters."""

    def __init__(self, filters, rate, momentum):
        self.filters, self.rate, self.momentum = list(filters), rate, momentum
        self.sums = [torch.zeros_like(each) for each in self.filters]

    @torch.no_grad()
    def step(self):
        for weights, total in zip(self.filters, self.sums, strict=True):
            total.mul_(self.momentum).add_(weights.grad)
            ahead = (weights.grad + self.momentum * total).flatten(1)
            u, s, v = torch.linalg.svd(ahead / ahead.norm(), full_matrices=False)
            for _ in range(3):
                s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
            weights.mul_(len(weights) ** 0.5 / weights.norm())
            weights.sub_(self.rate * (u * s @ v).view_as(weights))


class FlatMuon:
    """torch.optim.Muon, on each filter as a matrix."""

    def __init__(self, filters, **options):
        self.filters = list(filters)
        self.flat = [each.detach().flatten(1).requires_grad_() for each in self.filters]
        self.muon = torch.optim.Muon(self.flat, **options)

    def step(self):
        for flat, weights in zip(self.flat, self.filters, strict=True):
            flat.grad = weights.grad.flatten(1)
        self.muon.step()


def groups(model):
    model.stem.requires_grad_(False)
    model.bn.requires_grad_(False).eval()
    each = [
        {"params": model.body.parameters(), "lr": 0.001},
        {"params": [model.fc.weight]},
        {"params": [model.fc.bias], "weight_decay": 0},
    ]
    return [torch.optim.AdamW(each, lr=0.01, weight_decay=0.5)]


def check_solvers():
    def sgd(model):
        return [torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)]

    plain = "base_lr: 0.02 momentum: 0.9"
    train(f"{plain} max_iter: 2 snapshot_prefix: 'first' net_param {{ {NET % ''} }}")
    (SCRATCH / "first_iter_2.caffemodel").rename(SCRATCH / "first.caffemodel")
    compare("EMA against timm's ModelEmaV3", f"{plain} ema_decay: 0.6", sgd, decay=0.6)
    compare(
        "LAMB against timm's",
        "type: 'LAMB' base_lr: 0.02 weight_decay: 0.1 clip_gradients: 1",
        lambda model: [timm.optim.Lamb(model.parameters(), lr=0.02, weight_decay=0.1)],
    )
    compare(
        "freeze and param_group against PyTorch's AdamW",
        """type: 'AdamW' base_lr: 0.01 weight_decay: 0.5 freeze: 'stem,bn'
        param_group { layer: 'body' lr_mult: 0.1 } param_group { only: 'vectors' decay_mult: 0 }""",
        groups,
    )
    compare(
        "Class weights and smoothing against PyTorch's",
        plain,
        sgd,
        loss=f"class_weight: {CLASS_WEIGHTS} label_smoothing: 0.1",
        criterion=nn.CrossEntropyLoss(torch.tensor(CLASS_WEIGHTS).double(), label_smoothing=0.1),
    )
    compare(
        "Muon with Nesterov against airbench's method, by SVD",
        """type: 'Muon' base_lr: 0.01 momentum: 0.85 param_group { layer: 'body' lr_mult: 10 }
        muon { others: 'Nesterov' momentum: 0.6 steps: 3 scaling: 'none' normalize_weights: true }""",
        lambda model: [
            AirbenchMuon(model.body.parameters(), 0.1, 0.6),
            torch.optim.SGD(apart_from_body(model), lr=0.01, momentum=0.85, nesterov=True),
        ],
    )
    for ours, theirs in ("adamw", "match_rms_adamw"), ("aspect", "original"):
        compare(
            f"Muon with AdamW against PyTorch's {theirs}, which rounds to bf16",
            f"type: 'Muon' base_lr: 0.002 weight_decay: 0.5 muon {{ scaling: '{ours}' }}",
            lambda model, theirs=theirs: [
                FlatMuon(model.body.parameters(), lr=0.002, weight_decay=0.5, adjust_lr_fn=theirs),
                torch.optim.AdamW(apart_from_body(model), lr=0.002, weight_decay=0.5),
            ],
            tolerance=0.05,
        )


def check_mirrored_test():
    settings = f"base_lr: 0 max_iter: 0 test_iter: {STEPS} test_interval: 1 test_mirror: true"
    log = train(f"{settings} net_param {{ {NET % ''} }}", "-weights", "first.caffemodel")
    model = Net().double().eval()
    model.load_state_dict(state_of("first.caffemodel"))
    scores = (model(IMAGES / 256) + model(IMAGES.flip(3) / 256)) / 2
    ours = float(re.findall(r"Test net output #0: loss = (\S+)", log)[0])
    expect("Mirrored views", abs(ours - functional.cross_entropy(scores, LABELS).item()), 1e-5)


def check_drop_path():
    """The draws differ, so this compares the values that come out, and how often."""
    log = train("""base_lr: 0 max_iter: 1 display: 1 net_param {
      layer { type: "DummyData" top: "x"
              dummy_data_param { shape { dim: [4000, 1] } data_filler { value: 1 } } }
      layer { type: "DropPath" bottom: "x" top: "x"
              drop_path_param { ratio: 0.4 blocks: 5 place: 3 } } }""")
    ours = torch.tensor([float(value) for value in re.findall(r": x = (\S+)", log)])
    theirs = timm.layers.DropPath(torch.linspace(0, 0.4, 5)[3].item())(torch.ones(4000, 1))
    expect("DropPath's values", (ours.unique() - theirs.unique()).abs().max().item(), 1e-5)
    expect("DropPath's share", abs((ours == 0).sum() - (theirs == 0).sum()).item() / 4000, 0.04)


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    IMAGES = torch.randint(256, (STEPS * BATCH, 1, 8, 8)).double()
    LABELS = torch.randint(CLASSES, (STEPS * BATCH,))
    with tempfile.TemporaryDirectory() as scratch:
        SCRATCH = Path(scratch)
        for file, values in ("images", IMAGES[:, 0]), ("labels", LABELS):
            header = struct.pack(f">HBB{values.dim()}I", 0, 8, values.dim(), *values.shape)
            (SCRATCH / file).write_bytes(header + values.byte().numpy().tobytes())
        check_solvers()
        check_mirrored_test()
        check_drop_path()
