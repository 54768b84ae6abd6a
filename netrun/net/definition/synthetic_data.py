"""Puts made-up data in place of a net's data layers, so that it runs anywhere."""

import copy
from dataclasses import replace

from netrun.errors import located, require
from netrun.formats import schema
from netrun.formats.definitions.prototxt import NetDefinition
from netrun.layer_types import Context, describe_layer, role_of, type_of
from netrun.layer_types.data.annotated import AnnotatedData
from netrun.layer_types.losses import judge_of
from netrun.net.definition.graph import NetGraph
from netrun.net.definition.input_shapes import InputShapes, brings_data, by_name, known_shapes, unknown_shape
from netrun.net.definition.wiring import NetChoice
from netrun.plan import ops
from netrun.plan.graph import Shape, Value

_MOVES = (ops.Copy, ops.Slice, ops.Concat, ops.Repeat, ops.Tile, ops.StopGradient)  # leave values as they are


def with_synthetic_data(net: NetChoice, input_shapes: InputShapes | None = None) -> NetDefinition:
    """The net with a SyntheticData layer in place of each data layer.

    Values are from 0 to 1, except that labels and indices are whole numbers in the range that their readers take.
    """
    definition = replace(net.definition, message=copy.deepcopy(net.definition.message))
    net = net._replace(definition=definition)
    specs = net.specs()
    sources = [spec for spec in specs if brings_data(spec)]
    with located(str(definition.path)):
        known = by_name(input_shapes, specs)
        for spec in sources:
            known |= known_shapes(describe_layer(spec, Context(definition.path)), known)
    known = _target_shapes(NetGraph.of(net, dict(known.items()))) | known
    for spec in sources:
        for top in spec.top:
            require(top in known, f"{definition.path}: {unknown_shape(top)}")
        stand_in = schema.LayerParameter(
            name=spec.name, type="SyntheticData", top=spec.top, include=spec.include, exclude=spec.exclude
        )
        for top in spec.top:
            stand_in.dummy_data_param.shape.add(dim=known[top])
            stand_in.dummy_data_param.data_filler.add(type="uniform")
        if issubclass(type_of(spec), AnnotatedData):
            stand_in.annotated_data_param.SetInParent()
        spec.CopyFrom(stand_in)

    graph = NetGraph.of(net)
    counts = _class_counts(graph)
    for spec in sources:
        for top, filler in zip(spec.top, spec.dummy_data_param.data_filler, strict=True):
            if count := counts.get(graph.made(top)):
                filler.type, filler.max = "uniform" if count > 1 else "constant", count
    return definition


def _target_shapes(graph: NetGraph) -> dict[str, Shape]:
    """What the layers that score predictions need their targets to be."""
    shapes = {}
    for layer in graph.layers:
        spec = layer.spec
        if role_of(spec).judges and len(spec.bottom) > 1 and layer.bottoms[0]:
            shapes[spec.bottom[-1]] = judge_of(spec).target_shape(layer.bottoms[0])
    return shapes


def _class_counts(graph: NetGraph) -> dict[Value | None, int]:
    """For each value that ends up as labels: the fewest classes that a reader of it has."""
    counts: dict[Value | None, int] = {}
    for layer in graph.layers:
        if layer.blobs is None and role_of(layer.spec).judges:  # its classes are not known, but 0 is always one
            counts.update((graph.made(name), 1) for name in layer.wired.bottoms[1:])
    for node in reversed(graph.nodes):
        if isinstance(node.op, ops.Labelled | ops.Contrastive):
            count = node.inputs[0].shape[node.op.axis] if isinstance(node.op, ops.Labelled) else 2
            counts[node.inputs[-1]] = min(count, counts.get(node.inputs[-1], count))
        elif isinstance(node.op, _MOVES) and (count := counts.get(node.output, 0)):
            counts.update({value: min(count, counts.get(value, count)) for value in node.inputs})
    return counts
