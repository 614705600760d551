"""Holds the pretrained models to timm, on your photos. It is run by hand, as it needs PyTorch.

Usage: timm_models.py CORTADO FOLDER_OF_PHOTOS [MODEL...]

Each model must give timm's top class on 99% of the photos, and timm's features on some of them.
What convert_weights writes must load into timm. Needs timm.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image, ImageOps
from safetensors.torch import load_file

EMBEDDED = 20


def cortado(*arguments):
    done = subprocess.run([sys.argv[1], *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def listed_models():
    """The cache's folder, and each model's repository."""
    lines = cortado("models").splitlines()
    rows = [[cell.strip() for cell in line.split("|")] for line in lines if "| timm/" in line]
    return Path(lines[0].split("kept in ")[1].rstrip(":")), {row[1]: row[4] for row in rows}


def compare(name, repository, cache, scratch):
    run = ["predict", "-model", name, "-precision", "fp32"]
    found = json.loads(cortado(*run, "-format", "json", sys.argv[2]))["predictions"]
    files = [prediction["file"] for prediction in found]
    cortado(*run, "-embed", "features", "-out", scratch / "features.npy", *files[:EMBEDDED])
    features = np.load(scratch / "features.npy")

    model = timm.create_model(repository.removeprefix("timm/")).eval()
    published = load_file(cache / repository / "model.safetensors")
    model.load_state_dict(published)
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    same, gap, distance = 0, 0.0, 0.0
    for i, prediction in enumerate(found):
        photo = ImageOps.exif_transpose(Image.open(prediction["file"])).convert("RGB")
        with torch.inference_mode():
            maps = model.forward_features(prepare(photo)[None])
            wanted = model.forward_head(maps)[0].softmax(0)
            embedding = model.forward_head(maps, pre_logits=True)[0].numpy()
        same += prediction["classes"][0]["label"] == int(wanted.argmax())
        for entry in prediction["classes"]:
            gap = max(gap, abs(entry["probability"] - float(wanted[entry["label"]])))
        if i < EMBEDDED:
            error = np.linalg.norm(features[i] - embedding) / np.linalg.norm(embedding)
            distance = max(distance, error)
    print(
        f"{name}: the same top class on {same} of {len(found)}; probabilities within {gap:.1e}, "
        f"features within {distance:.1e}",
        flush=True,
    )

    cortado("convert_weights", name, scratch / "again.safetensors")
    options = {"conv_mlp": True} if name.startswith("convnext") else {}
    again = timm.create_model(repository.removeprefix("timm/"), **options)
    again.load_state_dict(load_file(scratch / "again.safetensors"))
    for key, value in again.state_dict().items():
        if value.is_floating_point():
            torch.testing.assert_close(value.flatten(), published[key].flatten())
    return same >= 0.99 * len(found) and distance < 1e-2


def main():
    cache, repositories = listed_models()
    with tempfile.TemporaryDirectory() as scratch:
        names = sys.argv[3:] or repositories
        passed = [compare(name, repositories[name], cache, Path(scratch)) for name in names]
    sys.exit(0 if passed and all(passed) else 1)


if __name__ == "__main__":
    main()
