"""Passes that remove nodes: those that a neighbour can do on the way, and those that nothing needs."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from netrun.plan import ops
from netrun.plan.graph import Node, Value, read_counts, written_by
from netrun.plan.ops.normalization import RectifiedNorm

Merge = Callable[[Node], Node | None]  # given the producer of a node's input: a node that does the work of both, if any
Rule = Callable[[Node], Iterator[tuple[Value, Merge]]]  # given a node: the inputs that it may be merged through


def prune(nodes: Sequence[Node], needed: Collection[Value]) -> list[Node]:
    """Drop the nodes and the further outputs that nothing in `needed` depends on."""
    live, kept = set(needed), []
    for node in reversed(nodes):
        if node.op.changes_inputs or not live.isdisjoint(node.writes()):
            further = (value if value in live else None for value in node.outputs[1:])
            kept.append(replace(node, outputs=(*node.outputs[:1], *further)))
            live.update(node.reads())
    return kept[::-1]


def fuse(nodes: Sequence[Node], rule: Rule, pinned: Collection[Value], cuts: Collection[int]) -> list[Node]:
    """Merge nodes into the producers of their inputs, where the value between is theirs alone.

    A value in `pinned` has readers elsewhere. No node crosses a cut, which lies just before the layer that it names.
    """
    readers = read_counts(nodes)
    fused: list[Node] = []
    made_at: dict[Value, int] = {}
    for node in nodes:
        for link, merge in rule(node):
            at = made_at.get(link)
            if at is None or readers[link] > 1 or link in pinned or fused[at].output is not link:
                continue
            first, last = sorted((fused[at].layer, node.layer))
            ready = all(made_at.get(value, -1) < at for value in node.reads() if value is not link)
            crosses = cuts and any(layer in cuts for layer in range(first + 1, last + 1))
            if ready and not crosses and (merged := merge(fused[at])):
                fused[at] = replace(merged, outputs=(node.output, *merged.outputs[1:]))
                made_at[node.output] = at
                break
        else:
            made_at.update(dict.fromkeys(node.writes(), len(fused)))
            fused.append(node)
    return fused


def pool_before_relu(nodes: Sequence[Node], pinned: Collection[Value]) -> list[Node]:
    """The nodes, with each ReLU moved behind its max pooling. The backward pass then keeps only the smaller image."""
    live = prune(nodes, pinned)
    readers, needed = read_counts(live), written_by(live)
    relus = {node.output: node for node in nodes if node.op == ops.ReLU(0.0) and node.output not in pinned}
    swapped: dict[Node, list[Node]] = {}
    for node in nodes:
        relu = relus.get(node.inputs[0]) if type(node.op) is ops.MaxPool and node.output in needed else None
        if relu and readers[relu.output] == 1 and not any(v in pinned or readers[v] for v in node.outputs[1:]):
            pooled = node.output.like()
            pool = replace(node, inputs=relu.inputs, outputs=(pooled, *node.outputs[1:]))
            swapped |= {relu: [], node: [pool, Node(relu.op, (pooled,), (node.output,), node.layer)]}
    return [new for node in nodes for new in swapped.get(node, [node])]


def scale_after_norm(node: Node) -> Iterator[tuple[Value, Merge]]:
    """BatchNorm and Scale become one op. This runs before differentiation, so their gradients are one too."""

    def merge(norm: Node) -> Node | None:
        if isinstance(norm.op, ops.ChannelAffine) and not any(norm.inputs[3:]):
            return replace(norm, inputs=(*norm.inputs[:3], *node.inputs[3:]))
        return None

    if isinstance(node.op, ops.ChannelAffine) and not any(node.inputs[1:3]):
        yield node.inputs[0], merge


def relu_after_norm(node: Node) -> Iterator[tuple[Value, Merge]]:
    """A normalisation by the batch's moments and its ReLU become one op, whose gradient needs only the input."""

    def merge(norm: Node) -> Node | None:
        if isinstance(norm.op, ops.ChannelAffine) and norm.op.own_moments and len(norm.output.shape) >= 2:
            return replace(norm, op=RectifiedNorm(norm.op.eps))
        return None

    if node.op == ops.ReLU(0.0):
        yield node.inputs[0], merge
