"""Exports nets, and holds onnxruntime and our own importer to what the net itself gives.

Usage: tests/onnx/run round_trips [PROTOTXT[,WEIGHTS]...]
By default it takes the shipped image models. Weights that are not given are random, as is the data.
"""

import os
import re
import sys
import tempfile
from pathlib import Path

import cortado
import numpy as np
import onnx
from PIL import Image
from support import ROOT, command, distance, open_net, theirs

TOLERANCE = 1e-4
MASK_INPUTS = """layer { name: "data" type: "Input" top: "data" top: "label"
  input_param { shape { dim: [3, 3, 64, 64] } shape { dim: [3, 64, 64] } } }
"""


def with_random_data(prototxt, random):
    """Writes net.prototxt, which reads a database of three images. Returns those, if any."""
    command("upgrade_net_proto_text", prototxt, "net.prototxt")
    text = Path("net.prototxt").read_text()
    text = re.sub(r"batch_size: \d+", "batch_size: 3", text)
    images = None
    if "task: MASKS" in text:  # the same layers, on inputs
        text = re.sub(r'layer {\n  name: "data".*?\n}\n', "", text, flags=re.DOTALL)
        text = MASK_INPUTS + text
    elif re.search(r'type: "(Image)?Data"', text):
        grey = "mnist" in text
        side = 28 if grey else 32 if "cifar" in text else 256
        text = re.sub(r"resize: \d+", f"resize: {side}", text)  # so that no image is scaled
        # Patches, since a net pools noise away.
        patches = random.integers(0, 256, (3, 4, 4, 1 if grey else 3))
        noise = random.integers(0, 64, (3, side, side, patches.shape[3]))
        images = (patches.repeat(side // 4, 1).repeat(side // 4, 2) ^ noise).astype(np.uint8)
        for i, image in enumerate(images):
            Image.fromarray(image.squeeze()).save(f"{i}.png")
        Path("list").write_text("0.png 0\n1.png 1\n2.png 0\n")
        command("convert_imageset", *["-gray"] * grey, "./", "list", "db")
        command("compute_image_mean", "db", "mean")
        source = '"list"' if "ImageData" in text else '"db" backend: LMDB'
        text = re.sub(r"(backend|label_source): .*", "", text)
        text = re.sub(r"source: .*", f"source: {source}", text)
        text = re.sub(r"mean_file: .*", 'mean_file: "mean"', text)
    Path("net.prototxt").write_text(text)
    return images


def randomize(net, random, gain=1.4):
    for layer in net.params.values():
        statistics = len(layer) in (3, 5) and layer[2].data.size == 1
        for i, parameter in enumerate(layer):
            shape = parameter.shape
            if len(shape) > 1:
                values = random.standard_normal(shape, np.float32) * np.prod(shape[1:]) ** -0.5
                values *= gain
            elif (i in (1, 2, 3)) if statistics else i == 0:
                values = random.uniform(0.7, 1.0, shape)
            else:
                values = random.normal(0, 0.05, shape)
            parameter.data[...] = values


def pixels_for(model, images):
    """Does what the metadata asks of a caller, for images that need no scaling."""
    told = {entry.key: entry.value for entry in model.metadata_props}
    side = images.shape[1]
    assert (
        told.get("image_shorter_side") == str(side) or told["image_scaled_size"] == f"{side}x{side}"
    )
    crop = int(told.get("image_centre_crop", side))
    middle = slice((side - crop) // 2, (side - crop) // 2 + crop)
    return images[:, middle, middle].transpose(0, 3, 1, 2).astype(np.float32)


def round_trip(prototxt, weights=None):
    """Returns how far onnxruntime, and then the imported net, are from the net's own answers."""
    random = np.random.default_rng(0)
    images = with_random_data(prototxt, random)
    net = open_net("net.prototxt", weights)
    if images is None:
        name = net.inputs[0]
        x = random.standard_normal((3, *net.blobs[name].shape[1:]), np.float32)
        if len(net.inputs) > 1:  # labels
            net.blobs[net.inputs[1]].reshape(3, *net.blobs[net.inputs[1]].shape[1:])

    def answers():
        if images is not None:
            return {
                "probabilities": np.stack(
                    [p.probabilities for p in net.predict(["0.png", "1.png", "2.png"])]
                )
            }
        if len(net.inputs) == 1:
            return net.forward(**{name: x})
        scores = net.forward(["head"], **{name: x})["head"]
        shares = np.exp(scores - scores.max(1, keepdims=True))
        return {"probabilities": shares / shares.sum(1, keepdims=True)}

    def differ():
        return all(distance(each[0], each[1]) > 100 * TOLERANCE for each in answers().values())

    # In some nets the input's trace dies out unless the weights are larger.
    for gain in (1.4, 1.7, 2.0, 2.3, 2.6) if weights is None else ():
        randomize(net, random, gain)
        # Probabilities of 0 and 1 would agree whatever came before them.
        last = [layer[0] for layer in net.params.values() if len(layer[0].shape) > 1][-1]
        while any(values.min() == 0 or 0.99 < values.max() <= 1 for values in answers().values()):
            last.data[...] *= 0.2
        if differ():
            break
    assert differ(), "the answers hardly depend on the input"
    wanted = answers()
    net.save("net.caffemodel")
    command("export", "-weights", "net.caffemodel", "-out", "net.onnx")
    onnx.checker.check_model("net.onnx", full_check=True)
    model = onnx.load("net.onnx")
    inputs = {model.graph.input[0].name: x if images is None else pixels_for(model, images)}
    back = open_net("net.onnx")
    results = [theirs("net.onnx", inputs), back.forward(**inputs)]
    if images is not None:
        results[1]["probabilities"] = np.stack(
            [p.probabilities for p in back.predict(["0.png", "1.png", "2.png"])]
        )
    return [
        max(distance(found[top].reshape(right.shape), right) for top, right in wanted.items())
        for found in results
    ]


def main():
    shipped = sorted((ROOT / "models").glob("*/*net.prototxt"))
    others = ("char_lstm", "clips", "sounds", "common")
    nets = sys.argv[1:] or [str(path) for path in shipped if path.parent.name not in others]
    failures = 0
    for files in [[Path(name).resolve() for name in net.split(",")] for net in nets]:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            try:
                apart = round_trip(*files)
                verdict = "onnxruntime {:.1e}, imported {:.1e}".format(*apart)
                verdict += "" if max(apart) <= TOLERANCE else " FAILED"
            except (cortado.Error, AssertionError) as error:
                verdict = f"FAILED: {error}"
        failures += "FAILED" in verdict
        print(f"{'/'.join(files[0].parts[-2:]):48} {verdict}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
