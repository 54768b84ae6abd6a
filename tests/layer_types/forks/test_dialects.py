"""What the forks' files spell or mean in their own ways, and the forks' layers that have no plain formula."""

import itertools
from pathlib import Path

import numpy as np
import pytest

from netrun import NetrunError
from netrun.backends.cuda.backend import CudaBackend
from netrun.formats.definitions.prototxt import read_net, read_solver
from netrun.layer_types import LayerType
from netrun.pycaffe.fields import param_name_dict
from tests.convert.runners import FORMATS, assert_same, convert, drawn, execute, forward, saved
from tests.helpers import build, conv, dense, exact, layer, pool, source, write

IMAGE = source("x", 1, 1, 20, 24)
EDGES = layer("ImageLabelmapData", "", "x label")


def layers_of(text):
    return {spec.name: spec for spec in read_net(write("net.prototxt", text)).message.layer}


def side_outputs(crop):
    """HED's geometry."""
    text = conv("x", "p0", 1, "kernel_size: 3 pad: 35") + layer(crop, "p0 x", "c0")
    for n in range(1, 5):
        growing = f"convolution_param {{ num_output: 1 kernel_size: {2 << n} stride: {1 << n} }}"
        text += pool(f"p{n - 1}", f"p{n}") + layer("Deconvolution", f"p{n}", f"u{n}", growing)
        text += layer(crop, f"u{n} x", f"c{n}")
    return text


@pytest.mark.parametrize("text", [IMAGE + side_outputs("AutoCrop"), EDGES + side_outputs("Crop")])
def test_an_early_forks_crop_lines_its_bottoms_up(text):
    layers = layers_of(text)
    assert [layers[f"c{n}"].crop_param.offset for n in range(5)] == [[n, n] for n in (34, 35, 36, 38, 42)]


def test_caffes_crop_stays_as_it_is_with_a_warning(caplog):
    assert not layers_of(IMAGE + side_outputs("Crop"))["c1"].HasField("crop_param")
    assert "'c0' has no offset" in caplog.text


def test_edge_nets_balance_their_losses():
    loss = layer("SigmoidCrossEntropyLoss", "x label", "y")
    for crop, weight in ("Crop", 1), ("AutoCrop", 1.1):
        found = layers_of(EDGES + layer(crop, "x x", "c") + loss)["y"]
        assert (found.type, found.loss_param.negative_weight) == ("BalancedSigmoidLoss", pytest.approx(weight))
    assert layers_of(IMAGE + loss)["y"].type == "SigmoidCrossEntropyLoss"


def test_a_bare_normalize_is_the_face_forks_only_beside_their_layers():
    bare = source("x", 2, 3) + layer("Normalize", "x", "n")
    assert "n" in build(bare).params
    assert "n" not in build(bare + dense("n", "y", 2, "normalize: true")).params


def test_a_net_spec_fills_the_options_that_a_type_reads():
    stems = {name: stem for name, stem in param_name_dict().items() if name in LayerType.types}
    assert {name for name, stem in stems.items() if f"{stem}_param" not in LayerType.types[name].options} == set()


def test_deeplabs_first_syntax():
    layers = layers_of("""
        layers { name: "a" type: IMAGE_SEG_DATA image_data_param { has_label: false } }
        layers { name: "b" type: BN strict_dim: false } layers { name: "c" type: INTERP interp_param { height: 2 } }
        layers { name: "d" type: SOFTMAX_LOSS softmaxloss_param { ignore_label: 255 } }""")
    assert [each.type for each in layers.values()] == ["ImageSegData", "BN", "Interp", "SoftmaxWithLoss"]
    assert (layers["a"].image_data_param.label_type, layers["d"].loss_param.ignore_label) == (0, 255)


@pytest.mark.parametrize("devices", ["device_id: [3, 1]", "device_id: 3 # device_id\n device_id: 1", "device_id: [3]"])
def test_the_first_of_several_devices_counts(devices):
    assert read_solver(write("solver", f"{devices} net_param {{ richness: 1 mem_param {{ }} }}")).message.device_id == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (pool("x", "y", "kernel_size: [2, 2, 2]"), "once for each of the 2 spatial axes"),
        (pool("x", "y", "kernel_size: 2 kernel_depth: 2"), "kernel_depth needs three spatial axes"),
        (pool("x", "y", "kernel_size: 2 kernel_shape { dim: 2 }"), "either kernel_size or kernel_shape"),
        (pool("x", "y", "kernel_size: 2 pad_shape { dim: -1 }"), "pad must be at least 0"),
        (conv("x", "y", 1, "kernel_size: 2 hole: 2 dilation: 2"), "either dilation or hole"),
        (layer("Reorg", "x", "y", "reorg_param { stride: 2 }"), "does not divide by a stride of 2"),
        (pool("x", "p") + layer("AutoCrop", "x p", "y"), "'y': its fork lines the bottoms up"),
        (layer("Softmax", "x", "y", 'softmax_param { normalize_type: "L2" }'), "'y': the only normalize_type"),
        (layer("Yolov3DetectionOutput", "x x", "y"), "give an anchors_scale"),
    ],
)
def test_refusals(text, message):
    with pytest.raises(NetrunError, match=message):
        build(IMAGE + text)


def test_sphereface_keeps_its_rows_of_length_one_and_lowers_lambda():
    options = 'num_output: 3 type: DOUBLE weight_filler { type: "gaussian" } base: 12 gamma: 1 lambda_min: 3.5'
    margin = layer("MarginInnerProduct", "x label", "y lambda", f"margin_inner_product_param {{ {options} }}", "y")
    net = build(source("x", 2, 5) + source("label", 2) + margin)
    assert [net.forward()["lambda"].item() for _ in range(3)] == [6, 4, 3.5]
    np.testing.assert_allclose(np.linalg.norm(net.params["y"][0].data, axis=1), 1, rtol=1e-6)
    with pytest.raises(NetrunError, match="label"):
        net.forward(x=drawn(2, 5), label=np.float32([0, 3]))


def edit_distance(a, b):
    if not a or not b:
        return len(a) + len(b)
    return min(edit_distance(a[1:], b) + 1, edit_distance(a, b[1:]) + 1, edit_distance(a[1:], b[1:]) + (a[0] != b[0]))


DECODER = layer("CTCGreedyDecoder", "x", "y", "ctc_decoder_param { blank_index: 1 }")


@pytest.mark.parametrize("on_gpu", [False, True])
def test_decoding_and_scoring_texts(on_gpu, request):
    text = source("x", 5, 30, 3) + source("label", 30, 3) + DECODER
    text += layer("CTCGreedyDecoder", "x label", "both", "ctc_decoder_param { blank_index: 1 }")
    text += layer("Permute", "x", "p", "permute_param { order: [1, 0] }")
    text += layer("LabelsequenceAccuracy", "p label", "whole", "labelsequence_accuracy_param { blank_label: 1 }")
    text += layer("ContinuationIndicator", "", "cont", "continuation_indicator_param { time_step: 3 batch_size: 2 }")
    backend = [request.getfixturevalue("gpu"), CudaBackend()][1] if on_gpu else exact()
    x, labels = drawn(5, 30, 3).round(), np.random.default_rng(0).integers(0, 3, (30, 3))
    got = build(text, backend=backend).forward(x=x, label=labels)
    texts = [[c for c, _ in itertools.groupby(row) if c != 1] for row in x.argmax(2).T.tolist()]
    assert got["y"][..., 0, 0].tolist() == [each + [-1] * (5 - len(each)) for each in texts]
    pairs = zip(texts, ([c for c in row if c != 1] for row in labels.tolist()), strict=True)
    errors = np.array([edit_distance(a, b) / max(len(a), len(b), 1) for a, b in pairs])
    assert got["both"].ravel() == pytest.approx([1 - errors.mean(), (errors == 0).mean()])
    assert 0 < got["whole"] == pytest.approx((errors == 0).mean())
    assert got["cont"].tolist() == [[0, 0], [1, 1], [1, 1]]


ANCHORS = [10, 14, 23, 27, 37, 58, 81, 82]
YOLO = source("a", 2, 16, 2, 3) + source("b", 2, 16, 4, 6)
YOLO += layer(
    "Yolov3DetectionOutput",
    "a b",
    "y",
    "yolov3_detection_output_param { num_classes: 3 num_box: 2 confidence_threshold: 0.4 nms_threshold: 0.2 "
    f"biases: {ANCHORS} mask: [2, 3, 0, 1] anchors_scale: [32, 16] }}",
)


def yolo_rows(image, grids):
    def overlap(p, q):
        shared = np.prod((np.minimum(p[5:], q[5:]) - np.maximum(p[3:5], q[3:5])).clip(0))
        return shared / (np.prod(p[5:] - p[3:5]) + np.prod(q[5:] - q[3:5]) - shared)

    found, kept = [], []
    for x, first in zip(grids, (2, 0), strict=True):
        for slot, kind, row, column in np.ndindex(2, 3, *x.shape[2:]):
            values = x[image, 8 * slot :, row, column]
            chances = 1 / (1 + np.exp(-values))
            centre = np.add([column, row], chances[:2]) / x.shape[:1:-1]
            size = np.exp(values[2:4]) * ANCHORS[2 * (first + slot) :][:2] / [96, 64]
            found.append(np.r_[image, kind + 1, chances[4] * chances[5 + kind], centre - size / 2, centre + size / 2])
    for row in sorted(found, key=lambda row: -row[2]):
        kept += [row] * bool(row[2] > 0.4 and all(overlap(row, other) < 0.2 for other in kept))
    return kept


def test_yolo():
    net, a, b = build(YOLO), drawn(2, 16, 2, 3), drawn(2, 16, 4, 6)
    want = [row for image in range(2) for row in yolo_rows(image, (a, b))]
    assert len(want) > 10
    np.testing.assert_allclose(net.forward(a=a, b=b)["y"][0, 0], want, atol=1e-5)
    assert net.forward(a=a - 9, b=b - 9)["y"][0, 0].tolist() == [[image] + [-1] * 6 for image in range(2)]


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("text", [YOLO, source("x", 6, 2, 3) + DECODER], ids=["yolo", "decoder"])
def test_export(text, suffix):
    net = saved(text)
    convert("net.prototxt net.caffemodel", f"model.{suffix}")
    inputs = {name: drawn(*net.blobs[name].shape) for name in net.inputs}
    assert_same(execute(f"model.{suffix}", inputs, ["y"]), forward(net, inputs))


def test_mat_write():
    loadmat, x = pytest.importorskip("scipy.io").loadmat, drawn(1, 2, 3, 4)
    write("names", "a.jpg 1\nb.jpg 2\nc.jpg 3\n")
    options = 'mat_write_param { prefix: "out_" source: "names" strip: 4 period: 2 }'
    net = build(source("x", *x.shape) + layer("MatWrite", "x", "", options, "save"))
    for gain in range(4):
        net.forward(x=x * gain)
    assert sorted(path.name for path in Path().glob("*.mat")) == ["out_a_blob_0.mat", "out_c_blob_0.mat"]
    np.testing.assert_array_equal(loadmat("out_c_blob_0.mat")["data"], 2 * x.T)
    with pytest.raises(NetrunError, match="names for only 3 passes"):
        net.forward()
