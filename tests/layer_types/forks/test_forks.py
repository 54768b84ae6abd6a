"""The forks' layers against their definitions, written as loops, and the tuned backends against the reference."""

import itertools
import math
from pathlib import Path

import numpy as np
import pytest

import netrun
from netrun import NetrunError
from netrun.backends.cuda.backend import CudaBackend
from netrun.formats import schema
from netrun.formats.definitions import prototxt
from netrun.formats.weights import blobs, caffemodel
from tests.helpers import Poisoned, assert_close, build, conv, exact, layer, pool, run, source, write

X = np.random.default_rng(0).standard_normal((2, 6, 5, 7))


def made(kind, options="", phase=netrun.TEST, backend=None, **inputs):
    text = "".join(source(name, *np.shape(values)) for name, values in inputs.items())
    text += layer(kind, " ".join(inputs), "y", options)
    net = build("force_backward: true\n" + text, phase, backend=backend or exact())
    for name, values in inputs.items():
        net.blobs[name].data[...] = values
    return net


def result(*arguments, **inputs):
    return made(*arguments, **inputs).forward()["y"]


def close(got, want):
    assert np.shape(got) == np.shape(want)
    np.testing.assert_allclose(got, want, rtol=2e-6, atol=1e-6)


def test_rearrangements():
    close(result("Permute", "permute_param { order: [3, 0] }", x=X), X.transpose(3, 0, 1, 2))
    close(result("ShuffleChannel", "shuffle_channel_param { group: 2 }", x=X), X[:, [0, 3, 1, 4, 2, 5]])
    close(result("Upsample", "upsample_param { scale: 3 }", x=X), X.repeat(3, 2).repeat(3, 3))
    close(result("Upsample", x=X), X)


def test_pointwise_layers():
    close(result("Mish", x=X), X * np.tanh(np.log1p(np.exp(X))))
    for x in X, X[:1]:
        close(result("Axpy", a=x[..., :1, :1], x=x, z=x**2), x[..., :1, :1] * x + x**2)
    net = made("ReLU6", x=[-1, 0, 3, 7])
    assert net.forward()["y"].tolist() == [0, 0, 3, 6]
    assert net.backward(y=np.ones(4))["x"].tolist() == [0, 0, 1, 0]


def test_normalize():
    close(result("Normalize", x=X), X / np.sqrt((X**2).sum((1, 2, 3), keepdims=True)))
    net = made("Normalize", "norm_param { across_spatial: false channel_shared: false eps: 2 }", x=X)
    net.params["y"][0].data[...] = scale = np.arange(6)
    close(net.forward()["y"], scale[:, None, None] * X / np.sqrt(2 + (X**2).sum(1, keepdims=True)))


def test_options_that_forks_add():
    assert result("Pooling", "pooling_param { kernel_size: 2 stride: 2 ceil_mode: false }", x=X).shape == (2, 6, 2, 3)
    assert result("Pooling", "pooling_param { kernel_size: 2 stride: 2 ceil_mode: true }", x=X).shape == (2, 6, 3, 4)
    unscaled, ones = "dropout_param { dropout_ratio: 0.25 scale_train: false }", np.ones((2, 99))
    close(result("Dropout", unscaled, x=X), 0.75 * X)
    close(np.unique(result("Dropout", unscaled, netrun.TRAIN, x=ones)), [0, 1])
    close(np.unique(result("Dropout", "dropout_param { sample_weights_test: true }", x=ones)), [0, 2])


@pytest.mark.parametrize(("kind", "groups"), [("ConvolutionDepthwise", ""), ("DepthwiseConvolution", "group: 6")])
def test_depthwise_names(kind, groups):
    options = 'convolution_param {{ num_output: 6 kernel_size: 3 {} weight_filler {{ type: "msra" }} }}'
    close(result(kind, options.format(groups), x=X), result("Convolution", options.format("group: 6"), x=X))


@pytest.mark.parametrize(
    ("options", "sides"),
    [
        ("zoom_factor: 3", (13, 19)),
        ("shrink_factor: 4", (2, 2)),
        ("shrink_factor: 2 zoom_factor: 3", (7, 10)),
        ("height: 1 width: 12", (1, 12)),
        ("height: 4 width: 4 zoom_factor: 2", (9, 13)),
        ("zoom_factor: 2 pad_beg: -1 pad_end: -2", (3, 7)),
    ],
)
def test_interp(options, sides):
    want = X[..., 1:-2, 1:-2] if "pad" in options else X
    for axis, size in enumerate(sides, 2):
        known = np.arange(want.shape[axis])
        at = np.linspace(0, known[-1], size)
        want = np.apply_along_axis(lambda line, at=at, known=known: np.interp(at, known, line), axis, want)
    close(result("Interp", f"interp_param {{ {options} }}", x=X), want)
    if "pad" not in options:
        close(result("Interp", x=X, model=np.zeros((1, 1, *sides))), want)


def test_unpooling():
    options, x = "upsample_param { upsample_h: 2 upsample_w: 3 }", [[[[1, 2, 3]], [[4, 5, 6]]]]
    net = made("Upsample", options, x=x, mask=[[[[4, 0, 4]], [[1, 2, 5]]]])
    assert net.forward()["y"].tolist() == [[[[2, 0, 0], [0, 3, 0]], [[0, 4, 5], [0, 0, 6]]]]
    net.blobs["mask"].data[0, 1, 0, 2] = 6
    with pytest.raises(NetrunError, match="item 5 of 'mask' has the position 6, but the positions .* are 0 to 5"):
        net.forward()


def regions(seed, count=12):
    random = np.random.default_rng(seed)
    corners = np.sort(random.integers(-8, 36, (count, 2, 2)), 1).reshape(count, 4) / 2
    corners[0] = 9, 7, 3, 1  # back to front
    return np.column_stack([random.integers(0, 2, count), corners])


def half_away(value):
    return math.copysign(math.floor(abs(value) + 0.5), value)


def bin_of(index, start, size, shift=0):
    edges = math.floor(np.float32(index) * size + start), math.ceil(np.float32(index + 1) * size + start)
    return slice(*(max(int(edge + shift), 0) for edge in edges))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("backend", [exact, Poisoned])
def test_roi_pooling(seed, backend):
    rois, want = regions(seed), np.zeros((12, 6, 3, 2))
    for (n, (image, *corners)), i, j in itertools.product(enumerate(rois), range(3), range(2)):
        left, top, right, bottom = (half_away(corner * 0.5) for corner in corners)
        rows = bin_of(i, 0, np.float32(max(bottom - top + 1, 1)) / 3, top)
        window = X[int(image), :, rows, bin_of(j, 0, np.float32(max(right - left + 1, 1)) / 2, left)]
        want[n, :, i, j] = window.max((1, 2)) if window.size else 0
    options = "roi_pooling_param { pooled_h: 3 pooled_w: 2 spatial_scale: 0.5 }"
    net, reference = (
        made("ROIPooling", options, backend=backend(), x=X, r=rois),
        made("ROIPooling", options, x=X, r=rois),
    )
    close(net.forward()["y"], want)
    reference.forward()
    close(net.backward(y=want)["x"], reference.backward(y=want)["x"])
    net.blobs["r"].data[3:7] = np.array([[np.nan], [np.inf], [-1e30], [1e30]]) * [1, 1, -1, 1, 1]
    net.blobs["r"].data[3:7, 0] = 1
    assert np.isfinite(net.forward()["y"]).all()
    net.blobs["r"].data[4:, 0] = 2
    with pytest.raises(NetrunError, match="item 4 of 'r' has the image index 2, but the images are 0 to 1"):
        net.forward()
    net.blobs["r"].reshape(0, 5)
    assert net.forward()["y"].shape == (0, 6, 3, 2)


@pytest.mark.parametrize("seed", range(3))
def test_position_sensitive_pooling(seed):
    x, rois, want = np.concatenate([X, X**2], 1), regions(seed), np.zeros((12, 3, 2, 2))
    for (n, (image, *corners)), i, j in itertools.product(enumerate(rois), range(2), range(2)):
        left, top, right, bottom = np.float32(np.add([*map(half_away, corners)], [0, 0, 1, 1])) / 2
        rows, columns = bin_of(i, top, max(bottom - top, 0.1) / 2), bin_of(j, left, max(right - left, 0.1) / 2)
        window = x[int(image), 2 * i + j :: 4, rows, columns]
        want[n, :, i, j] = window.mean((1, 2)) if window.size else 0
    options = "psroi_pooling_param { output_dim: 3 group_size: 2 spatial_scale: 0.5 }"
    close(result("PSROIPooling", options, x=x, r=rois), want)


def test_losses():
    x, zeros = np.array([[[0.1, -2.0]], [[0.25, 1.0]]]), np.zeros((2, 1, 2))
    close(result("L1Loss", x=x, t=zeros), 3.35 / 2)
    close(result("SmoothL1Loss", x=x, t=zeros), (0.005 + 1.5 + 0.03125 + 0.5) / 2)
    close(result("SmoothL1Loss", "loss_param { normalization: VALID }", x=x, t=zeros), 2.03625 / 4)
    inside, outside = [[[2, 1]], [[0, 1]]], [[[1, 3]], [[1, 0]]]
    weighted = result("SmoothL1Loss", "smooth_l1_loss_param { sigma: 2 }", x=x, t=zeros, i=inside, o=outside)
    close(weighted, (0.08 + 3 * 1.875) / 2)


def test_center_loss_moves_each_centre_by_its_own_samples():
    net = made("CenterLoss", "loss_weight: 0.5 center_loss_param { num_output: 3 }", x=[[1], [5], [4]], label=[0, 0, 2])
    close(net.forward()["y"], 42 / 6)
    close(net.backward()["x"], np.array([[1], [5], [4]]) / 6)
    close(net.params["y"][0].diff, [[-6 / 3], [0], [-4 / 2]])


def priors(options, sides=(1, 2), image=(100, 200)):
    inputs = {"x": np.zeros((3, 1, *sides)), "image": np.zeros((3, 1, *image))}
    return result("PriorBox", f"prior_box_param {{ {options} }}", **inputs)[0].reshape(2, -1, 4)


def test_prior_boxes():
    boxes, variances = priors("min_size: [20.9, 40] max_size: [45, 90] aspect_ratio: [4, 1, 0.25] variance: [1,2,3,4]")
    sizes = [(20, 20), (30, 30), (40, 10), (10, 40), (40, 40), (60, 60), (80, 20), (20, 80)]
    want = [(x - w / 2, 50 - h / 2, x + w / 2, 50 + h / 2) for x in (50, 150) for w, h in sizes]
    close(boxes * [200, 100, 200, 100], want)
    close(variances, [[1, 2, 3, 4]] * 16)
    boxes, variances = priors("min_size: 4 step_h: 3 step_w: 8 img_size: 10 offset: 0.25 clip: true", (2, 1))
    close(boxes * 10, [[0, 0, 4, 2.75], [0, 1.75, 4, 5.75]])
    close(variances, np.full((2, 4), 0.1))
    boxes, _ = priors("min_size: [2, 4] offset_h: [0.5, 1] offset_w: [0.5, 0.5]", (1, 1), (10, 10))
    close(boxes * 10, [[4, 4, 6, 6], [4, 9, 6, 11], [3, 3, 7, 7], [3, 8, 7, 12]])


def test_prior_boxes_follow_the_input():
    text = source("x", 1, 1, 4, 4) + pool("x", "p") + layer("PriorBox", "p x", "y", "prior_box_param { min_size: 2 }")
    net = build(text, netrun.TEST)
    for side in 4, 8, 4:
        net.blobs["x"].reshape(1, 1, side, side)
        close(net.forward()["y"][0].reshape(2, -1, 4), priors("min_size: 2", (side // 2,) * 2, (side, side)))


def decoded(code, prior, offset):
    size = prior[2:] - prior[:2]
    if code != "CENTER_SIZE":
        return prior + offset * (np.tile(size, 2) if code == "CORNER_SIZE" else 1)
    centre, size = prior[:2] + size * (0.5 + offset[:2]), size * np.exp(offset[2:])
    return np.concatenate([centre - size / 2, centre + size / 2])


def overlap(a, b):
    shared = np.prod(np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0))
    return shared and shared / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - shared)


@pytest.mark.parametrize("seed", range(12))
def test_detections(seed):
    random, boxes = np.random.default_rng(seed), priors("min_size: 70 aspect_ratio: 2 variance: [.1,.1,.2,.2]", (3, 3))
    code, shared, encoded = ["CORNER", "CENTER_SIZE", "CORNER_SIZE"][seed % 3], seed % 2, seed % 5 == 0
    choices = (-1, 0, 2), (-1, 9), (-1, 7, 99), (1, 0.9)
    background, top_k, keep, eta = (random.choice(each).item() for each in choices)
    offsets = random.standard_normal((2, 27, 1 if shared else 3, 4)) * (0.1 if encoded else 1)
    scores, want = random.random((2, 27, 3)), []
    for image in range(2):
        found = []
        for kind in {0, 1, 2} - {background}:
            ranked = [i for i in np.argsort(-scores[image, :, kind]) if scores[image, i, kind] > 0.2]
            kept, threshold = [], 0.6
            for i in ranked[: top_k if top_k >= 0 else None]:
                box = decoded(
                    code, boxes[0, i], offsets[image, i, 0 if shared else kind] * boxes[1, i] ** (not encoded)
                )
                if all(overlap(box, other) <= threshold for other in kept):
                    kept.append(box)
                    found.append([image, kind, scores[image, i, kind], *box])
                    threshold *= eta if threshold > 0.5 else 1
        best = sorted(found, key=lambda row: -row[2])[: keep if keep >= 0 else None]
        want += sorted(best, key=lambda row: row[1])
    options = f"""detection_output_param {{ num_classes: 3 code_type: {code} share_location: {shared}
        variance_encoded_in_target: {encoded} background_label_id: {background} keep_top_k: {keep}
        confidence_threshold: 0.2 nms_param {{ nms_threshold: 0.6 top_k: {top_k} eta: {eta} }} }}"""
    inputs = {"offsets": offsets.reshape(2, -1), "scores": scores.reshape(2, -1), "priors": boxes.reshape(1, 2, -1)}
    net = made("DetectionOutput", options, **inputs)
    assert net.blobs["y"].shape == (1, 1, 1, 7)
    close(net.forward()["y"], [[want]])
    net.blobs["scores"].data[...] = 0
    assert net.forward()["y"].tolist() == [[[[0] + [-1] * 6, [1] + [-1] * 6]]]


def test_a_second_top_counts_detections_that_are_laid_out_as_in_tensorrt():
    text = source("moves", 2, 4) + source("scores", 2, 3) + source("priors", 1, 2, 4)
    options = "detection_output_param { num_classes: 3 confidence_threshold: 0.1 keep_top_k: 3 }"
    text += layer("DetectionOutput", "moves scores priors", "boxes counts", options)
    net, scores = build(text, netrun.TEST), np.array([[1, 0, 0], [0, 0.25, 0.75]])
    assert net.blobs["boxes"].shape == (2, 1, 3, 7)
    out = net.forward(moves=np.zeros((2, 4)), scores=scores, priors=np.array([[[-1, 0.5, 0.75, 2], [1] * 4]]))
    box, nothing = [0, 0.5, 0.75, 1], [-1, 0, 0, 0, 0, 0]
    assert out["boxes"][0, 0].tolist() == [[0, *nothing]] * 3
    assert out["boxes"][1, 0].tolist() == [[1, 2, 0.75, *box], [1, 1, 0.25, *box], [1, *nothing]]
    assert out["counts"].tolist() == [[[[0]]], [[[2]]]]
    with pytest.raises(netrun.NetrunError, match="needs a keep_top_k"):
        build(text.replace("keep_top_k: 3", ""), netrun.TEST)


def test_label_maps():
    text = 'item { name: "none" label: 0 display_name: "background" }\r\nitem { name: "Käfer" label: 7 }'
    assert prototxt.read_label_map(write("labels", text)) == {0: "background", 7: "Käfer"}


def normalised(mean, variance, eps):
    return (X - np.reshape(mean, (-1, 1, 1))) / np.sqrt(np.reshape(variance, (-1, 1, 1)) + eps)


def test_the_two_bn_layers():
    mean, variance = X.mean((0, 2, 3)), X.var((0, 2, 3))
    options = "bn_param { momentum: 0.75 slope_filler { value: 2 } bias_filler { value: 3 } }"
    net, tested = made("BN", options, netrun.TRAIN, x=X), made("BN", options, x=X)
    close(net.forward()["y"], 2 * normalised(mean, variance, 1e-5) + 3)
    assert [blob.shape for blob in net.params["y"]] == [(1, 6, 1, 1)] * 4
    tested.share_with(net)
    close(tested.forward()["y"], 2 * normalised(mean / 4, variance / 4, 1e-5) + 3)
    close(result("BN", options.replace("momentum: 0.75", "frozen: true eps: 3"), netrun.TRAIN, x=X), X + 3)
    segnet = "bn_param {{ bn_mode: {} scale_filler {{ value: 2 }} shift_filler {{ value: 3 }} }}"
    close(result("BN", segnet.format("LEARN"), x=X), 2 * normalised(mean, variance, 0) + 3)
    close(result("BN", segnet.format("INFERENCE"), x=X), 2 * X + 3)


NVIDIA = "batch_norm_param { scale_bias: true moving_average_fraction: 0.75 }"


def test_nvidias_batch_norm_keeps_moving_averages():
    net, mean, variance = made("BatchNorm", NVIDIA, netrun.TRAIN, x=X), X.mean((0, 2, 3)), X.var((0, 2, 3))
    close(net.forward()["y"], normalised(mean, variance, 1e-5))
    net.forward(x=3 * X)
    for blob, want in zip(net.params["y"], [1.5 * mean, 3 * variance, [1], np.ones(6), np.zeros(6)], strict=True):
        close(blob.data, want)


def stored(kind, *arrays):
    caffemodel.write_weights("w", "", [(schema.LayerParameter(name="y", type=kind), [(a, None) for a in arrays])])
    return "w"


def test_every_layout_of_batch_norm_loads(logged):
    mean, variance, scale, bias = np.random.default_rng(0).random((4, 6))
    digits = [array.reshape(1, -1, 1, 1) for array in (scale, bias, mean, variance, np.zeros(1))]
    for arrays in [mean, variance, np.full(1, 9), scale, bias], digits:
        net = made("BatchNorm", NVIDIA, x=X)
        net.copy_from(stored("BatchNorm", *arrays))
        close(net.forward()["y"], normalised(mean, variance, 1e-5) * scale[:, None, None] + bias[:, None, None])
    with pytest.raises(NetrunError, match="w: layer 'y' has the five blobs of NVIDIA's .* scale_bias: true in net"):
        made("BatchNorm", x=X).copy_from("w")
    net.copy_from(stored("BatchNorm", 2 * mean, 2 * variance, np.full(1, 2)))
    close(net.forward()["y"], normalised(mean, variance, 1e-5))
    assert "w has BVLC Caffe's three blobs for 1 BatchNorm" in logged.text
    with pytest.raises(NetrunError, match="the two blobs of SegNet's BN"):
        made("BN", x=X).copy_from(stored("BN", *digits[:2]))


@pytest.mark.parametrize(("number", "dtype"), [(0, "<f8"), (1, "<f4"), (2, "<f2")])
def test_nvidias_raw_blobs(number, dtype):
    blob = schema.StoredBlob(shape={"dim": [2]}, raw_data_type=number, raw_data=np.array([1.5, -2], dtype).tobytes())
    assert blobs.to_array(blob).values.tolist() == [1.5, -2]


def test_saved_fields_of_forks_have_numbers_that_no_caffe_uses():
    text = source("x", 1, 2, 4, 4) + pool("x", "p", "kernel_size: 2 ceil_mode: false")
    build(text + layer("Interp", "p", "y", 'engine: "MKL2017" interp_param { zoom_factor: 2 }')).save("w")
    _, pooling, interp = schema.NetParameter.FromString(Path("w").read_bytes()).layer
    assert [field.number > 28273 for field, _ in pooling.pooling_param.ListFields()] == [False, True]
    assert [field.name for field, _ in interp.ListFields() if field.number > 28273] == ["interp_param", "engine"]


def chain(seed):
    """Random sizes, through every layer that changes how values are stored."""
    random = np.random.default_rng(seed)
    count, groups, each, height, width, scale, tall, wide = random.integers(1, [3, 4, 12, 7, 7, 4, 20, 20]).tolist()
    text = (
        "force_backward: true\n"
        + source("x", count, 3, height, width)
        + conv("x", "a", groups * each, "kernel_size: 1")
    )
    text += layer("ShuffleChannel", "a", "b", f"shuffle_channel_param {{ group: {groups} }}")
    text += layer("Upsample", "b", "c", f"upsample_param {{ scale: {scale} }}") + layer("Mish", "c", "d")
    text += layer("Interp", "d", "e", f"interp_param {{ height: {tall} width: {wide} }}")
    text += layer(
        "Normalize", "e", "f", f"norm_param {{ eps: 1 across_spatial: {seed % 2} channel_shared: {seed % 3 > 0} }}"
    )
    text += pool("f", "g", "pool: AVE global_pooling: true") + layer("Axpy", "g f e", "h") + layer("ReLU6", "h", "i")
    text += layer("BN", "i", "j", "bn_param { frozen: true slope_filler { value: 2 } }")
    return text + layer("Permute", "j", "y", f"permute_param {{ order: {random.permutation(4).tolist()} }}")


@pytest.mark.parametrize("seed", range(12))
def test_on_the_cpu(seed):
    backend = Poisoned(1 + seed % 3)
    assert_close(run(build(chain(seed), backend=backend)), run(build(chain(seed), backend=exact())))
    assert backend.untuned <= {"Reorder"}


@pytest.mark.parametrize("seed", range(2))
def test_on_a_gpu(gpu, seed):
    assert_close(run(build(chain(seed), backend=CudaBackend())), run(build(chain(seed), backend=exact())))


@pytest.mark.parametrize(
    ("kind", "bottoms", "options", "message"),
    [
        ("Permute", "x", "permute_param { order: [1, 1] }", "different axes"),
        ("ShuffleChannel", "x", "shuffle_channel_param { group: 4 }", "must divide"),
        ("Upsample", "x", "upsample_param { upsample_h: 4 }", "upsample_h would need a second bottom"),
        ("Interp", "x", "", "give either height and width"),
        ("Axpy", "x x x", "", "samples and channels"),
        ("PriorBox", "x x", "prior_box_param { min_size: 4 max_size: 3 }", "a larger one"),
        ("DetectionOutput", "x x x", "detection_output_param { num_classes: 2 }", "must come from PriorBox"),
        ("ROIPooling", "x x", "roi_pooling_param { pooled_h: 1 pooled_w: 1 }", "expected rows of"),
        ("BN", "x", "bn_param { frozen: true bn_mode: LEARN }", "two forks"),
        ("Pooling", "x", "pooling_param { ceil_mode: false round_mode: CEIL }", "not both"),
    ],
)
def test_errors(kind, bottoms, options, message):
    with pytest.raises(NetrunError, match=f"net.prototxt:2: layer 'y': .*{message}"):
        build(source("x", *X.shape) + layer(kind, bottoms, "y", options))
