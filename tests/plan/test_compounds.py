"""The ops that name axes, against NumPy's broadcasting, on every backend and for their gradients too."""

import numpy as np
import pytest

import netrun
from netrun.backends import Backend
from netrun.errors import DefinitionError
from netrun.layer_types import LayerType
from netrun.layer_types.pooling import pooling_windows
from netrun.plan import ops
from netrun.plan.graph import Value
from tests.helpers import build, layer, source


@pytest.mark.parametrize("device", ["cpu", "reference", "gpu"])
@pytest.mark.parametrize("seed", range(25))
def test_reducing_and_scaling_along_any_axes(seed, device, monkeypatch, request):
    """y = x * mean(x * x), so that the gradient of sum(y * dy) is dy * mean(x * x) + 2 * x * mean(x * dy)."""
    if device == "gpu":
        request.getfixturevalue("gpu")
        netrun.set_mode_gpu()
    backend = Backend() if device == "reference" else None
    random = np.random.default_rng(seed)
    shape = random.integers(1, 4, random.integers(1, 6)).tolist()
    axes = tuple(np.flatnonzero(random.random(len(shape)) < 0.5).tolist())

    class Own(LayerType, abstract=True):
        def emit(self, net, x):
            return net.apply(ops.Scale(0), x, net.apply(ops.Reduce(axes, mean=True, keep=True), x, x))

    monkeypatch.setitem(LayerType.types, "Own", Own)
    net = build("force_backward: true\n" + source("x", *shape) + layer("Own", "x", "y"), backend=backend)
    x, dy = random.standard_normal((2, *shape), np.float32)
    energy = (x * x).mean(axes, keepdims=True)
    np.testing.assert_allclose(net.forward(x=x)["y"], x * energy, atol=1e-5)
    expected = dy * energy + 2 * x * (x * dy).mean(axes, keepdims=True)
    np.testing.assert_allclose(net.backward(y=dy)["x"], expected, atol=1e-5)


def test_an_unknown_update_rule_is_refused():
    with pytest.raises(ValueError, match="unknown update rule"):
        ops.Update(len(ops.Rule), 1, -1, False, 0.9, 0.999, 1e-8, False)


def test_a_guess_at_an_ops_further_outputs_is_refused(monkeypatch):
    class Own(LayerType, abstract=True):
        def emit(self, net, x):
            op = ops.MaxPool(pooling_windows(x.shape[2:], (2, 2), (2, 2), (0, 0)))
            net.emit(op, [x], y := Value(op.output_shape(x)), Value(y.shape, "int32"))
            return y

    monkeypatch.setitem(LayerType.types, "Own", Own)
    with pytest.raises(DefinitionError, match="MaxPool makes its outputs after the first"):
        build(source("x", 1, 2, 4, 4) + layer("Own", "x", "y"))
