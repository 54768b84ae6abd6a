"""Windows are read off the ops, so the receptive field, coord_map and drawings agree on every type of layer."""

import numpy as np
import pytest
from netrun.coord_map import PASS_THROUGH_LAYERS, UndefinedMapException, coord_map, coord_map_from_to

import netrun
from netrun import layers as L
from netrun.formats.definitions.prototxt import read_net
from netrun.net.definition.graph import NetGraph
from netrun.net.definition.receptive_field import receptive_fields
from netrun.net.definition.wiring import NetChoice
from tests.helpers import build, exact, layer, source, write

FILLED = {"weight_filler": {"type": "uniform", "min": 1, "max": 2}}
MOVING = {
    "Convolution": lambda x: L.Convolution(x, num_output=6, group=3, kernel_size=3, stride=2, dilation=2, **FILLED),
    "DepthwiseConvolution": lambda x: L.DepthwiseConvolution(x, num_output=6, group=6, kernel_size=5, **FILLED),
    "ConvolutionDepthwise": lambda x: L.ConvolutionDepthwise(x, kernel_h=3, kernel_w=5, stride=2, pad=1, **FILLED),
    "Im2col": lambda x: L.Convolution(L.Im2col(x, kernel_size=3, stride=2), num_output=1, kernel_size=1, **FILLED),
    "Pooling": lambda x: L.Pooling(x, pool="AVE", kernel_size=3, stride=2, pad=1),
    "LRN": lambda x: L.LRN(x, local_size=3, norm_region="WITHIN_CHANNEL"),
    "Crop": lambda x: L.Crop(x, L.Pooling(x, kernel_size=9), offset=[2, 5]),
    "Slice": lambda x: L.Slice(x, ntop=2, axis=3, slice_point=4)[1],
}
STILL = "AbsVal BatchNorm Bias BN BNLL Dropout ELU Exp Log LRN Mish MVN Normalize Power PReLU ReLU ReLU6 Scale"
STILL += " ShuffleChannel Sigmoid Softmax Split Swish TanH Threshold"


def fields_of(text):
    return receptive_fields(NetGraph.of(NetChoice(read_net(write("net.prototxt", text)))).check(), "x")


@pytest.mark.parametrize("kind", MOVING)
def test_the_field_and_the_map_are_where_the_gradient_reaches(kind):
    spec = netrun.NetSpec()
    spec.x = L.Input(shape={"dim": [1, 6, 21, 23]})
    spec.y = MOVING[kind](spec.x)
    net = build(text := f"force_backward: true\n{spec.to_proto()}", backend=exact())
    net.forward(x=np.ones((1, 6, 21, 23)))
    net.blobs["y"].diff[0, 0, 4, 5] = 1
    reached = np.argwhere(net.backward()["x"][0].any(0))
    centre, field = (reached.min(0) + reached.max(0)) / 2, fields_of(text)["y"]
    np.testing.assert_equal((field.first + field.step * [4, 5], field.size), (centre, np.ptp(reached, 0) + 1))
    axis, scale, shift = coord_map_from_to(spec.y, spec.x)
    np.testing.assert_allclose(scale * [4, 5][axis - 1 :] + shift, centre[axis - 1 :])


@pytest.mark.parametrize("kind", STILL.split())
def test_pointwise_layers_keep_places(kind):
    assert coord_map(getattr(L, kind)(L.Input()).fn) == (None, 1, 0)


def test_layers_with_several_bottoms_map_each_that_is_an_image():
    x = L.Input()
    small = L.Pooling(x, kernel_size=2, stride=2)
    gate = L.InnerProduct(small, num_output=8)
    for top in L.Concat(small, small), L.Eltwise(small, small), L.Scale(small, gate, axis=0):
        assert coord_map_from_to(top, x) == (1, 2, 0.5)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: L.Permute(x, order=[0, 1, 3, 2]),
        lambda x: L.Interp(x, zoom_factor=2),
        lambda x: L.Concat(x, x, axis=2),
        lambda x: L.SPP(x, pyramid_height=1),
        lambda x: L.Flatten(x),
        lambda x: L.Python(x, module="absent", layer="Any"),
        lambda x: L.AForksLayer(x),
    ],
)
def test_other_layers_have_no_map(make):
    with pytest.raises(UndefinedMapException):
        coord_map(make(L.Input()).fn)


@pytest.mark.parametrize(
    ("make", "scale", "shift"),
    [
        (lambda x: L.Pooling(x, kernel_size=1, stride=3), [3], [0]),
        (lambda x: L.Pooling(x, kernel_h=2, kernel_w=1, stride=5), [5, 5], [0.5, 0]),
        (lambda x: L.Crop(x, x, offset=700), [1], [700]),
        (lambda x: L.Convolution(x, num_output=4096, group=4096, kernel_size=11, dilation=24), [1], [120]),
        (lambda x: L.Deconvolution(x, num_output=4096, kernel_size=64, stride=32), [1 / 32], [-31.5 / 32]),
    ],
)
def test_layers_that_refuse_most_shapes_have_their_maps(make, scale, shift):
    image = L.Input()
    np.testing.assert_allclose(coord_map_from_to(make(image), image)[1:], (scale, shift))


def test_a_script_may_vouch_for_a_type():
    PASS_THROUGH_LAYERS.append("AForksLayer")
    try:
        assert coord_map(L.AForksLayer(L.Input()).fn) == (None, 1, 0)
    finally:
        PASS_THROUGH_LAYERS.pop()


def test_a_resampled_map_spreads_evenly_and_a_gate_does_not_count():
    text = source("x", 1, 2, 8, 8) + layer("Pooling", "x", "gate", "pooling_param { global_pooling: true }")
    text += layer("Axpy", "gate x x", "gated") + layer("Interp", "gated", "y", "interp_param { height: 4 width: 4 }")
    fields = fields_of(text)
    assert [fields[name].size[0] for name in ("gate", "gated", "y")] == [8, 1, 2]
    assert (fields["y"].first[0], fields["y"].step[0], fields["y"].exact) == (0.5, 2, False)
