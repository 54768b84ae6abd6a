"""Python layers, and the other layers that split a net's plan."""

import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

import netrun
from netrun import NetrunError
from tests.helpers import assert_close, build, conv, dense, exact, layer, run, source, write
from tests.plan.nets import random_net

LAYERS = """
import caffe
import numpy as np

class TanH(caffe.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)
    def forward(self, bottom, top):
        top[0].data[...] = np.tanh(bottom[0].data)
    def backward(self, top, propagate_down, bottom):
        assert propagate_down[0]
        bottom[0].diff[...] = top[0].diff * (1 - top[0].data ** 2)

class Sum(TanH):
    def forward(self, bottom, top):
        top[0].data[...] = sum(x.data for x in bottom)
    def backward(self, top, propagate_down, bottom):
        for x in bottom:
            x.diff[...] = top[0].diff

class Images(caffe.Layer):
    \"\"\"Of another size every time, as detectors' data layers give.\"\"\"
    def setup(self, bottom, top):
        self.calls = 0
        top[0].reshape(1, 2, 5, 5)
        top[1].reshape(1)
    def forward(self, bottom, top):
        self.calls += 1
        top[0].reshape(self.calls % 3 + 1, 2, 4 + self.calls % 5, 5)
        top[1].reshape(top[0].num)
        top[1].data[...] = np.arange(top[0].num) % 2
        top[0].data[...] = top[1].data[:, None, None, None] * 2 - 1

class Filters(TanH):
    def setup(self, bottom, top):
        self.blobs.add_blob()
        self.blobs[0].reshape(*bottom[0].shape)
        self.held = self.blobs[0].data
        self.held[...] = float(self.param_str)
    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data * self.held
    def backward(self, top, propagate_down, bottom):
        self.blobs[0].diff[...] += top[0].diff * bottom[0].data

class Watcher(caffe.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(1)
    def forward(self, bottom, top):
        top[0].data[...] = self.phase + len(self.param_str_)

class Plain:
    pass
"""


@pytest.fixture(autouse=True)
def layers(tmp_path, monkeypatch):
    write("mine.py", LAYERS)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("mine", None)


def python(kind, bottoms, top, extra="", text="", module="mine"):
    return layer(
        "Python", bottoms, top, f'{extra} python_param {{ module: "{module}" layer: "{kind}" param_str: "{text}" }}'
    )


@pytest.mark.parametrize("forced", [True, False])
@pytest.mark.parametrize("seed", range(25))
def test_python_layers_in_random_nets_equal_the_built_in_ones(seed, forced):
    text = random_net(seed).replace("true", str(forced), 1) + layer("EuclideanLoss", "b7 b4", "loss")
    mixed = text
    for kind, mine in ("TanH", "TanH"), ("Eltwise", "Sum"):
        mixed = mixed.replace(f'type: "{kind}"', f'type: "Python" python_param {{ module: "mine" layer: "{mine}" }}')
    want = run(build(text, backend=exact()))
    for keep in None, ():
        got = run(build(mixed, keep=keep))
        # As in Caffe, a split that a Python layer reads has only that layer's gradient.
        got = {name: x for name, x in got.items() if "_split_" not in name}
        # Blobs that no gradient reaches are not compared.
        assert_close(
            {name: x for name, x in got.items() if name.endswith("data") or "/" in name or forced}, want, floor=2e-5
        )


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_training_on_shapes_that_change_inside_forward(device, request):
    if device == "gpu":
        request.getfixturevalue("gpu")
        netrun.set_mode_gpu()
    text = python("Images", "", "x label") + conv("x", "a", 4) + python("TanH", "a", "b")
    text += layer("Pooling", "b", "p", "pooling_param { global_pooling: true }") + dense("p", "s", 2)
    text += python("Watcher", "s", "seen", text="abc") + layer("SoftmaxWithLoss", "s label", "loss")
    solver = netrun.get_solver(
        write("s", f'lr_policy: "fixed" base_lr: 0.2 iter_size: 2 random_seed: 1 net_param {{ {text} }}'), keep=()
    )
    solver.step(40)
    assert solver.net.layers[0].calls == 80
    assert solver.net.blobs["loss"].data < 0.05
    assert solver.net.blobs["seen"].data == 3


def test_a_python_layers_blobs_are_learned_saved_and_shared():
    text = source("x", 2, 3, 2, 2) + python("Filters", "x", "y", "loss_weight: 2", "0.5")
    solver = netrun.get_solver(
        write("s", f'lr_policy: "fixed" base_lr: 0.1 test_iter: 1 test_interval: 9 net_param {{ {text} }}')
    )
    solver.net.blobs["x"].data[...] = solver.test_nets[0].blobs["x"].data[...] = 1
    assert solver.net._forward(0, 1) == 24
    solver.step(2)
    np.testing.assert_allclose(solver.net.layers[1].held, 0.1, atol=1e-6)
    np.testing.assert_allclose(solver.test_nets[0].params["y"][0].data, 0.1, atol=1e-6)
    solver.net.save("w")
    np.testing.assert_allclose(build(text, weights="w").forward(x=np.ones((2, 3, 2, 2)))["y"], 0.1, atol=1e-6)


@pytest.mark.parametrize(
    ("module", "kind", "message"),
    [
        ("absent", "A", "cannot import 'absent'.*PYTHONPATH"),
        ("mine", "Tanh", "has no 'Tanh'; did you mean 'TanH'"),
        ("mine", "Plain", "not a subclass of netrun.Layer"),
        ("old", "A", "old.py:1: .*must be Python 3"),
    ],
)
def test_unusable_python_layers(module, kind, message):
    write("old.py", 'print "hello"')
    with pytest.raises(NetrunError, match=f"net.prototxt:1: layer 'y': .*{message}"):
        build(python(kind, "", "y", module=module))


def test_hdf5_output_appends_and_spares_an_earlier_file():
    write("out.h5", "earlier")
    net = build(
        source("x", 2, 3)
        + source("label", 2)
        + layer("HDF5Output", "x label", "", 'hdf5_output_param { file_name: "out.h5" }', "o")
    )
    for value in 1, 2:
        net.forward(x=np.full((2, 3), value), label=np.zeros(2))
    with h5py.File("out.h5") as file:
        assert file["data"][:, 0, 0, 0].tolist() == [1, 1, 2, 2]
        assert file["label"].shape == (4, 1, 1, 1)
    assert Path("out.h5.previous-1").read_text() == "earlier"
