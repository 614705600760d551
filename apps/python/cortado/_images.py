"""What `Net.predict` takes and gives."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._native import Error

Image = str | os.PathLike[str] | ArrayLike
Images = Image | Iterable[Image]


def _as_pnm(image: object) -> bytes:
    convert = getattr(image, "convert", None)  # Pillow's may hold a palette, or CMYK
    pixels = np.asarray(convert("RGB") if convert else image)
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] not in (1, 3):
        raise Error(
            f"an image is {pixels.dtype} {pixels.shape}, but must be uint8 (height, width) or "
            "(height, width, 3), with red first; give several as a list. forward() takes "
            "batches that are prepared already"
        )
    height, width, channels = pixels.shape
    return f"P{5 if channels == 1 else 6} {width} {height} 255\n".encode() + pixels.tobytes()


def _is_one(images: object) -> bool:
    if isinstance(images, np.ndarray) and images.dtype.kind not in "UO":
        return images.ndim < 4  # three axes could also be channels first, or several grey images
    return isinstance(images, str | os.PathLike) or not isinstance(images, Iterable)


def as_files(images: Images) -> list[tuple[bytes, bytes]]:
    """For each image, its path and no bytes, or a name and the bytes of an image file."""
    each = list(images) if isinstance(images, Iterable) and not _is_one(images) else [images]
    return [
        (os.fsencode(image), b"")
        if isinstance(image, str | os.PathLike)
        else (f"image {number}".encode(), _as_pnm(image))
        for number, image in enumerate(each)
    ]


@dataclass(frozen=True)
class Prediction:
    """What a net takes one image for."""

    file: str
    name: str
    """Of the likeliest class; its number, if it has no name."""
    label: int
    probabilities: NDArray[np.float32]
    """Of all classes or tags, by label. For a mask, the share of its pixels that each class has."""
    tags: list[str] | None = None
    """Those whose probability is at least a half."""
    numbers: dict[str, float] | None = None
    """By the names of their columns. There are then no probabilities, and the label is -1."""
    mask: NDArray[np.uint8] | None = None
    """The label of each pixel, at the image's own size."""


def prediction(
    task: str, file: str, names: list[str], row: NDArray[np.float32], mask: tuple[bytes, int]
) -> Prediction:
    named = dict(zip(names, row.tolist(), strict=True)) if task in ("NUMBERS", "TAGS") else {}
    if task == "NUMBERS":
        return Prediction(file, "", -1, row[:0], numbers=named)
    label, (pixels, width) = int(row.argmax()), mask
    tags = [name for name, chance in named.items() if chance >= 0.5] if task == "TAGS" else None
    labels = np.frombuffer(pixels, np.uint8).reshape(-1, width).copy() if pixels else None
    return Prediction(file, names[label], label, row, tags=tags, mask=labels)
