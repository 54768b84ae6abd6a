"""Walks a net, and has each layer write itself into a target."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeVar

from netrun.convert.free_axes import Axes, Axis
from netrun.convert.model import Affine, Model, Step, require_convertible
from netrun.convert.targets.vocabulary import ShapeNeeded, Target, Term
from netrun.errors import DefinitionError
from netrun.layer_types import LayerType
from netrun.layer_types.on_host.host import HostLayer
from netrun.net.definition.outline import Outlined
from netrun.plan import ops
from netrun.plan.graph import Node, Op, Value, read_by

Rule = Callable[..., Term | Sequence[Term]]
Function = TypeVar("Function", bound=Rule)

# A layer is exported through the ops that it emits, unless its type has a rule. It needs one where those ops hold
# sizes that should stay free, or where the formats have a better spelling of the whole.
LAYER_RULES: dict[str, Rule] = {}  # each takes the Site and the bottoms
OP_RULES: dict[type[Op], Rule] = {}  # each takes the Site, the node and its inputs


def exports(*kinds: str | type[Op]) -> Callable[[Function], Function]:
    """Register the rule for these layer types, by name, or these ops."""

    def register(rule: Function) -> Function:
        for kind in kinds:
            table: dict[Any, Rule] = LAYER_RULES if isinstance(kind, str) else OP_RULES
            table[kind] = rule
        return rule

    return register


class Export(NamedTuple):
    target: Target
    free: list[Axis]


def export(model: Model, axes: Axes, new_target: Callable[[], Target], fixed: bool = False) -> Export:
    """With as many free axes as the layers allow, or with none."""
    free = [] if fixed else axes.free
    while True:
        try:
            return Export(_walk(model, axes, new_target(), free), free)
        except ShapeNeeded as needed:
            free = [axis for axis in free if axis not in needed.axes]


class Site:
    """A layer that is being exported."""

    def __init__(self, target: Target, step: Step, axes: Axes, free: Collection[Axis]) -> None:
        self.target, self.step, self.param, self.weights = target, step, step.layer.param, step.weights
        self.layer: Any = step.layer
        self.scale: Affine | None = None  # of the Scale layer that this BatchNorm takes in
        self._axes, self._free = axes, frozenset(free)

    def shaped(self, term: Term, value: Value) -> Term:
        depends = tuple(self._free.intersection(self._axes.sizes[value, axis]) for axis in range(len(value.shape)))
        return dataclasses.replace(term, shape=value.shape, depends=depends)

    def export(self, *bottoms: Term) -> list[Term]:
        return _listed((_layer_rule(type(self.step.layer)) or Site.through_ops)(self, *bottoms))

    def through_ops(self, *bottoms: Term) -> list[Term]:
        step = self.step
        if varying := self._free.intersection(self._axes.structure[step]):
            raise ShapeNeeded(varying)
        terms = dict(zip(step.bottoms, bottoms, strict=True))

        def term(value: Value) -> Term | None:
            if value in step.stored and value not in terms:
                terms[value] = self.shaped(self.target.weight(step.stored[value]), value)
            return terms.get(value)

        nodes = _needed(step.nodes, step.tops)
        for index, node in enumerate(nodes):
            # Batch normalisation takes its operands as Weights, to make a module of them.
            stored = step.stored if isinstance(node.op, ops.ChannelAffine) else {}
            inputs = [stored.get(value) or (value and term(value)) for value in node.inputs]
            for value, result in zip(node.outputs, _listed(OP_RULES[type(node.op)](self, node, *inputs)), strict=False):
                uses = sum(later.inputs.count(value) for later in nodes[index:])
                terms[value] = self.shaped(self.target.let("value", result) if uses > 1 else result, value)
        return [top for value in step.tops if (top := term(value))]


def _listed(results: Term | Sequence[Term]) -> list[Term]:
    return [results] if isinstance(results, Term) else list(results)


def _layer_rule(kind: type[LayerType]) -> Rule | None:
    """A subclass that only changes options has its parent's rule; the check finds any that does more."""
    return next((LAYER_RULES[each.__name__] for each in kind.__mro__ if each.__name__ in LAYER_RULES), None)


def objection(outlined: Outlined) -> str | None:
    """What can be said against exporting a layer without its weights."""
    layer = outlined.wired.layer
    fillers = outlined.spec.dummy_data_param.data_filler if layer.type == "DummyData" else ()
    drops = any(isinstance(node.op, ops.Dropout) for node in outlined.nodes)
    if drops or any(filler.type != "constant" for filler in fillers):
        return "it draws random numbers even in the TEST phase"
    plain = all(type(node.op) in (*OP_RULES, ops.StoredMoments) or node.op.changes_inputs for node in outlined.nodes)
    if _layer_rule(type(layer)) or (plain and not isinstance(layer, HostLayer)):
        return None
    return f"a {layer.type} layer has no equivalent"


def _needed(nodes: Sequence[Node], tops: Sequence[Value]) -> list[Node]:
    wanted, needed = set(tops), list[Node]()
    for node in reversed(nodes):
        if wanted.intersection(node.outputs):
            needed.insert(0, node)
            wanted |= read_by([node])
    return needed


def _scale_after(model: Model, steps: Sequence[Step], index: int) -> Affine | None:
    """Other frameworks' batch normalisation includes the Scale layer that follows it in Caffe."""
    own = steps[index].affine()
    if own and own.mean and not (own.scale or own.bias) and model.sole_reader(index) == index + 1:
        after = steps[index + 1].affine()
        return after if after and not after.mean else None
    return None


def _walk(model: Model, axes: Axes, target: Target, free: Sequence[Axis]) -> Target:
    inputs = target.begin(model.name, axes.declared(free), model.outputs)
    blobs: dict[str, Term] = {}
    problems, merged = [], False
    for index, step in enumerate(axes.steps):
        wired, site, target.layer = step.wired, Site(target, step, axes, free), step.layer.name
        bottoms, site.scale = [blobs[name] for name in wired.bottoms], _scale_after(model, axes.steps, index)
        try:
            if step.layer.type == "Input":
                tops = [inputs[name] for name in wired.tops]
            else:
                tops = bottoms if merged else site.export(*bottoms)
        except DefinitionError as error:
            problems.append(f"{wired.place}: {error}")
            tops = [Term(target, "")] * len(wired.tops)
        merged = site.scale is not None
        if not merged:
            tops = target.assign({(index, slot): pair for slot, pair in enumerate(zip(wired.tops, tops, strict=False))})
        blobs.update(zip(wired.tops, map(site.shaped, tops, step.tops), strict=False))
    require_convertible(problems)

    def sizes(name: str, index: int) -> list[int | str | None]:
        x = blobs[name]
        if model.layers[index].layer.type == "DetectionOutput":
            return [1, 1, "detections", 7]
        return [
            axes.name(axes.steps[index].tops[model.outputs[name][1]], i) if x.depends[i] else n
            for i, n in enumerate(x.shape)
        ]

    target.finish({name: (top, blobs[name], sizes(name, top[0])) for name, top in model.outputs.items()})
    return target
