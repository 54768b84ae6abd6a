"""A net stays right when it is copied, interrupted, used from threads, or given attributes."""

import copy
import gc
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import netrun
from netrun import NetrunError
from tests.helpers import assert_close, build, conv, dense, in_place, layer, norm, pool, project, run, source, weights
from tests.net.runtime.test_one_memory import FORCED, Exp, anywhere, constant, python, times  # noqa: F401 (a fixture)

BODY = conv("x", "a", 4) + norm("a") + in_place("ReLU", "a") + pool("a", "p", "global_pooling: true")
NET = FORCED + source("x", 2, 3, 6, 6) + BODY + in_place("Dropout", "p") + dense("p", "y", 3)
X = np.random.default_rng(0).standard_normal((3, 3, 7, 7)).astype("f")

each_way = pytest.mark.parametrize(
    "copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"]
)


class Counter(netrun.Layer):
    def setup(self, bottom, top):
        self.blobs.add_blob(1)
        self.held, self.top, self.calls, self.lock, self.step = (
            self.blobs[0].data,
            top[0],
            0,
            threading.Lock(),
            self.count,
        )
        top[0].reshape(1)

    def count(self):
        self.calls += 1

    def forward(self, bottom, top):
        self.step()
        self.top.data[...] = self.calls + self.held


class Mine(netrun.Net):
    def __init__(self):
        self.path = "mine"
        super().__init__("net.prototxt", netrun.TEST)
        self.input, self.me = self.blobs["x"], self

    def parameters(self):
        return "mine"


@each_way
@pytest.mark.usefixtures("anywhere")
def test_a_copy_goes_on_as_the_original_does_and_is_a_net_of_its_own(copied):
    net = build(NET + python(Exp, "y", "e") + layer("TanH", "e", "t"))
    net.blobs["x"].reshape(*X.shape)
    net.forward(x=X)
    twin = copied(net)
    assert_close(*(each.backward(t=np.ones((3, 3))) for each in (twin, net)))
    assert_close(run(twin), run(net))
    before = weights(net)
    twin.params["a"][0].data[...] = 0
    assert_close(weights(net), before, 0, 0)
    del net
    gc.collect()
    assert twin.forward()["t"].shape == (3, 3)


@each_way
def test_a_copy_of_a_net_that_overwrites_its_input(copied):
    net = build(FORCED + constant("d", 1, 2) + times("d", "d", 2))
    net.forward()
    twin = copied(net)
    with pytest.raises(NetrunError, match="needs a forward pass"):
        twin.backward()
    assert twin.forward()["d"].tolist() == [2, 2]


@each_way
def test_a_copy_goes_on_in_the_data(copied):
    project()
    net = netrun.Net("net.prototxt", netrun.TRAIN, keep=["label"])
    for _ in range(3):
        net.forward()
    twin = copied(net)
    for _ in range(5):
        assert_close(twin.forward(["label"]), net.forward(["label"]), 0, 0)


@each_way
def test_a_copy_has_the_attributes_of_its_python_layers_and_its_own(copied, logged):
    build(source("x", 1) + python(Counter, "", "n") + layer("Eltwise", "x n", "y"))
    net = Mine()
    net.forward()
    twin = copied(net)
    assert "Counter.lock starts afresh" in logged.text
    twin.input.data[...], twin.params["n"][0].data[...] = 100, 10
    assert [each.forward()["y"].item() for each in (twin, twin, net)] == [112, 113, 2]
    assert (twin.me, twin.path, twin.parameters()) == (twin, "mine", "mine")


@each_way
@pytest.mark.parametrize("kind", ["TanH", Exp])
def test_a_copied_module(copied, kind):
    x = X[:, :, 0, 0]
    module, linear = netrun.Module(kind), copied(netrun.Module("InnerProduct", num_output=2))
    module(x), linear(x)
    np.testing.assert_array_equal(copied(module).backward(x), module.backward(x))
    twin = copied(linear)
    twin.params[1][...] = 4
    assert (twin(x).max(), linear(x).max()) == (4, 0)


def test_any_attribute_can_be_set():
    net, reference = build(NET), build(NET)
    used = {"forward", "backward", "reshape", "save", "copy_from", "share_with", "forward_all"}
    for name in {"executor", "_listed", "_batch_size", *dir(net)} - used:
        if not name.startswith(("__", "_Net__")):
            setattr(net, name, "the user's")
    net.share_with(reference), net.reshape(), net.save("w"), net.copy_from("w")
    assert_close(net.forward_all(x=X[:, :, :6, :6]), reference.forward_all(x=X[:, :, :6, :6]), 0, 0)
    assert_close(net.backward(y=np.ones((2, 3))), reference.backward(y=np.ones((2, 3))), 0, 0)
    assert (net.name, net.blobs) == ("the user's", "the user's")


def interrupted(call, point):
    """Whether the call was interrupted at that one of the points where it enters or leaves a function of net/."""
    folder, left = str(Path(netrun.net.__file__).parent), [point]

    def watch(frame, event, argument):
        if frame.f_code.co_filename.startswith(folder) and event != "c_call":
            left[0] -= 1
            if left[0] < 0:
                sys.setprofile(None)
                raise KeyboardInterrupt

    try:
        sys.setprofile(watch)
        call()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return left[0] < 0


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # from a generator that is closed
@pytest.mark.parametrize("middle", ["", python(Exp, "p", "p", name="e")], ids=["planned", "python"])
@pytest.mark.parametrize("partial", [False, True], ids=["whole", "partial"])
def test_an_interrupt_at_any_point_leaves_a_net_usable(middle, partial, step=97):
    text = FORCED + source("x", 2, 3, 6, 6) + BODY.replace(in_place("BatchNorm", "a"), "") + middle + dense("p", "y", 3)

    def passes(net, side, end=None):
        net.blobs["x"].reshape(3, 3, side, side)
        held[...] = filters * side / 9
        y = net.forward(x=X[:, :, :side, :side], end=end)
        return y if end else {"y": y["y"].copy(), "x": net.backward(y=np.ones((3, 3)))["x"].copy()}

    net = build(text, netrun.TEST)
    held = net.params["a"][0].data
    filters = held.copy()
    expected, point = {side: passes(net, side) for side in (5, 7)}, 0
    while True:
        net = build(text, netrun.TEST)
        held = net.params["a"][0].data
        passes(net, 5)
        if not interrupted(lambda net=net: passes(net, 7, "a_Scale" if partial else None), point):
            break
        for side in (5, 7)[:: 1 if point % 2 else -1]:
            assert_close(passes(net, side), expected[side])
        point += step
    assert point > 500


def test_two_threads_cannot_be_in_one_net_at_once():
    net, errors = build(NET), []
    with ThreadPoolExecutor(1) as other:
        net.after_forward(lambda _: errors.append(other.submit(net.forward).exception()) if not errors else None)
        net.forward()
        assert isinstance(errors[0], NetrunError)
        assert "another thread is running this net" in str(errors[0])
        assert other.submit(net.forward).exception() is None


def test_a_result_is_not_overwritten_by_another_threads_pass():
    net = build(source("x", 1, 1) + times("x", "y", 2))
    mine = net.forward(x=[[1]])["y"][0]
    with ThreadPoolExecutor(1) as other:
        assert (other.submit(net.forward, x=[[2]]).result()["y"], mine) == (4, 2)
        held = net.blobs["y"].data
        other.submit(net.forward, x=[[3]]).result()
    assert held == 6


def test_threads_serve_from_nets_that_share_their_weights():
    text = source("x", 1, 3, 7, 7) + BODY + dense("p", "y", 3)
    first = build(text, netrun.TEST)
    held = first.params["a"][0].data
    nets = [build(text, netrun.TEST, share=first) for _ in X]
    with ThreadPoolExecutor(3) as threads:
        got = list(threads.map(lambda net, x: net.forward_all(x=np.stack([x] * 30))["y"], nets, X))
    for rows, row in zip(got, first.forward_all(x=X)["y"], strict=True):
        np.testing.assert_array_equal(rows, [row] * 30)
    assert held.any()
