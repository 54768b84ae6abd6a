"""SoftmaxWithLoss with class weights and label smoothing."""

import numpy as np
import pytest

from netrun import NetrunError
from tests.backends.cuda.on_gpu import Watched
from tests.helpers import Poisoned, assert_close, build, exact, layer, source


def loss_net(shape, weights=(), smoothing=0, options="", backend=None):
    options += f" weight_by_label_freqs: true class_weighting: {list(weights)}" if weights else ""
    options = f"loss_param {{ ignore_label: 255 {options} }} softmax_param {{ label_smooth_factor: {smoothing} }}"
    text = source("x", *shape) + source("y", shape[0], *shape[2:]) + layer("SoftmaxWithLoss", "x y", "loss", options)
    return build("force_backward: true\n" + text, backend=backend or exact())


@pytest.mark.parametrize("kind", ["reference", "cpu", "gpu"])
@pytest.mark.parametrize(
    ("shape", "weighted", "smoothing"), [((2, 3, 37, 29), True, 0), ((9, 37), False, 0.125), ((3, 5, 2), True, 0.25)]
)
def test_loss_and_gradient(shape, weighted, smoothing, kind, request):
    random, classes = np.random.default_rng(0), shape[1]
    x, y = random.standard_normal(shape, "f"), random.choice([*range(classes), 255], (shape[0], *shape[2:]))
    weights = random.integers(0, 9, classes) / 4 if weighted else np.ones(classes)
    powers = np.exp(np.moveaxis(x, 1, -1).astype(float))
    probabilities = powers / powers.sum(-1, keepdims=True)
    targets = np.where(np.eye(classes)[y % 255], 1 - smoothing, smoothing / (classes - 1))
    factors = (weights[y % 255] * (y != 255) / np.count_nonzero(y != 255))[..., None]
    want = {"loss": -(factors * targets * np.log(probabilities)).sum()}
    want["x"] = np.moveaxis(factors * (probabilities - targets), -1, 1)

    backend = {"reference": exact, "cpu": Poisoned, "gpu": lambda: request.getfixturevalue("gpu") or Watched()}[kind]()
    net = loss_net(shape, weights.tolist() * weighted, smoothing, backend=backend)
    assert_close({"loss": net.forward(x=x, y=y)["loss"], "x": net.backward()["x"]}, want, 1e-5, 0)
    assert not getattr(backend, "untuned", None)


def test_the_sum_does_not_depend_on_the_threads_and_the_first_bad_label_is_named():
    x, y = np.random.default_rng(0).standard_normal((5000, 3)), np.arange(5000) % 3
    nets = [loss_net(x.shape, backend=Poisoned(threads)) for threads in (1, 3)]
    assert nets[0].forward(x=x, y=y)["loss"] == nets[1].forward(x=x, y=y)["loss"]
    y[[2500, 4000]] = 7
    with pytest.raises(NetrunError, match="item 2500 of 'y' has the label 7"):
        nets[1].forward(x=x, y=y)


def test_a_fixed_divisor():
    net = loss_net((5, 2), options="normalization: PRE_FIXED pre_fixed_normalizer: 2.5", backend=Poisoned())
    assert net.forward()["loss"] == pytest.approx(2 * np.log(2))


def test_faulty_options():
    with pytest.raises(NetrunError, match="a class_weighting for each of 3 classes, but got 2"):
        loss_net((5, 3), [1, 2])
    with pytest.raises(NetrunError, match="label_smooth_factor must be"):
        loss_net((5, 3), smoothing=1)
