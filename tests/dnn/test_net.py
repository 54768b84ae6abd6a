"""The methods that scripts call, and what they are told when they go wrong."""

import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import netrun
from netrun import NetrunError, dnn
from netrun.dnn.net import MOST_PASSES
from tests.dnn.cases import layer
from tests.helpers import conv, dense, in_place, source, write

TEXT = source("x", 1, 3, 4, 4) + conv("x", "c", 2) + in_place("ReLU", "c") + dense("c", "d", 5)
X = np.random.default_rng(0).normal(size=(1, 3, 4, 4)).astype(np.float32)


@pytest.fixture
def saved():
    """The net that a.prototxt and a.caffemodel hold, after a pass."""
    net = netrun.Net(write("a.prototxt", TEXT), netrun.TEST)
    net.save("a.caffemodel")
    net.forward(x=X)
    return net


@pytest.fixture
def net(saved):
    net = dnn.readNetFromCaffe("a.prototxt", "a.caffemodel")
    net.setInput(X)
    return net


def of(text, x=X):
    net = dnn.readNetFromCaffe(f'input: "x"\n{text}'.encode())
    net.setInput(x)
    return net


def close(got, want):
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5, strict=True)


def test_files_and_buffers_are_read_in_each_way(saved):
    text, weights = (Path(f"a.{kind}").read_bytes() for kind in ("prototxt", "caffemodel"))
    for net in (
        dnn.readNet("a.prototxt", "a.caffemodel"),
        dnn.readNet(Path("a.caffemodel"), config="a.prototxt"),
        dnn.readNet("a.caffemodel", str(write("deploy.txt", TEXT)), None),
        dnn.readNet("Caffe", weights, text),
        dnn.readNet(framework="caffe", bufferModel=weights, bufferConfig=text),
        dnn.readNetFromCaffe(np.frombuffer(text, np.uint8), bytearray(weights)),
        dnn.readNetFromCaffe(bufferProto=text, bufferModel=weights),
    ):
        net.setInput(X)
        close(net.forward(), saved.blobs["d"].data)


def test_forward_has_each_form(net):
    last, first = net.forward(), net.forward("c")
    assert first.min() < 0  # before the ReLU that works in place
    assert isinstance(net.forward(["d"]), tuple)
    for got, want in (
        (net.forward(""), last),
        (net.forward(outputName="c"), first),
        (net.forward(["d", "c"])[1], first),
        (net.forward(outBlobNames=net.getUnconnectedOutLayersNames())[0], last),
        (net.forward(None, "c")[0], first),
        (net.forward([])[0], last),
        (net.forwardAndRetrieve(["c"])[0][0], first),
    ):
        close(got, want)
    total, times = net.getPerfProfile()
    assert times.shape == (3,) and times.sum() == total > 0


def test_inputs_and_results_are_copies_and_sizes_may_change(net):
    first, x = net.forward("c"), np.random.default_rng(1).integers(0, 256, (2, 3, 6, 5), np.uint8)
    kept, prepared = first.copy(), (x - np.float32([1, 2, 3])[:, None, None]) / 4
    net.setInput(x, "x", 0.25, (1, 2, 3))
    x[...] = 0
    second = net.forward("c")
    net.setInput(prepared)
    close(second, net.forward("c"))
    close(first, kept)
    assert second.shape == (2, 2, 4, 3)


def test_weights_change_only_when_they_are_assigned(net):
    before, dense_layer = net.forward(), net.getLayer("d")
    assert [blob.shape for blob in net.getLayer(1).blobs + dense_layer.blobs] == [(2, 3, 3, 3), (2, 1), (5, 8), (1, 5)]
    dense_layer.blobs[0][...] = 0
    close(net.forward(), before)
    net.setParam("d", 1, net.getParam("d", 1) + 1)
    close(net.forward(), before + 1)


def test_only_a_few_sets_of_outputs_stay_ready():
    net = of("".join(layer("Power", "x", "x", "power_param { shift: 1 }") for _ in range(6)))
    for number, name in enumerate(net.getLayerNames(), 1):
        close(net.forward(name), X + number)
    assert len(net._passes) == MOST_PASSES


class Centre:
    def __init__(self, params, blobs):
        Centre.given = params, blobs

    def getMemoryShapes(self, inputs):
        return [[*inputs[0][:2], *(side - 2 for side in inputs[0][2:])]]

    def forward(self, inputs):
        return [inputs[0][..., 1:-1, 1:-1]]


@pytest.mark.parametrize("kind", ["Crop", "Mine"])
def test_a_registered_class_makes_the_layers_of_its_type(kind):
    options = 'crop_param { axis: 1 offset: [2, 3] } pooling_param { pool: AVE } my_param { a: 1.5 b: "c" }'
    net = of(layer(kind, "x", "y", options) + layer("AbsVal", "y", "z"))
    dnn.registerLayer(kind, Centre)
    try:
        close(net.forward(), abs(X[..., 1:3, 1:3]))
    finally:
        dnn.unregisterLayer(kind)
    assert Centre.given == ({"axis": 1, "offset": (2, 3), "pool": "AVE", "a": "1.5", "b": "c"}, ())
    net.setInput(np.ones((1, 1, 5, 3)))
    assert net.forward().shape == (1, 1, 3, 1)
    with pytest.raises(NetrunError, match=r"unknown layer type 'Mine'|the number of bottoms"):
        of(layer(kind, "x", "y")).forward()


def test_an_option_that_opencv_ignores_is_named(logged):
    of(layer("LRN", "x", "y", "lrn_param { k: 2 mine: 3 }") + layer("LRN", "y", "z", "lrn_param { k: 1 }")).forward()
    assert [text.partition(":")[2] for text in logged.messages if "ignored" in text] == [
        "2: layer 'lrn': as in OpenCV, this is ignored: mine, k"
    ]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda net: net.forward("dd"), "the net has no layer 'dd'"),
        (lambda net: net.getLayer(-1), "ids run from 0 to 3, not -1"),
        (lambda net: net.setInput(X, "data"), "no input 'data'; known: x"),
        (lambda net: (net.setInput(X[:, :2]), net.forward()), r"a.prototxt:\d+: layer 'c': its blobs are \(2 x 2 x 3"),
        (lambda _: dnn.readNet("a.prototxt", "a.caffemodel").forward(), "call setInput for 'x'"),
        (lambda _: dnn.readNet("a.onnx"), "needs a .prototxt or a .caffemodel"),
        (lambda _: dnn.readNetFromCaffe("a.prototxt", "gone"), "cannot read gone"),
        (lambda _: dnn.readNetFromCaffe("a.caffemodel", "a.prototxt"), "swapped"),
        (
            lambda _: dnn.readNetFromCaffe("a.prototxt", Path("a.caffemodel").read_bytes()[:-9]),
            "in memory is cut short",
        ),
        (lambda _: of(conv("x", "c", 2)).forward(), "layer 'c': it has no weights"),
        (lambda _: of(layer("ReLU", "y", "z")), "memory:2: layer 'relu': no earlier layer makes the bottom 'y'"),
        (lambda _: of(layer("Python", "x", "y", 'python_param { module: "os" }')).forward(), "OpenCV has no Python"),
    ],
)
def test_a_mistake_is_explained_in_an_error_of_opencvs(net, monkeypatch, mistake, message):
    cv2 = SimpleNamespace(error=type("error", (Exception,), {}), getNumThreads=lambda: 1, getNumberOfCPUs=lambda: 2)
    monkeypatch.setitem(sys.modules, "cv2", cv2)
    with pytest.raises(cv2.error, match=message):
        mistake(net)


def test_cuda_means_the_gpu(gpu, net, saved):
    net.setPreferableBackend(dnn.DNN_BACKEND_CUDA)
    net.setPreferableTarget(dnn.DNN_TARGET_CUDA)
    close(net.forward(), saved.blobs["d"].data)
    assert [type(ready._net.executor.backend).__name__ for ready in net._passes.values()] == ["CudaBackend"]
