"""Make training cases whose right answers come from real Caffe; check_cases.py runs them.

Usage: "$(./install_caffe)/python" make_cases.py OUT [--random FIRST LAST [--core | --rare]]
                                                   [--net FILE...]

A case is a folder with a net, a solver, an LMDB, starting weights, and the weights and losses that
Caffe reaches a few iterations later. Its tolerances are measured: Caffe runs again from weights
disturbed at rounding level, and the spread of those runs sets how far another program may differ.
"""

import argparse
import json
import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

os.environ["GLOG_minloglevel"] = "2"  # read when caffe is imported
import caffe
import cv2
import numpy as np
from caffe.proto import caffe_pb2 as pb
from google.protobuf import text_format
from random_nets import CLASSES, DATA_LAYER, random_case

TOOLS = Path(sys.executable).parent
LOSS = re.compile(r"Iteration \d+ \(.*\), loss = (\S+)")
SOLVER_FRAME = 'net: "net.prototxt"\ndisplay: 1\nsnapshot_prefix: "out"\nsolver_mode: CPU\n'
SOURCES = {"Input", "Data", "ImageData", "HDF5Data"}
SINKS = {"Softmax", "SoftmaxWithLoss", "Accuracy"}


def tool(name, *args):
    done = subprocess.run(
        [str(TOOLS / name), *args],
        stderr=subprocess.PIPE,
        universal_newlines=True,
        env=dict(os.environ, GLOG_minloglevel="0", GLOG_logtostderr="1"),
    )
    if done.returncode:
        raise RuntimeError(done.stderr[-1500:])
    return done.stderr


def trainable(path):
    """A published classifier as a net that trains on two images a step, with nothing random in it."""
    tool("upgrade_net_proto_text", str(path), "net.prototxt")
    net = text_format.Merge(Path("net.prototxt").read_text(), pb.NetParameter())
    source = next(layer for layer in net.layer if layer.type in SOURCES)
    side = source.transform_param.crop_size or 32
    shape = (
        tuple(source.input_param.shape[0].dim[1:]) if source.type == "Input" else (3, side, side)
    )
    body = pb.NetParameter(
        layer=[layer for layer in net.layer if layer.type not in SOURCES | SINKS]
    )
    for layer in body.layer:
        if layer.type == "Dropout":
            layer.dropout_param.dropout_ratio = 0
        elif layer.type == "BatchNorm":
            layer.batch_norm_param.use_global_stats = False
        elif layer.type in ("Convolution", "InnerProduct"):
            param = (
                layer.convolution_param
                if layer.type == "Convolution"
                else layer.inner_product_param
            )
            param.weight_filler.CopyFrom(pb.FillerParameter(type="msra"))
    loss = (
        'layer { name: "loss" type: "SoftmaxWithLoss" bottom: "%s" bottom: "label" top: "loss" }\n'
    )
    return DATA_LAYER % (source.top[0], 2) + str(body) + loss % body.layer[-1].top[0], shape


def count_classes(net_text):
    """Caffe reads out of bounds for a label past the net's outputs, so none may be drawn."""
    layers = text_format.Merge(net_text, pb.NetParameter()).layer
    return min(layers[-2].inner_product_param.num_output or CLASSES, CLASSES)


def write_database(shape, classes, rng):
    os.mkdir("images")
    with open("images/list", "w") as listing:
        for i in range(7):
            cv2.imwrite(
                "images/%d.png" % i, rng.randint(256, size=shape[1:] + shape[:1]).astype(np.uint8)
            )
            print("%d.png" % i, rng.randint(classes), file=listing)
    tool("convert_imageset", "--gray=%s" % (shape[0] == 1), "images/", "images/list", "lmdb")
    shutil.rmtree("images")


def read_blobs(path):
    net = pb.NetParameter.FromString(Path(path).read_bytes())
    return {
        "%s/%d" % (layer.name, i): np.array(blob.data)
        for layer in net.layer
        for i, blob in enumerate(layer.blobs)
    }


def train(weights):
    log = tool("caffe", "train", "-solver", "solver.prototxt", "-weights", weights)
    for state in Path().glob("out_*.solverstate"):
        state.unlink()
    next(Path().glob("out_*.caffemodel")).rename("expected.caffemodel")
    return read_blobs("expected.caffemodel"), np.array([float(v) for v in LOSS.findall(log)])


def make_case(net_text, shape, solver_text, seed, reruns, classes=CLASSES):
    """Fill the current folder. Returns the tolerance on the whole update, relative to its size."""
    rng = np.random.RandomState(seed)
    Path("net.prototxt").write_text(net_text)
    Path("solver.prototxt").write_text(SOLVER_FRAME + solver_text)
    write_database(shape, classes, rng)
    caffe.set_random_seed(seed + 1)
    net = caffe.Net("net.prototxt", caffe.TRAIN)
    net.save("start.caffemodel")
    disturbed = []
    for _ in range(reruns):
        net.copy_from("start.caffemodel")
        for blobs in net.params.values():
            for blob in blobs:
                blob.data[...] *= 1 + 1e-6 * rng.randn(*blob.data.shape)
        net.save("disturbed.caffemodel")
        disturbed.append(train("disturbed.caffemodel"))
    os.remove("disturbed.caffemodel")
    start, (end, losses) = read_blobs("start.caffemodel"), train("start.caffemodel")
    norm = np.linalg.norm
    spread = {key: max(norm(blobs[key] - end[key]) for blobs, _ in disturbed) for key in end}
    moved = {key: norm(end[key] - start[key]) for key in end}
    allowed = {key: max(4 * spread[key], 1e-3 * moved[key], 1e-7) for key in end}
    loss_spread = np.max([abs(other - losses) for _, other in disturbed], axis=0)
    Path("expected.json").write_text(
        json.dumps(
            {
                "losses": losses.tolist(),
                "blob_tolerances": allowed,
                "loss_tolerances": np.maximum(4 * loss_spread, 1e-4 * abs(losses) + 1e-5).tolist(),
            },
            indent=1,
        )
    )
    statistics = {
        name for name, layer in zip(net._layer_names, net.layers) if layer.type == "BatchNorm"
    }
    learnt = [key for key in end if key.rpartition("/")[0] not in statistics]
    return norm([allowed[key] for key in learnt]) / norm([moved[key] for key in learnt])


def make_published_case(path):
    net_text, shape = trainable(path)
    solver_text = 'max_iter: 1\nbase_lr: 0.01\nlr_policy: "fixed"\n'
    return make_case(net_text, shape, solver_text, 0, reruns=2, classes=count_classes(net_text))


def keep_if_steady(folder, limit, make):
    shutil.rmtree(str(folder), ignore_errors=True)
    folder.mkdir(parents=True)
    os.chdir(str(folder))
    tolerance = make()
    os.chdir("..")
    if tolerance <= limit:
        print("%s: tolerance %.1e" % (folder.name, tolerance), flush=True)
    else:
        print(
            "%s: dropped, Caffe itself spreads too far (%.1e)" % (folder.name, tolerance),
            flush=True,
        )
        shutil.rmtree(str(folder))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("out", type=lambda p: Path(p).resolve())
    parser.add_argument(
        "--random", nargs=2, type=int, default=(0, -1), metavar=("FIRST", "LAST"), help="seeds"
    )
    parser.add_argument(
        "--core", action="store_true", help="only the layers of LeNet, AlexNet and ResNet, and SGD"
    )
    parser.add_argument(
        "--rare", action="store_true", help="also the layers that classifiers seldom use"
    )
    parser.add_argument(
        "--net",
        nargs="+",
        type=lambda p: Path(p).resolve(),
        default=[],
        help="published classifiers",
    )
    args = parser.parse_args()
    for seed in range(args.random[0], args.random[1] + 1):
        rng = random.Random(seed)
        keep_if_steady(
            args.out / ("random-%d" % seed),
            0.01,
            lambda: make_case(
                *random_case(rng, args.core, args.rare),
                seed,
                reruns=5,
            ),
        )
    for path in args.net:
        keep_if_steady(args.out / path.stem, 0.3, lambda: make_published_case(path))


if __name__ == "__main__":
    main()
