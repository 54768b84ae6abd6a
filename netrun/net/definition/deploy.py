"""Derives the net that predicts from the one that trains: inputs in place of data layers, and no losses."""

import copy
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial

from netrun.data.image_transform import ImageTransform
from netrun.errors import located, require
from netrun.formats import schema
from netrun.formats.definitions.prototxt import NetDefinition
from netrun.formats.schema import Message
from netrun.layer_types import Context, Role, describe_layer, role_of, type_of
from netrun.layer_types.data.images import ImageSource
from netrun.layer_types.losses import judge_of
from netrun.net.definition.input_shapes import (
    InputShapes,
    batched,
    brings_data,
    by_name,
    data_layers,
    input_layer,
    known_shapes,
    unknown_shape,
)
from netrun.net.definition.wiring import NetChoice
from netrun.plan.graph import Shape


@dataclass(frozen=True)
class Deployment:
    """A net that is ready to be given inputs, and how those are to be prepared."""

    definition: NetDefinition  # has no rules, and states the shape of every input
    inputs: dict[str, Shape]
    preprocessing: dict[str, ImageTransform]  # by input, for those that an image layer made
    derived: bool  # whether it lacks data layers or losses that the given net has


def deploy_net(
    definition: NetDefinition, input_shapes: InputShapes | None = None, level: int = 0, stages: Sequence[str] = ()
) -> Deployment:
    """The TEST phase, ready to be given inputs. A net that is so already keeps all its layers.

    A data layer becomes an input for one sample. A loss becomes its head, named "prob", as SoftmaxWithLoss
    becomes a Softmax, and a detector's loss becomes a DetectionOutput. What only labels, scores or auxiliary losses
    need is left out.
    """
    layers = {index: copy.deepcopy(definition.message.layer[index]) for index in _test_phase(definition, level, stages)}
    layers |= enumerate(missing_detectors(definition, layers.values()), len(definition.message.layer))
    specs = list(layers.values())
    sources = data_layers(specs)
    require(sources, f"{definition.path}: the net has no input")
    with located(str(definition.path)):
        given = by_name(input_shapes, specs)
    derived = any(role_of(spec) is not Role.INPUT for spec in sources) or any(role_of(spec).judges for spec in specs)
    derived |= max(layers) >= len(definition.message.layer)
    if derived:
        layers = _predicting(layers, sources)
        require(
            any(spec.bottom for spec in layers.values()), f"{definition.path}: the net computes nothing but its losses"
        )
    read = {name for spec in layers.values() for name in spec.bottom}

    net, lines, inputs, preprocessing = schema.NetParameter(name=definition.message.name or None), {}, {}, {}
    for index, spec in layers.items():
        for name in "include", "exclude", *(("loss_weight", "propagate_down") if derived else ()):
            spec.ClearField(name)
        if any(spec is source for source in sources):
            if part := batched(spec):
                part.batch_size = 1
            layer = describe_layer(spec, Context(definition.path))
            with located(definition.place(index)):
                known, wanted = known_shapes(layer, given), [top for top in spec.top if top in read or not derived]
                for top in wanted:
                    require(top in known, unknown_shape(top))
            shapes = {top: known[top] for top in wanted}
            if isinstance(layer, ImageSource) and spec.top[0] in shapes:
                preprocessing[spec.top[0]] = layer.whole_transform()
            inputs.update(shapes)
            spec = input_layer(spec.name, shapes)
        if index in definition.lines:
            lines[len(net.layer)] = definition.lines[index]
        net.layer.append(spec)
    return Deployment(NetDefinition(net, definition.path, lines), inputs, preprocessing, derived)


def _test_phase(definition: NetDefinition, level: int, stages: Sequence[str]) -> list[int]:
    """The indices of the TEST phase's layers, with a data layer or losses from elsewhere if it has none."""
    chosen, specs = NetChoice(definition, schema.TEST, level, stages).indices(), definition.message.layer
    if not data_layers([specs[index] for index in chosen]):
        others = [index for index, spec in enumerate(specs) if brings_data(spec)]
        tested = [index for index in others if any(rule.phase == schema.TEST for rule in specs[index].include)]
        chosen += tested[-1:] or others[:1]
    if all(role_of(specs[index]) is not Role.LOSS for index in chosen):
        scored = {name for index in chosen if role_of(specs[index]).judges for name in specs[index].bottom}
        chosen += (i for i, spec in enumerate(specs) if judge_of(spec).head() and scored.issuperset(spec.bottom))
    return sorted(chosen)


def missing_detectors(definition: NetDefinition, specs: Collection[Message]) -> list[Message]:
    """The layers that make boxes of what a detector's losses judge, in whichever phase, unless some do already."""
    if any(type_of(spec).gives_boxes for spec in specs):
        return []
    made = {name for spec in specs for name in spec.top}
    taken = made | {spec.name for spec in specs}
    losses = {tuple(spec.bottom[:-1]): spec for spec in definition.message.layer if role_of(spec) is Role.LOSS}
    judges = (judge_of(spec) for predictions, spec in losses.items() if made.issuperset(predictions))
    return [new for judge in judges if not judge.problem for new in judge.detector(partial(_new_name, taken=taken))]


def _new_name(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    taken.add(name)
    return name


def _weight(spec: Message) -> float:
    return spec.loss_weight[0] if spec.loss_weight else float(role_of(spec) is Role.LOSS)


def _predicting(layers: dict[int, Message], sources: Sequence[Message]) -> dict[int, Message]:
    """The layers that the predictions need, with heads in place of the losses."""
    predictions = _predictions(layers)
    needed = _ancestors(layers, {index: [blob] for index, blob in predictions.items()})
    read = {name for index in needed for name in layers[index].bottom} | set(predictions.values())
    labels = {top for spec in sources for top in spec.top if top not in read} if predictions else set()

    # Outputs that no loss reads stay, unless they need a label or a score.
    ends: dict[int, list[str]] = {}
    unread: dict[str, int] = {}
    for index, spec in layers.items():
        for name in spec.bottom:
            unread.pop(name, None)
        if role_of(spec).judges or not labels.isdisjoint(spec.bottom):
            labels.update(spec.top)
        elif spec.bottom:
            unread.update(dict.fromkeys(spec.top, index))
    for index in unread.values():
        ends[index] = list(layers[index].bottom)
    kept = {index: layers[index] for index in (*needed, *ends, *_ancestors(layers, ends))}

    taken = {name for spec in kept.values() for name in (spec.name, *spec.top)}
    present = {(spec.type, *spec.bottom) for spec in kept.values()}
    for index, blob in predictions.items():
        if (head := judge_of(layers[index]).head()) and (head.type, blob) not in present:
            name = _new_name("prob" if len(predictions) == 1 else f"{blob}_prob", taken)
            head.MergeFrom(schema.LayerParameter(name=name, bottom=[blob], top=[name]))
            kept[index] = head
            present.add((head.type, blob))
    return dict(sorted(kept.items()))


def _predictions(layers: dict[int, Message]) -> dict[int, str]:
    """Each judging layer's prediction, its deepest bottom. Of the layers with one target, only the heaviest count."""
    depths: dict[str, int] = {}
    judged: dict[int, tuple[str, frozenset[str]]] = {}
    for index, spec in layers.items():
        if role_of(spec).judges and spec.bottom:
            blob = max(spec.bottom, key=lambda name: depths.get(name, 0))
            judged[index] = blob, frozenset(spec.bottom) - {blob}
        depths.update(dict.fromkeys(spec.top, 1 + max((depths.get(name, 0) for name in spec.bottom), default=0)))
    heaviest: dict[frozenset[str], float] = {}
    for index, (_, target) in judged.items():
        heaviest[target] = max(heaviest.get(target, 0), _weight(layers[index]))
    return {index: blob for index, (blob, target) in judged.items() if _weight(layers[index]) >= heaviest[target]}


def _ancestors(layers: dict[int, Message], wanted: dict[int, list[str]]) -> list[int]:
    """The layers that make the blobs which are wanted just before each of those indices."""
    needed, found = set[str](), []
    for index, spec in reversed(layers.items()):
        if not needed.isdisjoint(spec.top):
            found.append(index)
            needed.difference_update(spec.top)
            needed.update(spec.bottom)
        needed.update(wanted.get(index, ()))
    return found
