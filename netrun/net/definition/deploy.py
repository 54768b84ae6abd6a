"""Derives the net that predicts from the one that trains: inputs in place of data layers, and no losses."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from netrun.errors import DefinitionError, located, require, shape_text
from netrun.formats import schema
from netrun.formats.definitions.prototxt import NetDefinition
from netrun.formats.files import resolve
from netrun.formats.schema import Message
from netrun.formats.weights.blobs import Floats, read_mean
from netrun.layer_types import role_of
from netrun.net.definition import data_shapes
from netrun.net.definition.data_shapes import InputShapes
from netrun.net.definition.wiring import chosen_layers
from netrun.plan.graph import Shape

_SCORERS = ("Accuracy", "DetectionEvaluate")
_HEADS = {"SoftmaxWithLoss": "Softmax", "InfogainLoss": "Softmax", "SigmoidCrossEntropyLoss": "Sigmoid"}


@dataclass(frozen=True)
class Preprocessing:
    """What an image layer does in the TEST phase: resize, crop the centre, subtract the mean, multiply by `scale`."""

    layer: Message
    path: Path  # of the net

    @property
    def crop(self) -> int:
        return self.layer.transform_param.crop_size

    @property
    def scale(self) -> float:
        return (self.layer.window_data_param if self.layer.type == "WindowData" else self.layer.transform_param).scale

    def mean(self) -> Floats | None:
        """An uncropped image, or channels x 1 x 1."""
        transform = self.layer.transform_param
        if transform.mean_file:
            with located(f"{self.path}: layer {self.layer.name!r}"):
                return read_mean(resolve(transform.mean_file, self.path))
        return np.float32(transform.mean_value).reshape(-1, 1, 1) if transform.mean_value else None

    def _sizing(self) -> str:
        """The step that brings an image to the size that the layer starts from. Empty if any size will do."""
        if self.layer.type == "WindowData":
            p = self.layer.window_data_param
            context = f", of which {p.context_pad} pixels on each side are its surroundings" * bool(p.context_pad)
            window = "the square around each window" if p.crop_mode == "square" else "each window"
            return f"warp {window} to {self.crop} x {self.crop}{context}"
        if (listed := self.layer.image_data_param).new_height:
            return f"resize to {listed.new_height} x {listed.new_width} (bilinear)"
        sizes = {shape[1:] for shape in data_shapes.record_shapes(self.layer, self.path)}
        if len(sizes) == 1 and self.layer.type == "Data":
            return f"resize to {shape_text(sizes.pop())}, as the records are"
        return "size them as the training images were" * bool(self.crop)

    def __str__(self) -> str:
        transform = self.layer.transform_param
        mean = transform.mean_file or ", ".join(f"{value:g}" for value in transform.mean_value)
        color = {True: "BGR", False: "grey", None: "BGR if in colour"}[data_shapes.color_of(self.layer)]
        steps = {
            (sizing := self._sizing()): sizing,
            f"crop the central {self.crop} x {self.crop}": self.crop and self.layer.type != "WindowData",
            f"subtract {'the centre of ' * bool(transform.mean_file and self.crop)}{mean}": mean,
            f"multiply by {self.scale:g}": self.scale != 1,
        }
        return ", then ".join([f"take pixels from 0 to 255 ({color})", *filter(steps.get, steps)])


@dataclass(frozen=True)
class Deployment:
    definition: NetDefinition  # has no rules, and states the shape of every input
    inputs: dict[str, Shape]
    preprocessing: dict[str, Preprocessing]  # by input, for those that an image layer made
    derived: bool  # whether it lacks data layers or losses that the given net has


def deploy_net(
    definition: NetDefinition, input_shapes: InputShapes | None = None, level: int = 0, stages: Sequence[str] = ()
) -> Deployment:
    """The TEST phase, ready to be given inputs. A net that is so already keeps all its layers.

    A data layer becomes an input for one sample. SoftmaxWithLoss becomes a Softmax named "prob", and
    SigmoidCrossEntropyLoss a Sigmoid. What only labels, scores or auxiliary losses need is left out.
    """
    layers = {index: copy.deepcopy(definition.message.layer[index]) for index in _test_phase(definition, level, stages)}
    specs = list(layers.values())
    sources = data_shapes.data_layers(specs)
    require(sources, f"{definition.path}: the net has no input")
    with located(str(definition.path)):
        given = data_shapes.by_name(input_shapes, specs)
    derived = any(spec.type != "Input" for spec in sources) or any(map(judges, specs))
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
            with located(definition.place(index)):
                shapes = _input_shapes(spec, definition.path, given, read if derived else set(spec.top))
            if spec.type in data_shapes.IMAGE_LAYERS and spec.top[0] in shapes:
                preprocessing[spec.top[0]] = Preprocessing(spec, definition.path)
            inputs.update(shapes)
            spec = data_shapes.input_layer(spec.name, shapes)
        if index in definition.lines:
            lines[len(net.layer)] = definition.lines[index]
        net.layer.append(spec)
    return Deployment(NetDefinition(net, definition.path, lines), inputs, preprocessing, derived)


def _test_phase(definition: NetDefinition, level: int, stages: Sequence[str]) -> list[int]:
    """If it has no data layer or no loss, it borrows from another stage or from training."""
    chosen, specs = chosen_layers(definition, schema.TEST, level, stages), definition.message.layer
    if not data_shapes.data_layers([specs[index] for index in chosen]):
        others = [index for index, spec in enumerate(specs) if data_shapes.brings_data(spec)]
        tested = [index for index in others if any(rule.phase == schema.TEST for rule in specs[index].include)]
        chosen += tested[-1:] or others[:1]
    if all(specs[index].type in _SCORERS for index in chosen if judges(specs[index])):
        scored = {name for index in chosen if judges(specs[index]) for name in specs[index].bottom}
        chosen += (i for i, spec in enumerate(specs) if spec.type in _HEADS and scored.issuperset(spec.bottom))
    return sorted(chosen)


def _input_shapes(spec: Message, path: Path, given: dict[str, Shape], wanted: set[str]) -> dict[str, Shape]:
    if part := data_shapes.batched(spec):
        part.batch_size = 1
    shapes = data_shapes.top_shapes(spec, path, given)
    known = {top: shape for top, shape in zip(spec.top, shapes, strict=True) if shape is not None}
    for top in spec.top:
        if top in wanted and top not in known:
            raise DefinitionError(data_shapes.unknown_shape(top))
    return {top: known[top] for top in spec.top if top in wanted}


def judges(spec: Message) -> bool:
    """Whether the layer judges predictions. Forks and Python layers show that by a name or a weight."""
    return role_of(spec).judges


def _weight(spec: Message) -> float:
    return spec.loss_weight[0] if spec.loss_weight else float(spec.type not in _SCORERS)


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
        if judges(spec) or not labels.isdisjoint(spec.bottom):
            labels.update(spec.top)
        elif spec.bottom:
            unread.update(dict.fromkeys(spec.top, index))
    for index in unread.values():
        ends[index] = list(layers[index].bottom)
    kept = {index: layers[index] for index in (*needed, *ends, *_ancestors(layers, ends))}

    taken = {name for spec in kept.values() for name in (spec.name, *spec.top)}
    present = {(spec.type, *spec.bottom) for spec in kept.values()}
    for index, blob in predictions.items():
        loss = layers[index]
        if (kind := _HEADS.get(loss.type)) and (kind, blob) not in present:
            name = "prob" if len(predictions) == 1 else f"{blob}_prob"
            while name in taken:
                name += "_"
            kept[index] = head = schema.LayerParameter(name=name, type=kind, bottom=[blob], top=[name])
            options = loss.infogain_loss_param if loss.type == "InfogainLoss" else loss.softmax_param
            if options.HasField("axis"):
                head.softmax_param.axis = options.axis
            present.add((kind, blob))
    return dict(sorted(kept.items()))


def _predictions(layers: dict[int, Message]) -> dict[int, str]:
    """By scoring layer: its bottom that is the deepest in the net. Of those with one target, the heaviest count."""
    depths: dict[str, int] = {}
    judged: dict[int, tuple[str, frozenset[str]]] = {}
    for index, spec in layers.items():
        if judges(spec) and spec.bottom:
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
