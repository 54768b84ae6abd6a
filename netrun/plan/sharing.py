"""Finds the values that need no memory of their own, as they can lie within others."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from netrun.plan import ops
from netrun.plan.graph import Node, Value, read_counts
from netrun.plan.layout import Storage, channels_last, plain, same_storage


class Part(NamedTuple):
    whole: Value
    start: int  # channel


class Sharer(Protocol):
    """Where a backend can use a value that is some of the channels of a wider image."""

    part_unit: int  # the channels of each of a Concat's inputs must be a multiple of this

    def writes_parts(self, node: Node) -> bool:
        """Whether the node's output may be one."""

    def reads_parts(self, node: Node) -> bool:
        """Whether the operands of the node's epilogue may be."""


def parts(nodes: Sequence[Node], storage: Mapping[Value, Storage], backend: Sharer) -> dict[Value, Part]:
    """The images that their producers can write straight into a Concat's output, as nothing else needs them whole."""
    able = {node.output for node in nodes if node.outputs and backend.writes_parts(node)}
    readers = read_counts(replace(n, epilogue=()) if n.epilogue and backend.reads_parts(n) else n for n in nodes)
    found: dict[Value, Part] = {}
    for node in nodes:
        if node.op == ops.Concat(1) and not node.epilogue:
            start, stored = 0, storage[node.output]
            sides = [value.shape[1] for value in node.inputs]
            fits = stored.order == channels_last(node.output.shape) and not any(n % backend.part_unit for n in sides)
            for value in node.inputs if fits else ():
                if value in able and readers[value] == 1 and storage[value] == stored:
                    found[value] = Part(node.output, start)
                start += value.shape[1]
    return found


def views(nodes: Sequence[Node], storage: Mapping[Value, Storage], external: Collection[Value]) -> dict[Value, Value]:
    """The outputs of plain copies, each with the value whose memory it can be instead."""
    found: dict[Value, Value] = {}
    for node in nodes:
        whole = isinstance(node.op, ops.Concat | ops.Slice) and [v.shape for v in node.inputs] == [node.output.shape]
        if not (whole or isinstance(node.op, ops.Copy | ops.Transpose)) or node.epilogue:
            continue
        [x], y = node.inputs, node.output
        source, target = storage.get(x, Storage(plain(x.shape))), storage[y]
        if isinstance(node.op, ops.Transpose):
            same = same_storage(x.shape, source.order, tuple(node.op.order[axis] for axis in target.order))
        else:
            in_c_order = all(same_storage(v.shape, s.order, plain(v.shape)) for v, s in ((x, source), (y, target)))
            same = in_c_order or (x.shape, source) == (y.shape, target)
        if same and source.dtype == target.dtype and x not in external and y not in external:
            found[y] = found.get(x, x)
    return found
