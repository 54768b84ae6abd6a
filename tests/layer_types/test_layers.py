"""Behaviour that the reference cases do not pin, mostly where Caffe is silently wrong."""

import numpy as np
import pytest

from netrun import NetrunError
from netrun.backends import Backend
from tests.helpers import build, conv, layer, pool, source

X = source("x", 1, 1, 6, 6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (pool("x", "y", "kernel_size: 1 stride: 3"), "last window lies outside"),
        (
            conv("x", "y", 1, "kernel_size: 7 stride: 2"),
            "kernel spans 7 x 7, but the bottom, with padding, is only 6 x 6",
        ),
        (layer("Dropout", "x", "y", "dropout_param { dropout_ratio: 1 }"), "less than 1"),
        (conv("x", "a", 1).replace('name: "a"', 'name: "y"') + conv("a", "y", 1), "same name"),
        (conv("x", "y", 2**31 - 1), "past the limit"),
        (layer("Concat", "", "y"), "bottoms must be at least 1, not 0"),
    ],
)
def test_refused(text, message):
    with pytest.raises(NetrunError, match=f"net.prototxt:[23]: layer 'y': .*{message}"):
        build(X + text)


@pytest.mark.parametrize(("mode", "side"), [("CEIL", 3), ("FLOOR", 2)])
def test_round_mode(mode, side):
    assert build(X + pool("x", "y", f"kernel_size: 3 stride: 2 round_mode: {mode}")).blobs["y"].shape == (
        1,
        1,
        side,
        side,
    )


@pytest.mark.parametrize(("side", "ramp"), [(2, [0.5, 0.5]), (3, [0.5, 1, 0.5]), (6, np.array([1, 3, 5, 5, 3, 1]) / 6)])
def test_bilinear_filler_is_centred(side, ramp):
    options = f'convolution_param {{ num_output: 1 kernel_size: {side} weight_filler {{ type: "bilinear" }} }}'
    np.testing.assert_allclose(
        build(X + layer("Convolution", "x", "y", options)).params["y"][0].data[0, 0], np.outer(ramp, ramp), 1e-6
    )


@pytest.mark.parametrize("backend", [None, Backend()])
@pytest.mark.parametrize("kind", ["SoftmaxWithLoss", "Accuracy"])
@pytest.mark.parametrize("label", [3, -1, 1.9, np.nan, 1e20])
def test_a_label_that_is_no_class(kind, label, backend):
    net = build(source("x", 2, 3) + source("label", 2) + layer(kind, "x label", "y"), backend=backend)
    net.blobs["label"].data[1] = label
    with pytest.raises(NetrunError, match="layer 'y': item 1 of 'label' has the label .*classes are 0 to 2"):
        net.forward()


def test_accuracy_is_zero_when_every_label_is_ignored_or_scores_are_nan():
    net = build(
        source("x", 2, 3) + source("label", 2) + layer("Accuracy", "x label", "y", "accuracy_param { ignore_label: 0 }")
    )
    assert net.forward()["y"] == 0
    assert net.forward(x=np.full((2, 3), np.nan), label=np.ones(2))["y"] == 0


def test_another_types_options_are_pointed_out(logged):
    build(X + layer("ReLU", "x", "y", "dropout_param { dropout_ratio: 0.1 }"))
    assert "layer 'y': a ReLU layer ignores dropout_param" in logged.text


def test_dropout_draws_anew_for_each_pass_and_layer_but_repeats_with_the_seed():
    def masks(seed):
        net = build(source("x", 4, 64) + layer("Dropout", "x", "a") + layer("Dropout", "x", "b"), seed=seed)
        net.blobs["x"].data[...] = 1
        return [row.tobytes() for _ in range(2) for mask in net.forward().values() for row in mask]

    assert masks(1) == masks(1)
    assert len({*masks(1), *masks(2)}) == 32
