"""Holds the results of each task to scikit-learn, on the answers that onnxruntime gets from the
exported net. It is run by hand, as it needs those two, NumPy and Pillow.

Usage: task_results.py CORTADO
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image
from sklearn import metrics

COUNT, SIDE, COLUMNS = 60, 12, 3
CORTADO = Path(sys.argv[1]).resolve()
SOLVER = """
type: "AdamW" base_lr: 0.02 lr_policy: "cosine" epochs: 4 random_seed: 1 snapshot_prefix: "%s"
last_weights: "last.caffemodel"
net_param {
  layer { name: "data" type: "ImageData" top: "data" top: "label"
          transform_param { mean_value: 128 scale: 0.02 }
          image_data_param { source: "%s" batch_size: 7 } }
  layer { name: "y" type: "Convolution" bottom: "data" top: "y"
          convolution_param { num_output: 3 kernel_size: 3 pad: 1 weight_filler { type: "xavier" } } }
  %s
}"""
POOLED = """
  layer { type: "Reduction" bottom: "y" top: "z" reduction_param { operation: MEAN axis: 2 } }
  layer { name: "loss" type: "%s" bottom: "z" bottom: "label" top: "loss" }"""
BY_PIXEL = """
  layer { name: "loss" type: "DiceLoss" bottom: "y" bottom: "label" top: "loss"
          loss_param { ignore_label: 255 } }"""


def cortado(*arguments):
    done = subprocess.run([CORTADO, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def train(task, source, layers, pixels):
    """The results of `test`, those of `predict`, and onnxruntime's answers."""
    Path("solver").write_text(SOLVER % (task, source, layers))
    cortado("train", "-cpu", "-solver", "solver")
    weights = "-weights", "last.caffemodel"
    results = json.loads(cortado("test", "-cpu", *weights, "-json", "-"))
    flags = "-cpu", "-format", "json", "-threshold", "0"
    predictions = json.loads(cortado("predict", *flags, *weights, "set/images"))["predictions"]
    cortado("export", *weights)
    session = onnxruntime.InferenceSession("model.onnx")
    assert results["task"] == session.get_modelmeta().custom_metadata_map["task"] == task
    (answers,) = session.run(None, {"data": pixels.transpose(0, 3, 1, 2).astype(np.float32)})
    return results, predictions, answers


def train_on_list(task, heading, cells, loss, pixels):
    rows = [f"set/images/{i:02}.png,{cell}" for i, cell in enumerate(cells)]
    Path("list.csv").write_text("\n".join([f"file,{heading}", *rows]))
    results, predictions, answers = train(task, "list.csv", POOLED % loss, pixels)
    ours = [sorted(each[task], key=lambda entry: entry["label"]) for each in predictions]
    kind = "value" if task == "numbers" else "probability"
    expect(task, "predictions", [[entry[kind] for entry in row] for row in ours], answers)
    return results, answers


def expect(task, name, ours, theirs):
    distance = np.abs(np.array(ours, float) - theirs).max()
    print(f"{task}, {name}: {np.mean(theirs):.4f}, off by {distance:.0e}")
    assert distance < 1e-5


def expect_measure(results, column, by_label, name=None):
    expect(results["task"], column, [row[column] for row in results["labels"]], by_label)
    assert abs(results["measures"][name or column] - np.mean(by_label)) < 1e-5


def expect_hits(results, truth, predicted):
    found = metrics.precision_recall_fscore_support(truth, predicted, zero_division=0)
    for column, by_label in zip(("precision", "recall", "f1"), found[:3], strict=True):
        expect_measure(results, column, by_label)
    if truth.ndim == 1:
        accuracy = metrics.accuracy_score(truth, predicted)
        expect(results["task"], "accuracy", results["measures"]["accuracy"], accuracy)
        matrix = metrics.confusion_matrix(truth, predicted)
        assert results["confusion"] == [[*at, matrix[tuple(at)]] for at in np.argwhere(matrix)]


def main():
    random = np.random.default_rng(0)
    colours = random.normal(0, 1, (COUNT, COLUMNS))
    noise = random.normal(0, 1, (COUNT, SIDE, SIDE, COLUMNS))
    pixels = np.clip(128 + 30 * (colours[:, None, None] + noise), 0, 255).astype(np.uint8)
    truth = (colours + random.normal(0, 0.7, colours.shape)).round(3)
    masks = (pixels + random.normal(0, 20, pixels.shape)).argmax(3).astype(np.uint8)
    masks[:, :2] = 255
    for folder, images in ("set/images", pixels), ("set/masks", masks):
        Path(folder).mkdir(parents=True)
        for i, image in enumerate(images):
            Image.fromarray(image).save(f"{folder}/{i:02}.png")

    names = ["abc"[label] for label in truth.argmax(1)]
    results, answers = train_on_list("classes", "class", names, "SoftmaxWithLoss", pixels)
    expect_hits(results, truth.argmax(1), answers.argmax(1))

    cells = [",".join(map(str, row)) for row in (truth > 0).astype(int)]
    results, answers = train_on_list("tags", "a,b,c", cells, "SigmoidCrossEntropyLoss", pixels)
    expect_hits(results, truth > 0, answers >= 0.5)
    by_tag = metrics.average_precision_score(truth > 0, answers, average=None)
    expect_measure(results, "average_precision", by_tag, "mean_average_precision")

    cells = [",".join(f"{value:.4f}" for value in row) for row in truth]
    results, answers = train_on_list("numbers", "a,b,c", cells, "EuclideanLoss", pixels)
    for name in "mean_absolute_error", "root_mean_squared_error":
        by_column = getattr(metrics, name)(truth, answers, multioutput="raw_values")
        expect_measure(results, name, by_column)

    results, predictions, answers = train("masks", "set", BY_PIXEL, pixels)
    kept = masks != 255
    expect_hits(results, masks[kept], answers.argmax(1)[kept])
    by_class = metrics.jaccard_score(masks[kept], answers.argmax(1)[kept], average=None)
    expect_measure(results, "iou", by_class, "mean_iou")
    written = [Image.open(each["mask"]) for each in predictions]
    assert {image.mode for image in written} == {"P"}
    expect("masks", "predictions", [np.asarray(image) for image in written], answers.argmax(1))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main()
