"""Sums and variances in float32, on outliers, large offsets and many terms."""

import numpy as np
import pytest

from netrun.backends import Backend
from tests.helpers import Poisoned, assert_close, build, conv, dense, exact, layer, pool, source, weights

BACKENDS = pytest.mark.parametrize("backend", [Poisoned, Backend])
SUMS = {
    "global pooling": ((1, 3, 400, 400), pool("x", "y", "pool: AVE global_pooling: true")),
    "pooling": ((1, 3, 40, 40), pool("x", "y", "pool: AVE kernel_size: 15 stride: 5")),
    "reduction": ((2, 300_000), layer("Reduction", "x", "y", "reduction_param { axis: 1 operation: SUMSQ }")),
    "one long row": ((1, 200_000), dense("x", "y", 3)),
    "long rows": ((6, 50_000), dense("x", "y", 3)),
    "many rows": ((100_000, 2), dense("x", "y", 3)),
    "convolution": ((8, 2, 100, 100), conv("x", "y", 3, "kernel_size: 1")),
    "depthwise": ((8, 2, 100, 100), conv("x", "y", 2, "kernel_size: 3 group: 2")),
    "scale": ((8, 2, 100, 100), layer("Scale", "x", "y", "scale_param { bias_term: true }")),
}


def awkward(kind, shape):
    noise = np.random.default_rng(0).standard_normal(shape, "f")
    values = {"offset": noise + 1000, "steady": noise / 10_000 + 0.1, "outlier": abs(noise), "hole": noise + 1000}[kind]
    if kind in ("outlier", "hole"):
        values.flat[0] = 1e6 * (kind == "outlier")
    return values


@pytest.mark.parametrize("name", SUMS)
def test_long_sums(name):
    (shape, text), results = SUMS[name], []
    for backend in Poisoned(), exact():
        net, found = build("force_backward: true\n" + source("x", *shape) + text, backend=backend), {}
        for (_, index), values in weights(net).items():
            net.params["y"][index].data[...] = abs(np.float32(values))
        for kind in "offset", "steady", "outlier":
            net.clear_param_diffs()
            found[kind] = net.forward(x=awkward(kind, shape))["y"].copy()
            net.backward(y=awkward(kind, found[kind].shape))
            found |= {(kind, i): blob.diff.copy() for i, blob in enumerate(net.params.get("y", []))}
        results.append(found)
    assert_close(*results, tolerance=3e-6, floor=0)


@BACKENDS
@pytest.mark.parametrize("kind", ["offset", "steady", "outlier", "hole"])
def test_moments(kind, backend):
    x = awkward(kind, (16, 3, 64, 64))
    net = build(source("x", *x.shape) + layer("BatchNorm", "x", "y"), backend=backend())
    net.forward(x=x)
    np.testing.assert_allclose(net.params["y"][0].data, x.mean((0, 2, 3), float), rtol=2e-7)
    np.testing.assert_allclose(net.params["y"][1].data, x.var((0, 2, 3), float, ddof=1), rtol=3e-7)


@BACKENDS
def test_softmax_of_many_classes(backend):
    x = np.zeros((1, 300_000), "f")
    x[0, 0] = 14
    y = build(source("x", *x.shape) + layer("Softmax", "x", "y"), backend=backend()).forward(x=x)["y"]
    assert y.sum(dtype=float) == pytest.approx(1, abs=1e-6)


@BACKENDS
@pytest.mark.parametrize("options", ["kernel_size: 3 stride: 2", "kernel_size: 5 group: 64"])
def test_a_large_bias_does_not_round_each_product(options, backend):
    text, results = source("x", 1, 64, 9, 9) + conv("x", "y", 64, options), []
    for each in backend(), exact():
        net = build(text, backend=each)
        net.params["y"][1].data[...] = 10_000
        results.append(net.forward(x=awkward("offset", (1, 64, 9, 9)) - 1000)["y"])
    assert abs(results[0] - results[1]).max() <= np.spacing(np.float32(10_000))


@BACKENDS
def test_an_outlier_stays_in_its_own_region(backend):
    options = "psroi_pooling_param { output_dim: 1 group_size: 1 spatial_scale: 1 }"
    text = source("x", 1, 1, 8, 8) + source("regions", 1, 5) + layer("PSROIPooling", "x regions", "y", options)
    x = np.ones((1, 1, 8, 8))
    x[..., 0, 0] = 1e30
    assert build(text, backend=backend()).forward(x=x, regions=np.array([[0, 4, 4, 7, 7]]))["y"] == 1
