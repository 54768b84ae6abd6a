"""Finds the values that need no memory of their own, as they can lie within others."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from netrun.plan import ops
from netrun.plan.graph import Node, Value, read_counts
from netrun.plan.layout import Storage, channels_last, plain, same_storage


class Part(NamedTuple):
    whole: Value
    start: int  # channel


def parts(
    nodes: Sequence[Node], storage: Mapping[Value, Storage], writes_parts: Callable[[Node], bool]
) -> dict[Value, Part]:
    """The images that only a Concat reads, and that their producers can write straight into its output."""
    able = {node.output for node in nodes if node.outputs and writes_parts(node)}
    readers = read_counts(nodes)
    found: dict[Value, Part] = {}
    for node in nodes:
        if node.op == ops.Concat(1) and not node.epilogue:
            start, stored = 0, Storage(channels_last(node.output.shape))
            for value in node.inputs:
                if value in able and readers[value] == 1 and storage[value] == storage[node.output] == stored:
                    found[value] = Part(node.output, start)
                start += value.shape[1]
    return found


def views(nodes: Sequence[Node], storage: Mapping[Value, Storage], external: Collection[Value]) -> dict[Value, Value]:
    """The outputs of plain copies, each with the value whose memory it can be instead."""
    found: dict[Value, Value] = {}
    for node in nodes:
        if not isinstance(node.op, ops.Copy | ops.Transpose) or node.epilogue:
            continue
        [x], y = node.inputs, node.output
        source, target = storage.get(x, Storage(plain(x.shape))), storage[y]
        if isinstance(node.op, ops.Transpose):
            same = same_storage(x.shape, source.order, tuple(node.op.order[axis] for axis in target.order))
        else:
            in_c_order = all(same_storage(v.shape, s.order, plain(v.shape)) for v, s in ((x, source), (y, target)))
            same = in_c_order or (x.shape, source) == (y.shape, target)
        if same and source.narrow == target.narrow and x not in external and y not in external:
            found[y] = found.get(x, x)
    return found
