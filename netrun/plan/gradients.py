"""Derives the backward pass from the forward one."""

import itertools
from collections.abc import Collection, Mapping, Sequence

from netrun.plan import ops
from netrun.plan.epilogues import adding
from netrun.plan.graph import Node, Op, Shape, Value


class BackwardPass:
    """The nodes that carry gradients from `seeds` back to `wanted` values and to `parameters`.

    `seeds` maps values to the gradients that they are given from outside; `weights` gives them constant ones.
    `parameters` maps parameters to the values that take their gradients. Unless `separate`,
    a gradient that passes through an op unchanged is one value on both sides of it.
    """

    def __init__(
        self,
        forward: Sequence[Node],
        seeds: Mapping[Value, Value],
        weights: Mapping[Value, float],
        wanted: Collection[Value],
        parameters: Mapping[Value, Value],
        separate: bool,
    ) -> None:
        self.nodes: list[Node] = []
        self.gradients = dict(seeds)
        self._parts: dict[Value, list[tuple[int, int, Value]]] = {}  # (axis, start, gradient)
        self._parameters, self._separate = parameters, separate
        self._wanted = {*wanted, *parameters}
        for node in forward:
            if not self._wanted.isdisjoint(node.reads()) and not isinstance(node.op, ops.StopGradient):
                self._wanted.update(node.writes())
        for layer, nodes in itertools.groupby(reversed(forward), lambda node: node.layer):
            self._layer = layer
            for node in nodes:
                for value in node.writes():
                    self._join_parts(value)
                    if value in weights:
                        self.send(value, ops.Fill(weights[value], value.size))
                reached = any(value in self.gradients for value in node.outputs[: node.op.differentiable_outputs])
                if reached and node.output in self._wanted:
                    node.op.differentiate(self, node, self.gradient(node.output))
            for value in list(self._parts):
                self._join_parts(value)

    def gradient(self, value: Value) -> Value:
        return self.gradients.get(value) or self._zeros(value.shape)

    def emit(self, op: Op, inputs: Sequence[Value | None], *outputs: Value) -> None:
        self.nodes.append(Node(op, tuple(inputs), outputs, self._layer))

    def send(self, target: Value | None, op: Op, *inputs: Value | None) -> None:
        if target is None or target not in self._wanted:
            return
        if target in self._parameters:
            total = self._parameters[target]
            epilogue = (adding(self.gradients[target]),) if target in self.gradients else ()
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

    def pass_part(self, target: Value, axis: int, start: int, gradient: Value) -> None:
        self._parts.setdefault(target, []).append((axis, start, gradient))

    def _join_parts(self, target: Value) -> None:
        waiting = sorted(self._parts.pop(target, ()), key=lambda part: part[1])
        while waiting:  # stretches that overlap, or lie along another axis, wait for the next round
            parts, waiting, axis, pieces, done = waiting, [], waiting[0][0], [], 0
            for along, start, gradient in *parts, (axis, target.shape[axis], None):
                if gradient and (along != axis or start < done):
                    waiting.append((along, start, gradient))
                    continue
                if start > done:
                    pieces.append(self._zeros((*target.shape[:axis], start - done, *target.shape[axis + 1 :])))
                if gradient:
                    pieces.append(gradient)
                    done = start + gradient.shape[axis]
            self.send(target, ops.Concat(axis), *pieces)

    def _zeros(self, shape: Shape) -> Value:
        zeros = Value(shape)
        self.emit(ops.Fill(0.0, zeros.size), (), zeros)
        return zeros

    def _add(self, target: Value, part: Value) -> None:
        if target in self.gradients:
            total = target.like()
            self.emit(ops.Sum((1.0, 1.0)), (self.gradients[target], part), total)
            part = total
        self.gradients[target] = part
