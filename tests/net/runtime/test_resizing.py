"""Programs that a recording makes for a new size give what a fresh plan gives."""

import gc
import itertools
import os
import weakref

import numpy as np
import pytest

import netrun
from netrun.backends.cpu.conv import winograd
from netrun.errors import DefinitionError
from netrun.net.runtime.sizes import programs
from netrun.net.runtime.sizes.resized import ResizedProgram
from tests.backends import cases
from tests.helpers import Poisoned, assert_close, build, conv, exact, in_place, layer, pool, source
from tests.net.runtime.test_safety import interrupted
from tests.plan.nets import random_net

SEEDS = range(int(os.environ.get("NETRUN_TEST_SEEDS", "6")))
PROPOSALS = (
    source("x", 1, 3, 12, 12)
    + conv("x", "a", 10)
    + in_place("PReLU", "a")
    + pool("a", "p")
    + conv("p", "b", 16)
    + in_place("PReLU", "b")
    + conv("b", "scores", 2, "kernel_size: 1")
    + layer("Softmax", "scores", "faces")
    + conv("b", "boxes", 4, "kernel_size: 1")
)
PRIORS = "prior_box_param { min_size: 4 max_size: 9 aspect_ratio: 2 variance: [0.1, 0.1, 0.2, 0.2] }"
LAYERS = cases.LAYERS | cases.LARGE_WINDOWS | {"priors": pool("x", "p") + layer("PriorBox", "p x", "y", PRIORS)}


@pytest.fixture(autouse=True)
def early_recordings(monkeypatch):
    monkeypatch.setattr(programs, "OWN_PLANS", 3)


def forward(net, shape):
    net.blobs["x"].reshape(*shape)
    net.blobs["x"].data[...] = np.random.default_rng(shape).uniform(-1, 1, shape)
    return net.forward()


def is_resized(net):
    return isinstance(net.executor.programs()[0], ResizedProgram)


def fresh_from(text, net, shape, backend):
    """A net with the same weights that has only ever had this shape."""
    fresh = build(text, netrun.TEST, backend=backend, share=net)
    forward(fresh, shape)
    return fresh


def compare(text, shapes, backend):
    """Returns how many of the shapes were served by a recording."""
    net, served = build(text, netrun.TEST, backend=backend), 0
    for name, blobs in net.params.items():
        for blob in blobs if name.endswith("BatchNorm") else ():
            blob.data[...] = 1
    for shape in shapes:
        got = forward(net, tuple(map(int, shape)))
        if is_resized(net):
            served += 1
            fresh = fresh_from(text, net, shape, backend)
            assert [blob.shape for blob in net.blobs.values()] == [blob.shape for blob in fresh.blobs.values()]
            np.testing.assert_equal(got, {name: fresh.blobs[name].data for name in got}, err_msg=str(shape))
    return served


@pytest.fixture
def one_method(monkeypatch):
    """The bits depend on Winograd's tile, which a recording takes from its example."""
    monkeypatch.setattr(winograd, "best_tile", lambda g, *_, **__: 4 * (g.windows.kernel == (3, 3)) * (g.groups == 1))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_nets(seed, one_method):
    text, random = random_net(seed).replace("force_backward: true", ""), np.random.default_rng(seed)
    channels = build(text, netrun.TEST).blobs["x"].channels
    shapes = [(random.integers(1, 4), channels, *random.integers(3, 20, 2)) for _ in range(25)]
    assert compare(text, shapes, Poisoned(1 + seed % 3) if seed % 2 else exact()) >= 4


@pytest.mark.parametrize("name", sorted(LAYERS.keys() - {"lstm"}))  # whose state carries over
def test_each_layer(name):
    free = "product" not in name or name == "product"  # else the weights fix the sides
    free &= name not in ("loss", "scale of the last axes")
    random = np.random.default_rng(0)
    shapes = [
        (random.integers(1, 9) if name != "loss" else 2, 5, *(random.integers(1, 9, 2) if free else (4, 3)))
        for _ in range(14)
    ]
    compare(source("x", 2, 5, 4, 3) + LAYERS[name], shapes, Poisoned())


def test_nearly_every_new_size_is_served_and_right():
    net, random, served = build(PROPOSALS, netrun.TEST), np.random.default_rng(0), 0
    for turn in range(120):
        shape = 1, 3, *map(int, random.integers(12, 60, 2))
        got = forward(net, shape)
        served += is_resized(net)
        if turn % 10 == 0:
            assert_close(got, fresh_from(PROPOSALS, net, shape, net.executor.backend).forward())
    assert served > 90


@pytest.fixture
def resized():
    """A net whose last pass came from a recording, and one that was planned for that size."""
    text = PROPOSALS + layer("Reduction", "boxes", "loss", "loss_weight: 1")
    net = build(text, netrun.TEST, backend=exact())
    for side in range(20, 27):
        forward(net, (1, 3, side, side))
    assert is_resized(net)
    return net, fresh_from(text, net, (1, 3, 26, 26), exact())


@pytest.mark.parametrize("then", [lambda net: None, lambda net: net.backward(), lambda net: net.forward(start="b")])
def test_a_resized_pass_leaves_all_that_any_other_does(resized, then):
    seen = []
    for net in resized:
        net.blobs["x"].data[...] = 0
        then(net)
        blobs = net.blobs | {f"{name}/0": blobs[0] for name, blobs in net.params.items()}
        seen.append({(name, side): getattr(blob, side) for name, blob in blobs.items() for side in ("data", "diff")})
    assert_close(*seen, tolerance=1e-12)


def test_new_weights_reach_a_recordings_programs():
    net = build(PROPOSALS, netrun.TEST)
    for side in range(20, 27):
        net.params["a"][0].data[...] *= 1.1
        got = forward(net, shape := (1, 3, side, side))
    assert is_resized(net)
    assert_close(got, fresh_from(PROPOSALS, net, shape, net.executor.backend).forward())


def test_a_size_that_does_not_fit_is_still_refused(resized):
    with pytest.raises(DefinitionError, match="layer 'b'"):
        forward(resized[0], (1, 3, 5, 100))


def test_an_interrupt_at_any_point_of_a_recording_leaves_the_net_usable():
    text, backend = source("x", 1, 2, 4, 4) + conv("x", "a", 2) + layer("TanH", "a", "y"), exact()
    for point in itertools.count(0, 47):
        net = build(text, netrun.TEST, backend=backend)
        for side in 5, 6:
            forward(net, (1, 2, side, side))
        if not interrupted(lambda net=net: [forward(net, (1, 2, side, side)) for side in (7, 8)], point):
            break
        for shape in (1, 2, 8, 8), (1, 2, 9, 9):
            assert_close(forward(net, shape), fresh_from(text, net, shape, backend).forward())
    assert point > 600 and is_resized(net)


def test_recordings_end_with_their_net():
    net = build(PROPOSALS, netrun.TEST)
    gc.disable()
    try:
        for side in range(20, 27):
            forward(net, (1, 3, side, side))
        memory = weakref.ref(net.executor.stages[0]._programs.memory.base)
        del net
        assert memory() is None
    finally:
        gc.enable()
