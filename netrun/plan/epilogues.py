"""Turns sums, rectifiers and ReLU gradients into epilogues: steps that a node takes as it stores its result."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from netrun.plan import ops
from netrun.plan.fusion import Merge, Rule
from netrun.plan.graph import Node, Step, Value
from netrun.plan.ops.rectifier import PReLU

ADD, RELU, GATE = ops.Sum((1.0, 1.0)), ops.ReLU(0.0), ops.ReLUGradient(0.0)


def adding(value: Value) -> Step:
    """The step that adds a value to the result. Given the node's own output, it accumulates."""
    return Step(ADD, (value,))


def followed_by(node: Node, step: Step) -> Node:
    return replace(node, epilogue=(*node.epilogue, step))


def accumulating(nodes: Sequence[Node], totals: Collection[Value]) -> list[Node]:
    """The same nodes, adding to `totals` where they would overwrite them."""
    return [
        followed_by(node, adding(node.output)) if node.output in totals and node.output not in node.reads() else node
        for node in nodes
    ]


def rule(absorbs: Callable[[Node], bool], totals: Collection[Value] = ()) -> Rule:
    """The fusion rule. A backend `absorbs` a node whose whole epilogue it runs. `totals` may accumulate later."""

    def merges(node: Node) -> Iterator[tuple[Value, Merge]]:
        def as_step(*operands: Value) -> Merge:
            def merge(producer: Node) -> Node | None:
                merged = followed_by(producer, Step(node.op, operands))
                longest = followed_by(merged, adding(node.output)) if node.output in totals else merged
                return merged if absorbs(longest) else None

            return merge

        if (node.op in (ADD, GATE) or isinstance(node.op, ops.ReLU | ops.Clip | PReLU)) and not node.epilogue:
            if node.op == ADD:
                yield node.inputs[1], as_step(node.inputs[0])
            yield node.inputs[0], as_step(*node.inputs[1:])

    return merges
