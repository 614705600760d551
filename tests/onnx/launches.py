"""Holds the plans of imported nets, for an H100, to those of our own configs of them.

Usage: tests/onnx/run launches [FOLDER]
The folder keeps the exported files, for another run.
"""

import collections
import json
import logging
import re
import sys
import tempfile
import warnings
from pathlib import Path

import timm
from architectures import export, make_model
from support import ROOT, command

PAIRS = {
    "resnet50": lambda: make_model("resnet50"),
    "efficientnet_b0": lambda: make_model("efficientnet_b0"),
    "mobilenet_v3_large": lambda: make_model("mobilenet_v3_large"),
    "convnext_tiny": lambda: make_model("convnext_tiny"),
    "vit_small": lambda: timm.create_model(
        "vit_small_patch16_224", class_token=False, global_pool="avg", fc_norm=False
    ).eval(),
}


def launches(model, phase, *flags):
    """With the same layers of data and loss round both, so that whole steps compare."""
    plan = "-target h100 -precision bf16 -batch 64 -json -".split()
    out, _ = command("explain", "-model", model, "-phase", phase, *plan, *flags)
    found = json.loads(out)["launches"]
    return collections.Counter(
        (each["primitive"], *(each["choice"][key] for key in ("engine", "config")))
        for each in found
    )


def without_dropout(name, path):
    """Our config, as a model that was exported after eval() has it."""
    command("upgrade_net_proto_text", ROOT / f"models/{name}/net.prototxt", path)
    dropout = r'layer \{\n  name: .*\n  type: "Drop(?:out|Path)"\n(  .*\n)*\}\n'
    path.write_text(re.sub(dropout, "", path.read_text()))
    return path


def main():
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    failures = 0
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(sys.argv[1] if len(sys.argv) > 1 else scratch)
        for name, make in PAIRS.items():
            for dynamo, unfolded in (True, "optimize"), (False, "do_constant_folding"):
                path = folder / f"{name}.{unfolded}.onnx"
                if not path.exists():
                    export(make(), path, dynamo, None, False, **{unfolded: False})
                for phase in "TEST", "TRAIN":
                    own = launches(without_dropout(name, folder / "own.prototxt"), phase)
                    imported = launches(path, phase, "-set", "train_data=none")
                    verdict = "the same"
                    if own != imported:
                        verdict = f"FAILED: lacks {own - imported}, adds {imported - own}"
                        failures += 1
                    exporter = "dynamo" if dynamo else "older"
                    print(
                        f"{name:20} {exporter:7} {phase:6} {own.total()} launches, {verdict}",
                        flush=True,
                    )
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
