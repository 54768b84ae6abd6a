"""Rectifiers with a slope or a ceiling run inside the convolution or scaling before them."""

import numpy as np
import pytest

import netrun
from netrun.backends.cpu import CpuBackend
from tests.backends.cpu.test_bounds import Fenced
from tests.helpers import assert_close, build, conv, exact, in_place, layer, source


def deconvolution(outputs, options):
    scale = in_place("Scale", "y", 'scale_param { filler { type: "gaussian" } }')
    return conv("x", "y", outputs, options).replace("Convolution", "Deconvolution") + scale


ACTIVATIONS = {
    "leaky": in_place("ReLU", "y", "relu_param { negative_slope: 0.1 }"),
    "learned": in_place("PReLU", "y", 'prelu_param { filler { type: "gaussian" } }'),
    "relu6": in_place("ReLU6", "y"),
    "clip": in_place("Clip", "y", "clip_param { min: 0 max: 0.5 }"),
}
PRODUCERS = {  # with their input channels
    "direct": (600, conv("x", "y", 70, "kernel_size: 1")),
    "grouped": (6, conv("x", "y", 38, "kernel_size: 2 group: 2")),
    "winograd": (34, conv("x", "y", 42, "kernel_size: 3 group: 2")),
    "depthwise": (19, conv("x", "y", 19, "kernel_size: 3 pad: 1 group: 19")),
    "deconvolution": (6, deconvolution(5, "kernel_size: 4 stride: 2 pad: 1")),
    "dilated deconvolution": (6, deconvolution(38, "kernel_size: 3 stride: 3 dilation: 2 group: 2")),
    "pointwise deconvolution": (6, deconvolution(40, "kernel_size: 1 group: 2")),
    "winograd deconvolution": (34, deconvolution(42, "kernel_size: 3")),
    "depthwise deconvolution": (19, deconvolution(19, "kernel_size: 4 stride: 2 group: 19")),
    "3x3 depthwise deconvolution": (19, deconvolution(19, "kernel_size: 3 group: 19")),
    "scale": (6, layer("Scale", "x", "y", 'scale_param { filler { type: "gaussian" } }')),
}


def net_of(method, after, backend):
    inputs, producer = PRODUCERS[method]
    text = source("x", 2, inputs, 9, 10) + producer + after + layer("AbsVal", "y", "z")
    return build(text, netrun.TEST, backend=backend, keep=())


def run(net):
    return net.forward(x=np.random.default_rng(0).standard_normal(net.blobs["x"].shape))


@pytest.mark.parametrize("method", PRODUCERS)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_is_fused(name, method):
    net = net_of(method, ACTIVATIONS[name], Fenced(len(name)))
    assert_close(run(net), run(net_of(method, ACTIVATIONS[name], exact())))
    kinds = {type(node.op).__name__ for node in net.executor.programs()[0].plan.forward}
    assert not kinds & {"ReLU", "PReLU", "Clip"}
    assert ("ChannelAffine" in kinds) == (method == "scale")


@pytest.mark.parametrize(
    "after",
    [
        in_place("Clip", "y", "clip_param { min: -0.5 max: 0.5 }"),
        in_place("ReLU", "y") + in_place("Clip", "y", "clip_param { min: 0.25 max: 0.5 }"),
        ACTIVATIONS["leaky"] + ACTIVATIONS["clip"],
        ACTIVATIONS["clip"] + ACTIVATIONS["relu6"],
        ACTIVATIONS["leaky"] + ACTIVATIONS["learned"].replace('name: "', 'name: "second '),
    ],
)
def test_other_limits_and_chains_are_right(after):
    assert_close(*(run(net_of("grouped", after, backend)) for backend in (CpuBackend(2), exact())))
