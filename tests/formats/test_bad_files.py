"""Files that are wrong, too large or damaged give a result or a clear error."""

import contextlib
import gzip
import re
from pathlib import Path

import h5py
import numpy as np
import pytest

import netrun
from netrun import NetrunError
from netrun.formats import limits, schema
from netrun.formats.definitions import prototxt
from netrun.formats.weights import blobs, caffemodel
from netrun.net.definition.graph import NetGraph
from netrun.net.definition.wiring import NetChoice
from tests.helpers import build, conv, exact, layer, norm, source, write
from tests.layer_types.test_gradients import CASES

NET = source("x", 1, 2, 4, 4) + conv("x", "y", 3) + norm("y")


def error_of(read, content):
    Path("file").write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(NetrunError) as raised:
        read("file")
    return str(raised.value)


def test_every_unknown_name_is_listed_with_its_lines_and_fork():
    text = """layer { type: "DenseBlock" transform_param { noise_param { inner: 1 deeper { x: Y } } mirrow: true } }
        layer: [{ type: "Convolusion" }, < type: 'Convolusion' loss_param: { normalization: EACH } >]  # a: {
        layer { name: "odd: {" type: "ReLU" relu_param { negative_slope: inf engine: CUDNN } mine: [1, 2] }"""
    assert error_of(prototxt.read_net, text).splitlines() == [
        "file: netrun does not know these names:",
        "  line 1: unknown layer type 'DenseBlock', which is from the fork senlinuc/caffe_ocr",
        "  line 1: TransformationParameter has no field 'noise_param', which is from the fork weiliu89/caffe",
        "  line 1: TransformationParameter has no field 'mirrow'; did you mean 'mirror'?",
        "  line 2: unknown layer type 'Convolusion'; did you mean 'Convolution'?",
        "  line 2: EACH is not a value of LossParameter.NormalizationMode; known: "
        "BATCH_SIZE, FULL, NONE, PRE_FIXED, VALID",
        "  line 3: LayerParameter has no field 'mine'",
    ]


def test_unknown_types_are_listed_for_the_phase_that_has_them():
    text = NET + layer("RegionLoss", "y", "a", "include { phase: TRAIN }")
    with pytest.raises(NetrunError, match="net.prototxt:5: layer 'a': .* gklz1982/caffe-yolov2"):
        build(text)
    assert build(text, netrun.TEST).outputs == ["y"]
    with pytest.raises(NetrunError, match=r"line 5: .*'RegionLoss'.*\n  line 6: unknown layer type 'Mine'"):
        build(text + layer("Mine", "y", "b"))


def test_harmless_fields_of_forks_change_nothing():
    text = NET.replace("kernel_size", "engine: MKL2017 kernel_size").replace("bottom", "forward_math: FLOAT bottom")
    first, second = (build(each).forward(x=np.eye(4)[None, None])["y"] for each in (NET, f'engine: "MKLDNN" {text}'))
    np.testing.assert_array_equal(first, second)
    assert prototxt.read_solver(write("solver", 'eval_type: "detection" max_iter: 3')).message.max_iter == 3


def test_files_of_the_wrong_kind():
    build(NET).save("weights")
    weights, state = Path("weights").read_bytes(), schema.StoredState(iter=5, learned_net="w").SerializeToString()
    for read, content, message in [
        (prototxt.read_solver, NET, "file:1:1: a solver has no field 'layer'; this looks like a net"),
        (prototxt.read_net, 'item { name: "a" }', "this looks like a label map, not a net"),
        (prototxt.read_net, weights, "file is not UTF-8 text, .* may be swapped"),
        (prototxt.read_net, NET.encode("utf-16"), "file is UTF-16 text; save it as UTF-8"),
        (caffemodel.read_weights, NET, "file is text, .* may be swapped"),
        (caffemodel.read_weights, "", "file is empty"),
        (caffemodel.read_weights, "version https://git-lfs.github.com/spec/v1\noid sha256:0", "Git LFS pointer"),
        (caffemodel.read_weights, "\ufeff\r\n<!doctype html>", "file is a web page"),
        (caffemodel.read_weights, weights[:-9], f"cut short: .* but a layer ends at {len(weights)}"),
        (caffemodel.read_weights, state, "it looks like a solverstate"),
        (caffemodel.read_weights, gzip.compress(weights), "it looks like a gzip archive"),
        (caffemodel.read_weights, b"\n\x01n", "file holds no layers"),
    ]:
        assert re.search(message, error_of(read, content))


def test_files_past_the_limits():
    layers = "layer {}\n" * (limits.MOST_LAYERS + 1)
    for read, content, message in [
        (prototxt.read_net, " " * (limits.MOST_TEXT_BYTES + 1), "limit of 16 MiB"),
        (prototxt.read_net, "layer {" + "a <" * limits.MOST_NESTING, "limit of 32 levels"),
        (prototxt.read_net, layers, "limit of 50,000 layers"),
        (prototxt.read_net, "layer {" + "a {}" * limits.MOST_BLOCKS, "500,000 blocks"),
        (prototxt.read_solver, f"net_param {{ {layers} }}", "limit of 50,000 layers"),
        (caffemodel.read_weights, b"\x12\0" * (2 * limits.MOST_LAYERS + 1), "limit of 100,000 layers"),
    ]:
        assert message in error_of(read, content)
    with Path("file").open("r+b") as file:
        file.truncate(2**31)
    with pytest.raises(NetrunError, match="limit of 2 GiB"):
        caffemodel.read_weights("file")


def test_braces_in_comments_and_names_are_no_nesting():
    assert build(f"# {'{' * 99}\nname: '\\'{'<' * 99}' {NET}").name == "'" + "<" * 99


@pytest.mark.parametrize("shape", [[0, 2**62, 2**62], [1] * 99, [-1, -1]])
def test_impossible_stored_shapes(shape):
    with pytest.raises(NetrunError, match="cannot have the shape"):
        blobs.to_array(schema.StoredBlob(shape={"dim": shape}))


def test_an_hdf5_caffemodel_cannot_read_other_files_or_claim_any_size():
    for options, message in [
        ({"external": [("other", 0, 4)]}, "in another file"),
        ({"shape": 2**40}, "past the limit"),
    ]:
        with h5py.File("file", "w") as file:
            file.create_dataset("data/y/0", **{"shape": 1, "dtype": "f"} | options)
        with pytest.raises(NetrunError, match=f"file: layer 'y' .*{message}"):
            caffemodel.read_weights("file")


def spliced(random, content):
    """With a stretch deleted, repeated or overwritten, or the end cut off."""
    start = random.integers(len(content))
    stop = start + random.choice([1, 1, 2, 9, len(content)])
    middle = [b"", content[start:stop] * 2, random.bytes(1), b"\xff" * 9][random.integers(4)]
    return content[:start] + middle + content[stop:]


@pytest.mark.filterwarnings("ignore:.*encountered in cast")
@pytest.mark.parametrize("save", ["save", "save_hdf5"])
def test_spliced_caffemodels(save):
    net, random, loaded = build(NET, backend=exact()), np.random.default_rng(1), []
    getattr(net, save)("good")
    for _ in range(400):
        Path("bad").write_bytes(spliced(random, Path("good").read_bytes()))
        try:
            loaded.append(net.copy_from("bad"))
        except NetrunError as error:
            assert "bad" in str(error)
    assert 10 < len(loaded) < 390


def test_spliced_prototxts():
    random, texts, built = np.random.default_rng(1), list(CASES.values()), []
    for _ in range(1000):
        Path("bad").write_bytes(spliced(random, texts[random.integers(len(texts))].encode()))
        try:
            built.append(NetGraph.of(NetChoice(prototxt.read_net("bad"))).check())
        except NetrunError as error:
            assert str(error).startswith("bad")
    assert 10 < len(built) < 990


DETECTOR = source("x", 2, 4, 2, 2) + layer("PriorBox", "x x", "p", "prior_box_param { min_size: 1 }")
DETECTOR += source("s", 2, 8) + layer("DetectionOutput", "x s p", "y", "detection_output_param { num_classes: 2 }")
SMALL, LARGE = [0, 1, 2, 3, 5, -1, -2], [2**31 - 1, 2**32 - 1, -(2**31), 10**5]


def set_any_option(random, message, numbers):
    field = message.DESCRIPTOR.fields[random.integers(len(message.DESCRIPTOR.fields))]
    held, value = getattr(message, field.name), numbers[random.integers(len(numbers))]
    if field.message_type:
        return set_any_option(random, held.add() if hasattr(held, "add") else held, numbers)
    if field.type == field.TYPE_FLOAT and random.random() < 0.5:
        value = random.choice([0.5, 1e-40, 1e38, np.inf, -np.inf, np.nan])
    with contextlib.suppress(TypeError, ValueError, OverflowError):  # the field cannot hold it
        held.append(value) if hasattr(held, "append") else setattr(message, field.name, value)


def mutant(seed, numbers):
    """One of the gradient tests' nets, with options or sizes changed."""
    random, texts = np.random.default_rng(seed), [*CASES.values(), *[DETECTOR] * 4]
    definition = prototxt.read_net(write("bad", "force_backward: true\n" + texts[seed % len(texts)]))
    for _ in range(random.integers(1, 4)):
        spec = definition.message.layer[random.integers(len(definition.message.layer))]
        if spec.type == "Input":
            sides = spec.input_param.shape[0].dim
            sides[random.integers(len(sides) + 1) :] = [abs(random.choice(numbers))] * random.integers(3)
        elif options := netrun.layer_types.LayerType.types[spec.type].options:
            set_any_option(random, getattr(spec, options[random.integers(len(options))]), numbers)
    return definition


def test_nets_with_any_options_run_or_name_the_layer():
    ran, seeds = 0, range(2000)
    for seed in seeds:
        try:
            net = netrun.Net(mutant(seed, SMALL), seed % 2, backend=exact())
            net.forward()
            net.backward()
            ran += 1
        except NetrunError as error:
            assert re.match(r"bad:\d+: layer '", str(error)), seed
    assert 0.2 < ran / len(seeds) < 0.8


def test_huge_options_are_refused_before_anything_is_allocated():
    problems = [
        layer.problem
        for seed in range(1000)
        for layer in NetGraph.of(NetChoice(mutant(seed, SMALL + LARGE * 2))).layers
    ]
    assert sum("past the limit" in str(problem) for problem in problems) > 20
