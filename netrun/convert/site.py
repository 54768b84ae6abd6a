"""Exports one layer, op by op, and holds the tables of the rules that do it."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import numpy as np

from netrun.convert.free_axes import Axes, Axis
from netrun.convert.model import Affine, LayerStep, Weight
from netrun.convert.targets.vocabulary import ShapeNeeded, Size, Target, Term
from netrun.convert.traced_sizes import recomputed
from netrun.plan import ops
from netrun.plan.graph import Node, Op, Value, read_by

Rule = Callable[..., Term | Sequence[Term]]
Function = TypeVar("Function", bound=Rule)

OP_RULES: dict[type[Op], Rule] = {}  # each takes the Site, the node and its inputs
LAYER_RULES: dict[str, Rule] = {}  # each takes the LayerSite and the bottoms
_SIZED: set[type[Op]] = set()
_WEIGHTED: set[type[Op]] = set()


def exports(*kinds: type[Op], sized: bool = False, weights: bool = False) -> Callable[[Function], Function]:
    """Register the rule for these ops.

    An axis of the inputs is fixed if an op's attributes change with it, unless the rule is `sized`, and so sees to that
    itself. With `weights`, stored inputs after the first come as Weights, of which PyTorch's modules are made.
    """

    def register(rule: Function) -> Function:
        OP_RULES.update(dict.fromkeys(kinds, rule))
        _SIZED.update(kinds * sized)
        _WEIGHTED.update(kinds * weights)
        return rule

    return register


def exports_layer(*types: str) -> Callable[[Function], Function]:
    """Register the rule for layers that their ops do not describe, such as those that unroll a loop."""

    def register(rule: Function) -> Function:
        LAYER_RULES.update(dict.fromkeys(types, rule))
        return rule

    return register


class Site:
    """The place where one layer's ops are being written. It tells rules about sizes, and nothing about the layer."""

    def __init__(
        self, target: Target, step: LayerStep, axes: Axes, free: Collection[Axis], scale: Affine | None
    ) -> None:
        self.target = target
        self.scale = scale  # of the next layer, which a batch normalisation here is to take in
        self._step, self._axes, self._free = step, axes, frozenset(free)
        self._terms: dict[Value, Term] = {}
        self._nodes = _needed(step.nodes, step.tops)
        self._absorbed: set[Node] = set()

    def export(self, *bottoms: Term) -> list[Term]:
        """The tops."""
        self.fix(self._step, lambda step: [type(node.op) for node in step.nodes])
        self._terms = dict(zip(self._step.bottoms, bottoms, strict=True))
        for node in self._nodes:
            kind = type(node.op)
            if kind not in _SIZED:
                self.fix(node, lambda each: each.op)
            inputs = [
                value and (self.operand(value) if slot and kind in _WEIGHTED else self._term(value))
                for slot, value in enumerate(node.inputs)
            ]
            results = [self._term(node.inputs[0])] if node in self._absorbed else OP_RULES[kind](self, node, *inputs)
            for value, result in zip(node.outputs, listed(results), strict=False):
                readers = [reader for reader in self.readers(value) if reader not in self._absorbed]
                shared = len(readers) > 1 or any(isinstance(reader.op, ops.Copy | ops.Slice) for reader in readers)
                self._terms[value] = self.shaped(self.target.let("value", result) if shared else result, value)
        return [self._term(value) for value in self._step.tops]

    def is_stored(self, value: Value) -> bool:
        return value in self._step.stored

    def operand(self, value: Value) -> Term | Weight:
        """The value's Weight, if it is stored."""
        if weight := self._step.stored.get(value):
            self.fix(weight, lambda each: (each.values.shape, each.values.tobytes()))
        return weight or self._terms[value]

    def _term(self, value: Value) -> Term:
        return self._terms.get(value) or self.shaped(self.target.weight(self.operand(value)), value)

    def any_term(self) -> Term:
        """A term for a new array to take its type and device from."""
        return next(iter(self._terms.values()), None) or self.target.weight(Weight(np.zeros((), np.float32)), "zero")

    def readers(self, value: Value) -> list[Node]:
        """The layer's nodes that read the value, each as often as it does."""
        return [node for node in self._nodes for each in node.inputs if each is value]

    def absorb(self, node: Node, accepts: Callable[[Any], Any]) -> Any:
        """The only reader of the node's result, if it is accepted. The caller's rule must then do the work of both."""
        readers = self.readers(node.output)
        if len(readers) == 1 and readers[0].inputs[0] is node.output not in self._step.tops and accepts(readers[0]):
            self._absorbed.add(readers[0])
            return readers[0]
        return None

    def shaped(self, term: Term, value: Value) -> Term:
        """The term, knowing the value's sizes and which free axes they depend on."""
        depends = tuple(self._free & self._axes.depends(value, axis) for axis in range(len(value.shape)))
        return dataclasses.replace(term, shape=tuple(map(int, value.shape)), depends=depends)

    def varying(self, item: Any, read: Callable[[Any], Any]) -> frozenset[Axis]:
        """The free axes that change what `read` gives for a node, a value or a weight."""
        return self._free & self._axes.varying(item, read)

    def fix(self, item: Any, read: Callable[[Any], Any]) -> None:
        """Give up the freedom of those axes."""
        if axes := self.varying(item, read):
            raise ShapeNeeded(axes)

    def is_steady(self, item: Any, read: Callable[[Any], Any], axes: Collection[Axis]) -> bool:
        """Whether `read` gives one result, although it looks at sizes that follow these axes."""
        return self._axes.is_steady(item, read, axes)

    def size(self, item: Any, read: Callable[[Any], int]) -> Size:
        """A size that `read` finds in a node or a value: a constant, or else computed as the layer computed it.

        Where the layer's arithmetic could not be followed, the axes that the size depends on are fixed.
        """
        size, axes = read(item), self.varying(item, read)
        if not axes:
            return int(size)
        places = {id(n): (value, axis) for value in reversed(self._terms) for axis, n in enumerate(value.shape)}

        def holds_in(trial: dict[Any, Any]) -> bool:
            return bool(recomputed(size, places, lambda place: trial[place[0]].shape[place[1]]) == read(trial[item]))

        if lost := [axis for axis in axes if not holds_in(self._axes.counterparts[axis])]:
            raise ShapeNeeded(lost)
        result: Size = recomputed(size, places, lambda place: self._terms[place[0]].size(place[1]))
        return result

    def sizes(self, item: Any, read: Callable[[Any], Sequence[int]] = lambda value: value.shape) -> list[Size]:
        """As `size`, for several; by default a value's shape."""
        return [self.size(item, lambda each, i=i: read(each)[i]) for i in range(len(read(item)))]  # type: ignore[misc]


class LayerSite:
    """What the rule for a whole layer is given."""

    def __init__(self, target: Target, step: LayerStep) -> None:
        self.target, self.step, self.param, self.weights = target, step, step.layer.param, step.weights
        self.layer: Any = step.layer


def listed(results: Term | Sequence[Term]) -> list[Term]:
    return [results] if isinstance(results, Term) else list(results)


def _needed(nodes: Sequence[Node], tops: Sequence[Value]) -> list[Node]:
    wanted, needed = set(tops), list[Node]()
    for node in reversed(nodes):
        if wanted.intersection(node.outputs):
            needed.append(node)
            wanted |= read_by([node])
    return needed[::-1]
