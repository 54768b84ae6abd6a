"""Memory grows no faster than the job, and ends with the net."""

import gc
import tracemalloc

import pytest

import netrun
from netrun.backends import Backend
from netrun.backends.cpu import CpuBackend
from netrun.backends.cpu.conv import convolution
from tests.helpers import build, conv, pool, source


@pytest.fixture(autouse=True)
def stop_tracing():
    yield
    tracemalloc.stop()


def in_use():
    gc.collect()
    return tracemalloc.get_traced_memory()[0]


def peak_of_both_passes(text, backend):
    """In bytes, planning included. A first net compiles the kernels."""
    for net in [build("force_backward: true\n" + text, backend=backend()) for _ in range(2)]:
        net.forward()
        net.backward()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.start()
    tracemalloc.stop()
    return peak


@pytest.mark.parametrize("backend", [CpuBackend, Backend])
@pytest.mark.parametrize("window", ["global_pooling: true", "kernel_size: 20"])
@pytest.mark.parametrize("method", ["AVE", "MAX", "STOCHASTIC"])
def test_a_large_pooling_window_takes_no_memory_for_each_tap(method, window, backend):
    text = source("x", 1, 16, 48, 48) + pool("x", "y", f"pool: {method} {window}")
    assert 0 < peak_of_both_passes(text, backend) < 16 * (4 * 16 * 48 * 48)


def test_a_large_kernels_input_gradient_is_made_in_pieces(monkeypatch):
    monkeypatch.setattr(convolution, "MOST_COLUMN_FLOATS", 100_000)
    text = source("x", 1, 16, 48, 48) + conv("x", "y", 4, "kernel_size: 15 pad: 7")
    assert 0 < peak_of_both_passes(text, lambda: CpuBackend(2)) < 32 * (4 * 16 * 48 * 48)


def test_a_dilation_beyond_the_image_takes_no_more_padding():
    texts = (
        source("x", 1, 64, 20, 20) + conv("x", "y", 4, f"kernel_size: 3 dilation: {n} pad: {n}") for n in (20, 200)
    )
    near, far = (peak_of_both_passes(text, lambda: CpuBackend(2)) for text in texts)
    assert far < 1.2 * near


def test_new_sizes_leave_little_behind_and_nothing_after_the_net():
    def reshaped_net(sides):
        text = (
            source("x", 1, 3, 400, 400)
            + conv("x", "a", 4, "kernel_size: 2")
            + pool("a", "y", "pool: AVE kernel_size: 2 stride: 2")
        )
        net = build(text, netrun.TEST, keep=(), backend=CpuBackend(2))
        for side in sides:
            net.blobs["x"].reshape(1, 3, side, side)
            net.forward()
        return net

    reshaped_net([400, 399])
    tracemalloc.start()
    net = reshaped_net([400])
    one = in_use()
    net = reshaped_net(range(400, 380, -1))
    assert in_use() < 2.5 * one
    del net
    assert in_use() < one / 20
