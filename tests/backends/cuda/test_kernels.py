"""The GPU's kernels for labels, indices, regions and long sums, against the reference."""

import numpy as np
import pytest

from netrun import NetrunError
from tests.backends.cases import after_pooling
from tests.backends.cuda.on_gpu import Watched, compare
from tests.helpers import RANDOM, build, exact, in_place, layer, pool, source

pytestmark = pytest.mark.usefixtures("gpu")


def given(**makers):
    """Like `run`, with these inputs made by functions of a random generator and a shape."""

    def runner(net, seed):
        random = np.random.default_rng(seed)
        for name in net.inputs:
            make = makers.get(name, lambda random, shape: random.standard_normal(shape, "f"))
            net.blobs[name].data[...] = make(random, net.blobs[name].shape)
        net.forward()
        for name in net.outputs:
            net.blobs[name].diff[...] = random.standard_normal(net.blobs[name].shape, "f")
        net.backward()
        blobs = {**net.blobs, **{(name, i): blob for name in net.params for i, blob in enumerate(net.params[name])}}
        return {(name, side): getattr(blob, side).copy() for name, blob in blobs.items() for side in ("data", "diff")}

    return runner


def below(count):
    return lambda random, shape: random.integers(0, count, shape)


@pytest.mark.parametrize(("shape", "top_k"), [((7, 1000), 5), ((3, 4, 30, 29), 1), ((1, 1), 1), ((300, 33), 2)])
def test_accuracy(shape, top_k):
    text = source("x", *shape) + source("y", shape[0], *shape[2:])
    text += layer("Accuracy", "x y", "all each", f"accuracy_param {{ top_k: {top_k} ignore_label: 2 }}", name="a")
    text += layer("SoftmaxWithLoss", "x y", "loss", "loss_param { ignore_label: 2 }")
    compare(text, runner=given(x=below(4), y=below(min(shape[1], 40))))  # with many ties


def test_a_label_that_is_almost_whole_counts_and_the_first_bad_one_is_named():
    text = source("x", 3000, 3) + source("y", 3000) + layer("SoftmaxWithLoss", "x y", "loss")
    net, labels = build(text, backend=Watched()), np.full(3000, 1.0000002)
    assert net.forward(x=np.zeros((3000, 3)), y=labels)["loss"] == pytest.approx(np.log(3))
    labels[[2900, 1700]] = 3, 0.5
    with pytest.raises(NetrunError, match="item 1700 of 'y' has the label 0.5"):
        net.forward(y=labels, x=np.zeros((3000, 3)))


@pytest.mark.parametrize(("picks", "rows", "length"), [(1, 1, 1), (70, 9, 8), (300, 500, 5)])
def test_embed(picks, rows, length):
    options = f"embed_param {{ input_dim: {rows} num_output: {length} {RANDOM} }}"
    compare(source("ids", picks) + layer("Embed", "ids", "y", options), runner=given(ids=below(rows)))


def test_center_loss():
    options = 'center_loss_param { num_output: 6 center_filler { type: "gaussian" } }'
    text = source("x", 20, 12) + source("y", 20) + layer("CenterLoss", "x y", "loss", options)
    compare(text, ["CenterLoss"], given(y=below(5)))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("ROIPooling", "roi_pooling_param { pooled_h: 3 pooled_w: 2 spatial_scale: 0.5 }"),
        ("PSROIPooling", "psroi_pooling_param { output_dim: 2 group_size: 3 spatial_scale: 0.5 }"),
    ],
)
def test_regions(kind, options):
    def regions(random, shape):
        corners = np.sort(random.uniform(-4, 30, (shape[0], 2, 2)), 1).reshape(-1, 4)
        return np.column_stack([random.integers(0, 2, shape[0]), corners])

    text = source("x", 2, 18, 9, 11) + source("boxes", 13, 5) + layer(kind, "x boxes", "y", options)
    compare(text, ["RegionBins"], given(boxes=regions))


@pytest.mark.parametrize("channels", [3, 8])
@pytest.mark.parametrize(
    "text",
    [
        pool("x", "y", "pool: AVE global_pooling: true"),
        pool("x", "y", "pool: MAX global_pooling: true"),
        pool("x", "y", "pool: AVE kernel_size: 13 stride: 9 pad: 4"),
        pool("x", "y", "pool: MAX kernel_h: 19 kernel_w: 15 stride: 7 pad: 3"),
        layer("Interp", "x", "y", "interp_param { height: 31 width: 9 }"),
    ],
)
def test_large_windows_and_interpolation(text, channels):
    compare(source("in", 2, channels, 23, 21) + after_pooling(text), runner=given(**{"in": below(50)}))  # with ties


@pytest.mark.parametrize("channels", [1, 4])
@pytest.mark.parametrize(("offset", "first"), [(0, 1e4), (1000, 0), (1000, 1000)])
def test_batch_norm_is_accurate_far_from_zero_and_after_an_outlier(offset, first, channels):
    x = np.random.default_rng(0).standard_normal((8, channels, 50, 50), "f") + offset
    x[0, :, 0, 0] = first
    text = source("x", *x.shape) + layer("BatchNorm", "x", "y") + in_place("TanH", "y")
    nets = [build(text, backend=backend) for backend in (Watched(), exact())]
    for net in nets:
        net.forward(x=x)
    got, want = (np.array([blob.data for blob in net.params["y"][:2]]) for net in nets)
    np.testing.assert_allclose(got, want, rtol=2e-5, atol=1e-6)
