"""Reads a trained model, and gives it a head for other classes."""

import copy
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from netrun.convert import loading
from netrun.convert.fold import fold
from netrun.convert.from_onnx import Importer
from netrun.errors import DefinitionError, require
from netrun.formats import schema
from netrun.formats.datasets.examples import Kind
from netrun.formats.definitions.prototxt import NetDefinition, read_net
from netrun.formats.schema import Message
from netrun.formats.weights.blobs import Floats
from netrun.formats.weights.caffemodel import read_weights
from netrun.net.definition.deploy import Deployment, deploy_net
from netrun.net.definition.graph import GraphLayer, NetGraph
from netrun.net.definition.input_shapes import InputShapes
from netrun.net.definition.wiring import NetChoice
from netrun.plan import ops
from netrun.plan.graph import Shape, read_by
from netrun.workflows.evaluate.examples import LOWEST_SCORE

KINDS = {"classes": "a classifier", "boxes": "an SSD", "masks": "a segmenter"}  # by the data that each learns from


@dataclass(frozen=True)
class Trained:
    """A deploy net and its weights, with BatchNorm folded in: small batches would only spoil its statistics."""

    deployment: Deployment
    weights: dict[str, list[Floats]]

    @functools.cached_property
    def graph(self) -> NetGraph:
        return NetGraph.of(NetChoice(self.deployment.definition)).check()

    @functools.cached_property
    def ending(self) -> "Ending":
        return _ending_of(self.graph)


def read_model(net: Path, weights: Path | None, input_shapes: InputShapes | None = None) -> Trained:
    """Returns the model in a deploy or training net and its caffemodel or, without `weights`, in an ONNX file."""
    if weights:
        deployment = deploy_net(read_net(net), input_shapes)
        model = loading.load_model(deployment.definition, loading.filling(lambda: read_weights(weights), str(weights)))
    else:
        importer = Importer(net, input_shapes)
        deployment = deploy_net(NetDefinition(importer.net, net))
        model = loading.load_model(deployment.definition, loading.filling(lambda: importer.weights, str(net)))
        importer.check(model)
    message, arrays, _ = fold(model)
    values = {name: [blob.values for blob in blobs if blob] for name, blobs in arrays.items()}
    return Trained(replace(deployment, definition=NetDefinition(message, net)), values)


@dataclass(frozen=True)
class Adapted:
    """A model with a new head, to which a loss or a Softmax is yet to be added."""

    kind: Kind
    layers: list[Message]  # from the input to the scores
    detecting: list[Message]  # an SSD's further layers, which end with its DetectionOutput
    predictions: list[str]  # the blobs that the loss reads
    weights: dict[str, list[Floats]]
    heads: dict[str, float]  # the layers that start afresh, each with the size of the weights that it had


class Ending(NamedTuple):
    """Where a net's predictions are."""

    kind: Kind
    classes: int
    predictions: dict[str, GraphLayer]  # the blobs that a loss reads, and the layers that leave them
    counting: GraphLayer  # the last layer that is kept and whose top counts the classes


def _ending_of(graph: NetGraph) -> Ending:
    last = _last_layer(graph)
    if not last.wired.layer.gives_boxes:
        scorer = _scoring_layer(graph, last, boxes=False)
        require(len(shape := _shape(scorer)) > 1, f"{scorer.wired.place}: its top has no axis of classes")
        kind: Kind = "masks" if math.prod(shape[2:]) > 1 else "classes"
        return Ending(kind, shape[1], {scorer.spec.top[0]: scorer}, scorer)
    classes = last.spec.detection_output_param.num_classes
    require(classes and len(last.inputs) == 3, f"{last.wired.place}: of detectors, only an SSD can be fine-tuned")
    offsets, confidences, priors = (_maker(graph, last, slot) for slot in range(3))
    makers = offsets, _scoring_layer(graph, confidences, boxes=True), priors
    return Ending("boxes", classes, {maker.spec.top[0]: maker for maker in makers}, confidences)


def with_new_head(model: Trained, classes: int) -> Adapted:
    """Returns the model for this many classes. Each layer of its head gives them all the same score at first."""
    graph, ending, definition = model.graph, model.ending, copy.deepcopy(model.deployment.definition)
    specs = dict(zip(graph.layers, definition.message.layer, strict=True))
    counting, heads = _head_layers(graph, ending)
    for layer in counting:
        _recount(specs[layer], layer, ending.classes, classes)
    needed = _ancestors(graph, list(ending.predictions.values()))
    layers = [spec for layer, spec in specs.items() if layer in needed]
    detecting = [spec for layer, spec in specs.items() if layer not in needed and ending.kind == "boxes"]
    for spec in detecting:
        if (output := spec.detection_output_param).num_classes:
            output.num_classes, output.confidence_threshold = classes, LOWEST_SCORE
            output.ClearField("save_output_param")
    net = schema.NetParameter(layer=[*layers, *detecting])
    changed = NetGraph.of(NetChoice(NetDefinition(net, definition.path))).check()
    predictions = list(ending.predictions)
    shape = changed.shapes[predictions[0]] or ()
    require(
        heads and (detecting or shape[1] == classes),
        f"{ending.counting.wired.place}: no layer can be resized to give {classes} classes, not {ending.classes}",
    )
    if ending.kind == "masks" and shape[2:] != (size := next(iter(model.deployment.inputs.values()))[2:]):
        name, sides = unused_name(f"{predictions[0]}_resized", layers), {"height": size[0], "width": size[-1]}
        layers.append(net.layer.add(name=name, type="Interp", bottom=predictions, top=[name], interp_param=sides))
        predictions = [name]
    sizes = {layer.spec.name: size_of(model.weights[layer.spec.name][0]) for layer in heads}
    shapes = {layer.spec.name: layer.blobs for layer in changed.layers if layer.blobs}
    weights = {name: _resized(model.weights[name], blobs, name in sizes) for name, blobs in shapes.items()}
    return Adapted(ending.kind, layers, detecting, predictions, weights, sizes)


def size_of(weights: Floats) -> float:
    """Returns their root mean square."""
    return math.sqrt(np.square(weights).mean(dtype=float))


def unused_name(name: str, layers: Sequence[Message]) -> str:
    """Returns the name, with underscores after it if one of the layers or their tops has it."""
    taken = {each for spec in layers for each in (spec.name, *spec.top)}
    while name in taken:
        name += "_"
    return name


def _shape(layer: GraphLayer) -> Shape:
    return layer.tops[0] or ()


def _last_layer(graph: NetGraph) -> GraphLayer:
    """Returns the layer that gives the boxes, or else the output. One that skips much of the net is auxiliary."""
    ends = [
        layer
        for index, layer in enumerate(graph.layers)
        if layer.wired.bottoms and any(graph.wiring.is_output(top, index) for top in layer.wired.tops)
    ]
    require(ends, f"{graph.path}: the net has no output")
    depths = {layer: len(_ancestors(graph, [layer])) for layer in ends}
    best = [layer for layer in ends if layer.wired.layer.gives_boxes]
    best = best or [layer for layer in ends if depths[layer] >= 0.9 * max(depths.values())]
    names = ", ".join(repr(layer.wired.tops[0]) for layer in best)
    require(len(best) == 1, f"{graph.path}: a classifier, an SSD or a segmenter has one output, but this has {names}")
    return best[0]


def _maker(graph: NetGraph, layer: GraphLayer, slot: int) -> GraphLayer:
    """Returns the layer that leaves this bottom."""
    earlier = graph.layers[: graph.layers.index(layer)]
    return next(each for each in reversed(earlier) if layer.wired.bottoms[slot] in each.wired.tops)


def _ancestors(graph: NetGraph, layers: Sequence[GraphLayer]) -> set[GraphLayer]:
    """Returns these layers, and all that they depend on."""
    found = set(layers)
    for layer in reversed(graph.layers):
        if layer in found:
            found.update(_maker(graph, layer, slot) for slot in range(len(layer.inputs)))
    return found


def _scoring_layer(graph: NetGraph, layer: GraphLayer, boxes: bool) -> GraphLayer:
    """Returns the layer whose top the loss must read: the one before any Softmax, Sigmoid or ArgMax at the end."""
    scorer = layer
    while len(layer.inputs) == 1 and not layer.blobs:
        kind, earlier = layer.wired.layer, _maker(graph, layer, 0)
        squashes = "argmax_param" in kind.options or any(isinstance(node.op, ops.Sigmoid) for node in layer.nodes)
        if kind.gives_probabilities or squashes or (boxes and scorer is layer and len(_shape(layer)) > 2):
            scorer = earlier
        layer = earlier
    return scorer


def _head_layers(graph: NetGraph, ending: Ending) -> tuple[list[GraphLayer], list[GraphLayer]]:
    """Returns the layers whose tops count the classes, and those of them that make such a top from features."""
    found, heads = [ending.counting], []
    for layer in found:
        upsamples = any(isinstance(node.op, ops.ConvolutionInputGradient) for node in layer.nodes)
        if _outputs(layer) and not (upsamples and layer.inputs[0].shape[1] == ending.classes):
            heads.append(layer)
            continue
        read = read_by(layer.nodes)  # a Crop takes only a shape from its second bottom
        makers = [_maker(graph, layer, slot) for slot, x in enumerate(layer.inputs) if slot == 0 or x in read]
        found += (maker for maker in dict.fromkeys(makers) if maker not in found)
    return found, heads


def _outputs(layer: GraphLayer) -> int:
    outputs: int = getattr(layer.wired.layer.param, "num_output", 0)
    return outputs


def _recount(spec: Message, layer: GraphLayer, before: int, classes: int) -> None:
    """Changes the layer's definition from one number of classes to the other."""
    if outputs := _outputs(layer):
        if not before or outputs % before:
            raise DefinitionError(f"{layer.wired.place}: its {outputs} outputs are not scores of {before} classes")
        param = getattr(spec, layer.wired.layer.options[0])
        param.num_output = outputs // before * classes
        if getattr(param, "group", 1) == before > 1:
            param.group = classes
    elif before in (dims := spec.reshape_param.shape.dim)[1:]:
        dims[dims[1:].index(before) + 1] = classes


def _resized(arrays: list[Floats], shapes: list[Shape], head: bool) -> list[Floats]:
    """Returns a layer's blobs in their new shapes. Those that only pass the scores on treat every class alike."""
    if head:  # the bias keeps alive a ReLU on the scores, as SqueezeNet has
        noise = np.random.default_rng(0).standard_normal(shapes[0], np.float32) * (size_of(arrays[0]) / 1000)
        return [noise, *(np.ones(shape, np.float32) for shape in shapes[1:])]
    resized = []
    for array, shape in zip(arrays, shapes, strict=True):
        if array.shape[1:2] != shape[1:2]:  # a kernel for each pair of classes
            array = np.multiply.outer(np.eye(shape[0], dtype=np.float32), array.diagonal().mean(-1))
        elif array.shape != shape:
            array = np.broadcast_to(array.mean(0), shape)
        resized.append(array)
    return resized
