"""Every layer's gradients against finite differences, in float64."""

import numpy as np
import pytest

from netrun.layer_types import LayerType
from tests.helpers import build, conv, dense, exact, in_place, layer, norm, pool, source

X, Z, LABEL = source("x", 2, 4, 5, 6), source("z", 2, 4, 5, 6), source("label", 2, 5, 6)
FILLED = 'bias_term: true filler { type: "gaussian" } bias_filler { type: "gaussian" }'
CASES = {
    "convolution": X + conv("x", "y", 3),
    "convolution options": X
    + conv("x", "y", 6, "kernel_h: 2 kernel_w: 3 stride: [2, 1] pad: [1, 2] dilation: 2 group: 2"),
    "convolution 1-D": source("x", 2, 3, 7) + conv("x", "y", 2),
    "convolution axis": X + conv("x", "y", 2, "kernel_size: 2 axis: 2"),
    "max pooling": X + pool("x", "y", "kernel_size: 3 stride: 2 pad: 1"),
    "average pooling": X + pool("x", "y", "pool: AVE kernel_size: 3 stride: 2 pad: 1"),
    "inner product": X + dense("x", "y", 3),
    "inner product transposed": X + dense("x", "y", 3, "transpose: true axis: 2"),
    "relu": X + layer("ReLU", "x", "y"),
    "leaky relu": X + layer("ReLU", "x", "y", "relu_param { negative_slope: 0.2 }"),
    "sigmoid": X + layer("Sigmoid", "x", "y"),
    "tanh": X + layer("TanH", "x", "y"),
    "power": X + layer("Power", "x", "y", "power_param { power: 1.5 scale: 0.5 shift: 4 }"),
    "lrn across": X + layer("LRN", "x", "y", "lrn_param { local_size: 3 k: 2 }"),
    "lrn within": X + layer("LRN", "x", "y", "lrn_param { local_size: 3 norm_region: WITHIN_CHANNEL }"),
    "dropout": X + layer("Dropout", "x", "y"),
    "batch norm": X + layer("BatchNorm", "x", "y"),
    "batch norm, stored": X + layer("BatchNorm", "x", "y", "batch_norm_param { use_global_stats: true eps: 0.5 }"),
    "scale": X + layer("Scale", "x", "y", f"scale_param {{ {FILLED} }}"),
    "scale over axes": X + layer("Scale", "x", "y", f"scale_param {{ axis: 2 num_axes: -1 {FILLED} }}"),
    "scale by a bottom": X + source("z", 2, 4) + layer("Scale", "x z", "y", "scale_param { axis: 0 }"),
    "sum": X + Z + layer("Eltwise", "x z x", "y", "eltwise_param { coeff: [1, -2, 0.5] }"),
    "product": X + Z + layer("Eltwise", "x z x", "y", "eltwise_param { operation: PROD }"),
    "maximum": X + Z + layer("Eltwise", "x z", "y", "eltwise_param { operation: MAX }"),
    "concat": X + Z + layer("Concat", "x z x", "y", "concat_param { axis: -2 }"),
    "softmax": X + layer("Softmax", "x", "y"),
    "softmax loss": X + LABEL + layer("SoftmaxWithLoss", "x label", "y", "loss_param { ignore_label: 1 }"),
    # Caffe gets the gradients of the rest wrong.
    "scale in place on a sigmoid": X
    + layer("Sigmoid", "x", "y")
    + in_place("Scale", "y", f"scale_param {{ {FILLED} }}"),
    "norm in place on a relu": X + layer("ReLU", "x", "y") + norm("y"),
    "negative slope in place": X + conv("x", "y", 2) + in_place("ReLU", "y", "relu_param { negative_slope: -0.5 }"),
    "lrn in place": X + conv("x", "y", 3) + in_place("LRN", "y"),
    "pooling in place": X + conv("x", "y", 3) + in_place("Pooling", "y", "pooling_param { kernel_size: 2 }"),
}


def test_every_type_with_a_gradient_has_a_case():
    missing = [kind for kind in LayerType.types if not any(f'type: "{kind}"' in text for text in CASES.values())]
    assert sorted(missing) == ["Accuracy", "Data"]


@pytest.mark.parametrize("name", CASES)
def test_gradient(name):
    net, random = build("force_backward: true\n" + CASES[name], backend=exact()), np.random.default_rng(0)
    for blob in net.inputs:
        shape = net.blobs[blob].shape
        net.blobs[blob].data[...] = random.integers(0, 4, shape) if blob == "label" else random.standard_normal(shape)
    direction = random.standard_normal(net.blobs["y"].shape)

    def objective():
        net.executor.moment = 0, 0
        return (net.forward()["y"] * direction).sum()

    objective()
    net.backward(y=direction)
    learned = [blob for pairs in net.parameters.by_layer.values() for parameter, blob in pairs if parameter.learned]
    for blob in [net.blobs[blob] for blob in net.inputs if blob != "label"] + learned:
        values, gradient = blob.data.reshape(-1), blob.diff.ravel().copy()
        for index in random.permutation(values.size)[:25]:
            values[index] += 1e-6
            above = objective()
            values[index] -= 2e-6
            below = objective()
            values[index] += 1e-6
            assert gradient[index] == pytest.approx((above - below) / 2e-6, rel=1e-5, abs=1e-6), (blob, index)
