"""Commands learn what a layer is from the layer, so a user's own loss or data layer needs no other edit."""

import logging

import numpy as np
import pytest

import netrun
from netrun.formats.definitions.prototxt import read_net, read_solver
from netrun.layer_types import Context, LayerType, Role, describe_layer, make_layer, role_of
from netrun.logs import redirected
from netrun.net.definition.deploy import deploy_net
from netrun.solver.synthetic import synthetic_nets
from netrun.workflows.evaluate import evaluate
from netrun.workflows.summary import summarise
from netrun.workflows.train import prepare
from tests.helpers import data, database, dense, layer, source, write

OWN_LAYERS = '''
import numpy as np

from netrun.formats.schema import LayerParameter
from netrun.layer_types import DataLayer, Loss
from netrun.plan import ops
from netrun.plan.graph import Value


class Corners(DataLayer):
    """The corners of a cube, labelled by their first two coordinates."""

    tops = (2, 2)

    def top_shapes(self):
        return [(8, 3), (8,)]

    def feed(self, values, moment):
        corners = np.float32(list(np.ndindex(2, 2, 2)))
        return corners, corners[:, 0] * 2 + corners[:, 1]


class Surprise(Loss):
    """The mean of -log(softmax(scores)[label])"""

    scores_classes = label_per_sample = True

    def head(self):
        return LayerParameter(type="Softmax")

    def emit(self, net, scores, labels):
        loss = Value(())
        net.emit(ops.MultinomialLoss(1, None), [net.apply(ops.Softmax(1), scores), labels], loss, Value((2,)))
        return loss
'''
CLASSIFIER = dense("x", "scores", 4) + layer("Surprise", "scores label", "loss")
SOLVER = 'net: "net.prototxt" base_lr: 1 lr_policy: "fixed" max_iter: 60 solver_mode: CPU random_seed: 1 '


@pytest.fixture
def own_net():
    exec(OWN_LAYERS, {"__name__": "own_layers"})
    yield write("net.prototxt", layer("Corners", "", "x label", name="corners") + CLASSIFIER)
    del LayerType.types["Corners"], LayerType.types["Surprise"]


def parsed(text):
    return read_net(write("net.prototxt", text)).message.layer[-1]


def warnings_of(call):
    handler, lines = logging.Handler(logging.WARNING), []
    handler.emit = lambda record: lines.append(record.getMessage())
    with redirected(handler):
        call()
    return lines


def test_own_layers_are_summarised(own_net):
    summary = summarise(own_net)
    assert [row.tops for row in summary.layers] == [[(8, 3), (8,)], [(8, 4)], [()]]
    assert (summary.phase, summary.learned, summary.notes, summary.mistakes, summary.errors) == (
        "TRAIN",
        16,
        [],
        [],
        [],
    )


def test_own_layers_train_and_are_scored_and_deployed(own_net):
    solver = prepare(write("solver.prototxt", SOLVER))
    solver.step(60)
    solver.net.save("weights.caffemodel")
    assert evaluate(own_net, ["weights.caffemodel"], 1).tally.pairs == {(label, label): 2 for label in range(4)}
    deployed = deploy_net(read_net(own_net)).definition
    assert [(spec.type, *spec.top) for spec in deployed.message.layer][::2] == [("Input", "x"), ("Softmax", "prob")]
    net = netrun.Net(deployed, netrun.TEST, "weights.caffemodel")
    assert net.forward(x=np.tile([1, 0, 1], (8, 1)))["prob"].argmax(1).tolist() == [2] * 8


@pytest.mark.parametrize("kind", ["Corners", "AForksData"])
def test_own_layers_take_made_up_data(own_net, kind):
    write(own_net, layer(kind, "", "x label", name="data") + CLASSIFIER)
    definition = read_solver(write("solver.prototxt", SOLVER))
    solver = netrun.Solver(definition, nets=synthetic_nets(definition, {} if kind == "Corners" else {"x": (8, 3)}))
    solver.step(1)
    labels = solver.net.blobs["label"].data
    assert labels.shape == (8,) and {0, 1, 2, 3} >= set(labels) != {0}


def test_a_softmax_before_an_own_loss_that_applies_one_is_noticed(own_net):
    twice = dense("x", "scores", 4) + layer("Softmax", "scores", "p") + layer("Surprise", "p label", "loss")
    write(own_net, layer("Corners", "", "x label", name="corners") + twice)
    assert "through a Softmax layer" in summarise(own_net).mistakes[0]


@pytest.mark.parametrize(
    ("text", "role"),
    [
        (source("x", 1), Role.INPUT),
        (data("missing", 4), Role.DATA),
        (layer("Parameter", "", "w"), Role.COMPUTE),
        (layer("RBM", "x b", "error"), Role.LOSS),
        (layer("Accuracy", "x label", "accuracy"), Role.SCORE),
        (layer("Python", "", "x", 'python_param { layer: "LossyImages" }'), Role.DATA),
        (layer("Python", "x y", "z", 'python_param { layer: "Dice" } loss_weight: 1'), Role.LOSS),
        (layer("Python", "x y", "z", 'python_param { layer: "MeanAccuracy" }'), Role.SCORE),
        (layer("Python", "x", "y", 'python_param { layer: "Proposal" }'), Role.COMPUTE),
        (layer("AnnotatedData", "", "x label"), Role.DATA),
        (layer("MultiBoxLoss", "x y", "loss"), Role.LOSS),
        (layer("DetectionEvaluate", "x y", "z"), Role.SCORE),
    ],
)
def test_roles(text, role):
    assert role_of(spec := parsed(text)) is describe_layer(spec, Context()).role is role


def test_only_opening_a_layer_reads_its_files():
    made = make_layer(parsed(data("missing", 4, 'mean_file: "missing.binaryproto"')), Context())
    with pytest.raises(netrun.NetrunError, match="missing"):
        made.open()


def test_a_guessed_shape_is_reported_with_its_origin():
    net = write("net.prototxt", data("db", 4, "crop_size: 5") + dense("data", "y", 2))
    [warning] = warnings_of(lambda: summarise(net))
    assert "'data' is guessed to be 4 x 3 x 5 x 5, from its crop_size" in warning
    write("deploy.prototxt", source("data", 10, 1, 9, 9))
    [warning] = warnings_of(lambda: deploy_net(read_net(net)))
    assert "1 x 1 x 5 x 5, from deploy.prototxt" in warning
    assert not warnings_of(lambda: summarise(net, input_shapes={0: (4, 2, 5, 5)}))
    database("db", np.zeros((1, 2, 6, 7)), [0])
    assert not warnings_of(lambda: summarise(net))


def test_summary_counts_how_much_of_a_text_is_tested():
    write("text", "a b c\n" * 5)
    options = 'text_data_param { source: "text" vocabulary: "text" vocabulary_size: 5 batch_size: 2 steps: 4 }'
    write("net.prototxt", layer("TextData", "", "word cont label", options, name="text"))
    mistakes = summarise(write("solver.prototxt", SOLVER + "test_iter: 1 test_interval: 1")).mistakes
    assert "Test net #0 covers 2 records (test_iter x batch_size), but has 5" in mistakes
