import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from google.protobuf import text_format
from netrun.proto import caffe_pb2

import netrun
from netrun import NetrunError, draw
from tests.helpers import conv, data, in_place, layer, pool

pytest.importorskip("pydot")

AWKWARD = ["node", "a:b", 'say "hi"', "<b>bold</b>", "{x|y}", "end\\", "\\N", "&lt;", '" URL="x', "größe"]


def parse(text):
    return text_format.Parse(text, caffe_pb2.NetParameter())


def labels(net, **options):
    return [node.get_label()[1:-1].split("\\n") for node in draw.get_pydot_graph(net, "LR", **options).get_nodes()]


def awkward_net():
    return caffe_pb2.NetParameter(layer=[{"name": name, "type": "Input", "top": [name]} for name in AWKWARD])


def test_layers_and_blobs_are_drawn_with_their_sizes():
    text = conv("x", "c", 8, "kernel_h: 3 kernel_w: 1", "param { lr_mult: 0.5 }") + in_place("ReLU", "c")
    net = parse(text + pool("c", "p"))
    assert labels(net, display_lrm=True) == [
        ["c", "(Convolution)", "kernel_size: 3 x 1", "stride: 1 x 1", "pad: 0 x 0", "lr_mult: 0.5"],
        ["x"],
        ["c"],
        ["c_ReLU", "(ReLU)"],
        ["p", "(MAX Pooling)", "kernel_size: 2", "stride: 2", "pad: 0"],
        ["p"],
    ]
    edges = draw.get_pydot_graph(net, "TB").get_edges()
    assert [(edge.get_source(), edge.get_destination(), edge.get_label()) for edge in edges[:4]] == [
        ("blob0", "layer0", None),
        ("layer0", "blob1", '"8"'),
        ("blob1", "layer1", None),
        ("layer1", "blob1", '""'),
    ]


@pytest.mark.parametrize(
    ("phase", "names"), [(None, ["data", "a", "b", "c"]), (netrun.TRAIN, ["data", "b", "c"]), (netrun.TEST, ["a", "b"])]
)
def test_a_phase_leaves_out_the_layers_that_never_run_in_it(phase, names):
    text = data("db", 4, phase="TRAIN") + layer("Input", "", "a", "exclude { phase: TRAIN }")
    text += layer("Input", "", "b", 'include { stage: "s" }') + layer("Input", "", "c", "exclude { phase: TEST }")
    assert [lines[0] for lines in labels(parse(text), phase=phase) if len(lines) > 1] == names


def test_old_nets_are_drawn():
    assert ["r", "(ReLU)"] in labels(parse('layers { name: "r" type: RELU bottom: "x" top: "y" }'))


def test_names_are_escaped_in_the_source():
    draw.draw_net_to_file(awkward_net(), "net.dot")
    source = Path("net.dot").read_text()
    for label in "<b>bold</b>", r"end\\", r"\\N", "&amp;lt;", r"\" URL=\"x":
        assert f'[label="{label}"];' in source


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_graphviz_shows_names_as_they_are():
    draw.draw_net_to_file(awkward_net(), "net.svg")
    shown = [element.text for element in ElementTree.parse("net.svg").iterfind(".//{*}text")]
    assert sorted(shown) == sorted([*AWKWARD, *AWKWARD, *["(Input)"] * len(AWKWARD)])
    with pytest.raises(NetrunError, match="Graphviz cannot draw the net: .*nope"):
        draw.draw_net(awkward_net(), "LR", "nope")


def test_what_is_wrong_or_missing_is_named(monkeypatch):
    with pytest.raises(NetrunError, match="rankdir must be"):
        draw.draw_net(awkward_net(), "sideways")
    with pytest.raises(NetrunError, match="must end in a format"):
        draw.draw_net_to_file(awkward_net(), "net")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(NetrunError, match="install graphviz"):
        draw.draw_net_to_file(awkward_net(), "net.png")
    assert not Path("net.png").exists()
    monkeypatch.setitem(sys.modules, "pydot", None)
    with pytest.raises(NetrunError, match=r"pydot is missing; run `pip install '\.\[pycaffe\]'`"):
        draw.draw_net(awkward_net(), "LR")
