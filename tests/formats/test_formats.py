import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import descriptor_pb2

import netrun
from netrun import NetrunError
from netrun.formats import schema
from netrun.formats.definitions import prototxt
from netrun.formats.outputs import write_whole
from netrun.formats.weights import blobs, caffemodel
from tests.helpers import build, conv, dense, in_place, layer, norm, pool, source, write

ROOT = Path(__file__).parents[2]
NET = source("x", 1, 2, 4, 4) + "# größe { layer {\n" + conv("x", "y", 3)


def test_the_committed_schema_is_that_of_the_proto_files():
    subprocess.run([sys.executable, ROOT / "tools/build-schema", "fresh"], check=True)
    fresh, committed = (
        descriptor_pb2.FileDescriptorSet.FromString(path.read_bytes())
        for path in (Path("fresh"), ROOT / "netrun/formats/schema.binpb")
    )
    assert fresh == committed


@pytest.mark.parametrize(
    "content",
    [
        NET.encode("utf-8-sig"),
        NET.replace("\n", "\r\n").encode(),
        NET.replace("\n", "\r").encode(),
        NET.encode("latin-1"),
    ],
)
def test_prototxts_as_editors_save_them(content):
    Path("saved").write_bytes(content)
    saved = prototxt.read_net("saved")
    assert saved.message == prototxt.read_net(write("clean", NET)).message
    assert saved.place(1) == "saved:3: layer 'y'"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            NET.replace("kernel_size", "kernal_size"),
            r"file:3: ConvolutionParameter has no field 'kernal_size'; did you mean 'kernel_size'",
        ),
        (pool("x", "y", "pool: MEAN"), r"file:1: MEAN is not a value of .*; known: AVE, MAX, STOCHASTIC"),
        ('net: "a"', "file:1:1: .*this looks like a solver, not a net"),
        (NET[:-3], 'file:3:.*Expected "}"'),
        ("", "file is empty"),
        ("version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("\n<!DOCTYPE html>", "web page"),
        ("\n\x03abc\0", "not UTF-8 text"),
    ],
)
def test_bad_prototxts(content, message):
    with pytest.raises(NetrunError, match=message):
        prototxt.read_net(write("file", content))


def test_an_inline_nets_layers_have_lines():
    solver = prototxt.read_solver(
        write("solver", f"base_lr: 1\ntest_net_param {{\n{NET}}}\ntest_net_param {{\n{NET}}}")
    )
    assert solver.inline_net("test_net_param", 1).place(1) == "solver:10: layer 'y'"


def test_layers_in_a_list():
    assert build(
        'layer: [{ type: "Input" top: "x" input_param { shape {} } },\n { type: "TanH" bottom: "x" top: "y" }]'
    ).outputs == ["y"]


def test_a_saved_net_is_an_ordinary_net_parameter():
    net = build('name: "n"\n' + NET)
    net.save("w", diffs=True)
    saved = schema.NetParameter.FromString(Path("w").read_bytes())
    assert (saved.name, saved.layer[1].type, saved.layer[1].convolution_param.num_output) == ("n", "Convolution", 3)
    np.testing.assert_array_equal(saved.layer[1].blobs[0].data, net.params["y"][0].data.ravel())
    assert len(saved.layer[1].blobs[0].diff) == 54


@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 1, 4, 3, 2)])
def test_blobs_round_trip(shape):
    values, blob = np.random.default_rng(0).standard_normal(shape, "f"), schema.StoredBlob()
    blobs.store(blob, values)
    np.testing.assert_array_equal(
        blobs.to_array(schema.StoredBlob.FromString(blob.SerializeToString())).values, values, strict=True
    )


def test_a_failed_write_leaves_the_old_file(monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    write("file", "old")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(NetrunError, match="cannot write file: No space left"):
        write_whole("file", b"new")
    assert [path.read_text() for path in Path().iterdir()] == ["old"]


def test_damaged_caffemodels_give_weights_or_a_clear_error():
    build(NET).save("good")
    content, random, refused = Path("good").read_bytes(), np.random.default_rng(0), 0
    for _ in range(300):
        damaged = bytearray(content[: random.choice([len(content), random.integers(1, len(content))])])
        damaged[random.integers(len(damaged))] = random.integers(256)
        Path("bad").write_bytes(damaged)
        try:
            caffemodel.read_weights("bad")
        except NetrunError as error:
            refused += str(error).startswith("bad")
    assert refused > 100


def test_mutated_prototxts_run_or_give_a_clear_error():
    text = (
        "force_backward: true "
        + source("x", 2, 2, 6, 6)
        + source("label", 2)
        + conv("x", "a", 4, "kernel_size: 3 pad: 1 group: 2")
    )
    text += norm("a") + in_place("LRN", "a", "lrn_param { local_size: 3 }") + pool("a", "p") + in_place("Dropout", "p")
    text += (
        layer("Concat", "p p", "c", "concat_param { axis: 1 }")
        + dense("c", "s", 3, "axis: 1")
        + layer("SoftmaxWithLoss", "s label", "loss")
    )
    words, random, outcomes = (
        text.replace("[", "[ ").replace("]", " ]").replace(",", " ,").split(),
        np.random.default_rng(0),
        [],
    )
    numbers = [i for i, word in enumerate(words) if word.isdigit()]
    for _ in range(400):
        mutant = list(words)
        mutant[random.choice(numbers)] = str(random.choice([0, 1, 2, 3, 5, -1]))
        if random.random() < 0.3:
            mutant[random.integers(len(words))] = random.choice(words)
        try:
            net = build(" ".join(mutant), random.choice([netrun.TRAIN, netrun.TEST]).item())
            net.forward()
            net.backward()
            outcomes.append("ran")
        except NetrunError as error:
            outcomes.append(str(error).split(":")[0])
    assert set(outcomes) == {"ran", "net.prototxt"}
