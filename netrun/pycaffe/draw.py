"""Draws a NetParameter with Graphviz: layers as boxes, blobs as ellipses.

`rankdir` is the direction (LR, RL, TB or BT), `phase` leaves out the other phase's layers, and `display_lrm` adds
each layer's lr_mult.
"""

from collections.abc import Iterator
from typing import Any

from netrun.errors import located, shape_text
from netrun.extras import extra
from netrun.formats import schema
from netrun.formats.files import PathLike, write_whole
from netrun.formats.schema import Message
from netrun.formats.upgrade import upgrade_net
from netrun.pycaffe import graphviz
from netrun.pycaffe.windows import window_sizes

_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "\n": "\\n", "\r": "\\n", "\0": ""})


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
        with located(f"layer {layer.name!r}"):
            node, label = f"layer{index}", _label(*_describe(layer, display_lrm))
        graph.add_node(pydot.Node(node, label=label, shape="box", style="filled", fillcolor=graphviz.fill_color(layer)))
        for name in *layer.bottom, *layer.top:
            if name not in blobs:
                blobs[name] = f"blob{len(blobs)}"
                graph.add_node(pydot.Node(blobs[name], label=_label(name)))
        for name in layer.bottom:
            graph.add_edge(pydot.Edge(blobs[name], node))
        for name in layer.top:
            graph.add_edge(pydot.Edge(node, blobs[name], label=_label(_amount(layer) if label_edges else "")))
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


def _describe(layer: Message, rates: bool) -> Iterator[str]:
    yield layer.name
    yield f"({graphviz.kind_of(layer)})"
    for name, sizes in window_sizes(layer).items():
        if name != "dilation" or max(sizes) > 1:
            yield f"{name}: {shape_text(sizes)}"
    if rates and layer.param:
        yield "lr_mult: " + ", ".join(f"{spec.lr_mult:g}" for spec in layer.param)


def _amount(layer: Message) -> str:
    if layer.data_param.batch_size:
        return f"batch of {layer.data_param.batch_size}"
    return str(layer.convolution_param.num_output or layer.inner_product_param.num_output or "")


def _label(*lines: str) -> str:
    """Quoted so that Graphviz reads no markup, entity or escape in it."""
    return '"' + "\n".join(lines).translate(_ESCAPES) + '"'
