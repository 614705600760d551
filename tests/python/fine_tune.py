"""Fine-tunes timm's pretrained ResNet-18 on a part of Fashion-MNIST, in eager mode and compiled.

Usage: fine_tune.py [DEVICE]
It fails if the compiled run is over two points less accurate. The weights come from Hugging Face.
"""

import gzip
import sys
from pathlib import Path

import timm
import torch
from torch.nn import functional as F

FOLDER = Path("/usr/share/datasets/fashion-mnist")
TRAINED, TESTED, BATCH = 3000, 2000, 32  # the last batch is smaller


def read(part, count):
    def values(name, header):
        with gzip.open(FOLDER / f"{part}-{name}-ubyte.gz") as file:
            return torch.frombuffer(bytearray(file.read()), dtype=torch.uint8)[header:]

    images = values("images-idx3", 16).view(-1, 1, 28, 28)[:count]
    return (images / 255 - 0.29) / 0.35, values("labels-idx1", 8)[:count].long()


def accuracy_after_training(compiled, device):
    torch.manual_seed(0)
    net = timm.create_model(
        "resnet18.a1_in1k", pretrained=True, num_classes=10, in_chans=1, drop_rate=0.1
    ).to(device)
    model = torch.compile(net, backend="cortado") if compiled else net
    samples = torch.utils.data.TensorDataset(*read("train", TRAINED))
    batches = torch.utils.data.DataLoader(samples, BATCH, shuffle=True)
    optimizer = torch.optim.AdamW(net.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, len(batches))
    for images, labels in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(images.to(device)), labels.to(device)).backward()
        optimizer.step()
        schedule.step()
    images, labels = read("t10k", TESTED)
    with torch.inference_mode():
        guesses = torch.cat([model.eval()(x.to(device)).argmax(1).cpu() for x in images.split(200)])
    return (guesses == labels).float().mean().item()


if __name__ == "__main__":
    device = sys.argv[1] if len(sys.argv) > 1 else "cpu"
    eager, ours = (accuracy_after_training(compiled, device) for compiled in (False, True))
    print(f"eager {eager:.1%}, compiled {ours:.1%}")
    sys.exit(int(ours < eager - 0.02))
