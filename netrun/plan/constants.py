"""Moves what depends on fixed parameters alone out of the forward pass, and folds BatchNorm and Scale into weights."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from netrun.plan import fusion, ops
from netrun.plan.graph import Node, Order, Value
from netrun.plan.ops.folding import FoldedBias, FoldedWeights


class Constants:
    """`nodes` compute `values` from the `fixed` parameters. Nothing in `visible` is one: Python may write to that."""

    def __init__(self, fixed: Mapping[Value, Order], visible: Collection[Value], tuned: Callable[[Node], bool]) -> None:
        self.values, self.orders = set(fixed), dict(fixed)
        self.nodes: list[Node] = []
        self._visible, self._tuned = visible, tuned

    def hoist(self, nodes: Sequence[Node]) -> list[Node]:
        """Take the nodes that can be, and return the rest."""
        rest = []
        for node in nodes:
            reads = [*node.reads()]
            pure = not node.op.changes_inputs and not any(value in self._visible for value in node.writes())
            if reads and self.values.issuperset(reads) and pure:
                self.nodes.append(node)
                self.values.update(node.writes())
            else:
                rest.append(node)
        return rest

    def fold(self, nodes: Sequence[Node], pinned: Collection[Value], cuts: Collection[int]) -> list[Node]:
        return fusion.fuse(self.hoist(nodes), self._folding, pinned, cuts)

    def pack(self, nodes: Sequence[Node], packed: Callable[[Node], Sequence[Node]]) -> list[Node]:
        """`packed` gives the nodes that stand for one whose second input, its weights, is constant."""
        return [new for node in nodes for new in (packed(node) if self._is_constant(node.inputs[1:2]) else [node])]

    def _is_constant(self, values: Sequence[Value | None]) -> bool:
        return any(values) and self.values.issuperset(filter(None, values))

    def _folding(self, node: Node) -> Iterator[tuple[Value, fusion.Merge]]:
        def merge(producer: Node) -> Node | None:
            op, groups = producer.op, 1
            if isinstance(op, ops.Convolution):
                axis = 0
            elif isinstance(op, ops.ConvolutionInputGradient):
                if not self._tuned(replace(producer, inputs=(*producer.inputs[:2], Value(node.output.shape[1:2])))):
                    return None
                axis, groups = 1, op.groups
            elif isinstance(op, ops.MatrixProduct) and producer.output.shape == (op.rows, op.columns):
                axis = 0 if op.transposed_b else 1
            else:
                return None
            x, weights, bias = (*producer.inputs, None)[:3]
            if weights not in self.orders or not self._is_constant([weights, bias]):
                return None
            mean, variance, scale, shift = node.inputs[1:]
            new_weights, new_bias, eps = weights, Value(node.output.shape[1:2]), vars(node.op)["eps"]
            made = [Node(FoldedBias(eps), (bias, mean, variance, scale, shift), (new_bias,), producer.layer)]
            if variance or scale:
                new_weights = weights.like()
                self.orders[new_weights] = self.orders[weights]
                made.append(
                    Node(FoldedWeights(eps, axis, groups), (weights, variance, scale), (new_weights,), producer.layer)
                )
            self.hoist(made)
            return replace(producer, inputs=(x, new_weights, new_bias))

        if isinstance(node.op, ops.ChannelAffine) and self._is_constant(node.inputs[1:]):
            yield node.inputs[0], merge
