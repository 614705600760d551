"""Classifies images with a model from `cortado export`. Needs only onnxruntime and Pillow.

Usage: classify.py MODEL.onnx IMAGE...
"""

import json
import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageOps


def prepare(image: Image.Image, metadata: dict[str, str]) -> Image.Image:
    """Scales and crops as the model's metadata says. The mean and the scale are in the model."""
    image = image.convert("RGB" if metadata["image_pixels"].startswith("RGB") else "L")
    method = Image.Resampling[metadata.get("image_interpolation", "bilinear").upper()]
    if "image_scaled_size" in metadata:
        height, width = map(int, metadata["image_scaled_size"].split("x"))
        if metadata.get("image_antialias") == "false":
            scaling = (image.width / width, 0, 0, 0, image.height / height, 0)
            image = image.transform((width, height), Image.Transform.AFFINE, scaling, method)
        else:
            image = image.resize((width, height), method)
    if "image_shorter_side" in metadata:
        side, shorter = int(metadata["image_shorter_side"]), min(image.size)
        width, height = image.width * side // shorter, image.height * side // shorter
        image = image.resize((width, height), method)
    if "image_centre_crop" in metadata:
        side = int(metadata["image_centre_crop"])
        left, top = round((image.width - side) / 2), round((image.height - side) / 2)
        image = image.crop((left, top, left + side, top + side))
    return image


def main() -> None:
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    session = onnxruntime.InferenceSession(sys.argv[1])
    metadata = session.get_modelmeta().custom_metadata_map
    names = json.loads(metadata["class_names"])
    for path in sys.argv[2:]:
        image = prepare(ImageOps.exif_transpose(Image.open(path)), metadata)
        pixels = np.atleast_3d(np.asarray(image, np.float32)).transpose(2, 0, 1)[np.newaxis]
        (probabilities,) = session.run(None, {session.get_inputs()[0].name: pixels})
        print(f"{path}: {names[probabilities.argmax()]} {probabilities.max():.4f}")


if __name__ == "__main__":
    main()
