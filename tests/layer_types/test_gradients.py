"""Every layer's gradients against finite differences, in float64."""

from pathlib import Path

import numpy as np
import pytest

from netrun.formats import schema
from netrun.formats.weights import blobs
from netrun.layer_types import LayerType
from netrun.net.gradient_check import Probe
from tests.helpers import RANDOM, build, conv, dense, exact, in_place, layer, norm, pool, source
from tests.layer_types.forks import formulas

X, Z, LABEL = source("x", 2, 4, 5, 6), source("z", 2, 4, 5, 6), source("label", 2, 5, 6)
FILLED = 'bias_term: true filler { type: "gaussian" } bias_filler { type: "gaussian" }'
ROWS = source("x", 9, 4) + source("label", 9)
STEPS = source("x", 4, 2, 5) + source("label", 4, 2) + source("z", 2, 2) + source("h", 1, 2, 3)
RECURRENT = f"recurrent_param {{ num_output: 3 expose_hidden: true {RANDOM} }}"
REGIONS = source("label", 5, 5)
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
    **{kind: X + layer(kind, "x", "y") for kind in ("AbsVal", "BNLL", "ELU", "Exp", "PReLU", "MVN", "Flatten")},
    "swish": X + layer("Swish", "x", "y", "swish_param { beta: 1.7 }"),
    "clip": X + layer("Clip", "x", "y", "clip_param { min: -0.5 max: 0.8 }"),
    "log": X + layer("Log", "x", "y", "log_param { base: 3 scale: 0.5 shift: 4 }"),
    "bias": X + layer("Bias", "x", "y", "bias_param { axis: 2 }"),
    "parameter": X + layer("Parameter", "", "p", "parameter_param { shape { dim: 4 } }") + layer("Scale", "x p", "y"),
    "deconvolution": X
    + conv("x", "y", 6, "kernel_size: 3 stride: 2 pad: 1 group: 2").replace("Convolution", "Deconvolution"),
    "convolution 3-D": source("x", 2, 2, 4, 3, 5) + conv("x", "y", 2, "kernel_size: 2 stride: [2, 1, 1] pad: 1"),
    "im2col": X + layer("Im2col", "x", "y", "convolution_param { kernel_size: 2 pad: 1 }"),
    "spp": X + layer("SPP", "x", "y", "spp_param { pyramid_height: 2 }"),
    "stochastic pooling": X + layer("Exp", "x", "a") + pool("a", "y", "pool: STOCHASTIC kernel_size: 3 stride: 2"),
    "reshape": X + layer("Reshape", "x", "y", "reshape_param { shape { dim: [0, -1, 3] } }"),
    "slice": X
    + layer("Slice", "x", "a y b", "slice_param { slice_point: [1, 3] }")
    + layer("Silence", "a b", "", name="s"),
    "split": X + layer("Split", "x", "a b") + layer("Eltwise", "a b", "y", "eltwise_param { operation: PROD }"),
    "crop": X + source("z", 2, 4, 3, 3) + layer("Crop", "x z", "y", "crop_param { offset: [1, 2] }"),
    **{f"tile {n}": X + layer("Tile", "x", "y", f"tile_param {{ axis: 2 tiles: {n} }}") for n in (3, 17)},
    **{
        name: X + layer("Reduction", "x", "y", f"reduction_param {{ operation: {name} axis: 2 }}")
        for name in ("ASUM", "SUMSQ", "MEAN")
    },
    "batch reindex": source("x", 4, 3) + source("label", 7) + layer("BatchReindex", "x label", "y"),
    "embed": LABEL + layer("Embed", "label", "y", f"embed_param {{ input_dim: 5 num_output: 3 {RANDOM} }}"),
    "filter": source("x", 7, 3) + source("label", 7) + layer("Filter", "x label", "y"),
    "lstm unit": source("x", 1, 3, 2)
    + source("z", 1, 3, 8)
    + source("label", 1, 3)
    + layer("LSTMUnit", "x z label", "c h")
    + layer("Eltwise", "c h", "y"),
    "euclidean loss": X + Z + layer("EuclideanLoss", "x z", "y"),
    "hinge loss": ROWS + layer("HingeLoss", "x label", "y", "hinge_loss_param { norm: L2 }"),
    "multinomial loss": ROWS + layer("Softmax", "x", "p") + layer("MultinomialLogisticLoss", "p label", "y"),
    "infogain loss": ROWS + layer("InfogainLoss", "x label", "y", 'infogain_loss_param { source: "matrix" }'),
    "cross-entropy loss": source("x", 2, 5, 6)
    + LABEL
    + layer("SigmoidCrossEntropyLoss", "x label", "y", "loss_param { ignore_label: 2 }"),
    "contrastive loss": ROWS
    + source("z", 9, 4)
    + layer("ContrastiveLoss", "x z label", "y", "contrastive_loss_param { margin: 9 legacy_version: true }"),
    **{kind: X + layer(kind, "x", "y") for kind in ("Mish", "Normalize")},
    "relu6": X + layer("Power", "x", "a", "power_param { scale: 6 }") + layer("ReLU6", "a", "y"),
    "normalize each pixel": X
    + layer("Normalize", "x", "y", "norm_param { across_spatial: false channel_shared: false eps: 0.1 }"),
    **{
        f"permute {order}": X + layer("Permute", "x", "y", f"permute_param {{ order: {order} }}")
        for order in ([0, 2, 3, 1], [0, 3, 1, 2], [2, 0], [0])
    },
    "shuffle channel": source("x", 2, 6, 2, 3)
    + layer("ShuffleChannel", "x", "y", "shuffle_channel_param { group: 2 }"),
    **{
        f"axpy of {n}": source("a", n, 3, 1, 1)
        + source("x", n, 3, 2, 4)
        + source("z", n, 3, 2, 4)
        + layer("Axpy", "a x z", "y")
        for n in (1, 2)
    },
    **{
        kind: X + conv("x", "y", 4, "kernel_size: 3 group: 4").replace("Convolution", kind)
        for kind in ("ConvolutionDepthwise", "DepthwiseConvolution")
    },
    "upsample": X + layer("Upsample", "x", "y", "upsample_param { scale: 3 }"),
    "unpool": X
    + Z
    + pool("z", "p mask")
    + pool("x", "a", "pool: AVE kernel_size: 2 stride: 2")
    + layer("Upsample", "a mask", "b", "upsample_param { pad_out_h: true }")
    + layer("Silence", "p", "", name="s")
    + layer("Eltwise", "b z", "y"),
    "interp": X + layer("Interp", "x", "y", "interp_param { height: 9 width: 3 pad_beg: -1 }"),
    "roi pooling": X
    + REGIONS
    + layer("ROIPooling", "x label", "y", "roi_pooling_param { pooled_h: 2 pooled_w: 3 spatial_scale: 1.5 }"),
    "psroi pooling": source("x", 2, 8, 5, 6)
    + REGIONS
    + layer("PSROIPooling", "x label", "y", "psroi_pooling_param { output_dim: 2 group_size: 2 spatial_scale: 1.5 }"),
    "batch norm with a scale": X
    + layer("BatchNorm", "x", "y", 'batch_norm_param { scale_filler { type: "gaussian" } }'),
    **{
        f"bn, {options}": X + layer("BN", "x", "y", f'bn_param {{ {options} {{ type: "gaussian" }} }}')
        for options in ("slope_filler", "frozen: true slope_filler", "scale_filler", "bn_mode: INFERENCE scale_filler")
    },
    "dropout that scales in tests": X + layer("Dropout", "x", "y", "dropout_param { scale_train: false }"),
    "l1 loss": X + Z + layer("L1Loss", "x z", "y"),
    "smooth l1 loss": X
    + Z
    + source("inside", 2, 4, 5, 6)
    + source("outside", 2, 4, 5, 6)
    + layer("SmoothL1Loss", "x z inside outside", "y", "smooth_l1_loss_param { sigma: 1.2 }"),
    "center loss": ROWS
    + layer("CenterLoss", "x label", "y", 'center_loss_param { num_output: 4 center_filler { type: "gaussian" } }'),
    "peephole lstm": STEPS
    + source("c", 1, 2, 3)
    + layer("PeepholeLSTM", "x label z h c", "a b d", RECURRENT)
    + layer("Concat", "a b d", "y", "concat_param { axis: 0 }"),
    "an rbm's hidden units": X
    + source("z", 120)
    + layer("RBM", "x z", "error y", f"loss_weight: [0, 0] rbm_param {{ num_output: 3 {RANDOM} }}"),
    # Caffe gets the gradients of the rest wrong.
    "rnn with its first state": STEPS
    + layer("RNN", "x label z h", "a b", RECURRENT)
    + layer("Concat", "a b", "y", "concat_param { axis: 0 }"),
    "lstm with its first state": STEPS
    + source("c", 1, 2, 3)
    + layer("LSTM", "x label z h c", "a b d", RECURRENT)
    + layer("Concat", "a b d", "y", "concat_param { axis: 0 }"),
    "mvn then relu in place": X + layer("MVN", "x", "y") + in_place("ReLU", "y"),
    "power in place": X + layer("TanH", "x", "y") + in_place("Power", "y", "power_param { power: 3 }"),
    "a hinge loss that is only watched": ROWS
    + layer("HingeLoss", "x label", "w", "loss_weight: 0")
    + layer("SoftmaxWithLoss", "x label", "y"),
    "scale in place on a sigmoid": X
    + layer("Sigmoid", "x", "y")
    + in_place("Scale", "y", f"scale_param {{ {FILLED} }}"),
    "norm in place on a relu": X + layer("ReLU", "x", "y") + norm("y"),
    "negative slope in place": X + conv("x", "y", 2) + in_place("ReLU", "y", "relu_param { negative_slope: -0.5 }"),
    "lrn in place": X + conv("x", "y", 3) + in_place("LRN", "y"),
    "pooling in place": X + conv("x", "y", 3) + in_place("Pooling", "y", "pooling_param { kernel_size: 2 }"),
}


def test_every_type_with_a_gradient_has_a_case():
    kinds = [name for name, kind in LayerType.types.items() if kind.bottoms[1] and ".detectors." not in kind.__module__]
    texts = [*CASES.values(), *(case.text for case in formulas.CASES.values())]
    missing = {kind for kind in kinds if not any(f'type: "{kind}"' in text for text in texts)}
    scores = {"Accuracy", "CTCGreedyDecoder", "LabelsequenceAccuracy", "SegAccuracy"}
    assert missing == scores | {"ArgMax", "HDF5Output", "MatWrite", "Python", "Threshold"}


@pytest.mark.parametrize("name", CASES)
def test_gradient(name):
    blobs.store(matrix := schema.StoredBlob(), np.arange(16.0).reshape(4, 4))
    Path("matrix").write_bytes(matrix.SerializeToString())
    net, random = build("force_backward: true\n" + CASES[name], backend=exact()), np.random.default_rng(0)
    for blob in net.inputs:
        shape = net.blobs[blob].shape
        net.blobs[blob].data[...] = random.integers(0, 4, shape) if blob == "label" else random.standard_normal(shape)
    if REGIONS in CASES[name]:
        net.blobs["label"].data[:, :3] //= 2  # an image, and a corner that is mostly before the other
    probe = Probe(net, ["y"], random)
    learned = [blob for pairs in net.parameters.by_layer.values() for parameter, blob in pairs if parameter.learned]
    learned *= name != "center loss"  # its centres take a step that is no gradient
    for blob in [net.blobs[blob] for blob in net.inputs if blob != "label"] + learned:
        gradient = blob.diff.ravel().copy()
        for index in random.permutation(blob.count)[:25]:
            slope = probe.slopes(blob, index, 1e-6).central
            assert gradient[index] == pytest.approx(slope, rel=1e-5, abs=1e-6), (blob, index)
