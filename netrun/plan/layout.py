"""Chooses how each value is stored, and copies values between nodes that disagree."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from netrun.plan import ops, precision
from netrun.plan.graph import Node, Order, Shape, Step, Value


class Storage(NamedTuple):
    order: Order
    dtype: str | None = None  # in place of the value's own; see plan/precision.py


class Demands(precision.Precision, Protocol):
    """A backend's needs. Slots number a node's inputs and then its outputs."""

    def demands(self, node: Node, plain_inputs: bool) -> Sequence[Order | None]:
        """The order of axes needed in each slot; None where any will do. `plain_inputs` are all in C order as it is."""


def plain(shape: Shape) -> Order:
    return _orders(len(shape))[0]


def channels_last(shape: Shape) -> Order:
    return _orders(len(shape))[1]


@functools.cache
def _orders(axes: int) -> tuple[Order, Order]:
    return tuple(range(axes)), (0, *range(2, axes), 1)[:axes]


def steps(shape: Shape, order: Order) -> Shape:
    """How many elements apart the neighbours along each axis are stored."""
    return tuple(math.prod(shape[later] for later in order[order.index(axis) + 1 :]) for axis in range(len(shape)))


def same_storage(shape: Shape, first: Order, second: Order) -> bool:
    return first == second or [a for a in first if shape[a] != 1] == [a for a in second if shape[a] != 1]


class Layout:
    """Arranges one list of nodes after another. `storage` holds the choices; `fixed` ones are made already."""

    def __init__(self, backend: Demands, fixed: Mapping[Value, Order]) -> None:
        self.storage = {value: Storage(order) for value, order in fixed.items()}
        self._backend = backend
        self._shortened: set[Value] = set()
        self._copies: dict[tuple[Value, Storage], Value] = {}

    def arrange(self, nodes: Sequence[Node], cuts: frozenset[int]) -> list[Node]:
        self._arranged: list[Node] = []
        for node in nodes:
            if cuts:  # a pass may start anywhere, with blobs that have changed since they were copied
                self._copies.clear()
            self._arrange(node)
        return self._arranged

    def _arrange(self, node: Node) -> None:
        given = [value for value in node.inputs if value]
        plain_inputs = bool(given) and all(same_storage(v.shape, self._stored(v).order, plain(v.shape)) for v in given)
        orders = self._backend.demands(node, plain_inputs)
        types = precision.slot_types(node, self._backend, self._shortened)
        wanted = [
            value and Storage(order or self._stored(value).order, dtype)
            for value, order, dtype in zip((*node.inputs, *node.outputs), orders, types, strict=True)
        ]
        inputs = tuple(v and self._read(v, storage, node) for v, storage in zip(node.inputs, wanted, strict=False))
        for value, storage in zip(node.outputs, wanted[len(inputs) :], strict=True):
            if value and self.storage.setdefault(value, storage).dtype:
                self._shortened.add(value)
        if node.outputs and not self._suits(node.output, storage := wanted[len(inputs)]):
            # The output's storage is fixed, so the result goes through a copy, and the epilogue with it.
            result = node.output.like()
            self.storage[result] = storage
            self._arranged.append(Node(node.op, inputs, (result, *node.outputs[1:]), node.layer))
            copy = ops.Reorder(storage.order, self.storage[node.output].order)
            node, inputs = replace(node, op=copy, outputs=(node.output,)), (result,)
        epilogue = tuple(
            Step(op, tuple(self._read(value, self._beside(node.output, value), node) for value in operands))
            for op, operands in node.epilogue
        )
        self._arranged.append(Node(node.op, inputs, node.outputs, node.layer, epilogue))

    def _beside(self, output: Value, operand: Value) -> Storage:
        """How an epilogue reads an operand: as the output is stored, unless it has one value for each channel."""
        return self.storage[output] if len(operand.shape) == len(output.shape) else Storage(plain(operand.shape))

    def _stored(self, value: Value) -> Storage:
        return self.storage.get(value) or Storage(plain(value.shape))

    def _suits(self, value: Value, wanted: Storage) -> bool:
        stored = self._stored(value)
        return stored.dtype == wanted.dtype and same_storage(value.shape, stored.order, wanted.order)

    def _read(self, value: Value, wanted: Storage, reader: Node) -> Value:
        if self._suits(value, wanted):
            return value
        if (value, wanted) not in self._copies:
            copy = self._copies[value, wanted] = value.like()
            self.storage[copy] = wanted
            op = ops.Reorder(self._stored(value).order, wanted.order)
            self._arranged.append(Node(op, (value,), (copy,), reader.layer))
        return self._copies[value, wanted]
