"""`netrun predict` for the detectors that are no SSD."""

import numpy as np
import pytest

from netrun import NetrunError
from netrun.workflows.image_files import Overrides
from netrun.workflows.predict import predict
from tests.drawn_models import painted
from tests.helpers import build, conv, dense, layer, source, write

ONE_CELL = layer("Pooling", "data", "cell", "pooling_param { pool: AVE global_pooling: true }")
PROPOSAL = """python_param { module: "rpn.proposal_layer" layer: "ProposalLayer"
    param_str: "{'feat_stride': 16, 'scales': [19], 'ratios': [1]}" }"""
FIRST_STAGE = (
    source("im_info", 1, 3)
    + source("data", 1, 3, 224, 224)
    + ONE_CELL
    + conv("cell", "objects", 2, "kernel_size: 1")
    + conv("cell", "moves", 4, "kernel_size: 1")
    + layer("Python", "objects moves im_info", "rois", PROPOSAL)
)
SECOND_STAGE = (
    layer("ROIPooling", "cell rois", "pooled", "roi_pooling_param { pooled_h: 1 pooled_w: 1 spatial_scale: 0.001 }")
    + dense("pooled", "scores", 3)
    + dense("pooled", "bbox_pred", 12)
    + layer("Softmax", "scores", "p")
    + layer("Flatten", "p", "cls_prob")
)


def with_biases(text, **biases):
    net = build(text)
    for name, (weights, bias) in net.params.items():
        weights.data[...], bias.data[...] = 0, biases.get(name, 0)
    net.save("weights")


def test_faster_rcnn_is_told_each_images_size_and_gives_boxes_in_the_files_pixels():
    """The one region is 0 to 160 on each side of the input; the second class moves it right by its own width."""
    with_biases(FIRST_STAGE + SECOND_STAGE, scores=np.log([0.1, 0.3, 0.6]), bbox_pred=np.eye(12)[8])
    files = [painted("a.png", np.zeros((60, 80), int)), write("b.png", "?"), painted("c.png", np.zeros((500, 50), int))]
    infos = [each.outputs for each in predict("net.prototxt", "weights", files, raw=True, blob="im_info")]
    assert [info and info["im_info"].tolist() for info in infos] == [[600, 800, 10], None, [1000, 100, 2]]
    [data] = predict("net.prototxt", "weights", files[:1], Overrides(resize=(6,)), raw=True, blob="data")
    np.testing.assert_allclose(data.outputs["data"][:, 5, 7], [-102.9801, -115.9465, 200 - 122.7717], 1e-6)
    [result] = predict("net.prototxt", "weights", files[:1], threshold=0.2, labels=write("names", "cat\ndog"))
    assert [(found.label, round(found.score, 5)) for found in result.boxes] == [("dog", 0.6), ("cat", 0.3)]
    np.testing.assert_allclose([found.box for found in result.boxes], [[16.1, 0, 32.3, 16.2], [0, 0, 16.2, 16.2]], 1e-5)


def test_a_first_stage_alone_has_only_raw_outputs():
    with_biases(FIRST_STAGE)
    with pytest.raises(NetrunError, match="--raw prints"):
        predict("net.prototxt", "weights", [painted("a.png", np.zeros((6, 8), int))])


def test_yolo_counts_its_classes_from_one():
    options = "num_classes: 2 num_box: 1 mask_group_num: 1 mask: 0 biases: [4, 2] anchors_scale: 8"
    text = source("data", 1, 3, 8, 8) + ONE_CELL + conv("cell", "grid", 7, "kernel_size: 1")
    text += layer("Yolov3DetectionOutput", "grid", "found", f"yolov3_detection_output_param {{ {options} }}")
    with_biases(text, grid=[0, 0, 0, 0, 30, -30, 30])
    files = [painted("a.png", np.zeros((40, 80), int))] * 2
    for result in predict("net.prototxt", "weights", files, labels=write("names", "cat\ndog")):
        assert result.boxes == [(2, "dog", 1, (20, 15, 60, 25))]
