"""Says what the planner is to make of a net's graph: the loss, the gradients, and the values that must be kept."""

import bisect
import itertools
from collections.abc import Collection, Iterator

from netrun.net.definition.gradient_flow import Flow
from netrun.net.definition.graph import NetGraph
from netrun.plan import epilogues, ops
from netrun.plan.graph import Node, Value
from netrun.plan.layout import plain
from netrun.plan.planner import Request


def plan_request(
    graph: NetGraph, kept: Collection[str], cuts: frozenset[int], flow: Flow | None, repeatable: bool
) -> Request:
    """What to plan, so that the `kept` blobs hold Caffe's values after every pass. No flow means no backward pass."""
    visible = [value for _, value in graph.inputs.values()] + [loss.value for loss in graph.losses]
    visible += graph.parameters.loss, *graph.states
    visible += (value for values in graph.feeds.values() for value in values)
    visible += (node.outputs[1] for node in graph.nodes if isinstance(node.op, ops.Labelled))
    at_cuts = _held_at(graph, kept, sorted(cuts)) if cuts else []
    visible += [graph.versions[name][-1].value for name in kept] + at_cuts
    external = {value: p.order for p in graph.used for value in (p.value, p.gradient_value)}
    external |= {value: plain(value.shape) for value in (graph.parameters.loss, *graph.states)}
    fixed = [p.value for p in graph.used if not p.values.volatile]
    request = Request([*graph.nodes, *_loss_nodes(graph)], external, visible, fixed, repeatable=repeatable, cuts=cuts)
    if flow:
        _add_backward(graph, request, kept, at_cuts, flow)
    return request


def _loss_nodes(graph: NetGraph) -> Iterator[Node]:
    """The nodes that add up the weighted tops. Where there are several stages, each adds its own to the total."""
    total, layer = None, graph.span.stop - 1
    for number, (value, weight) in enumerate(graph.losses, 1):
        part, last = Value(()) if value.shape else value, number == len(graph.losses)
        if value.shape:
            yield Node(ops.ProductSum((value.size, 1, 1)), (value, None), (part,), layer)
        terms, weights = ((part, total), (weight, 1.0)) if total else ((part,), (weight,))
        total = graph.parameters.loss if last else Value(())
        epilogue = (epilogues.adding(total),) if last and graph.wiring.staged else ()
        yield Node(ops.Sum(weights), terms, (total,), layer, epilogue)


def _held_at(graph: NetGraph, blobs: Collection[str], cuts: list[int]) -> list[Value]:
    """The values that the blobs hold at any of the cuts, which are sorted."""
    return [
        value
        for name in blobs
        for (made, value), (replaced, _) in itertools.pairwise([*graph.versions[name], (graph.span.stop, None)])
        if value and bisect.bisect(cuts, made) < bisect.bisect(cuts, replaced)
    ]


def _add_backward(graph: NetGraph, request: Request, kept: Collection[str], at_cuts: list[Value], flow: Flow) -> None:
    forced = graph.wiring.force_backward
    request.parameters = {p.value: p.gradient_value for p in graph.used if p.lr_mult or (forced and p.learned)}
    request.wanted = set(graph.propagated)
    layers = graph.wiring.layers
    down = {
        name for index in graph.span for name, flag in zip(layers[index].bottoms, flow.down[index], strict=True) if flag
    }
    for name, [(layer, value), *_] in graph.versions.items():
        if name in down if layer < graph.span.start else forced and not layers[layer].bottoms:
            request.wanted.add(value)
    # An output's gradient comes from its diff, which starts as its loss weight. But a backward pass
    # overwrites the diff of a blob that was computed in place, so there the weight is a constant.
    request.weights = {loss.value: loss.weight for loss in graph.losses}
    for name, versions in graph.versions.items():
        value, alone = versions[-1].value, graph.wiring.made_once(name)
        if graph.wiring.is_output(name, versions[-1].layer) and (alone if value in request.weights else forced):
            request.seeds[value] = value.like()
            request.weights.pop(value, None)
        elif name in flow.reached(graph.span.stop):
            request.seeds[value] = value.like()
    if not (request.seeds or request.weights):
        request.parameters = {}
        return
    request.visible_gradients = [graph.alike(name, graph.span.stop) for name in kept]
    request.visible_gradients += ([value] for value in at_cuts)
