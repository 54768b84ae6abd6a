"""Reorders nodes so that those that can share a launch on a GPU come one after another."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from netrun.plan import ops
from netrun.plan.graph import Node, Value, written_by

WAITING_VALUES = 1 << 21  # gradients' copies wait for each other until there are this many; ranks sum them meanwhile


def conversions(forward: Sequence[Node], parameters: Collection[Value]) -> list[Node]:
    """The pass's copies of parameters in another order or type that could all come first."""
    changed = written_by(forward).union(*(node.inputs for node in forward if node.op.changes_inputs))
    copies = (node for node in forward if isinstance(node.op, ops.Reorder))
    return [node for node in copies if all(value in parameters and value not in changed for value in node.reads())]


def sums_after_producers(backward: Sequence[Node]) -> list[Node]:
    """The pass, with each sum over a gradient's channels straight after the last node that it depends on."""
    latest: dict[Value, int] = {}  # the place of each value's last writer
    followers: dict[int, list[Node]] = defaultdict(list)
    for index, node in enumerate(backward):
        place = index
        if isinstance(node.op, ops.ChannelSums):
            place = max((latest[value] for value in node.reads() if value in latest), default=index)
        followers[place].append(node)
        latest.update(dict.fromkeys(node.writes(), place))
    return [node for place in sorted(followers) for node in followers[place]]


def gradient_copies_together(backward: Sequence[Node], totals: Collection[Value]) -> list[Node]:
    """The pass, with its copies into the parameters' gradients, the `totals`, put off until several can go at once."""
    result: list[Node] = []
    waiting: dict[Value, Node] = {}
    size = 0
    for node in backward:
        if size >= WAITING_VALUES or any(value in waiting for value in (*node.reads(), *node.writes())):
            result += waiting.values()
            waiting, size = {}, 0
        if isinstance(node.op, ops.Copy | ops.Reorder) and node.output in totals:
            waiting[node.output] = node
            size += node.output.size
        else:
            result.append(node)
    return [*result, *waiting.values()]
