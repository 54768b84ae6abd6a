"""The forks' layers against their formulas in PyTorch, on every backend, and exported."""

import numpy as np
import pytest

from netrun.backends.cuda.backend import CudaBackend
from tests.convert.runners import FORMATS, assert_same, convert, execute, forward, saved
from tests.helpers import Poisoned, assert_close, build, exact
from tests.layer_types.forks.formulas import CASES, drawn_inputs


def both_passes(name, backend):
    """The values that the net was given, and its top and gradients."""
    net, random = build("force_backward: true\n" + CASES[name].text, backend=backend), np.random.default_rng(0)
    inputs = drawn_inputs(net, random)
    blobs = {name: net.blobs[name] for name in inputs} | dict(enumerate(net.params.get("y", ())))
    given = {key: inputs.get(key, blob.data).copy() for key, blob in blobs.items()}
    y = net.forward(**inputs)["y"].copy()
    net.blobs["y"].diff[...] = given["dy"] = random.standard_normal(y.shape) if y.shape else 1
    net.backward()
    return given, {"y": y} | {key: blob.diff for key, blob in blobs.items() if key not in ("label", "cont")}


@pytest.mark.parametrize("name", CASES)
def test_a_layer_follows_its_formula(name):
    torch = pytest.importorskip("torch")
    given, got = both_passes(name, exact())
    tensors = {key: torch.tensor(values, dtype=torch.float64, requires_grad=True) for key, values in given.items()}
    dy = tensors.pop("dy").detach()
    y = CASES[name].formula(*tensors.values())
    y.backward(dy)
    assert y.shape == got["y"].shape
    assert_close(got, {"y": y.detach().numpy()} | {key: tensors[key].grad.numpy() for key in got if key != "y"}, 1e-6)


@pytest.mark.parametrize("name", CASES)
def test_the_cpu_agrees_with_the_reference(name):
    assert_close(both_passes(name, Poisoned())[1], both_passes(name, exact())[1])


@pytest.mark.parametrize("name", ["unit weights", "sphereface 4", "p3d pooling", "flip both", "warp-ctc"])
def test_the_gpu_agrees_with_the_reference(name, gpu):
    assert_close(both_passes(name, CudaBackend())[1], both_passes(name, exact())[1])


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if "Loss" not in case.text])
def test_export(name, suffix):
    net = saved(CASES[name].text)
    convert("net.prototxt net.caffemodel", f"model.{suffix}")
    inputs = drawn_inputs(net, np.random.default_rng(0))
    assert_same(execute(f"model.{suffix}", inputs, ["y"]), forward(net, inputs))
