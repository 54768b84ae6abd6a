import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from netrun.cli import netrun as command
from netrun.errors import NetrunError
from netrun.workflows.gradcheck import gradcheck
from tests.helpers import RANDOM, conv, data, dense, in_place, layer, pool, project, source, write

LAYERS = """
import numpy as np
import netrun


class Cube(netrun.Layer):
    def setup(self, bottom, top):
        self.blobs.add_blob(1)
        self.blobs[0].data[...] = 2

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        self.x = bottom[0].data.astype("f" if "single" in self.param_str else "d")
        self.mask = np.random.random(self.x.shape) + 1 if "random" in self.param_str else 1
        if "drifting" in self.param_str:
            self.mask = np.random.default_rng().random()
        top[0].data[...] = self.blobs[0].data * self.mask * self.x**3

    def backward(self, top, propagate_down, bottom):
        dy = top[0].diff * self.mask
        self.blobs[0].diff[...] += (dy * self.x**3).sum() * ("idle" not in self.param_str)
        bottom[0].diff[...] = dy * self.blobs[0].data * self.x**2 * (2.97 if "off" in self.param_str else 3)


class Watcher(netrun.Layer):
    def reshape(self, bottom, top):
        top[0].reshape()

    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data.max()
"""


def python(bottom, top, kind, options=""):
    return layer("Python", bottom, top, f'python_param {{ module: "cubes" layer: "{kind}" param_str: "{options}" }}')


@pytest.fixture
def cube(monkeypatch):
    write("cubes.py", LAYERS)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "cubes", raising=False)

    def net(options):
        text = source("x", 3, 4) + layer("DummyData", "", "label", "dummy_data_param { shape { dim: 3 } }")
        text += dense("x", "a", 5) + python("a", "b", "Cube", options)
        return write("net.prototxt", text + python("b", "top", "Watcher") + layer("SoftmaxWithLoss", "b label", "loss"))

    return net


def verdicts(results):
    return {
        checked.wired.layer.name: [f.blob for f in checked.findings if f.fault or not f.compared] for checked in results
    }


def test_a_right_net_passes_on_its_own_data():
    project()
    names = "conv conv_BatchNorm conv_Scale conv_ReLU pool pool_Dropout scores loss"
    assert verdicts(gradcheck("net.prototxt")) == {name: [] for name in names.split()}


def test_kinks_and_ties_are_stepped_around():
    text = source("x", 2, 2, 8, 8) + conv("x", "a", 3) + in_place("ReLU", "a") + layer("AbsVal", "a", "b")
    results = gradcheck(write("net.prototxt", text + pool("b", "c")), samples=60)
    assert verdicts(results) == {"a": [], "a_ReLU": [], "b": [], "c": []}
    assert results[3].findings[0].compared < 60


def test_a_recurrent_layer_and_one_without_fillers():
    text = source("x", 3, 2, 4) + layer(
        "DummyData", "", "on", "dummy_data_param { shape { dim: [3, 2] } data_filler { value: 1 } }"
    )
    text += layer("InnerProduct", "x", "a", "inner_product_param { num_output: 3 axis: 2 }")
    text += layer("LSTM", "a on", "h", f"recurrent_param {{ num_output: 3 {RANDOM} }}")
    assert verdicts(gradcheck(write("net.prototxt", text))) == {"a": [], "h": []}


def test_rules_that_are_no_derivative_are_left_out():
    text = source("x", 3, 4) + source("label", 3) + layer("Parameter", "", "a", "parameter_param { shape { dim: 4 } }")
    text += layer("RBM", "x a", "error p", "rbm_param { num_output: 2 }", name="rbm")
    text += layer("CenterLoss", "p label", "centre", "center_loss_param { num_output: 5 }")
    rbm, centre = gradcheck(write("net.prototxt", text))
    assert (rbm.findings, [(found.blob, found.fault) for found in centre.findings]) == ([], [("bottom 'p'", "")])


def test_missing_data_is_made_up(logged):
    text = data("gone", 64, "crop_size: 5") + dense("data", "a", 4) + layer("SoftmaxWithLoss", "a label", "loss")
    text += layer("HDF5Output", "a label", "", 'hdf5_output_param { file_name: "out.h5" }', name="out")
    assert verdicts(gradcheck(write("net.prototxt", text))) == {"a": [], "loss": []}
    assert "Using made-up data" in logged.text
    assert not Path("out.h5").exists()


@pytest.mark.parametrize(
    ("options", "wrong"),
    [
        ("", []),
        ("single", []),
        ("random", []),
        ("off", ["bottom 'a'"]),
        ("off single", ["bottom 'a'"]),
        ("idle", ["weights 0"]),
        ("drifting", ["forward"]),
    ],
)
def test_python_layers(cube, options, wrong):
    results = gradcheck(cube(options))
    assert verdicts(results) == {"a": [], "b": wrong, "loss": []}
    assert [finding.blob for finding in results[1].findings if finding.fault] == wrong


def test_the_command_names_the_layer_and_the_value(cube):
    assert CliRunner().invoke(command, ["gradcheck", cube("")]).stdout.endswith("checked: 3; no gradient is wrong\n")
    done = CliRunner().invoke(command, ["gradcheck", cube("off"), "--layer", "b"])
    assert str(done.exception) == "net.prototxt:4: layer 'b': its gradients are wrong"
    assert done.stdout.startswith("WRONG   b ")
    assert "bottom 'a': at [" in done.stdout
    with pytest.raises(NetrunError, match="did you mean 'loss'"):
        gradcheck("net.prototxt", layers=["los"])
    with pytest.raises(NetrunError, match="no gradient through the layer 'top'"):
        gradcheck("net.prototxt", layers=["top"])
