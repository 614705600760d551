"""Holds imported and exported ResNets to torchvision. It is run by hand, as it needs PyTorch.

Usage: torch_resnets.py CORTADO resnet18|resnet50 WEIGHTS.safetensors

Needs torch, torchvision and safetensors.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torchvision
from safetensors.torch import load_file
from torchvision.transforms import functional

MODELS = Path(__file__).resolve().parents[2] / "models"
TOLERANCE = 1e-3


def cortado(*arguments):
    command = [sys.argv[1], *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def write_images(folder):
    torch.manual_seed(0)
    images = []
    for label in range(2):
        (folder / str(label)).mkdir(parents=True)
        for i in range(2):
            image = functional.to_pil_image(functional.resize(torch.rand(3, 9, 9), [224, 224]))
            image.save(folder / str(label) / f"{i}.png")
            images.append(functional.to_tensor(image))
    return functional.normalize(torch.stack(images), [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


def compare(title, name, folder, images, weights, state, *flags):
    """Compares log-probabilities, which are the logits less a constant."""
    classes = len(state["fc.bias"])
    model = getattr(torchvision.models, name)(num_classes=classes).eval()
    model.load_state_dict(state)
    with torch.no_grad():
        theirs = model(images).log_softmax(1)
    flags = [*flags, "-precision", "fp32", "-set", "resize=224", "-top", classes, "-format", "json"]
    net = MODELS / name / "net.prototxt"
    found = json.loads(cortado("predict", "-model", net, "-weights", weights, *flags, folder))
    ours = torch.zeros_like(theirs)
    for row, prediction in zip(ours, found["predictions"], strict=True):
        for entry in prediction["classes"]:
            row[entry["label"]] = entry["probability"]
    distance = (ours.log() - theirs).abs().max().item()
    print(f"{name}, {title}: log-probabilities differ by at most {distance:.1e}")
    assert distance < TOLERANCE


def main(scratch):
    name, weights = sys.argv[2:]
    folder = scratch / "photos"
    images = write_images(folder)
    compare("imported", name, folder, images, weights, load_file(weights))

    head = ["-set", "classes=2", "-set", "head=pets"]
    settings = [f"train_data={folder}", f"test_data={folder}", f"snapshot_prefix={scratch}/pets"]
    settings += ["batch=4", "test_batch=4", "epochs=2", "base_lr=0.01"]
    flags = [word for setting in settings for word in ("-set", setting)]
    solver = MODELS / name / "folder_solver.prototxt"
    cortado("train", "-solver", solver, "-weights", weights, *head, *flags)
    snapshot, exported = scratch / "pets_iter_2.caffemodel", scratch / "pets.safetensors"
    cortado("convert_weights", MODELS / name / "net.prototxt", snapshot, exported, *head)
    state = {key.replace("pets.", "fc."): value for key, value in load_file(exported).items()}
    compare("fine-tuned and exported", name, folder, images, snapshot, state, *head)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
