"""Draws a NetParameter with Graphviz: layers as boxes, blobs as ellipses.

`rankdir` is the direction (LR, RL, TB or BT), `phase` leaves out the other phase's layers, and `display_lrm` adds
each layer's lr_mult.
"""

from typing import Any

from netrun.errors import also, require, shape_text
from netrun.extras import extra
from netrun.formats import schema
from netrun.formats.definitions.upgrade import upgrade_net
from netrun.formats.files import PathLike
from netrun.formats.outputs import write_whole
from netrun.formats.schema import Message
from netrun.pycaffe import graphviz
from netrun.pycaffe.exports import on_request
from netrun.pycaffe.graphviz import choose_color_by_layertype as choose_color_by_layertype

_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "\n": "\\n", "\r": "\\n", "\0": ""})

# Graphviz's attributes, which a script may change. Without a fillcolor, a layer has that of its kind.
LAYER_STYLE_DEFAULT = {"shape": "box", "style": "filled"}
NEURON_LAYER_STYLE = {"shape": "box", "style": "filled"}  # of a layer that works in place
BLOB_STYLE: dict[str, str] = {}


def get_pydot_graph(
    caffe_net: Message, rankdir: str, label_edges: bool = True, phase: int | None = None, display_lrm: bool = False
) -> Any:
    """The pydot graph. Its nodes are numbered: what the net calls things appears only in labels."""
    graphviz.check_direction(rankdir)
    pydot = extra("pydot")
    net, _ = upgrade_net(schema.NetParameter.FromString(caffe_net.SerializeToString()))
    graph = pydot.Dot("net", graph_type="digraph", rankdir=rankdir, label=_label(net.name), labelloc="t")
    blobs: dict[str, str] = {}
    for index, layer in enumerate(net.layer):
        if phase is not None and not _may_run(layer, phase):
            continue
        node, label = f"layer{index}", get_layer_label(layer, rankdir, display_lrm)
        style = NEURON_LAYER_STYLE if layer.top and layer.top == layer.bottom else LAYER_STYLE_DEFAULT
        graph.add_node(pydot.Node(node, label=label, **{"fillcolor": graphviz.fill_color(layer)} | style))
        for name in *layer.bottom, *layer.top:
            if name not in blobs:
                blobs[name] = f"blob{len(blobs)}"
                graph.add_node(pydot.Node(blobs[name], label=_label(name), **BLOB_STYLE))
        for name in layer.bottom:
            graph.add_edge(pydot.Edge(blobs[name], node))
        for name in layer.top:
            graph.add_edge(pydot.Edge(node, blobs[name], label=get_edge_label(layer) if label_edges else _label()))
    return graph


def draw_net(
    caffe_net: Message, rankdir: str, ext: str = "png", phase: int | None = None, display_lrm: bool = False
) -> bytes:
    """The picture in one of Graphviz's formats. "dot", "gv" and "raw" give its source, and need no Graphviz."""
    return graphviz.render(get_pydot_graph(caffe_net, rankdir, phase=phase, display_lrm=display_lrm).to_string(), ext)


def draw_net_to_file(
    caffe_net: Message, filename: PathLike, rankdir: str = "LR", phase: int | None = None, display_lrm: bool = False
) -> None:
    """The end of the file's name gives the format."""
    write_whole(filename, draw_net(caffe_net, rankdir, graphviz.format_of(filename), phase, display_lrm))


def _may_run(layer: Message, phase: int) -> bool:
    """Whether the layer is in this phase at some level and stage."""
    if layer.include:
        return any(schema.optional(rule, "phase") in (None, phase) for rule in layer.include)
    return all(rule != type(rule)(phase=phase) for rule in layer.exclude)


def get_layer_label(layer: Message, rankdir: str, display_lrm: bool = False) -> str:
    """The layer's name, type and window, quoted for Graphviz. It is the same in every direction."""
    kind, sizes = graphviz.described(layer)
    lines = [layer.name, f"({kind})"]
    lines += (f"{name}: {shape_text(sides)}" for name, sides in sizes.items() if name != "dilation" or max(sides) > 1)
    if display_lrm and layer.param:
        lines.append("lr_mult: " + ", ".join(f"{spec.lr_mult:g}" for spec in layer.param))
    return _label(*lines)


def get_edge_label(layer: Message) -> str:
    """The layer's batch size or number of outputs, quoted for Graphviz."""
    if layer.data_param.batch_size:
        return _label(f"batch of {layer.data_param.batch_size}")
    return _label(str(layer.convolution_param.num_output or layer.inner_product_param.num_output or ""))


def get_layer_lr_mult(layer: Message) -> tuple[float, float]:
    """The lr_mult of the layer's weights, and that of its bias."""
    with also(ValueError):
        weighted = layer.convolution_param.num_output or layer.inner_product_param.num_output
        require(weighted and len(layer.param) <= 2, f"the layer {layer.name!r} does not have weights and a bias")
    weights, bias, *_ = *(spec.lr_mult for spec in layer.param), 1.0, 1.0
    return weights, bias


def get_pooling_types_dict() -> dict[int, str]:
    """The name of each pooling method, by its number."""
    return {number: name for name, number in schema.LayerParameter().pooling_param.PoolMethod.items()}


def _label(*lines: str) -> str:
    """Quoted so that Graphviz reads no markup, entity or escape in it."""
    return '"' + "\n".join(lines).translate(_ESCAPES) + '"'


__getattr__ = on_request(__name__, "caffe_pb2 pydot")
