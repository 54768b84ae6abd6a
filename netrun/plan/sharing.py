"""Finds the values that need no memory of their own, as they can lie within others."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from netrun.plan import ops
from netrun.plan.epilogues import GATE
from netrun.plan.graph import Node, Value, read_counts, written_by
from netrun.plan.layout import Storage, channels_last, plain, same_storage


class Part(NamedTuple):
    whole: Value
    start: int  # channel


class Sharer(Protocol):
    """Where a backend can use a value that is some of the channels of a wider image."""

    part_unit: int  # the channels in a part, before it and in its whole must be multiples of this

    def takes_as_parts(self, node: Node) -> Collection[Value]:
        """Those of the node's values that may be parts."""


def parts(
    nodes: Sequence[Node],
    storage: Mapping[Value, Storage],
    backend: Sharer,
    separate: Collection[Value],
    views: Mapping[Value, Value],
) -> dict[Value, Part]:
    """The images that can lie within the one that a Concat joins them into, or that a Slice cuts them from.

    No whole is a part itself. The `separate` values are neither, and neither side of one of the `views` is a part.
    The Concat or Slice stays, and copies only what is not in its place.
    """
    free, found, refusals = written_by(nodes).difference(separate), dict[Value, Part](), None
    wholes = free | {view for view, value in views.items() if value in free and view not in separate}
    wholes.difference_update(value for view, value in views.items() if view in separate)
    free.difference_update(views.values())
    for node in nodes:
        for value, (whole, start) in _channels_copied(node):
            if value in found or value not in free or whole not in wholes:
                continue
            refusals = refusals or Counter(each for other in nodes for each in _refused(other, backend))
            own = node.inputs.count(value) == 1 and value in _refused(node, backend)  # a Concat need not read it
            alike = storage[value] == storage[whole] and storage[value].order == channels_last(whole.shape)
            fits = not any(n % backend.part_unit for n in (start, value.shape[1], whole.shape[1]))
            if refusals[value] == own and alike and fits:
                found[value] = Part(whole, start)

    def outermost(part: Part) -> Part:
        while outer := found.get(part.whole):
            part = Part(outer.whole, outer.start + part.start)
        return part

    return {value: outermost(part) for value, part in found.items()}


def _channels_copied(node: Node) -> Iterator[tuple[Value, Part]]:
    if node.op == ops.Concat(1) and not node.epilogue:
        start = 0
        for value in node.inputs:
            yield value, Part(node.output, start)
            start += value.shape[1]
    elif isinstance(node.op, ops.Slice) and node.op.axis == 1 and not node.epilogue:
        yield node.output, Part(node.inputs[0], node.op.start)


def _refused(node: Node, backend: Sharer) -> set[Value]:
    return {*node.reads(), *node.writes()}.difference(backend.takes_as_parts(node))


def gate_wholes(
    forward: Sequence[Node], backward: Sequence[Node], backend: Sharer, separate: Collection[Value]
) -> list[Node]:
    """Where every input of a Concat is a ReLU's, their gradients become one, and its Slices need copy nothing.

    That is not done where it touches a `separate` value.
    """
    readers, makers = read_counts(backward), {node.output: node for node in backward if node.outputs}
    gates = {node.inputs[1]: node for node in backward if node.op == GATE}
    replaced: dict[Node, list[Node]] = {}
    for concat in (node for node in forward if node.op == ops.Concat(1) and gates.keys() >= {*node.inputs}):
        own, gated = [gates[value] for value in concat.inputs], concat.output.like()
        cuts = [cut for gate in own if (cut := makers.get(gate.inputs[0])) and readers[cut.output] == 1]
        if len(cuts) < len(own) or cuts[0].output not in backend.takes_as_parts(cuts[0]):
            continue
        dy, touched = cuts[0].inputs[0], (*concat.inputs, concat.output, *(cut.output for cut in cuts))
        places = [[Part(dy, part.start)] for _, part in _channels_copied(concat)]
        matching = dy.shape == gated.shape and places == [[part for _, part in _channels_copied(cut)] for cut in cuts]
        if matching and not any(value in separate for value in touched):
            for cut, gate in zip(cuts, own, strict=True):
                replaced |= {gate: [], cut: [replace(cut, inputs=(gated,), outputs=gate.outputs)]}
            first = next(node for node in backward if node in cuts)
            replaced[first].insert(0, Node(GATE, (dy, concat.output), (gated,), first.layer))
    return [new for node in backward for new in replaced.get(node, [node])]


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
