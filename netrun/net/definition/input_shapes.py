"""The shapes that enter a net: those that the user gives, and else those that its data layers state."""

from collections.abc import Mapping, Sequence

from netrun.errors import require, shape_text, suggestion
from netrun.formats import schema
from netrun.formats.schema import Message
from netrun.layer_types import LayerType, role_of, type_of
from netrun.layer_types.data.base import DataLayer, Guess, deployed_shape
from netrun.layer_types.data.source import Source
from netrun.logs import log
from netrun.plan.graph import Shape

InputShapes = Mapping[str | int, Shape]  # by a blob's name, or by its position among the data layers' tops


def brings_data(spec: Message) -> bool:
    """Whether the layer's tops come from outside the net: from files, from a program or from a Python layer."""
    return bool(spec.top) and role_of(spec).brings_data and not type_of(spec).may_be_constant


def data_layers(specs: Sequence[Message]) -> list[Message]:
    """The layers that bring data or, if none does, those that make it up, as DummyData does."""
    return list(filter(brings_data, specs)) or [spec for spec in specs if type_of(spec).may_be_constant]


def by_name(given: InputShapes | None, specs: Sequence[Message]) -> dict[str, Shape]:
    """The given shapes by their blobs' names. Besides inputs, those can be the tops of Python and unknown layers."""
    inputs = [top for spec in data_layers(specs) for top in spec.top]
    known, shapes = [*inputs, *(top for spec in specs if type_of(spec).opaque for top in spec.top)], {}
    for key, shape in (given or {}).items():
        if isinstance(key, int):
            require(key < len(inputs), f"there are more input shapes than the net's {len(inputs)} inputs")
        name = inputs[key] if isinstance(key, int) else key
        require(name in known, f"the net has no input {name!r}{suggestion(name, known, listing=True)}")
        require(name not in shapes, f"the input {name!r} is given two shapes")
        shapes[name] = tuple(shape)
    return shapes


def batched(spec: Message) -> Message | None:
    """The part of a data layer's definition that has its batch_size."""
    parts = (part for field, part in spec.ListFields() if field.name.endswith("_param"))
    return next((part for part in parts if hasattr(part, "batch_size")), None)


def known_shapes(layer: LayerType, given: Mapping[str, Shape]) -> dict[str, Shape]:
    """The shapes of those tops of a data layer that something tells. Any that is a guess is logged.

    A shape that is given for the first top sets the batch of the others.
    """
    tops, path = layer.definition.top, layer.context.path
    if all(top in given for top in tops):
        return {top: given[top] for top in tops}
    if layer.problem and not (layer.opaque or isinstance(layer, Source)):  # a source's options matter only to reading
        raise layer.problem
    stated = dict(zip(tops, layer.top_shapes() if isinstance(layer, DataLayer) else (), strict=False))
    axis, part = layer.batch_axis if isinstance(layer, DataLayer) else 0, batched(layer.definition)
    batch, shapes = given.get(tops[0], ())[axis : axis + 1], {}
    for top in tops:
        shape = given.get(top, stated.get(top))
        if shape is None:
            shape = deployed_shape(top, batch[0] if batch else part.batch_size if part else 0, path)
        elif batch and top not in given and isinstance(layer, Source) and isinstance(shape, tuple):
            shape = layer.with_batch(shape, *batch)
        if isinstance(shape, Guess):
            log.warning(
                "%s: layer %r: the shape of %r is guessed to be %s, from %s; --input-shape gives another",
                *(path, layer.name, top, shape_text(shape.shape), shape.origin),
            )
            shape = shape.shape
        if shape is not None:
            shapes[top] = shape
    return shapes


def input_layer(name: str, shapes: Mapping[str, Shape]) -> Message:
    stated = [{"dim": shape} for shape in shapes.values()]
    return schema.LayerParameter(name=name, type="Input", top=list(shapes), input_param={"shape": stated})


def unknown_shape(blob: str) -> str:
    return f"nothing tells the shape of {blob!r}; give it, as in --input-shape {blob}=1,3,224,224"
