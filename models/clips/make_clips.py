"""Writes synthetic clips for the 3-D classifier: FOLDER/{train,test}.h5, and a list of each.

A disc moves left, right, up or down, or grows or shrinks, before a noisy background that holds
another disc that stays still. Each clip played backwards is a clip of another class, so a model
must use the frames' order. It needs NumPy and h5py.
"""

import argparse
from pathlib import Path

import h5py
import numpy as np

FRAMES, SIDE = 8, 24
# By label: how the disc's x, y and radius change from frame to frame.
MOTIONS = np.array([(-1, 0, 0), (1, 0, 0), (0, -1, 0), (0, 1, 0), (0, 0, 0.4), (0, 0, -0.4)])


def write_clips(path: Path, count: int, seed: int) -> None:
    dice = np.random.default_rng(seed)
    time, y, x = np.ogrid[:FRAMES, :SIDE, :SIDE]
    labels = np.arange(count) % len(MOTIONS)
    clips = dice.normal(0, 0.2, (count, 1, FRAMES, SIDE, SIDE))
    for clip, label in zip(clips, labels, strict=True):
        for motion in MOTIONS[label] * dice.uniform(0.6, 1.4), np.zeros(3):
            middle = [*dice.uniform(6, SIDE - 6, 2), dice.uniform(2.5, 4.5)]
            at_x, at_y, radius = (
                middle[i] + motion[i] * (time - (FRAMES - 1) / 2) for i in range(3)
            )
            clip += dice.uniform(0.5, 1) * np.clip(radius - np.hypot(x - at_x, y - at_y), 0, 1)
    with h5py.File(path, "w") as file:
        file["data"], file["label"] = clips.astype("f4"), labels.astype("f4")
    path.with_suffix(".txt").write_text(f"{path.resolve()}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("clips"))
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    write_clips(folder / "train.h5", 1200, seed=1)
    write_clips(folder / "test.h5", 300, seed=2)


if __name__ == "__main__":
    main()
