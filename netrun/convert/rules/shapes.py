"""Export rules for the ops that rearrange, select or repeat values."""

from typing import Any

from netrun.convert.site import Site, exports
from netrun.convert.targets.vocabulary import Size, Term
from netrun.plan import ops
from netrun.plan.graph import Node, Value


def _identities(site: Site, value: Value) -> list[Any]:
    """For each axis, something that equals another axis's if the two have one size whatever the inputs' sizes."""
    depends = site.shaped(Term(site.target, ""), value).depends
    return [(id(size), axes) if axes else size for size, axes in zip(value.shape, depends, strict=True)]


@exports(ops.Copy, ops.StopGradient)
def _copy(site: Site, node: Node, x: Term) -> Term:
    before, after = _identities(site, node.inputs[0]), _identities(site, node.output)
    if before == after:
        return x
    for first in sorted(range(len(after)), key=lambda axis: axis == 0):  # the batch stays apart if it can
        last = first + len(before) - len(after)
        if last > first and (before[:first], before[last + 1 :]) == (after[:first], after[first + 1 :]):
            return site.target.flatten(x, first, last)
    new = [axis for axis, size in enumerate(after) if size not in before and not isinstance(size, int)]

    def size(axis: int) -> Size:
        if after[axis] in before:
            return x.size(before.index(after[axis]))
        return -1 if [axis] == new[-1:] else site.size(node.output, lambda value: value.shape[axis])

    return site.target.reshape(x, [size(axis) for axis in range(len(after))])


@exports(ops.Concat)
def _concat(site: Site, node: Any, *parts: Term) -> Term:
    return site.target.concat(parts, node.op.axis)


def _margin(node: Any) -> Any:
    """How much a Slice cuts from the far end."""
    return node.inputs[0].shape[node.op.axis] - node.op.stop


@exports(ops.Slice, sized=True)
def _slice(site: Site, node: Any, x: Term) -> Term:
    """A run of cuts along different axes is written as one."""
    spans: dict[int, tuple[Size, Size | None]] = {}
    while node:
        op, side = node.op, node.inputs[0].shape[node.op.axis]
        start, stop = site.size(node, lambda each: each.op.start), None
        to_end = op.stop is side if x.depends[op.axis] else op.stop == side
        if not to_end or site.varying(node, _margin):
            steady = _margin(node) and x.depends[op.axis] and site.is_steady(node, _margin, x.depends[op.axis])
            stop = -int(_margin(node)) if steady else site.size(node, lambda each: each.op.stop)
        spans[op.axis] = start, stop
        node = site.absorb(node, lambda after: isinstance(after.op, ops.Slice) and after.op.axis not in spans)
    return site.target.slice(x, spans)


@exports(ops.Repeat, sized=True)
def _repeat(site: Site, node: Any, x: Term) -> Term:
    count = site.size(node, lambda each: each.op.count)
    return site.target.tile(x, [count if axis == node.op.axis else 1 for axis in range(x.rank)])


@exports(ops.Tile, sized=True)
def _tile(site: Site, node: Any, x: Term) -> Term:
    g, (outer, count, inner) = site.target, site.sizes(node, lambda each: each.op.sizes)
    return g.reshape(g.tile(g.reshape(x, [outer, inner]), [1, count]), site.sizes(node.output))


@exports(ops.Fill, sized=True)
def _fill(site: Site, node: Any) -> Term:
    site.fix(node, lambda each: each.op.value)
    return site.target.zeros(site.sizes(node.output), site.any_term()) + node.op.value


@exports(ops.TopK)
def _top_k(site: Site, node: Any, x: Term) -> tuple[Term, Term]:
    return site.target.largest(x, node.op.axis, node.op.k)


@exports(ops.Transpose)
def _transpose(site: Site, node: Any, x: Term) -> Term:
    return site.target.call("Transpose", x, perm=node.op.order)


@exports(ops.InterleaveChannels)
def _interleave_channels(site: Site, node: Any, x: Term) -> Term:
    g, groups = site.target, node.op.groups
    runs = g.reshape(x, [x.size(0), groups, x.size(1) // groups, -1])
    return g.reshape(g.call("Transpose", runs, perm=(0, 2, 1, 3)), x.sizes())
