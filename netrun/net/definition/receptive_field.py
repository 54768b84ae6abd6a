"""Reads off a layer's ops which places in its bottom each place in its top depends on."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from netrun.net.definition.graph import GraphLayer, NetGraph
from netrun.plan import ops
from netrun.plan.graph import Node, Shape


class Field(NamedTuple):
    """A receptive field: place p sees `size` places round the centre `first + p * step`, on each axis from the third.

    `moved` counts the last axes that a window or a cut acts on. If it is not `exact`, the field is only that of an even
    resampling to the top's size.
    """

    first: NDArray[Any]
    step: NDArray[Any]
    size: NDArray[Any]
    moved: int = 0
    exact: bool = True

    @classmethod
    def of_itself(cls, axes: int) -> "Field":
        """The field in which each place sees only itself."""
        return cls(np.zeros(axes), np.ones(axes), np.ones(axes))

    def then(self, later: "Field") -> "Field":
        """The field of places that have the `later` field in this one's."""
        first, size = self.first + later.first * self.step, self.size + (later.size - 1) * self.step
        return Field(first, self.step * later.step, size, max(self.moved, later.moved), self.exact and later.exact)


def field_of(layer: GraphLayer, bottom: int = 0, top: int = 0) -> Field | None:
    """The field of one of the layer's tops in one of its bottoms, or None if the top is no map of that bottom.

    Ops with `windows`, and slices, move places. Any other op keeps them, unless the top's size shows otherwise.
    """
    x, y = layer.inputs[bottom], layer.outputs[top]
    if not (x and y and len(x.shape) == len(y.shape) > 2 and x.size and y.size):
        return None
    start = Field.of_itself(len(x.shape) - 2), x.shape[2:]
    reached = {x: start}  # each value's field, and the sides of its map, which a reshaping may hide
    for node in layer.nodes:
        if sources := [reached[value] for value in node.inputs if value in reached]:
            reached.update(dict.fromkeys(node.outputs, _through(node, *_widest(sources))))
    if layer.nodes and y not in reached:
        return None
    field, sides = reached.get(y, start)  # a layer that runs on the host has no ops to read
    if sides[-field.moved :] == y.shape[2:][-field.moved :]:  # the axes before those that a window moves are channels
        return field
    shrinking = np.divide(sides, y.shape[2:])
    return field.then(Field((shrinking - 1) / 2, shrinking, np.maximum(shrinking, 1), exact=False))


def receptive_fields(graph: NetGraph, image: str) -> dict[str, Field]:
    """The field in the image of each blob that is still a map of it."""
    fields = {image: Field.of_itself(len(graph.shapes[image] or ()) - 2)}
    for layer in graph.layers:
        bottoms = [(slot, fields[name]) for slot, name in enumerate(layer.wired.bottoms) if name in fields]
        for top, name in enumerate(layer.wired.tops):
            ways = [
                (field.then(own), layer.inputs[slot].shape[2:])
                for slot, field in bottoms
                if (own := field_of(layer, slot, top))
            ]
            if ways:
                fields[name] = _widest(ways)[0]
    return fields


def sliding_op(layer: GraphLayer) -> Any:
    """The layer's first op that has `windows`, or None."""
    return next((node.op for node in layer.nodes if hasattr(node.op, "windows")), None)


def _widest(branches: list[tuple[Field, Shape]]) -> tuple[Field, Shape]:
    """The branch that sees most. One that has pooled the whole map, as a gate has, does not count."""
    return max(branches, key=lambda branch: (max(branch[1]) > 1, branch[0].size.prod()))


def _through(node: Node, field: Field, sides: Shape) -> tuple[Field, Shape]:
    """The field and the sides of the node's results."""
    op, own = node.op, Field.of_itself(len(sides))
    if isinstance(op, ops.Slice) and op.axis > 1 and node.inputs[0].shape[2:] == sides:
        own.first[op.axis - 2] = op.start
        return field.then(own._replace(moved=len(sides) + 2 - op.axis)), node.output.shape[2:]
    windows: ops.Windows | None = getattr(op, "windows", None)
    if not windows or not 0 < (axes := len(windows.kernel)) <= len(sides):
        return field, sides
    stride, reach = np.array(windows.stride), np.multiply(windows.dilation, np.subtract(windows.kernel, 1))
    centre, ends = reach / 2 - windows.pad, (sides[-axes:], node.output.shape[-axes:])
    if ends == (windows.inputs, windows.outputs):
        own.first[-axes:], own.step[-axes:], own.size[-axes:] = centre, stride, reach + 1
    elif ends == (windows.outputs, windows.inputs):  # transposed, as in a deconvolution
        own.first[-axes:], own.step[-axes:], own.size[-axes:] = -centre / stride, 1 / stride, reach / stride + 1
    else:
        return field, sides
    return field.then(own._replace(moved=axes)), sides[:-axes] + ends[1]
