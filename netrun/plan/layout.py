"""Chooses the order of each value's axes in memory, and copies values between nodes that disagree."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from netrun.plan import ops
from netrun.plan.graph import Epilogue, Node, Order, Shape, Value

# The order that a backend needs for each of a node's inputs and then its outputs; None where any will do.
Demands = Callable[[Node], Sequence[Order | None]]


def plain(shape: Shape) -> Order:
    return tuple(range(len(shape)))


def channels_last(shape: Shape) -> Order:
    return (0, *range(2, len(shape)), 1) if len(shape) > 2 else plain(shape)


def same_storage(shape: Shape, first: Order, second: Order) -> bool:
    return first == second or [axis for axis in first if shape[axis] != 1] == [
        axis for axis in second if shape[axis] != 1
    ]


class Layout:
    """Arranges one list of nodes after another. `orders` holds the choices; `fixed` ones are made already."""

    def __init__(self, demands: Demands, fixed: Mapping[Value, Order]) -> None:
        self.orders = dict(fixed)
        self._demands = demands
        self._copies: dict[tuple[Value, Order], Value] = {}

    def arrange(self, nodes: Sequence[Node], cuts: frozenset[int]) -> list[Node]:
        self._arranged: list[Node] = []
        for node in nodes:
            if cuts:  # a pass may start anywhere, with blobs that have changed since they were copied
                self._copies.clear()
            self._arrange(node)
        return self._arranged

    def _arrange(self, node: Node) -> None:
        demands = self._demands(node)
        inputs = tuple(self._read(value, order, node) for value, order in zip(node.inputs, demands, strict=False))
        for value, order in zip(node.outputs, demands[len(inputs) :], strict=True):
            if value:
                self.orders.setdefault(value, order or plain(value.shape))
        order = demands[len(inputs)] if node.outputs else None
        if order and not same_storage(node.output.shape, self.orders[node.output], order):
            # The output's order is fixed, so the result goes through a copy, and the epilogue with it.
            result = node.output.like()
            self.orders[result] = order
            self._arranged.append(
                replace(node, inputs=inputs, outputs=(result, *node.outputs[1:]), epilogue=Epilogue())
            )
            node = replace(node, op=ops.Reorder(order, self.orders[node.output]), outputs=(node.output,))
            inputs = (result,)
        epilogue = node.epilogue
        if epilogue.addend or epilogue.gate:
            order = self.orders[node.output]
            addend, gate = self._read(epilogue.addend, order, node), self._read(epilogue.gate, order, node)
            epilogue = replace(epilogue, addend=addend, gate=gate)
        self._arranged.append(replace(node, inputs=inputs, epilogue=epilogue))

    def _read(self, value: Value | None, order: Order | None, reader: Node) -> Value | None:
        if value is None:
            return None
        stored = self.orders.setdefault(value, plain(value.shape))
        if not order or same_storage(value.shape, stored, order):
            return value
        if (value, order) not in self._copies:
            copy = self._copies[value, order] = value.like()
            self.orders[copy] = order
            self._arranged.append(Node(ops.Reorder(stored, order), (value,), (copy,), reader.layer))
        return self._copies[value, order]
