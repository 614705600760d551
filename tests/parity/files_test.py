"""Files that pass between Cortado and real Caffe. Runs in Caffe's Python; $CORTADO is the command."""

import os
import re
import subprocess
import tempfile
import unittest
from pathlib import Path

import cv2
import h5py
import numpy as np
from make_cases import TOOLS, pb, read_blobs

ROOT = Path(__file__).resolve().parents[2]
CORTADO = os.environ["CORTADO"]
BODY = """
layer { name: "conv" type: "Convolution" bottom: "data" top: "conv"
        convolution_param { num_output: 4 kernel_size: 3 weight_filler { type: "xavier" } } }
layer { name: "bn" type: "BatchNorm" bottom: "conv" top: "conv" }
layer { name: "tanh" type: "TanH" bottom: "conv" top: "conv" }
layer { name: "fc" type: "InnerProduct" bottom: "conv" top: "fc"
        inner_product_param { num_output: 3 weight_filler { type: "xavier" } } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "fc" bottom: "label" top: "loss" }
layer { name: "acc" type: "Accuracy" bottom: "fc" bottom: "label" top: "acc" include { phase: TEST } }
"""
DATABASE = 'type: "Data" data_param { source: "db" backend: LMDB batch_size: 3 } transform_param { scale: 0.01 }'
SOLVER = """net: "net" base_lr: 0.01 momentum: 0.9 weight_decay: 0.01 solver_mode: CPU
lr_policy: "multistep" stepvalue: [1, 5] gamma: 0.5 max_iter: 8 snapshot: 4 """


def run(*command):
    done = subprocess.run(
        command,
        stderr=subprocess.PIPE,
        universal_newlines=True,
        env=dict(os.environ, GLOG_minloglevel="0", GLOG_logtostderr="1"),
    )
    assert done.returncode == 0, done.stderr[-1500:]
    return done.stderr


def caffe(*args):
    return run(str(TOOLS / "caffe"), *args)


def cortado(*args):
    return run(CORTADO, *args, "-cpu")


def write_net(source, body=BODY):
    Path("net").write_text(
        'layer { name: "data" top: "data" top: "label" %s }\n%s' % (source, body)
    )


def batch_values(log):
    return [float(value) for value in re.findall(r"Batch \d+, \w+ = (\S+)", log)]


class Files(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(folder.name)
        self.rng = np.random.RandomState(1)
        names = ["my image %d.%s" % (i, ("png", "jpg", "bmp")[i % 3]) for i in range(6)]
        for name in names:
            # The JPEGs are grey, since Caffe's libjpeg 9 upsamples colour in a way of its own.
            shape = 9, 11, 1 if name.endswith("jpg") else 3
            cv2.imwrite(name, self.rng.randint(256, size=shape).astype(np.uint8))
        Path("list").write_text("".join("%s %d\n" % (name, i % 3) for i, name in enumerate(names)))
        # Caffe's OpenCV 4.2 swaps red and blue when it reads a BMP as grey.
        Path("no_bmp").write_text("".join("%s 1\n" % name for name in names if "bmp" not in name))
        run(str(TOOLS / "convert_imageset"), "./", "list", "db")
        write_net(DATABASE)
        Path("solver").write_text(SOLVER + 'snapshot_prefix: "start" snapshot_after_train: true')
        caffe("train", "-solver", "solver")

    def assert_same_batches(self, source, tolerance=1e-5):
        """Both programs print every value that this data layer gives."""
        write_net(source, body="")
        Path("empty").write_bytes(
            pb.NetParameter(layer=[pb.LayerParameter(name="x")]).SerializeToString()
        )
        args = "test", "-model", "net", "-weights", "empty", "-iterations", "3"
        theirs = batch_values(caffe(*args))
        self.assertGreater(len(theirs), 20)
        np.testing.assert_allclose(batch_values(cortado(*args)), theirs, rtol=1e-5, atol=tolerance)

    def test_databases_from_either_tool_give_the_same_batches(self):
        flags = [
            ["--backend=leveldb"],
            ["--resize_height=5", "--resize_width=14"],
            ["--encoded"],
            ["--encode_type=png"],
        ]
        for i, options in enumerate(flags):
            for j, tool in enumerate(
                [[str(TOOLS / "convert_imageset")], [CORTADO, "convert_imageset"]]
            ):
                with self.subTest(options=options, tool=tool):
                    run(*tool, *options, "./", "list", "db%d%d" % (i, j))
                    self.assert_same_batches(
                        'type: "Data" data_param { source: "db%d%d" batch_size: 4 %s } '
                        "transform_param { force_color: true }"
                        % (i, j, "backend: LMDB" if i else "")
                    )

    def test_image_lists_are_resized_as_opencv_does(self):
        for settings in ["", "new_height: 20 new_width: 7", "is_color: false"]:
            with self.subTest(settings=settings):
                self.assert_same_batches(
                    'type: "ImageData" image_data_param { source: "no_bmp" batch_size: 3 %s }'
                    % settings
                )

    def test_mean_files_and_centre_crops(self):
        run(str(TOOLS / "compute_image_mean"), "db", "theirs")
        run(CORTADO, "compute_image_mean", "db", "ours")
        ours, theirs = (
            pb.BlobProto.FromString(Path(name).read_bytes()) for name in ("ours", "theirs")
        )
        np.testing.assert_allclose(ours.data, theirs.data, rtol=1e-6)
        for mean in ['mean_file: "ours"', "mean_value: [1, 20, 300]"]:
            self.assert_same_batches(
                'type: "Data" data_param { source: "db" backend: LMDB batch_size: 4 } '
                "transform_param { crop_size: 6 scale: 0.5 %s }" % mean,
                1e-4,
            )

    def test_hdf5_data(self):
        for name, rows in [("a.h5", 5), ("b.h5", 2)]:
            with h5py.File(name, "w") as file:
                file.create_dataset("data", data=self.rng.randn(rows, 2, 3), compression="gzip")
                file["label"] = np.arange(rows, dtype=np.uint8)
        Path("files").write_text("a.h5\nb.h5\n")
        self.assert_same_batches(
            'type: "HDF5Data" hdf5_data_param { source: "files" batch_size: 4 }'
        )

    def test_each_resumes_from_the_others_state(self):
        for settings, suffix in [
            ("", ""),
            ('type: "Adam" delta: 1e-3', ""),
            ("snapshot_format: HDF5", ".h5"),
        ]:
            for first, second in [(caffe, cortado), (cortado, caffe)]:
                with self.subTest(settings=settings, first=first.__name__):
                    Path("solver").write_text(SOLVER + 'snapshot_prefix: "a" ' + settings)
                    first("train", "-solver", "solver", "-weights", "start_iter_4.caffemodel")
                    Path("solver").write_text(SOLVER + 'snapshot_prefix: "b" ' + settings)
                    second(
                        "train", "-solver", "solver", "-snapshot", "a_iter_4.solverstate" + suffix
                    )
                    scores = [
                        batch_values(
                            program(
                                "test",
                                "-model",
                                "net",
                                "-iterations",
                                "2",
                                "-weights",
                                name + "_iter_8.caffemodel" + suffix,
                            )
                        )
                        for program in (caffe, cortado)
                        for name in "ab"
                    ]
                    np.testing.assert_allclose(scores[1:], [scores[0]] * 3, rtol=1e-4, atol=1e-6)
                    if not suffix:
                        resumed = read_blobs("b_iter_8.caffemodel")
                        for key, values in read_blobs("a_iter_8.caffemodel").items():
                            np.testing.assert_allclose(resumed[key], values, rtol=1e-4, atol=1e-5)

    def test_logs_hold_the_same_lines(self):
        Path("solver").write_text(
            SOLVER
            + 'snapshot_prefix: "a" display: 2 average_loss: 3 test_iter: 1 test_interval: 4 test_compute_loss: true'
        )
        line = re.compile(
            r"^I\d{4} \d\d:\d\d:\d\d\.\d{6} +\d+ \S+:\d+\] ((?:Iteration|    T|Test loss|Snap|Solving|Optimization Done).*)$",
            re.M,
        )
        number = re.compile(r"\d[\d.e+-]*")
        logs = []
        for program in (caffe, cortado):
            log = program("train", "-solver", "solver", "-weights", "start_iter_4.caffemodel")
            logs.append(re.sub(r"\(\S+ iter/s, \S+s/", "(", "\n".join(line.findall(log))))
        # Caffe's command says "Optimization Done." once more than its solver does.
        theirs, ours = logs[0].rpartition("\n")[0], logs[1]
        self.assertEqual(number.sub("N", ours), number.sub("N", theirs))
        np.testing.assert_allclose(
            *([float(v) for v in number.findall(log)] for log in (ours, theirs)), rtol=1e-4
        )

    def test_upgraded_nets_load_in_caffe(self):
        model = ROOT / "models/common/residual.prototxt"
        write_net(
            DATABASE,
            'import: "%s" use { block: "basic_down" name: "a" width: 4 }\n' % model
            + BODY.replace('"data"', '"a"'),
        )
        run(CORTADO, "upgrade_net_proto_text", "net", "plain")
        self.assertIn("a.downsample.1.scale", caffe("time", "-model", "plain", "-iterations", "1"))
