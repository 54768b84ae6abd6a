"""What a `cv2` gains. These stand in for OpenCV 5, which the tests do not need."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from netrun import dnn
from tests.dnn.cases import CASES, layer
from tests.helpers import source, write

OPENCV_5 = """
import types
dnn = types.ModuleType("cv2.dnn")
dnn.readNet = lambda *arguments: "theirs"
dnn.DetectionModel = dnn_DetectionModel = type("DetectionModel", (), {"__init__": lambda *arguments: None})
dnn_registerLayer = dnn_unregisterLayer = lambda *arguments: None
"""
SCRIPT = """
import sys
assert "cv2" not in sys.modules
import cv2
LATE
print(cv2.dnn.readNetFromCaffe("a.prototxt").getLayerNames(), cv2.dnn.readNet("a.prototxt").getLayerNames())
print(cv2.dnn.readNet("a.onnx"), [type(cv2.dnn_DetectionModel(name)).__module__ for name in ("a.prototxt", "a.onnx")])
"""


def output(*arguments):
    path = os.pathsep.join([str(Path(dnn.__file__).parents[2]), "."])
    done = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, env=os.environ | {"PYTHONPATH": path}
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("command", "early", "late"),
    [("-m netrun python", "", ""), ("", "import netrun.dnn", ""), ("", "", "import netrun.dnn")],
)
def test_a_cv2_that_lacks_caffe_gets_it_and_keeps_the_rest(command, early, late):
    write("cv2.py", OPENCV_5)
    write("a.prototxt", source("x", 1, 2) + layer("ReLU", "x", "y"))
    write("script.py", early + SCRIPT.replace("LATE", late))
    assert output(*command.split(), "script.py") == "('relu',) ('relu',)\ntheirs ['netrun.dnn.models', 'cv2']\n"


def test_opencv_4_is_left_alone():
    module = {}
    exec(OPENCV_5 + "dnn.readNetFromCaffe = print", module)
    cv2, before = type("cv2", (), module), dict(vars(module["dnn"]))
    dnn.supply.complete(cv2)
    assert vars(cv2.dnn) == before and cv2.dnn_registerLayer is module["dnn_registerLayer"]


@pytest.fixture
def model(monkeypatch):
    """Makes a model whose net gives these values, whatever the image."""

    def make(kind, values, layers=""):
        net = dnn.readNetFromCaffe((source("x", 1, 3, 4, 6) + (layers or layer("ReLU", "x", "y"))).encode())
        made = kind(net)
        monkeypatch.setattr(made, "predict", lambda frame: (np.float32(values),))
        return made

    return make


def test_the_model_classes_read_a_nets_results(model):
    frame, maps = np.zeros((20, 60, 3), np.uint8), [[[[0, 0, 0], [0, 0, 9]], [[0, 0.4, 0], [0, 0, 0]], [[1, 0, 1]] * 2]]
    classifier = model(dnn.ClassificationModel, [[0, np.log(3)]]).setEnableSoftmaxPostProcessing(True)
    assert classifier.classify(frame) == (1, pytest.approx(0.75))
    assert model(dnn.SegmentationModel, maps).segment(frame).tolist() == [[2, 1, 2], [2, 0, 0]]
    assert model(dnn.KeypointsModel, maps).estimate(frame).tolist() == [[40, 10], [-1, -1]]
    rows = [[0, 2, 0.75, -0.1, 0.25, 0.5, 1.5], [0, 1, 0.5, 3, 4, 10, 9], [0, 1, 0.25, 0, 0, 1, 1]]
    detector = model(dnn.DetectionModel, rows, 'input: "image" input: "y" input: "z"\n' + CASES["detections"][0])
    assert [part.tolist() for part in detector.detect(frame)] == [[2, 1], [0.75, 0.5], [[0, 5, 37, 15], [3, 4, 8, 6]]]
    assert detector.detect(frame, 0.9) == ((), (), ())
