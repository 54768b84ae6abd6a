import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

import netrun
from netrun.backends import Backend
from netrun.errors import DefinitionError
from netrun.formats.definitions.prototxt import read_net, read_solver
from netrun.net.definition.deploy import deploy_net
from netrun.net.definition.graph import NetGraph
from netrun.net.definition.synthetic_data import with_synthetic_data
from netrun.net.definition.wiring import NetChoice
from netrun.solver.synthetic import synthetic_nets
from tests.helpers import conv, data, database, dense, exact, in_place, layer, norm, pool, project, source, write

LOSS = layer("SoftmaxWithLoss", "scores label", "loss")
PYTHON = 'python_param { module: "trap" layer: "Trap" }'


def parsed(text):
    return read_net(write("net.prototxt", text))


def deployed(text, shapes=None):
    return [(spec.type, *spec.top) for spec in deploy_net(parsed(text), shapes).definition.message.layer]


def synthetic(text, shapes=None):
    net = netrun.Net(with_synthetic_data(NetChoice(parsed(text), netrun.TRAIN), shapes), netrun.TRAIN, backend=exact())
    net.forward()
    return net


@pytest.mark.parametrize("seed", range(10))
def test_a_graph_has_the_shapes_of_the_built_net(seed):
    random = np.random.default_rng(seed)
    text, last = source("b", *random.integers(1, 4, 2).tolist(), *random.integers(30, 40, 2).tolist()), "b"
    for name in "cdef":
        window = f"kernel_size: {random.integers(2, 4)} stride: {random.integers(1, 3)} pad: {random.integers(2)}"
        text += (
            conv(last, name, random.integers(1, 5), window) + norm(name)
            if random.integers(2)
            else pool(last, name, window)
        )
        last = name
    text += in_place("Reshape", last, "reshape_param { shape { dim: [0, -1] } }") + dense(last, "y", 1)
    definition = parsed(text + layer("Filter", f"{last} y", "kept"))
    graph, net = NetGraph.of(NetChoice(definition)).check(), netrun.Net(definition, netrun.TEST, backend=exact())
    assert graph.shapes == {name: net.blobs[name].shape for name in net.wiring.blobs}
    assert {each.spec.name: each.blobs for each in graph.layers if each.blobs} == {
        name: [blob.shape for blob in blobs] for name, blobs in net.params.items()
    }


def test_a_graph_allocates_nothing_and_imports_no_layer(monkeypatch):
    write("trap.py", "open('sprung', 'w')")
    monkeypatch.syspath_prepend(".")
    monkeypatch.delattr(Backend, "allocate")
    text = (
        source("x", 9, 4, 5) + source("cont", 9, 4) + layer("LSTM", "x cont", "h", "recurrent_param { num_output: 6 }")
    )
    definition = parsed(text + layer("Python", "h", "p", PYTHON) + dense("p", "y", 3))
    assert [(each.tops, each.blobs) for each in NetGraph.of(NetChoice(definition)).check().layers[3:]] == [
        ([None], None)
    ] * 2
    assert NetGraph.of(NetChoice(definition), {"p": (2, 7)}).layers[-1].blobs == [(3, 7), (3,)]
    assert "trap" not in sys.modules and not Path("sprung").exists()


def test_a_graph_keeps_every_problem_with_its_layer():
    graph = NetGraph.of(
        NetChoice(parsed(source("x", 1, 1, 2, 2) + layer("Nope", "x", "a") + conv("x", "b", 1) + dense("x", "c", 2)))
    )
    assert [bool(each.problem) for each in graph.layers] == [False, True, True, False]
    with pytest.raises(DefinitionError, match="net.prototxt:2: layer 'a': unknown layer type"):
        graph.check()


@pytest.mark.parametrize(
    ("transform", "given", "shape", "batch"),
    [
        ("", {}, None, 4),
        ("crop_size: 5", {}, (4, 3, 5, 5), 4),
        ("crop_size: 5 force_gray: true", {}, (4, 1, 5, 5), 4),
        ("crop_size: 5 mean_value: [1, 2]", {}, (4, 2, 5, 5), 4),
        ("crop_size: 5", {0: (2, 1, 7, 8)}, (2, 1, 7, 8), 2),
    ],
)
def test_a_data_layer_without_its_data(transform, given, shape, batch):
    assert NetGraph.of(NetChoice(parsed(data("db", 4, transform))), given).shapes == {"data": shape, "label": (batch,)}


def test_shapes_come_from_the_data_or_else_from_the_deploy_net_beside():
    write("deploy.prototxt", source("data", 10, 1, 9, 9))
    assert NetGraph.of(NetChoice(parsed(data("db", 4)))).shapes["data"] == (4, 1, 9, 9)
    database("db", np.zeros((1, 2, 6, 7)), [0])
    assert NetGraph.of(NetChoice(parsed(data("db", 4)))).shapes["data"] == (4, 2, 6, 7)
    with h5py.File("rows.h5", "w") as file:
        file["x"] = np.zeros((5, 8))
    rows = layer("HDF5Data", "", "x", f'hdf5_data_param {{ source: "{write("list", "rows.h5")}" batch_size: 2 }}')
    assert NetGraph.of(NetChoice(parsed(rows))).shapes == {"x": (2, 8)}


@pytest.mark.parametrize(
    ("given", "words"),
    [({"dta": (1,)}, "did you mean 'data'"), ({2: (1,)}, "net's 2 inputs"), ({0: (1,), "data": (1,)}, "two shapes")],
)
def test_wrong_input_shapes(given, words):
    with pytest.raises(DefinitionError, match=words):
        NetGraph.of(NetChoice(parsed(data("db", 4))), given)


def test_a_derived_net_predicts_what_the_test_phase_does():
    project()
    tested = netrun.Net("net.prototxt", netrun.TEST, backend=exact(), seed=1)
    tested.forward()
    deployment = deploy_net(read_net("net.prototxt"), {0: (4, 3, 6, 6)})
    net = netrun.Net(deployment.definition, netrun.TEST, share=tested, backend=exact())
    [(name, got)] = net.forward(data=tested.blobs["data"].data).items()
    powers = np.exp(tested.blobs["scores"].data - tested.blobs["scores"].data.max(1, keepdims=True))
    assert name == "prob" and deploy_net(read_net("net.prototxt")).inputs == {"data": (1, 3, 6, 6)}
    np.testing.assert_allclose(got, powers / powers.sum(1, keepdims=True))
    assert str(deployment.preprocessing["data"]).endswith("central 6 x 6, then subtract 100, then multiply by 0.01")


def test_auxiliary_heads_go_and_other_tasks_stay():
    text = (
        layer("HDF5Data", "", "x label box") + dense("x", "scores", 3) + LOSS + layer("Silence", "label", "", name="s")
    )
    text += dense("x", "aux", 3) + layer("SoftmaxWithLoss", "aux label", "aux_loss", "loss_weight: 0.3")
    text += dense("x", "at", 4) + layer("EuclideanLoss", "box at", "box_loss", "loss_weight: 0.5")
    text += dense("x", "feature", 2) + layer("Power", "label", "twice") + layer("Accuracy", "aux label", "accuracy")
    assert deployed(text, {"x": (1, 5)}) == [
        ("Input", "x"),
        ("InnerProduct", "scores"),
        ("Softmax", "scores_prob"),
        ("InnerProduct", "at"),
        ("InnerProduct", "feature"),
    ]


def test_the_test_phase_borrows_what_only_training_has():
    text = data("db", 4, "crop_size: 3", "TRAIN") + dense("data", "scores", 3) + layer("Accuracy", "scores label", "a")
    text += layer("SoftmaxWithLoss", "scores label", "loss", "include { phase: TRAIN }")
    assert deployed(text) == [("Input", "data"), ("InnerProduct", "scores"), ("Softmax", "prob")]


def test_a_deploy_net_stays_as_it_is_and_an_unknown_shape_is_asked_for():
    definition = parsed(source("x", 10, 2) + source("unread", 1) + dense("x", "y", 3))
    assert deploy_net(definition).definition.message == definition.message
    with pytest.raises(DefinitionError, match="--input-shape data=1,3,224,224"):
        deploy_net(parsed(data("db", 4) + dense("data", "scores", 3) + LOSS))


def test_synthetic_labels_fit_the_reader_with_the_fewest_classes():
    text = (
        data("db", 200, "crop_size: 2")
        + dense("data", "scores", 7)
        + LOSS
        + layer("Flatten", "label", "flat", "flatten_param { axis: 0 }")
    )
    net = synthetic(text + layer("Embed", "flat", "e", "embed_param { input_dim: 5 num_output: 2 }"))
    assert set(net.blobs["label"].data) == set(range(5))
    assert 0 <= net.blobs["data"].data.min() < 0.1 < 0.9 < net.blobs["data"].data.max() <= 1
    assert not synthetic(data("db", 9, "crop_size: 2") + dense("data", "scores", 1) + LOSS).blobs["label"].data.any()


@pytest.mark.parametrize(
    ("loss", "shape"), [("SoftmaxWithLoss", (2, 1, 3, 4)), ("EuclideanLoss", (2, 5, 3, 4)), ("HingeLoss", (2,))]
)
def test_synthetic_targets_take_their_shape_from_the_loss(loss, shape):
    text = layer("Python", "", "x target", PYTHON) + conv("x", "y", 5) + layer(loss, "y target", "loss")
    assert synthetic(text, {0: (2, 1, 5, 6)}).blobs["target"].shape == shape
    with pytest.raises(DefinitionError, match="shape of 'x'"):
        synthetic(text)


def test_synthetic_training_has_its_own_snapshots():
    solver = read_solver(project("test_iter: 1 test_interval: 9"))
    nets = synthetic_nets(solver, {})
    assert [each.type for each in nets[0].definition.message.layer[:2]] == ["SyntheticData", "Data"]
    assert [each.type for each in nets[1].definition.message.layer[:2]] == ["Data", "SyntheticData"]
    assert solver.message.snapshot_prefix == str(Path("out/run_synthetic"))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            layer("ReLU", "c", "a") + layer("ReLU", "a", "b") + layer("ReLU", "b", "c"),
            "'a': it and the layer 'c' need each other",
        ),
        (layer("ReLU", "x", "a") + source("x", 1), "move 'x' before this one"),
        (data("db", 1, phase="TRAIN") + layer("ReLU", "data", "a"), "the layer 'data' would, but its rules"),
    ],
)
def test_a_missing_bottom_is_explained(text, words):
    with pytest.raises(DefinitionError, match=words):
        netrun.Net(parsed(text), netrun.TEST)


def test_synthetic_labels_are_zero_where_the_classes_are_not_known():
    definition = parsed(data("db", 4, "crop_size: 2") + layer("Python", "data", "scores", PYTHON) + LOSS)
    fillers = with_synthetic_data(NetChoice(definition, netrun.TRAIN)).message.layer[0].dummy_data_param.data_filler
    assert [(filler.type, filler.value) for filler in fillers] == [("uniform", 0), ("constant", 0)]
