"""Layers that rearrange, select or repeat values."""

import itertools
from typing import Any

from netrun.convert.export import Site, exports
from netrun.convert.targets.vocabulary import Size, Term
from netrun.plan import ops
from netrun.plan.graph import Node


@exports(ops.Copy, ops.StopGradient)
def _copy(site: Site, node: Node, x: Term) -> Term:
    y = site.shaped(x, node.output)
    if (y.shape, y.depends) == (x.shape, x.depends):
        return x
    # Sizes that stay in their places are x's. Of the others, one can be left to follow from the rest.
    same = len(
        list(
            itertools.takewhile(
                lambda i: y.depends[i] == x.depends[i] and y.shape[i] == x.shape[i], range(min(x.rank, y.rank))
            )
        )
    )
    open_ = next((axis for axis in range(same, y.rank) if y.depends[axis]), None)
    if open_ is None:
        return site.target.reshape(x, [*x.sizes(0, same), *y.shape[same:]])
    return site.target.reshape(x, [*x.sizes(0, same), *y.shape[same:open_], -1, *y.fix(open_ + 1)])


@exports(ops.Concat)
def _concat(site: Site, node: Any, *parts: Term) -> Term:
    return site.target.concat(parts, node.op.axis)


@exports("Flatten")
def _flatten(site: Site, x: Term) -> Term:
    return site.target.flatten(x, site.param.axis % x.rank, site.param.end_axis % x.rank)


@exports("Reshape")
def _reshape(site: Site, x: Term) -> Term:
    p = site.param
    start = p.axis % (x.rank + 1)
    asked = [size or x.size(axis) for axis, size in enumerate(p.shape.dim, start)]
    return site.target.reshape(
        x, [*x.sizes(0, start), *asked, *x.sizes(x.rank if p.num_axes == -1 else start + p.num_axes)]
    )


@exports("Slice")
def _slice(site: Site, x: Term) -> list[Term]:
    axis, count = site.step.op(ops.Slice).axis, len(site.step.tops)
    points: list[Size] = list(site.param.slice_point) or [x.size(axis) // count * i for i in range(1, count)]
    return [site.target.slice(x, {axis: span}) for span in zip([0, *points], [*points, None], strict=True)]


@exports("Crop")
def _crop(site: Site, x: Term, model: Term) -> Term:
    cuts = [node.op for node in site.step.nodes if isinstance(node.op, ops.Slice)]
    return site.target.slice(x, {cut.axis: (cut.start, model.size(cut.axis) + cut.start) for cut in cuts})


@exports("Tile")
def _tile(site: Site, x: Term) -> Term:
    return site.target.tile(x, [site.param.tiles if axis == site.param.axis % x.rank else 1 for axis in range(x.rank)])


@exports("BatchReindex")
def _batch_reindex(site: Site, x: Term, indices: Term) -> Term:
    return site.target.gather(x, indices)


@exports("ArgMax")
def _arg_max(site: Site, x: Term) -> Term:
    g, p = site.target, site.param
    if p.HasField("axis"):
        return g.largest(x, p.axis % x.rank, p.top_k)[p.out_max_val]
    places, values = g.largest(g.reshape(x, [x.size(0), 1, -1]), 2, p.top_k)
    return g.unsqueeze(g.concat([places, values], 1) if p.out_max_val else places, max(x.rank - 3, 0))


@exports(ops.Transpose)
def _transpose(site: Site, node: Any, x: Term) -> Term:
    return site.target.call("Transpose", x, perm=node.op.order)


@exports("ShuffleChannel")
def _shuffle_channel(site: Site, x: Term) -> Term:
    g, groups = site.target, site.param.group
    runs = g.reshape(x, [x.size(0), groups, x.size(1) // groups, -1])
    return g.reshape(g.call("Transpose", runs, perm=(0, 2, 1, 3)), x.sizes())
