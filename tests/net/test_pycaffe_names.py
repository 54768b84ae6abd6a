"""The corners of pycaffe's Net and solvers that scripts lean on."""

from pathlib import Path

import h5py
import numpy as np
import pytest

import netrun
from netrun import NetrunError, solver
from tests.helpers import (
    RANDOM,
    Poisoned,
    assert_close,
    build,
    dense,
    exact,
    in_place,
    layer,
    pool,
    project,
    source,
    weights,
    write,
)

FORKED = "force_backward: true\n" + source("x", 4, 3) + dense("x", "h", 5) + in_place("ReLU", "h")
FORKED += dense("h", "a", 2, extra="loss_weight: 2") + dense("h", "b", 2) + layer("Eltwise", "a b", "y")
X = np.random.default_rng(0).standard_normal((10, 3))


def test_splits_are_listed_as_caffe_lists_them():
    net = build(FORKED)
    assert net._layer_names == ["x", "h", "h_ReLU", "h_h_ReLU_0_split", "a", "a_a_0_split", "b", "y"]
    assert list(net.blobs) == [
        "x",
        "h",
        "h_h_ReLU_0_split_0",
        "h_h_ReLU_0_split_1",
        "a",
        "a_a_0_split_0",
        "a_a_0_split_1",
        "b",
        "y",
    ]
    assert net.bottom_names["y"] == ["a_a_0_split_1", "b"]
    assert [each.type for each in net.layers[2:5]] == ["ReLU", "Split", "InnerProduct"]
    assert net.layer_dict["a"].blobs[0] is net.params["a"][0]
    assert (net._top_ids(3), net._bottom_ids(4), net._inputs, net._outputs) == ([2, 3], [2], [0], [8])


def test_layer_by_layer_by_index():
    net = build(FORKED)
    want = net.forward(x=X[:4])["y"].copy()
    other = build(FORKED)
    other.blobs["x"].data[...] = X[:4]
    losses = [other._forward(index, index) for index in range(len(other.layers))]
    np.testing.assert_allclose(other.blobs["y"].data, want, atol=1e-6)
    assert sum(losses) == pytest.approx(net._forward(0, 7), rel=1e-5)
    other.blobs["h"].data[...] = 0
    np.testing.assert_allclose(
        other.forward(start="a")["y"][0], net.params["a"][1].data + net.params["b"][1].data, atol=1e-6
    )


def test_forward_all_and_forward_backward_all():
    net, whole = build(FORKED), build(FORKED.replace("[4, 3]", "[10, 3]"))
    seeds = np.arange(20.0).reshape(10, 2)
    assert_close(net.forward_all(blobs=["h"], x=X), whole.forward(["h"], x=X))
    data, diffs = net.forward_backward_all(x=X, y=seeds)
    assert_close(data, whole.forward())
    assert_close(diffs, whole.backward(y=seeds))
    assert diffs["x"].shape == (10, 3)


def test_net_callbacks_get_caffes_indices():
    net, seen = build(FORKED), []
    net.before_forward(lambda index: seen.append(index))
    net.after_backward(lambda index: seen.append(-index))
    net.forward()
    net.backward()
    assert seen == [*range(8), *range(-7, 1)]


def test_solver_callbacks_can_change_the_gradients():
    trainer, started = netrun.get_solver(project()), []
    before = weights(trainer.net)["conv", 0]
    trainer.add_callback(lambda: started.append(trainer.iter), lambda: trainer.net.params["conv"][0].diff.fill(0))
    trainer.step(3)
    assert started == [0, 1, 2]
    np.testing.assert_array_equal(trainer.net.params["conv"][0].data, before)


def test_apply_update_after_ones_own_passes():
    first, second = netrun.get_solver(project()), netrun.get_solver(project())
    first.step(1)
    second.net.forward()
    second.net.backward()
    second.apply_update()
    assert second.iter == 1
    assert_close(weights(second.net), weights(first.net), 1e-6)


@pytest.mark.parametrize("kind", ["Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam"])
@pytest.mark.parametrize("form", ["BINARYPROTO", "HDF5"])
def test_each_rule_resumes_exactly_in_each_format(kind, form):
    path = project(f'type: "{kind}" snapshot_format: {form} snapshot: 3 max_iter: 7')
    if kind in ("AdaGrad", "RMSProp"):
        Path(path).write_text(Path(path).read_text().replace("momentum: 0.9", ""))
    unbroken, resumed = netrun.get_solver(path), getattr(solver, kind + "Solver")(path)
    assert type(unbroken) is type(resumed)
    unbroken.solve()
    state = "out/run_iter_3.solverstate" + ".h5" * (form == "HDF5")
    resumed.solve(state)
    assert_close(weights(resumed.net), weights(unbroken.net), 0, 0)
    with pytest.raises(NetrunError, match=f"from a solver of the type {kind}, not SGD"):
        netrun.get_solver(project()).restore(state)


def test_hdf5_weights_with_slashes_in_names():
    text = source("x", 2, 3) + dense("x", "fire/a", 2) + dense("fire/a", "fire", 2)
    net = build(text)
    net.save_hdf5("w.h5")
    assert_close(weights(build(text, weights="w.h5", seed=2)), weights(net), 0, 0)


def test_debug_info_logs_and_changes_nothing(logged):
    plain, talking = (
        netrun.get_solver(project("display: 2")),
        netrun.get_solver(project("display: 2 debug_info: true"), keep=()),
    )
    plain.step(3)
    talking.step(3)
    assert_close(weights(talking.net), weights(plain.net), 1e-5)
    for line in (
        "[Forward] Layer conv_ReLU, top blob conv data: ",
        "[Backward] Layer scores, param blob 1 diff: ",
        "All net params",
    ):
        assert logged.text.count(line) == 2


def test_stochastic_pooling_draws_in_proportion():
    text = source("x", 4000, 1, 2, 2) + pool("x", "y", "pool: STOCHASTIC kernel_size: 2")
    x = np.broadcast_to([[0, 1], [2, 5]], (4000, 1, 2, 2))
    drawn = build(text).forward(x=x)["y"]
    np.testing.assert_allclose(
        [(drawn == value).mean() for value in (0, 1, 2, 5)], [0, 1 / 8, 2 / 8, 5 / 8], atol=0.025
    )
    np.testing.assert_allclose(build(text, netrun.TEST).forward(x=x)["y"], 30 / 8)


@pytest.mark.parametrize("backend", [Poisoned, exact])
def test_an_index_that_is_no_row(backend):
    net = build(
        source("x", 3) + layer("Embed", "x", "y", f"embed_param {{ input_dim: 5 num_output: 2 {RANDOM} }}"),
        backend=backend(),
    )
    with pytest.raises(NetrunError, match="layer 'y': item 1 of 'x' has the index 5, but the rows are 0 to 4$"):
        net.forward(x=np.array([0, 5, -1e9]))


@pytest.mark.parametrize("keep", [None, ()])
def test_a_constant_dummy_top_serves_as_an_input(keep):
    dummy = layer("DummyData", "", "x", "dummy_data_param { shape { dim: 2 } data_filler { value: -3 } }")
    net = build(dummy + layer("AbsVal", "x", "y"), keep=keep)
    assert net.forward()["y"].tolist() == [3, 3]
    net.blobs["x"].data[0] = 5
    assert [net.forward()["y"].tolist() for _ in range(2)] == [[5, 3]] * 2


def test_a_bad_label_among_a_samples_many_names_that_sample():
    labels = np.zeros((6, 2, 2))
    labels[4, 1, 0] = 9
    with h5py.File("rows.h5", "w") as file:
        file.update(x=np.zeros((6, 3, 2, 2)), label=labels, weight=np.zeros(6))
    text = layer(
        "HDF5Data", "", "x label weight", f'hdf5_data_param {{ source: "{write("list", "rows.h5")}" batch_size: 6 }}'
    )
    with pytest.raises(NetrunError, match=r"\b4 of rows.h5 has the label 9"):
        build(text + layer("SoftmaxWithLoss", "x label", "loss")).forward()
