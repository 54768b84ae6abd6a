"""Nets that are built from messages."""

import numpy as np
import pytest

import netrun
from netrun import layers as L


def spec():
    net = netrun.NetSpec()
    net.x = L.Input(shape={"dim": [2]})
    net.y = L.Power(net.x, scale=3)
    return net


@pytest.mark.parametrize("given", [spec, lambda: spec().to_proto(), lambda: spec().y])
def test_a_net_is_built_from_a_spec_or_a_message(given):
    net = netrun.Net(given(), netrun.TEST)
    net.blobs[net.inputs[0]].data[...] = 1, 2
    assert net.forward()[net.outputs[0]].tolist() == [3, 6]


def test_the_message_is_upgraded_and_left_as_it_is():
    message = netrun.proto.caffe_pb2.NetParameter(input=["x"], input_dim=[1, 1, 1, 2])
    message.layers.add(name="r", type="RELU", bottom=["x"], top=["y"])
    before = str(message)
    assert netrun.Net(message, netrun.TEST).forward(x=np.array([[[[-1, 2]]]]))["y"].ravel().tolist() == [0, 2]
    assert str(message) == before


def test_another_message_is_refused():
    with pytest.raises(TypeError, match="not a SolverParameter"):
        netrun.Net(netrun.proto.caffe_pb2.SolverParameter(), netrun.TEST)
