"""Unusual inputs that Caffe 1.0 takes, with what it makes of them."""

from pathlib import Path

import numpy as np
import pytest
from google.protobuf import text_format

import netrun
from netrun.formats import schema
from netrun.formats.datasets import lists
from netrun.formats.definitions.prototxt import read_net
from netrun.formats.definitions.tokens import respelt
from tests.helpers import build, layer, project, source, write


@pytest.mark.parametrize(
    ("written", "plain"),
    [
        ("power_param { scale: - 1.5 shift: -# why\n 2 }", "power_param { scale: -1.5 shift: -2 }"),
        ("power_param { scale: 1e-05 shift: 1.05 power: 2f }", "power_param { scale: 0.00001 shift: 1.05e0 power: 2 }"),
        (
            "pooling_param { pool: 01 global_pooling: 0x1 stride: 010 }",
            "pooling_param { pool: AVE global_pooling: true stride: 8 }",
        ),
        ("python_param { param_str: '- 01' } # - 1", "python_param { param_str: '\\x2d \\x301' }"),
        (r"name: 'a\?b\\?'", r"name: 'a?b\134?'"),
    ],
)
def test_spellings_that_only_caffes_parser_has(written, plain):
    first, second = (read_net(write("net.prototxt", f"layer {{ {text}\n}}")).message for text in (written, plain))
    assert first == second


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ('input: "y" input_dim: [1, 2, 3, 4, 1, 1, 1, 1]', (1, 2, 3, 4)),
        ('input: "y" input_dim: [1, 2, 3, 4] input_shape { dim: 5 } input_shape { dim: 6 }', (5,)),
        (layer("Input", "", "y"), ()),
        (source("x", 2, 3, 4) + layer("Flatten", "x", "y", "flatten_param { axis: 2 end_axis: 1 }"), (2, 3, 1, 4)),
        (source("x", 2, 4) + source("z", 2, 3, 4) + layer("Crop", "x z", "y", "crop_param { axis: 1 }"), (2, 3)),
        (source("x", 2) + layer("Dropout", "x", "y", "dropout_param { dropout_ratio: 1 }"), (2,)),
    ],
)
def test_nets_that_caffe_runs(text, shape):
    assert build(text, netrun.TEST).forward()["y"].shape == shape


def test_a_list_of_bare_paths_has_the_label_0(logged):
    Path("7.ppm").write_bytes(b"P6 1 1 255\n" + bytes([10, 20, 30]))
    options = 'image_data_param { source: "list.txt" scale: 5 } transform_param { scale: 2 }'
    write("list.txt", "7.ppm\n")
    out = build(layer("ImageData", "", "x y", options)).forward()
    assert (out["x"].ravel().tolist(), out["y"].tolist()) == ([60, 40, 20], [0])
    with pytest.raises(netrun.NetrunError, match="list.txt:2: expected an image's path"):
        lists.read_images(Path(write("list.txt", "a.png 1\nb.png\n")))


def odd_labels(tops):
    Path("a.ppm").write_bytes(b"P6 1 1 255\n" + bytes(3))
    write("list.txt", "".join(f"a.ppm {label}\n" for label in ["4", "-1.7", "cat", "", "2,3", "1_0", "0.25"]))
    return layer("ImageData", "", tops, 'image_data_param { source: "list.txt" batch_size: 7 }', name="images")


@pytest.mark.parametrize("reader", ["", layer("Silence", "y", "", name="quiet")])
def test_labels_that_no_layer_uses_are_read_as_in_caffe(reader, logged):
    net = build(odd_labels("x y") + reader)
    assert net.forward(blobs=["y"])["y"].tolist() == [4, -1, 0, 0, 2, 1, 0]
    assert "list.txt:2" in logged.text
    assert build(odd_labels("x")).forward()["x"].shape == (7, 3, 1, 1)


@pytest.mark.parametrize("reader", [layer("EuclideanLoss", "x y", "loss"), layer("Power", "y", "y")])
def test_labels_that_a_layer_uses_must_be_whole(reader):
    with pytest.raises(netrun.NetrunError, match="layer 'images': list.txt:2: expected .* 'a.ppm -1.7'"):
        build(odd_labels("x y") + reader)


def test_paths_may_be_bytes():
    solver = netrun.get_solver(project('snapshot_prefix: "b"').encode())
    solver.snapshot()
    solver.step(1)
    solver.restore(b"b_iter_0.solverstate")
    assert solver.iter == 0
    solver.net.save(b"w.caffemodel")
    solver.net.save_hdf5(b"w.h5")
    for file in b"w.caffemodel", b"w.h5":
        net = netrun.Net(b"net.prototxt", file, netrun.TRAIN)
        np.testing.assert_array_equal(net.params["scores"][0].data, solver.net.params["scores"][0].data)


@pytest.mark.parametrize("joined", [range(1, 8), [7], [1, 2, 3, 4, 5]])
def test_a_window_file_may_break_its_lines_elsewhere(joined):
    lines = ["# 0", "a.png", "3", "4", "5", "2", "1 0.75 0 1 2 3", "0 0.25 1 1 2 2"]
    text = "".join(" \n"[index not in joined] + line for index, line in enumerate(lines))
    images, windows = lists.read_windows(Path(write("windows.txt", text)))
    assert (images, windows["overlap"].tolist()) == (["a.png"], [0.75, 0.25])
    assert windows["box"].tolist() == [[0, 1, 2, 3], [1, 1, 2, 2]]


def test_detections_are_clipped():
    options = "detection_output_param { num_classes: 2 confidence_threshold: 0.5 clip: 1 }"
    text = source("moves", 2, 4) + source("scores", 2, 2) + source("priors", 1, 2, 4)
    net = build(text + layer("DetectionOutput", "moves scores priors", "boxes", options), netrun.TEST)
    out = net.forward(moves=np.zeros((2, 4)), scores=np.eye(2), priors=np.array([[[-1, 0.5, 0.75, 2], [1] * 4]]))
    assert out["boxes"].ravel().tolist() == [1, 1, 1, 0, 0.5, 0.75, 1]


def test_respelling_never_changes_what_a_text_means():
    random = np.random.default_rng(0)
    for _ in range(200):
        layer_message = schema.LayerParameter(
            name="".join(random.choice(list("-? 01x#\"'\\\n"), 6)),
            loss_weight=random.integers(-9, 9, 4) * 10.0 ** random.integers(-9, 9, 4),
            reshape_param={"shape": {"dim": random.integers(-1, 110, 4)}},
        )
        text = text_format.MessageToString(layer_message, as_one_line=bool(random.integers(2)))
        assert text_format.Parse(respelt(text), schema.LayerParameter()) == layer_message
