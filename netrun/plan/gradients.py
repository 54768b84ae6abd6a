"""Derives the backward pass from the forward one."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from netrun.plan import ops
from netrun.plan.graph import Epilogue, Node, Op, Value


class BackwardPass:
    """The nodes that carry gradients from `seeds` back to `wanted` values and to `parameters`.

    `seeds` maps values to the gradients that they are given from outside: a value, or a constant.
    `parameters` maps parameters to the values that take their gradients. Unless `separate`,
    a gradient that passes through an op unchanged is one value on both sides of it.
    """

    def __init__(
        self,
        forward: Sequence[Node],
        seeds: Mapping[Value, Value | float],
        wanted: Collection[Value],
        parameters: Mapping[Value, Value],
        separate: bool,
    ) -> None:
        self.nodes: list[Node] = []
        self.gradients = {value: seed for value, seed in seeds.items() if isinstance(seed, Value)}
        self._parameters, self._separate = parameters, separate
        self._wanted = {*wanted, *parameters}
        for node in forward:
            if not self._wanted.isdisjoint(node.reads()) and not isinstance(node.op, ops.StopGradient):
                self._wanted.update(node.writes())
        for node in reversed(forward):
            self._layer = node.layer
            for value in node.writes():
                if isinstance(weight := seeds.get(value), float):
                    self.send(value, ops.Fill(weight, value.shape))
            if node.outputs and node.output in self.gradients and node.output in self._wanted:
                node.op.differentiate(self, node, self.gradients[node.output])

    def emit(self, op: Op, inputs: Sequence[Value | None], *outputs: Value) -> None:
        self.nodes.append(Node(op, tuple(inputs), outputs, self._layer))

    def send(self, target: Value | None, op: Op, *inputs: Value | None) -> None:
        if target is None or target not in self._wanted:
            return
        if target in self._parameters:
            total = self._parameters[target]
            epilogue = Epilogue(addend=self.gradients.get(target))
            self.nodes.append(Node(op, inputs, (total,), self._layer, epilogue))
            self.gradients[target] = total
        else:
            part = target.like()
            self.emit(op, inputs, part)
            self._add(target, part)

    def pass_on(self, target: Value | None, gradient: Value) -> None:
        if target is None or target not in self._wanted:
            return
        if self._separate or target in self._parameters or target.shape != gradient.shape:
            self.send(target, ops.Copy(), gradient)
        else:
            self._add(target, gradient)

    def _add(self, target: Value, part: Value) -> None:
        if target in self.gradients:
            total = target.like()
            self.emit(ops.Sum((1.0, 1.0)), (self.gradients[target], part), total)
            part = total
        self.gradients[target] = part


def accumulating(nodes: Sequence[Node], totals: Collection[Value]) -> list[Node]:
    """The same nodes, adding to `totals` where they would overwrite them."""
    return [replace(node, epilogue=Epilogue(addend=node.output)) if node.output in totals else node for node in nodes]
