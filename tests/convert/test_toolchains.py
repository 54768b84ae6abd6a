"""What an export offers to other toolchains: opsets, cuts, preprocessing, metadata, narrow types, and `compare`."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from PIL import Image

import netrun
from netrun.backends import Backend
from netrun.cli import netrun as command
from netrun.convert.check import MismatchError
from netrun.convert.site import OP_RULES
from netrun.convert.targets import onnx_writer
from netrun.errors import NetrunError
from netrun.net.definition.model_card import read_card
from netrun.plan import ops
from netrun.workflows.convert.compare import compare
from netrun.workflows.image_files import Overrides
from tests.convert.runners import assert_same, convert, drawn, execute, forward, loaded, saved
from tests.helpers import conv, data, database, dense, in_place, layer, norm, pool, source, write

BOTH = "net.prototxt net.caffemodel"
X = {"x": drawn(2, 3, 9, 8)}
SMALL = source("x", 2, 3, 9, 8) + conv("x", "a", 4) + norm("a") + in_place("ReLU", "a")
SMALL += conv("a", "b", 40) + layer("Slice", "b", "left right") + dense("left", "y", 3)
COLOURS = "blue", "green", "red"


def kinds(path="model.onnx"):
    return [node.op_type for node in onnx.load(path).graph.node]


@pytest.mark.parametrize("opset", [None, 12, 13, 18, 21])
def test_operators_whose_form_depends_on_the_opset(opset):
    text = source("x", 2, 3, 9, 8) + layer("Softmax", "x", "softmax") + layer("MVN", "x", "mvn")
    text += layer("Normalize", "x", "norm") + layer("Upsample", "x", "up", "upsample_param { scale: 2 }")
    text += layer("Interp", "x", "zoom", "interp_param { zoom_factor: 2 }") + layer("Threshold", "x", "ties")
    text += layer("ArgMax", "ties", "best", "argmax_param { axis: 1 }")
    net, x = saved(text), {"x": drawn(3, 3, 5, 6)}
    convert(BOTH, "model.onnx", opset=opset)
    assert onnx.load("model.onnx").opset_import[0].version == (opset or 11)
    assert_same(execute("model.onnx", x, net.outputs), forward(net, x))


def test_graphs_are_plain():
    within = layer("LRN", "a", "y", "lrn_param { norm_region: WITHIN_CHANNEL alpha: 1 }")
    saved(source("x", 2, 3, 9, 8) + layer("Scale", "x", "a") + within + layer("Upsample", "y", "z"))
    convert(BOTH, "model.onnx")
    assert kinds() == ["Mul", "Mul", "Pad", "AveragePool", "Add", "Pow", "Mul", "Resize"]
    assert "mode" in [attribute.name for attribute in onnx.load("model.onnx").graph.node[-1].attribute]


def test_priors_that_are_an_output_come_from_a_node_that_reads_the_input():
    net = saved(source("x", 2, 3, 9, 8) + layer("PriorBox", "x x", "y", "prior_box_param { min_size: 3 }"))
    convert(BOTH, "model.onnx", fixed_shape=True)
    assert kinds() == ["Slice", "Reshape", "Mul", "Add"]
    assert_same(execute("model.onnx", X, ["y"]), forward(net, X))


@pytest.mark.parametrize(("kernel", "constant"), [(1, True), (2, False)])
def test_a_crop_needs_no_sizes_if_it_always_cuts_as_much(kernel, constant):
    grow = layer("Deconvolution", "p", "up", f"convolution_param {{ num_output: 2 kernel_size: 4 stride: {kernel} }}")
    text = source("x", 2, 3, 9, 8) + pool("x", "p", f"kernel_size: {kernel} stride: {kernel}") + grow
    net, x = saved(text + layer("Crop", "up x", "y", "crop_param { offset: 1 }")), {"x": drawn(1, 3, 6, 7)}
    convert(BOTH, "model.onnx")
    assert ("Shape" not in kinds()) == constant
    assert_same(execute("model.onnx", x, ["y"]), forward(net, x))


@pytest.mark.parametrize("fold", [False, True])
@pytest.mark.parametrize("suffix", ["onnx", "prototxt", "npz", "py"])
def test_a_net_is_cut_and_folded_for_every_format(suffix, fold):
    net = saved(SMALL)
    forward(net, X)
    want = {name: net.blobs[name].data for name in ("a", "right")}
    convert(BOTH, f"cut.{suffix}", outputs=["a", "right"], fold=fold)
    if suffix == "npz":
        convert("cut.prototxt cut.npz", "cut.caffemodel")
    if suffix in ("onnx", "py"):
        assert_same(execute(f"cut.{suffix}", X, list(want)), want)
    else:
        assert_same(forward(loaded("cut"), X), want)
    text = {"onnx": lambda: str(kinds("cut.onnx")), "py": Path("cut.py").read_text}
    assert ("BatchNorm" in text.get(suffix, Path("cut.prototxt").read_text)()) != fold
    assert not list(Path().glob(".*"))


def test_an_import_is_folded():
    net = saved(SMALL)
    convert(BOTH, "model.onnx")
    convert("model.onnx", "back.prototxt", fold=True, input_shapes={"x": (2, 3, 9, 8)})
    assert "BatchNorm" not in Path("back.prototxt").read_text()
    assert_same(forward(loaded("back"), X), forward(net, X))


@pytest.mark.parametrize(
    ("output", "options", "message"),
    [
        ("m.onnx", {"outputs": ["lefty"]}, "no blob 'lefty'; did you mean 'left'"),
        ("m.onnx", {"outputs": ["x", "y"]}, "'x' is an input"),
        ("m.onnx", {"opset": 99}, "the opset must be from 11"),
        ("m.onnx", {"preprocess": True}, "records no preprocessing"),
        ("m.onnx", {"preprocess": True, "overrides": Overrides(mean=[1, 2])}, "not for the 3 channels"),
        ("m.onnx", {"int8": True}, "give --images"),
        ("m.npz", {"half": True}, "are for writing ONNX"),
    ],
)
def test_flags_that_cannot_be_followed(output, options, message):
    saved(SMALL)
    with pytest.raises(NetrunError, match=message):
        convert(BOTH, output, **options)
    assert sorted(map(str, Path().iterdir())) == ["net.caffemodel", "net.prototxt"]


@pytest.mark.parametrize("half", [False, True])
def test_many_weights_become_external_data(half, monkeypatch):
    monkeypatch.setattr(onnx_writer, "MOST_INSIDE", 4096)
    net = saved(SMALL)
    assert convert(BOTH, "out/model.onnx", half=half).files == [Path("out/model.onnx"), Path("out/model.onnx.data")]
    assert Path("out/model.onnx").stat().st_size < 4096
    assert_same(execute("out/model.onnx", X, net.outputs), forward(net, X), 1e-2 if half else 1e-4)
    assert compare([*BOTH.split(), "out/model.onnx"], tolerance=1e-2).first is None


@pytest.mark.parametrize(
    ("fault", "words"),
    [(lambda g, x: g.call("Clip", x, -20.0, 20.0), "large inputs"), (lambda g, x: x * x / x, "inputs of zero")],
)
def test_the_check_finds_what_usual_inputs_miss(fault, words, monkeypatch):
    monkeypatch.setitem(OP_RULES, ops.Abs, lambda site, node, x: site.target.call("Abs", fault(site.target, x)))
    write("net.prototxt", source("x", 2, 3) + layer("AbsVal", "x", "y"))
    with pytest.raises(MismatchError, match=f"'y' is the first that differs on {words}"):
        convert("net.prototxt", "model.onnx")


def test_a_net_that_overflows_on_large_inputs_still_converts():
    write("net.prototxt", source("x", 2, 30) + layer("Exp", "x", "e") + layer("MVN", "e", "y"))
    assert convert("net.prototxt", "model.onnx").files


@pytest.mark.parametrize("mean", [[10, 20, 30], "mean.npy"])
@pytest.mark.parametrize("suffix", ["onnx", "caffemodel"])
def test_preprocessing_is_built_in(suffix, mean):
    net, image = saved(SMALL), np.random.default_rng(0).uniform(0, 255, (3, 12, 11)).astype("f")
    np.save("mean.npy", image)
    convert(BOTH, f"model.{suffix}", preprocess=True, overrides=Overrides(mean, [0.01, 0.02, 0.03], rgb=True))
    pixels = np.abs(X["x"]) * 50
    centred = pixels[:, ::-1] - (image[:, 1:10, 1:9] if mean == "mean.npy" else np.reshape(mean, (3, 1, 1)))
    want = forward(net, {"x": centred * np.reshape([0.01, 0.02, 0.03], (3, 1, 1))})
    x = {"x": pixels}
    assert_same(execute("model.onnx", x, list(want)) if suffix == "onnx" else forward(loaded("model"), x), want)


@pytest.fixture
def classifier():
    """A net that names an image's brightest channel, with its test data and a folder, where one label in four lies."""
    labels = np.arange(12) % 3
    pixels = (
        np.random.default_rng(0).integers(0, 100, (12, 3, 8, 8)) + 150 * np.eye(3, dtype=int)[labels, :, None, None]
    )
    labels[:3] = 1, 2, 0
    database("lmdb", pixels, labels)
    write("lmdb/classes.txt", "\n".join(COLOURS))
    for number, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        Path("photos", COLOURS[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(image[::-1].transpose(1, 2, 0))).save(f"photos/{COLOURS[label]}/{number}.png")
    text = data("lmdb", 4, "scale: 0.01 mean_value: 100 crop_size: 6 rgb: true") + conv(
        "data", "a", 3, "kernel_size: 1"
    )
    text += in_place("ReLU", "a") + pool("a", "p", "pool: AVE global_pooling: true") + dense("p", "scores", 3)
    net = netrun.Net(
        write("net.prototxt", text + layer("SoftmaxWithLoss", "scores label", "loss")), netrun.TEST, backend=Backend()
    )
    net.params["a"][0].data[..., 0, 0], net.params["scores"][0].data[...] = np.eye(3), np.eye(3)[::-1]
    net.params["a"][1].data[...] = net.params["scores"][1].data[...] = 0
    net.save("net.caffemodel")


def test_classes_and_preprocessing_are_metadata_and_come_back(classifier):
    convert(BOTH, "model.onnx", fixed_shape=True)
    metadata = {entry.key: entry.value for entry in onnx.load("model.onnx").metadata_props}
    steps = json.loads(metadata["preprocessing"])
    assert json.loads(metadata["classes"]) == list(COLOURS)
    assert [steps[key] for key in ("channels", "resize", "crop", "mean")] == ["RGB", [8, 8], [6, 6], [100]]
    convert("model.onnx", "back.caffemodel")
    assert read_card("back.caffemodel") == read_card("net.caffemodel")


@pytest.mark.parametrize(("images", "preprocess"), [(None, False), (None, True), ("photos", False), ("photos", True)])
@pytest.mark.parametrize(("flag", "kind"), [("half", "FLOAT16"), ("int8", "INT8")])
def test_narrow_types_are_scored(flag, kind, images, preprocess, classifier):
    result = convert(BOTH, "model.onnx", images=images, preprocess=preprocess, **{flag: True})
    assert f"Top-1 accuracy: 75.00% in float32 and 75.00% in {kind.lower()}" in result.narrowing
    onnx.checker.check_model("model.onnx", full_check=True)
    model = onnx.load("model.onnx")
    assert {onnx.TensorProto.DataType.Name(x.data_type) for x in model.graph.initializer if x.dims[1:] == [3]} == {kind}
    assert [entry.key for entry in model.metadata_props] == ["classes", "preprocessing", "netrun.card"]


def test_without_labels_the_error_is_told(classifier):
    assert "the largest difference is 0.0" in convert(BOTH, "model.onnx", int8=True, images="photos/red").narrowing


def test_an_overflow_of_float16_is_refused():
    net = saved(source("x", 1, 30) + dense("x", "a", 30) + dense("a", "b", 30) + dense("b", "y", 2))
    net.params["a"][0].data[...] = net.params["b"][0].data[...] = 1000
    net.save("net.caffemodel")
    with pytest.raises(MismatchError, match="'b' overflows float16"):
        convert(BOTH, "model.onnx", half=True)


def test_compare_names_the_first_blob_that_departs_and_the_layer_at_fault():
    net = saved(SMALL)
    convert(BOTH, "model.onnx")
    assert CliRunner().invoke(command, ["compare", "model.onnx", *BOTH.split()]).exit_code == 0
    net.params["b"][0].data[0] += 0.1
    net.save("other.caffemodel")
    for files in "net.prototxt net.caffemodel other.caffemodel", "model.onnx other.caffemodel net.prototxt":
        found = compare(files.split())
        assert list(found.blobs) == ["a", "b", "left", "right", "y"]
        assert found.blobs["y"].share > 1e-3 > found.own["y"].share
        result = CliRunner().invoke(command, ["compare", *files.split()])
        assert (result.exit_code, result.output.splitlines()[-1]) == (1, "'b' is the first that departs")
    with pytest.raises(NetrunError, match="give two models, not 1"):
        compare(BOTH.split())


def test_compare_prepares_images_as_each_model_records(classifier):
    convert(BOTH, "plain.onnx")
    convert(BOTH, "built.onnx", preprocess=True)
    for other in BOTH.split(), ["plain.onnx"]:
        found = compare(["built.onnx", *other], ["photos"])
        assert (list(found.blobs), found.first) == (["a", "p", "scores", "prob"], None)
