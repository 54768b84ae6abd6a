"""Writes a net into a target, layer by layer, with as many of its inputs' sizes left free as the layers allow."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from netrun.convert.free_axes import Axes, Axis
from netrun.convert.model import Affine, LayerStep, Model, require_convertible
from netrun.convert.site import LAYER_RULES, OP_RULES, LayerSite, Rule, Site, listed
from netrun.convert.targets.vocabulary import ShapeNeeded, Target, Term
from netrun.errors import DefinitionError, require
from netrun.layer_types import LayerType, Role
from netrun.layer_types.on_host.host import HostLayer
from netrun.net.definition.graph import GraphLayer
from netrun.plan import ops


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
            require(needed.axes.intersection(free), f"{model.path}: a layer needs the number of regions to be fixed")
            free = [axis for axis in free if axis not in needed.axes]


def _layer_rule(kind: type[LayerType]) -> Rule | None:
    """A subclass that only changes options has its parent's rule; the check finds any that does more."""
    return next((LAYER_RULES[each.__name__] for each in kind.__mro__ if each.__name__ in LAYER_RULES), None)


def objection(described: GraphLayer) -> str | None:
    """What can be said against exporting a layer without its weights."""
    layer = described.wired.layer
    fillers = described.spec.dummy_data_param.data_filler if layer.may_be_constant else ()
    drops = any(isinstance(node.op, ops.Dropout) for node in described.nodes)
    if drops or any(filler.type != "constant" for filler in fillers):
        return "it draws random numbers even in the TEST phase"
    if _layer_rule(type(layer)):
        return None
    known = *OP_RULES, ops.StoredMoments
    lacking = [type(n.op).__name__ for n in described.nodes if type(n.op) not in known and not n.op.changes_inputs]
    if lacking or isinstance(layer, HostLayer):
        return f"a {layer.type} layer has no equivalent" + (f", as its op {lacking[0]} has none" if lacking else "")
    return None


def _scale_after(model: Model, steps: Sequence[LayerStep], index: int) -> Affine | None:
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
        wired, target.layer = step.wired, step.layer.name
        site = Site(target, step, axes, [*free, *axes.found], _scale_after(model, axes.steps, index))
        bottoms = [blobs[name] for name in wired.bottoms]
        try:
            if step.layer.role is Role.INPUT:
                tops = [inputs[name] for name in wired.tops]
            elif rule := _layer_rule(type(step.layer)):
                tops = listed(rule(LayerSite(target, step), *bottoms))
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
        if model.layers[index].layer.gives_boxes:
            return [1, 1, "detections", 7]
        return [
            axes.name(axes.steps[index].tops[model.outputs[name][1]], i) if x.depends[i] else n
            for i, n in enumerate(x.shape)
        ]

    target.finish({name: (top, blobs[name], sizes(name, top[0])) for name, top in model.outputs.items()})
    return target
