"""Passes stop looking at parameters that nothing has touched, and still see every change."""

import numpy as np
import pytest

import netrun
from netrun.net.runtime.parameters import StoredParameters
from netrun.net.runtime.synced_array import Tensor
from tests.helpers import build, conv, source

NET = source("x", 1, 4, 80, 80) + conv("x", "a", 4, "kernel_size: 1") + conv("a", "y", 4, "kernel_size: 1")
X = np.random.default_rng(0).standard_normal((1, 4, 80, 80), "f")


def settled(**options):
    net = build(NET, netrun.TEST, **options)
    for _ in range(4):
        net.forward(x=X)
    return net


def test_an_undisturbed_pass_looks_at_no_parameter(monkeypatch):
    net = settled()
    want = net.forward()["y"].copy()
    monkeypatch.delattr(Tensor, "version")
    monkeypatch.delattr(StoredParameters, "_used_by")
    np.testing.assert_array_equal(net.forward(x=X)["y"], want)


def write(net, other):
    for mine, theirs in zip(net.params["a"], other.params["a"], strict=True):
        mine.data[...] = theirs.data


def replace(net, other):
    net.params["a"][:] = other.params["a"]


def load(net, other):
    other.save("other.caffemodel")
    net.copy_from("other.caffemodel")


def write_through_another_net(net, other):
    write(build(NET, netrun.TEST, share=net), other)


@pytest.mark.parametrize("change", [write, replace, load, write_through_another_net, netrun.Net.share_with])
def test_a_change_after_undisturbed_passes_counts(change):
    net, other = settled(), settled()
    other.params["a"][0].data[...] = 3
    for mine, theirs in zip(net.params["y"], other.params["y"], strict=True):
        theirs.data[...] = mine.data
    for each in net, other, net, other, net, other:
        want = each.forward(x=X)["y"].copy()
    change(net, other)
    np.testing.assert_array_equal(net.forward(x=X)["y"], want)


def test_an_array_in_place_of_a_blob_is_still_refused():
    net = settled()
    net.params["a"][0] = np.zeros((4, 4, 1, 1))
    with pytest.raises(netrun.NetrunError, match="must be a Blob"):
        net.forward()
