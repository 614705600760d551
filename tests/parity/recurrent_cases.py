"""Make training cases of Caffe's LSTM and RNN layers, for check_cases.py.

Usage: "$(./install_caffe)/python" recurrent_cases.py OUT COUNT

Sequences come from an HDF5 file whose batches are runs of steps. Its cont markers are mostly 1, so
states pass from one batch to the next.
"""

import random
import sys
from pathlib import Path

import h5py
import numpy as np
from make_cases import keep_if_steady, make_case

ITERATIONS, WORDS = 5, 7
FILLERS = 'weight_filler { type: "xavier" } bias_filler { type: "gaussian" std: 0.3 }'


def layer(name, kind, bottoms, settings="", tops=None):
    blobs = ['bottom: "%s"' % b for b in bottoms] + ['top: "%s"' % t for t in tops or [name]]
    return 'layer { name: "%s" type: "%s" %s %s }\n' % (name, kind, " ".join(blobs), settings)


def write_sequences(seed, steps, batch):
    rng = np.random.RandomState(seed)
    rows = (2 * ITERATIONS * steps, batch)
    with h5py.File("sequences.h5", "w") as file:
        file["words"] = rng.randint(WORDS, size=rows).astype("f4")
        file["next"] = rng.randint(-1, WORDS, size=rows).astype("f4")
        file["cont"] = (rng.rand(*rows) < 0.8).astype("f4")
        file["frames"] = rng.randn(*rows, 2, 3).astype("f4")
    Path("sequences.txt").write_text("sequences.h5\n")


def learnt_blob(name, sizes):
    """A blob that has a gradient, and values other than 0."""
    shape = "shape { dim: %s }" % list(sizes)
    zeros = layer(name + "_zeros", "DummyData", [], "dummy_data_param { %s }" % shape)
    bias = 'bias_param { axis: 0 num_axes: -1 filler { type: "gaussian" } }'
    return zeros + layer(name, "Bias", [name + "_zeros"], bias)


def recurrent_layer(rng, name, kind, bottom, batch):
    units, text = rng.choice([1, 4, 9, 16]), ""
    bottoms, tops, settings = [bottom, "cont"], [name], ""
    if rng.random() < 0.4:
        bottoms.append(name + "_static")
        text += learnt_blob(bottoms[-1], rng.choice([(batch, 3), (batch, 2, 2, 2)]))
    if rng.random() < 0.3:
        # Caffe passes no gradient through exposed states, so these neither learn nor are scored.
        states = [name + "_" + state for state in ("hc" if kind == "LSTM" else "h")]
        constant = "dummy_data_param { shape { dim: [1, %d, %d] } data_filler { value: %g } }"
        for state in states:
            text += layer(state + "0", "DummyData", [], constant % (batch, units, rng.random()))
        bottoms += [state + "0" for state in states]
        tops += states
        settings = "expose_hidden: true"
    settings = "recurrent_param { num_output: %d %s %s }" % (units, FILLERS, settings)
    if rng.random() < 0.3:
        settings += " param { lr_mult: %d } param { lr_mult: 2 decay_mult: 0 }" % rng.randint(0, 1)
    return text + layer(name, kind, bottoms, settings, tops)


def make(seed):
    rng = random.Random(seed)
    steps, batch = rng.randint(1, 6), rng.randint(1, 4)
    write_sequences(seed, steps, batch)
    top = rng.choice(["words", "frames"])
    source = 'hdf5_data_param { source: "sequences.txt" batch_size: %d }' % steps
    text = layer("data", "HDF5Data", [], source, [top, "next", "cont"])
    if top == "words":
        embed = "embed_param { input_dim: %d num_output: 5 %s }" % (WORDS, FILLERS)
        text, top = text + layer("embed", "Embed", [top], embed), "embed"
    for depth in range(rng.randint(1, 2)):
        name = "cells%d" % depth
        text += recurrent_layer(rng, name, ["LSTM", "RNN"][(seed + depth) % 2], top, batch)
        top = name
    scores = "inner_product_param { num_output: %d axis: 2 %s }" % (WORDS, FILLERS)
    loss = "softmax_param { axis: 2 } loss_param { ignore_label: -1 }"
    text += layer("scores", "InnerProduct", [top], scores)
    text += layer("loss", "SoftmaxWithLoss", ["scores", "next"], loss)
    solver = 'max_iter: %d iter_size: %d base_lr: 0.2 lr_policy: "fixed" momentum: 0.9\n'
    solver = solver % (ITERATIONS, rng.randint(1, 2)) + "weight_decay: 0.01\n"
    return make_case(text, (1, 1, 1), solver, seed, reruns=2)


if __name__ == "__main__":
    out = Path(sys.argv[1]).resolve()
    for number in range(int(sys.argv[2])):
        keep_if_steady(out / ("recurrent-%d" % number), 0.01, lambda: make(number))
