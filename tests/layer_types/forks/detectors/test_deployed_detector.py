"""The deploy net that follows from an SSD's training net."""

import pytest

import netrun
from netrun.formats.definitions.prototxt import read_net
from netrun.net.definition.deploy import deploy_net
from netrun.net.definition.graph import NetGraph
from netrun.net.definition.wiring import NetChoice
from netrun.workflows.summary import summarise
from tests.helpers import conv, layer, write

TRAIN = "include { phase: TRAIN }"
DATA = 'data_param { source: "absent" batch_size: 4 } transform_param { resize_param { height: 6 width: 8 } }'
BODY = layer("AnnotatedData", "", "data label", f"{TRAIN} {DATA}", "data")
for name, outputs in ("loc", 4), ("conf", 3):
    BODY += conv("data", f"{name}_map", outputs, "kernel_size: 2 stride: 2") + layer("Flatten", f"{name}_map", name)
BODY += layer("PriorBox", "loc_map data", "priors", "prior_box_param { min_size: 2 }")


def deployed(text):
    definition = deploy_net(read_net(write("net.prototxt", text))).definition
    assert NetGraph.of(NetChoice(definition)).check().wiring.inputs == ["data"]
    return definition.message.layer[6:]


def loss(options="", rule=TRAIN):
    settings = f"{rule} multibox_loss_param {{ num_classes: 3 code_type: CENTER_SIZE {options} }}"
    return layer("MultiBoxLoss", "loc conf priors label", "loss", settings)


@pytest.mark.parametrize("rule", [TRAIN, ""])
def test_the_loss_becomes_a_detection_output(rule):
    layers = deployed(BODY + loss(rule=rule))
    assert [spec.type for spec in layers] == ["Reshape", "Softmax", "Flatten", "DetectionOutput"]
    assert layers[-1].bottom == ["loc", "conf_flatten", "priors"]
    assert "code_type: CENTER_SIZE" in str(layers[-1])


def test_a_logistic_loss_has_a_sigmoid():
    layers = deployed(BODY + loss("conf_loss_type: LOGISTIC encode_variance_in_target: true"))
    assert [spec.type for spec in layers] == ["Sigmoid", "DetectionOutput"]
    assert layers[-1].detection_output_param.variance_encoded_in_target


@pytest.mark.parametrize("rule", [TRAIN, ""])
def test_the_nets_own_detection_output_is_kept(rule):
    own = layer("DetectionOutput", "loc conf priors", "found", "detection_output_param { num_classes: 3 }")
    own += layer("DetectionEvaluate", "found label", "eval", "detection_evaluate_param { num_classes: 3 }")
    assert [spec.name for spec in deployed(BODY + loss(rule=rule) + own)] == ["found"]


@pytest.mark.parametrize("rule", [TRAIN, ""])
def test_summary_shows_it_as_the_test_phase(rule):
    found = summarise(write("net.prototxt", BODY.replace(TRAIN, rule) + loss()), phase=netrun.TEST)
    assert (found.layers[-1].type, found.errors) == ("DetectionOutput", [])
