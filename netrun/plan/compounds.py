"""Ops that stand for a few others, and the pass that writes those out.

A layer names axes. The kernels want sizes, such as a product's rows, depth and columns, and an expansion works them
out from the operands. Everything before planning, such as export, sees the op as the layer wrote it.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from netrun.plan.graph import Array, Node, Op, Shape, Value


class Expansion:
    """The nodes that one compound op stands for."""

    def __init__(self, layer: int = 0) -> None:
        self.nodes: list[Node] = []
        self._layer = layer

    def apply(self, op: Op, *inputs: Value | None, shape: Shape | None = None) -> Value:
        output = Value(op.output_shape(*inputs) if shape is None else shape)
        self.nodes += expanded([Node(op, inputs, (output, *op.further_outputs(output)), self._layer)])
        return output


class Compound(Op):
    """An op with one output, whose shape, definition and gradient are those of the ops that it expands to."""

    def expand(self, net: Expansion, /, *inputs: Any) -> Value:
        """Apply the ops, and return the last one's result."""
        raise NotImplementedError

    def output_shape(self, *inputs: Any) -> Shape:
        return self.expand(Expansion(), *inputs).shape

    def compute(self, xp: Any, /, *inputs: Array) -> Array:
        values, net = [None if x is None else Value(x.shape) for x in inputs], Expansion()
        result, arrays = self.expand(net, *values), dict(zip(values, inputs, strict=True))
        for node in net.nodes:
            y = node.op.compute(xp, *(arrays.get(value) for value in node.inputs))
            arrays[node.output] = xp.asarray(y[0] if isinstance(y, tuple) else y, inputs[0].dtype).reshape(
                node.output.shape
            )
        return arrays[result]


def expanded(nodes: Iterable[Node]) -> list[Node]:
    """The nodes, with each compound op replaced by those that it stands for."""
    result: list[Node] = []
    for node in nodes:
        if isinstance(node.op, Compound):
            node.op.expand(net := Expansion(node.layer), *node.inputs)
            *others, last = net.nodes
            result += *others, replace(last, outputs=(node.output, *last.outputs[1:]))
        else:
            result.append(node)
    return result
