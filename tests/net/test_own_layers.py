"""A layer made of existing ops, in one file of a user's own, works in every command with no other edit."""

import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from netrun.coord_map import coord_map_from_to

import netrun
from netrun import layers as L
from netrun.cli import netrun as command
from netrun.layer_types import LayerType
from netrun.workflows.user_layers import load_layer_types
from netrun.workflows.visualize.activations import Activations, Subject
from tests.convert.runners import assert_same, drawn, execute, forward
from tests.helpers import build, conv, data, database, dense, layer, source, write

OWN_LAYERS = '''
from netrun.errors import require
from netrun.layer_types import LayerType
from netrun.layer_types.pooling import pooling_windows
from netrun.plan import ops


class MaxFeatureMap(LayerType):
    """The larger of the first and the second half of the channels."""

    def emit(self, net, x):
        half, odd = divmod(x.shape[1], 2)
        require(not odd, "the number of channels must be even")
        halves = [net.apply(ops.Slice(1, start, start + half), x) for start in (0, half)]
        return net.apply(ops.Maximum(), *halves)


class MixedPooling(LayerType):
    """Halfway between each window's largest value and its mean."""

    options = ("pooling_param",)

    def emit(self, net, x):
        p = self.param
        windows = pooling_windows(x.shape[2:], (p.kernel_size,) * 2, (p.stride,) * 2, (p.pad,) * 2)
        largest, mean = net.apply(ops.MaxPool(windows), x), net.apply(ops.AveragePool(windows), x)
        return net.apply(ops.Sum((0.5, 0.5)), largest, mean)
'''
OWN = layer("MaxFeatureMap", "conv", "mfm")
OWN += layer("MixedPooling", "mfm", "pool", "pooling_param { kernel_size: 3 stride: 2 }")
BODY = conv("data", "conv", 8) + OWN


@pytest.fixture(autouse=True)
def own_file(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    write("own.py", OWN_LAYERS)
    yield
    for name in "MaxFeatureMap", "MixedPooling":
        LayerType.types.pop(name, None)


def call(line):
    done = CliRunner().invoke(command, [*line.split(), "--layer-types", "own.py"], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.output


def write_project():
    """Returns the images, whose label is their brightest channel."""
    labels = np.arange(12) % 3
    images = np.random.default_rng(0).integers(0, 100, (12, 3, 9, 9)) + 150 * np.eye(3)[labels][..., None, None]
    head = dense("pool", "scores", 3) + layer("SoftmaxWithLoss", "scores label", "loss")
    write("net.prototxt", data(database("db", images, labels), 12, "scale: 0.01") + BODY + head)
    return np.float32(images * 0.01)


def test_they_train_and_deploy():
    images = write_project()
    settings = 'base_lr: 0.02 lr_policy: "fixed" max_iter: 60 snapshot_prefix: "run" random_seed: 1 solver_mode: CPU'
    write("solver.prototxt", f'net: "net.prototxt" {settings}')
    call("train solver.prototxt")
    call("convert net.prototxt -o deployed.prototxt")
    net = netrun.Net("deployed.prototxt", netrun.TEST, "run_iter_60.caffemodel")
    assert forward(net, {"data": images})["prob"].argmax(1).tolist() == [0, 1, 2] * 4
    field = Activations(Subject("net.prototxt", "run_iter_60.caffemodel", layer="pool")).field
    assert (field.first[0], field.step[0], field.size[0]) == (2, 2, 5)


def test_they_are_summarised_and_drawn():
    write_project()
    rows = {line.split()[0]: " ".join(line.split()) for line in call("summary net.prototxt").splitlines() if line}
    assert "MaxFeatureMap 12 x 4 x 7 x 7" in rows["mfm"] and "MixedPooling 12 x 4 x 3 x 3" in rows["pool"]
    call("draw net.prototxt -o net.dot")
    assert ">MixedPooling 3\N{MULTIPLICATION SIGN}3, stride 2<" in Path("net.dot").read_text("utf-8")


def test_a_layer_that_assumes_its_bottoms_shape_is_drawn(monkeypatch):
    class Rows(LayerType, abstract=True):
        def emit(self, net, x):
            _rows, _columns = x.shape
            return x

    monkeypatch.setitem(LayerType.types, "Rows", Rows)
    write("net.prototxt", source("x", 2, 3) + layer("Rows", "x", "y"))
    call("draw net.prototxt -o net.dot")
    assert ">Rows<" in Path("net.dot").read_text("utf-8")


def test_they_pass_coord_map():
    load_layer_types(["own.py"])
    image = L.Input()
    pooled = L.MixedPooling(L.MaxFeatureMap(L.Convolution(image, num_output=8, kernel_size=3)), kernel_size=3, stride=2)
    assert coord_map_from_to(pooled, image) == (1, 2, 2)


@pytest.mark.parametrize("suffix", ["onnx", "py"])
def test_they_export_with_free_sizes(suffix):
    if suffix == "py":
        pytest.importorskip("torch")
    load_layer_types(["own.py"])
    net = build(source("data", 1, 3, 9, 9) + BODY, netrun.TEST)
    net.save("net.caffemodel")
    call(f"convert net.prototxt net.caffemodel -o model.{suffix}")
    inputs = {"data": drawn(2, 3, 13, 11)}
    assert_same(execute(f"model.{suffix}", inputs, ["pool"]), forward(net, inputs))
