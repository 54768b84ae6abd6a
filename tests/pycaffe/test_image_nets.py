"""The pinned numbers are those of Caffe 1.0."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

import netrun
from netrun import NetrunError
from tests.helpers import build, dense, source, write
from tests.pictures import write_image

pytest.importorskip("skimage")

PHOTO = np.uint8(np.arange(12 * 15 * 3).reshape(12, 15, 3) ** 2 % 251)
SETTINGS = {"mean": np.array([100.0, 110, 120]), "raw_scale": 255, "input_scale": 0.01, "channel_swap": (2, 1, 0)}
WINDOWS = np.array([[0, 0, 6, 5], [4, 5, 8, 10], [5, 9, 12, 15]])  # the context of two lies partly outside


@pytest.fixture
def model():
    net = build(source("data", 4, 3, 8, 8) + dense("data", "scores", 2))
    net.params["scores"][0].data[...] = np.sin(np.arange(384)).reshape(2, -1)
    net.params["scores"][1].data[...] = 0
    net.save("net.caffemodel")
    write_image("photo.png", PHOTO[..., ::-1])
    return "net.prototxt", "net.caffemodel"


@pytest.mark.parametrize(
    ("size", "oversample", "scores"),
    [
        (None, False, [[-6.0678, 3.9712], [-5.1127, 6.5844]]),
        ((11, 13), False, [[-1.2065, 1.6038], [3.9873, -4.4501]]),
        ((11, 13), True, [[1.9493, -1.4074], [0.4446, -0.7654]]),
    ],
)
def test_a_classifier_gives_caffes_scores(model, size, oversample, scores):
    classifier = netrun.Classifier(*model, image_dims=size, **SETTINGS)
    assert isinstance(classifier, netrun.Net)
    np.testing.assert_allclose(classifier.predict([PHOTO / 255, PHOTO[3:] / 255], oversample), scores, atol=2e-4)


@pytest.mark.parametrize(
    ("context", "scores"),
    [
        (None, [[-1.9685, 1.6578], [1.8941, -1.3997], [-6.9741, 4.7488]]),
        (2, [[-1.0419, -0.9197], [-10.9708, 10.2411], [0.8362, -0.2428]]),
    ],
)
def test_a_detector_gives_caffes_scores(model, context, scores):
    detector = netrun.Detector(*model, context_pad=context, **SETTINGS)
    found = detector.detect_windows(iter([("photo.png", WINDOWS), ("photo.png", [])]))
    assert [(each["filename"], *each["window"]) for each in found] == [("photo.png", *window) for window in WINDOWS]
    np.testing.assert_allclose([each["prediction"] for each in found], scores, atol=2e-4)


def test_selective_search_is_another_package(model, monkeypatch, tmp_path):
    detector = netrun.Detector(*model)
    with pytest.raises(NetrunError, match="selective_search_ijcv_with_python"):
        detector.detect_selective_search(["photo.png"])
    search = SimpleNamespace(get_windows=lambda paths, cmd: [WINDOWS for _ in paths])
    monkeypatch.setitem(sys.modules, "selective_search_ijcv_with_python", search)
    found = detector.detect_selective_search(["photo.png"])
    assert [each["filename"] for each in found] == [str(tmp_path / "photo.png")] * 3


def test_bad_arguments_are_named(model):
    with pytest.raises(NetrunError, match="no images"):
        netrun.Classifier(*model).predict([])
    with pytest.raises(NetrunError, match="images of 8 x 8 x 1 do not suit the input 'data' of 3 x 8 x 8"):
        netrun.Classifier(*model).predict([PHOTO[..., :1]])
    with pytest.raises(NetrunError, match="context_pad of 4 does not fit an input of 8 x 8"):
        netrun.Detector(*model, context_pad=4)
    with pytest.raises(NetrunError, match="covers no part of the 12 x 15 image"):
        netrun.Detector(*model).detect_windows([("photo.png", [(12, 0, 20, 5)])])
    with pytest.raises(NetrunError, match="4 x 192, not a batch of images"):
        netrun.Classifier(write("flat.prototxt", source("data", 4, 192) + dense("data", "scores", 2)), model[1])
