"""The R-CNN family's layers against their definitions, written as loops, and their exports."""

import copy
import itertools
import math
import sys
from pathlib import Path

import numpy as np
import pytest

import netrun
from netrun import NetrunError
from netrun.layer_types.forks.detectors.proposal import region_detections
from tests.backends.cuda.on_gpu import Watched
from tests.boxes import overlap
from tests.convert.runners import FORMATS, assert_same, convert, drawn, execute, forward, saved
from tests.helpers import Poisoned, assert_close, build, conv, dense, exact, layer, pool, source

PYTHON = """python_param { module: "rpn.proposal_layer" layer: "ProposalLayer" param_str: "%s" }"""
RPN = source("scores", 1, 12, 5, 7) + source("offsets", 1, 24, 5, 7) + source("info", 1, 3)


def moved(box, offsets, height, width):
    size = box[2:] - box[:2] + 1
    centre, reach = box[:2] + size / 2 + offsets[:2] * size, np.exp(offsets[2:]) * size / 2
    return np.hstack([centre - reach, centre + reach]).clip(0, [width - 1, height - 1] * 2)


def apart(scored, threshold):
    kept, pixel = [], np.array([0, 0, 1, 1])
    for score, box in sorted(scored, key=lambda pair: -pair[0]):
        if all(overlap(box + pixel, other + pixel) <= threshold for _, other in kept):
            kept.append((score, box))
    return kept


@pytest.mark.parametrize(
    ("kind", "options", "most"),
    [
        ("Proposal", "proposal_param { scale: [1, 3] pre_nms_topn: 90 post_nms_topn: 40 }", (90, 40)),
        ("Python", PYTHON % r"'feat_stride': 16 \n'scales': !!python/tuple [1, 3]", (6000, 300)),
        ("Python", PYTHON % "{feat_stride: 16, scales: [1,3,], ratios: [0.5, 1, 2]}", (6000, 300)),
    ],
)
def test_proposal(kind, options, most):
    random, found = np.random.default_rng(0), []
    scores, offsets = random.random((1, 12, 5, 7)), random.normal(0, 0.3, (1, 24, 5, 7))
    sizes = [np.array(size) * scale for size in ((23, 12), (16, 16), (11, 22)) for scale in (1, 3)]
    for y, x, (a, size) in itertools.product(range(5), range(7), enumerate(sizes)):
        centre = 16 * np.array([x, y]) + 7.5
        box = moved(
            np.hstack([centre - (size - 1) / 2, centre + (size - 1) / 2]), offsets[0, 4 * a :, y, x][:4], 75, 110
        )
        found += [(scores[0, 6 + a, y, x], box)] * bool(min(box[2:] - box[:2] + 1) >= 16 * 0.8)
    want = apart(sorted(found, key=lambda pair: -pair[0])[: most[0]], 0.7)[: most[1]]
    net = copy.deepcopy(build(RPN + layer(kind, "scores offsets info", "rois best", options), netrun.TEST))
    got = net.forward(scores=scores, offsets=offsets, info=np.array([[75, 110, 0.8]]))
    np.testing.assert_allclose(got["rois"], [(0, *box) for _, box in want], atol=1e-4)
    np.testing.assert_allclose(got["best"], [[score] for score, _ in want], atol=1e-6)


def test_the_users_own_proposal_layer_comes_first(monkeypatch):
    text = RPN + layer("Python", "scores offsets info", "rois", PYTHON % "'feat_stride': 16, 'levels': 4")
    with pytest.raises(NetrunError, match="cannot read the param_str"):
        build(text)
    Path("rpn").mkdir()
    Path("rpn/proposal_layer.py").write_text("import netrun\nclass ProposalLayer(netrun.Layer): pass\n")
    monkeypatch.syspath_prepend(Path.cwd())
    try:
        assert type(build(text).layers[-1]).__module__ == "rpn.proposal_layer"
    finally:
        del sys.modules["rpn"], sys.modules["rpn.proposal_layer"]


@pytest.mark.parametrize("slots", [3, 2])
def test_region_detections(slots):
    random, want = np.random.default_rng(0), []
    regions = np.pad(np.sort(random.uniform(0, 90, (20, 2, 2)), 1).reshape(-1, 4), [(0, 0), (1, 0)])
    probabilities, offsets = random.random((20, 3)), random.normal(0, 0.2, (20, slots, 4))
    for kind in 1, 2:
        boxes = [
            moved(region[1:], own[min(kind, slots - 1)], 80, 100) for region, own in zip(regions, offsets, strict=True)
        ]
        for score, box in apart(zip(probabilities[:, kind], boxes, strict=True), 0.3):
            want.append((0, kind, score, *(box + np.array([0, 0, 1, 1])) / [100, 80, 100, 80]))
    got = region_detections(regions, probabilities, offsets.reshape(20, -1), np.array([[80, 100, 1.5]]))
    np.testing.assert_allclose(got, want, atol=1e-6)


REGIONS = np.array([[0, 1, 2, 9, 7], [1, -3, 0.5, 20, 6], [1, 5, 5, 3, 8], [0, 0.2, 0.4, 13.6, 9.6]])
ALIGN = "roi_pooling_param { pooled_h: 2 pooled_w: 3 spatial_scale: 0.5 pad_ratio: %s }"


@pytest.mark.parametrize("margin", [0, 0.25])
@pytest.mark.parametrize("kind", ["cpu", "gpu"])
def test_roi_align(margin, kind, request):
    x, dy, want = drawn(2, 3, 5, 7), drawn(4, 3, 3, 4), {"y": np.zeros((4, 3, 3, 4)), "x": np.zeros((2, 3, 5, 7))}
    for (r, (image, *box)), i, j in itertools.product(enumerate(REGIONS), range(3), range(4)):
        extra = (np.array(box[2:]) - box[:2] + 1) * margin
        first, last = (box[:2] - extra) / 2 - 0.5, (box[2:] + extra) / 2 - 0.5
        across, down = first + (last - first) * (j / 3, i / 2)
        if min(last - first) > 0 and -0.5 <= across <= 6.5 and -0.5 <= down <= 4.5:
            for row, column in itertools.product(*((math.floor(at), math.floor(at) + 1) for at in (down, across))):
                weight = (1 - abs(row - down)) * (1 - abs(column - across))
                pixel = int(image), ..., np.clip(row, 0, 4), np.clip(column, 0, 6)
                want["y"][r, :, i, j] += weight * x[pixel]
                want["x"][pixel] += weight * dy[r, :, i, j]
    backend = Poisoned() if kind == "cpu" else request.getfixturevalue("gpu") or Watched()
    text = source("x", *x.shape) + source("r", 4, 5) + layer("ROIAlign", "x r", "y", ALIGN % margin)
    net = build("force_backward: true\n" + text, backend=backend)
    assert_close({"y": net.forward(x=x, r=REGIONS)["y"], "x": net.backward(y=dy)["x"]}, want)


def test_hard_example_mining():
    shapes = {"rois": (6, 5), "scores": (6, 3, 1, 1), "labels": (6,), "x": (6, 8, 1, 1), "t": (6, 8), "w": (6, 8)}
    text = "".join(source(name, *shape) for name, shape in shapes.items())
    text += layer("SoftmaxWithLossOHEM", "scores labels", "a p on_classes", "loss_weight: [0, 0, 0]")
    text += layer("SmoothL1LossOHEM", "x t w", "b on_boxes", "loss_weight: [0, 0]")
    text += layer("Eltwise", "on_classes on_boxes", "each")
    text += layer(
        "BoxAnnotatorOHEM", "rois each labels w", "kept weights", "box_annotator_ohem_param { roi_per_img: 2 }"
    )
    fixed = "loss_param { ignore_label: -1 normalization: PRE_FIXED pre_fixed_normalizer: 8 }"
    text += layer("SoftmaxWithLossOHEM", "scores kept", "c", fixed) + layer(
        "SmoothL1LossOHEM", "x t weights", "d", fixed
    )
    random = np.random.default_rng(0)
    given = {name: random.standard_normal(shape) for name, shape in shapes.items()}
    given["labels"], given["w"], given["rois"][:, 0] = np.arange(6) % 3, 1.0 * (given["w"] > 0), [0, 1, 0, 0, 0, 1]
    powers, errors = np.exp(given["scores"][..., 0, 0]), (given["x"][..., 0, 0] - given["t"]) * given["w"]
    on_classes = np.log(powers.sum(1) / powers[range(6), given["labels"]])
    on_boxes = np.where(abs(errors) < 1, errors**2 / 2, abs(errors) - 0.5).sum(1)
    kept = [1, 5, *sorted([0, 2, 3, 4], key=(on_classes + on_boxes).__getitem__)[2:]]
    net = build("force_backward: true\n" + text, backend=exact())
    got = net.forward(**given)
    want = [on_classes.mean(), on_boxes.mean(), on_classes[kept].sum() / 8, on_boxes[kept].sum() / 8]
    assert [got[name] for name in "abcd"] == pytest.approx(want)
    slopes = errors.clip(-1, 1) / 8 * np.isin(range(6), kept)[:, None]
    np.testing.assert_allclose(net.backward()["x"].reshape(6, 8), slopes, atol=1e-12)


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("ROIPooling", ALIGN % 0.25),
        ("ROIAlign", ALIGN % 0.25),
        ("PSROIPooling", "psroi_pooling_param { output_dim: 3 group_size: 2 spatial_scale: 0.25 }"),
    ],
)
def test_export_with_any_image_size_and_number_of_regions(kind, options, suffix):
    text = source("data", 1, 3, 24, 32) + source("info", 1, 3) + conv("data", "x", 12, "kernel_size: 4 stride: 4")
    text += conv("x", "scores", 6, "kernel_size: 1") + conv("x", "raw", 12, "kernel_size: 1")
    text += layer("Power", "raw", "offsets", "power_param { scale: 0.05 }")
    settings = "proposal_param { feat_stride: 4 base_size: 4 min_size: 6 scale: 2 pre_nms_topn: 150 nms_thresh: 0.4 }"
    text += layer("Proposal", "scores offsets info", "rois best", settings) + layer(kind, "x rois", "pooled", options)
    net = saved(text + pool("pooled", "top") + dense("top", "y", 4) + layer("Softmax", "y", "prob"))
    convert("net.prototxt net.caffemodel", f"model.{suffix}")
    for sides in (24, 32), (44, 20):
        inputs = {"data": drawn(1, 3, *sides), "info": np.float32([[*sides, 1]])}
        want = forward(net, inputs)
        assert 1 < len(want["prob"]) < 300
        assert_same(execute(f"model.{suffix}", inputs, list(want)), want)
