"""Folded and packed weights give the plain net's results, however the parameters are changed."""

import numpy as np
import pytest

import netrun
from netrun.backends.cpu.conv import winograd
from tests.backends.cases import random_convolution
from tests.helpers import (
    Poisoned,
    assert_close,
    build,
    conv,
    dense,
    exact,
    in_place,
    layer,
    norm,
    project,
    run,
    source,
)

NET = source("x", 2, 5, 9, 8) + conv("x", "a", 40, "kernel_size: 3 pad: 1") + norm("a") + in_place("ReLU", "a")
NET += conv("a", "b", 40, "kernel_size: 1 bias_term: false") + norm("b") + layer("Eltwise", "a b", "c")
NET += conv("c", "d", 40, "kernel_size: 3 group: 40") + in_place("BatchNorm", "d")
NET += dense("d", "e", 7) + norm("e") + dense("e", "y", 5, "transpose: true") + in_place("Bias", "y")


def pair(text=NET, **options):
    nets = build(text, netrun.TEST, backend=Poisoned(), **options), build(text, netrun.TEST, backend=exact())
    assert nets[1].parameters.value_memory.size  # asking for it stops the reference from folding
    for net in nets:
        random = np.random.default_rng(0)
        for name, blobs in net.params.items():
            for blob in blobs if name.endswith(("BatchNorm", "Bias")) else ():
                blob.data[...] = random.uniform(0.5, 2, blob.shape)
    return nets


def agree(net, reference):
    assert_close(run(net), run(reference))


def kinds(net):
    return {type(node.op).__name__ for node in net.executor.programs()[0].plan.forward}


def test_every_norm_is_folded():
    net, reference = pair()
    agree(net, reference)
    assert kinds(net) == {"Reorder", "PackedConvolution", "Convolution", "MatrixProduct", "PackedProduct", "Sum"}
    assert "ChannelAffine" in kinds(reference)


def test_gradients_pass_through_a_net_with_packed_filters():
    agree(*pair("force_backward: true\n" + NET))


def test_a_blob_that_is_kept_is_not_folded_away():
    agree(*pair(source("x", 1, 3, 5, 5) + conv("x", "a", 4) + layer("BatchNorm", "a", "BatchNorm")))


@pytest.mark.parametrize("held", [False, True])
def test_each_parameter_can_be_changed_between_passes(held):
    nets = pair()
    for name, blobs in nets[0].params.items():
        for slot in range(len(blobs)):
            arrays = [net.params[name][slot].data for net in nets] if held else None
            agree(*nets)
            for index, net in enumerate(nets):
                (arrays[index] if held else net.params[name][slot].data)[...] *= 1.5
            del arrays
            agree(*nets)


def test_loading_and_sharing_replace_what_was_prepared():
    net, reference = pair()
    other = pair(seed=2)[0]
    other.save("other.caffemodel")
    net.save("own.caffemodel")
    agree(net, reference)
    net.copy_from("other.caffemodel")
    agree(net, other)
    net.copy_from("own.caffemodel")
    agree(net, reference)
    net.share_with(other)
    agree(net, other)
    other.copy_from("own.caffemodel")
    agree(net, reference)


def test_a_net_follows_the_solver_whose_weights_it_shares():
    solver = netrun.get_solver(project())
    text = source("data", 1, 3, 6, 6) + conv("data", "conv", 5) + norm("conv")
    net = build(text, netrun.TEST)
    run(net)
    net.share_with(solver.net)
    for _ in range(2):
        solver.step(2)
        solver.net.save("now.caffemodel")
        agree(net, build(text, netrun.TEST, weights="now.caffemodel"))


def test_statistics_that_a_test_net_updates_are_read_afresh():
    shared = "".join(f'param {{ name: "{slot}" }} ' for slot in range(3))
    text = source("x", 4, 3, 5, 5) + layer(
        "BatchNorm", "x", "a", shared + "batch_norm_param { use_global_stats: false }"
    )
    net, reference = pair(text + conv("x", "y", 3) + in_place("BatchNorm", "y", shared))
    for seed in range(3):
        assert_close(run(net, seed), run(reference, seed))


def test_nothing_is_prepared_twice(monkeypatch):
    net = pair(source("x", 1, 5, 9, 8) + conv("x", "y", 8, "kernel_size: 1") + norm("y"))[0]
    run(net)
    net.forward()
    bound, bind = [], net.executor.backend.bind
    monkeypatch.setattr(net.executor.backend, "bind", lambda nodes, arrays: bound.extend(nodes) or bind(nodes, arrays))
    net.blobs["x"].reshape(1, 5, 3, 4)
    net.forward()
    assert [type(node.op).__name__ for node in bound] == ["Reorder", "PackedConvolution"]


@pytest.mark.parametrize("seed", range(30))
def test_random_packed_convolution(seed):
    agree(*pair(random_convolution(seed)))


@pytest.mark.parametrize("tile", [0, *winograd.TILES[3]])
def test_wide_packed_convolution(tile, monkeypatch):
    monkeypatch.setattr(winograd, "best_tile", lambda *_, **__: tile)
    agree(*pair(source("x", 2, 260, 7, 5) + conv("x", "y", 300, "kernel_size: 3 pad: 1 group: 2")))


@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(1, 64, 1), (3, 77, 10), (4, 1000, 131), (1, 5000, 70), (9, 5000, 70)]
)
def test_products_of_few_rows(rows, depth, columns):
    agree(*pair(source("x", rows, depth) + dense("x", "y", columns) + in_place("ReLU", "y")))


@pytest.mark.parametrize("keep", [None, ()])
@pytest.mark.parametrize("side", [2, 12])
def test_convolutions_write_into_the_concat(keep, side):
    text = (
        source("x", 2, 1100 if side == 2 else 32, side, side)
        + conv("x", "a", 5, "kernel_size: 1")
        + in_place("ReLU", "a")
    )
    text += conv("x", "b", 70, "kernel_size: 3 pad: 1") + conv("x", "c", 16, "kernel_size: 1 group: 4")
    text += conv("x", "shared", 3, "kernel_size: 1") + layer("TanH", "shared", "t")
    net, reference = pair(
        text + layer("Concat", "a t b shared c", "all") + conv("all", "y", 4, "kernel_size: 1"), keep=keep
    )
    x, names = np.random.default_rng(0).standard_normal(net.blobs["x"].shape, "f"), ["a", "b", "c"] * (keep is None)
    assert_close(net.forward(names, x=x), reference.forward(names, x=x))
    assert sorted(part.start for part in net.executor.programs()[0].plan.parts.values()) == [0, 8, 81]
