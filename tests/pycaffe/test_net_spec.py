"""The pinned nets and offsets are those of Caffe 1.0."""

import copy

import numpy as np
import pytest
from google.protobuf import text_format
from netrun.coord_map import coord_map_from_to, crop
from netrun.proto import caffe_pb2

import netrun
from netrun import NetrunError, NetSpec, layers, params
from tests.helpers import build


def wires(net):
    return [(layer.name, " ".join(layer.bottom), " ".join(layer.top)) for layer in net.layer]


def test_tops_and_layers_are_named_as_in_caffe():
    net = NetSpec()
    net.data, net.label = layers.DummyData(ntop=2)
    net.relu = layers.ReLU(layers.Convolution(net.data), in_place=True)
    first, second = layers.Slice(layers.ReLU(net.relu, in_place=True), ntop=2, name="cut")
    net["a/b"] = layers.Eltwise(layers.TanH(second), layers.TanH(first))
    net.quiet = layers.Silence(net.label, ntop=0)
    assert wires(net.to_proto()) == [
        ("data", "", "data label"),
        ("Convolution1", "data", "Convolution1"),
        ("relu", "Convolution1", "Convolution1"),
        ("ReLU1", "Convolution1", "Convolution1"),
        ("cut", "Convolution1", "Slice1 Slice2"),
        ("TanH1", "Slice2", "TanH1"),
        ("TanH2", "Slice1", "TanH2"),
        ("a/b", "TanH1 TanH2", "a/b"),
        ("quiet", "label", ""),
    ]
    assert wires(netrun.to_proto(net.quiet)) == [
        ("DummyData1", "", "DummyData1 DummyData2"),
        ("Silence1", "DummyData2", ""),
    ]
    assert copy.deepcopy(net).to_proto() == net.to_proto()


def test_an_automatic_name_avoids_those_given():
    net = NetSpec()
    net.ReLU1 = layers.ReLU(layers.ReLU(layers.Input()))
    assert [layer.name for layer in net.to_proto().layer] == ["Input1", "ReLU2", "ReLU1"]


def test_keywords_fill_the_types_options_or_the_layer():
    top = layers.Convolution(
        num_output=np.int64(4),
        kernel_size=3,
        stride=(1, 2),
        pad=[],
        bias_term=0,
        engine=params.Convolution.CAFFE,
        weight_filler={"type": "xavier"},
        param=[{"lr_mult": 1}, {"lr_mult": 2}],
        include={"phase": netrun.TEST},
        loss_weight=2,
        convolution_param={"group": 2},
    )
    expected = """name: "Convolution1" type: "Convolution" top: "Convolution1" loss_weight: 2
        param { lr_mult: 1 } param { lr_mult: 2 } include { phase: TEST }
        convolution_param { num_output: 4 kernel_size: 3 stride: [1, 2] bias_term: false engine: CAFFE group: 2
                            weight_filler { type: "xavier" } }"""
    assert top.to_proto().layer[0] == text_format.Parse(expected, caffe_pb2.LayerParameter())


def test_a_net_may_be_deeper_than_pythons_stack():
    top = layers.Input()
    for _ in range(1500):
        top = layers.Eltwise(top, layers.ReLU(top))
    assert len(top.to_proto().layer) == 3001


def test_the_written_net_runs():
    net = NetSpec()
    net.data = layers.Input(shape={"dim": [1, 1, 2, 2]})
    net.mean = layers.Pooling(net.data, pool=params.Pooling.AVE, kernel_size=2)
    assert build(str(net.to_proto())).forward(data=np.arange(4).reshape(1, 1, 2, 2))["mean"].item() == 1.5


def test_a_missing_name_is_an_ordinary_attribute_error():
    net = NetSpec()
    net.conv1 = layers.Input()
    with pytest.raises(AttributeError, match="did you mean 'conv1'"):
        _ = net.conv
    assert not hasattr(params, "Poolng")


def unpacked_wrongly():
    net = NetSpec()
    net.data = layers.Data(ntop=2)
    return net


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: layers.Pooling(kernelsize=2), "layer 'Pooling1': .* 'kernelsize'; did you mean 'kernel_size'"),
        (lambda: layers.Custom(dilation=2), "in a dictionary, as convolution_param"),
        (lambda: layers.Scale(filler={"typ": "x"}), "FillerParameter has no field 'typ'"),
        (lambda: layers.Scale(filler="xavier"), "filler of ScaleParameter takes a dictionary"),
        (lambda: layers.InnerProduct(num_output=2.5), "num_output of InnerProductParameter cannot be 2.5"),
        (lambda: layers.ReLU("data"), "ReLU input 0 is not a Top"),
        (lambda: layers.ReLU(in_place=True), "needs a bottom"),
        (unpacked_wrongly, "'data' must name one top"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(NetrunError, match=message):
        make().to_proto()


def upsampled(top, factor):
    return layers.Deconvolution(top, convolution_param={"kernel_size": 2 * factor, "stride": factor})


def crop_options(top):
    options = top.to_proto().layer[-1].crop_param
    return options.axis, list(options.offset)


def test_crops_line_up_a_net_with_a_skip_connection():
    data = layers.Input()
    fine = layers.ReLU(layers.Convolution(data, kernel_size=3, pad=10), in_place=True)
    fine = layers.Pooling(fine, kernel_size=2, stride=2)
    coarse = layers.Convolution(layers.Pooling(fine, kernel_size=2, stride=2), kernel_size=3, dilation=2)
    assert np.hstack(coord_map_from_to(coarse, data)).tolist() == [1, 4, 0.5]
    coarse = upsampled(coarse, 2)
    skip = crop(fine, coarse)
    assert crop_options(skip) == (2, [3])
    assert crop_options(crop(upsampled(layers.Eltwise(skip, coarse), 2), data)) == (2, [4])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"kernel_size": [3, 5, 1], "pad": 4}, (2, [3, 2, 4])),
        ({"kernel_h": 3, "kernel_w": 5, "pad": 4}, (2, [3, 2])),
        ({"kernel_size": 3, "pad": 4, "axis": 2}, (3, [3])),
    ],
)
def test_crops_follow_each_axis(options, expected):
    data = layers.Input()
    assert crop_options(crop(layers.Convolution(data, **options), data)) == expected


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: layers.InnerProduct(x), "not made from one blob"),
        (lambda x: layers.Pooling(x, global_pooling=True), "not made from one blob"),
        (lambda x: layers.Pooling(x, kernel_size=2, stride=2), "times the resolution"),
        (lambda x: layers.Convolution(x, kernel_size=2, pad=1), "not a whole number"),
        (lambda x: layers.Convolution(x, kernel_size=3), "negative"),
        (lambda x: layers.Convolution(x), "kernel_size is missing"),
        (lambda x: layers.Convolution(layers.Pooling(x, kernel_size=1), kernel_size=1, axis=2), "axes after 2"),
    ],
)
def test_impossible_crops_say_why(make, message):
    data = layers.Input()
    with pytest.raises(NetrunError, match=message):
        crop(make(data), data)


def test_ssds_methods_are_there_unless_a_top_has_their_name():
    net = NetSpec()
    net.data = layers.Input()
    net.tile, net.spare = layers.Tile(net.data, tiles=2), layers.ReLU(net.data)
    net.update("tile", {"tiles": 3})
    del net["spare"]
    assert (net.keys(), net.vals()[-1]) == (["data", "tile"], net.tile)
    assert net.to_proto().layer[-1].tile_param.tiles == 3
    net.update = layers.Sigmoid(net.tile)
    assert net.update is net["update"]
