"""Holds imported nets to onnxruntime, for both of PyTorch's exporters.

Usage: tests/onnx/run architectures [--keep FOLDER] [NAME...]
A name is torchvision's, or timm's after "timm/". The weights are random, so nothing is fetched.
"""

import argparse
import contextlib
import io
import logging
import sys
import tempfile
import warnings
from pathlib import Path

import cortado
import numpy as np
import timm
import torch
import torchvision
from support import distance, ours, theirs

NAMES = """
    resnet18 resnext50_32x4d squeezenet1_1 googlenet densenet121 mobilenet_v2 mobilenet_v3_small
    efficientnet_b0 shufflenet_v2_x0_5 regnet_y_400mf convnext_tiny vit_b_32 swin_t
    lraspp_mobilenet_v3_large deeplabv3_mobilenet_v3_large timm/vit_tiny_patch16_224
    timm/tf_efficientnet_lite0 timm/mobilevit_xxs timm/poolformer_s12 timm/convnextv2_atto
""".split()
TOLERANCE = 1e-4
# The exporter, its opset, and whether the file's batch is free or 1.
FORMS = {"dynamo": (True, None, False), "older": (False, 17, True)}
MORE_FORMS = {
    "dynamo-free": (True, None, True),
    "dynamo-23": (True, 23, False),
    "older-11": (False, 11, False),
    "older-14": (False, 14, False),
}


class Scores(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)["out"]


def make_model(name):
    torch.manual_seed(0)
    if name.startswith("timm/"):
        model = timm.create_model(name.removeprefix("timm/"))
    elif name in torchvision.models.list_models(torchvision.models.segmentation):
        model = Scores(torchvision.models.get_model(name, weights_backbone=None))
    else:
        model = torchvision.models.get_model(name)
    # Zeros and tiny scales would hide whole branches, and default statistics let values die out.
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.abs().max() < 1e-4 or parameter.ndim == 1:
                parameter.add_(torch.randn_like(parameter) * 0.1)
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
        model.train()(torch.randn(4, 3, 224, 224))
    return model.eval()


def export(model, path, dynamo, opset, free, **options):
    if free and dynamo:
        options["dynamic_shapes"] = ({0: "batch"},)
    elif free:
        options["dynamic_axes"] = {"x": {0: "batch"}}
    example = (torch.zeros(2 if free else 1, 3, 224, 224),)
    with contextlib.redirect_stdout(io.StringIO()):
        torch.onnx.export(
            model,
            example,
            str(path),
            dynamo=dynamo,
            opset_version=opset,
            input_names=["x"],
            output_names=["y"],
            **options,
        )


def compare(path):
    """With a batch that the file was not made for; onnxruntime takes the samples one by one."""
    x = np.random.default_rng(0).standard_normal((3, 3, 224, 224), np.float32)
    wanted = np.concatenate([theirs(path, {"x": sample[None]})["y"] for sample in x])
    assert distance(wanted[0], wanted[1]) > 10 * TOLERANCE, "the answers hardly depend on the input"
    return distance(ours(path, {"x": x})["y"], wanted)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--keep", type=Path, help="keeps the files here, and reuses them")
    parser.add_argument("--forms", default=",".join(FORMS), help=f"also {', '.join(MORE_FORMS)}")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    failures = 0
    for name in arguments.names:
        model = None
        for form in arguments.forms.split(","):
            with tempfile.TemporaryDirectory() as scratch:
                path = (arguments.keep or Path(scratch)) / f"{name.replace('/', '_')}.{form}.onnx"
                if not path.exists():
                    model = model or make_model(name)
                    export(model, path, *(FORMS | MORE_FORMS)[form])
                try:
                    apart = compare(path)
                    verdict = f"{apart:.1e}" + ("" if apart <= TOLERANCE else " FAILED")
                except (cortado.Error, AssertionError) as error:
                    verdict = f"FAILED: {error}"
            failures += "FAILED" in verdict
            print(f"{name:32} {form:12} {verdict}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
