"""Reads a trained model, and gives it a head for other classes."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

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

KINDS = {"classes": "a classifier", "boxes": "an SSD", "masks": "a segmenter"}  # by the data that each learns from


@dataclass(frozen=True)
class Trained:
    """A deploy net and its weights, with BatchNorm folded in: small batches would only spoil its statistics."""

    deployment: Deployment
    weights: dict[str, list[Floats]]


def read_model(net: Path, weights: Path | None, input_shapes: InputShapes | None = None) -> Trained:
    """Returns the model in a deploy or training net and its caffemodel or, without `weights`, in an ONNX file."""
    if weights:
        deployment = deploy_net(read_net(net), input_shapes)
        model = loading.load_model(deployment.definition, loading.filling(lambda: read_weights(weights), str(weights)))
    else:
        importer = Importer(net, input_shapes)
        deployment = deploy_net(NetDefinition(importer.net, net))
        model = loading.load_model(deployment.definition, loading.filling(lambda: importer.weights, str(net)))
        importer.checker()(model)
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


def with_new_head(model: Trained, classes: int) -> Adapted:
    """Returns the model for this many classes. Each layer of its head gives them all the same score at first."""
    definition = copy.deepcopy(model.deployment.definition)
    graph, specs = NetGraph.of(NetChoice(definition)).check(), definition.message.layer
    last = _last_layer(graph)
    if boxes := last.wired.layer.gives_boxes:
        scorer, before = (
            _scoring_layer(graph, _maker(graph, last, 1), True),
            last.spec.detection_output_param.num_classes,
        )
        wanted = [_maker(graph, last, 0), scorer, _maker(graph, last, 2)]
        predictions = [last.spec.bottom[0], scorer.spec.top[0], last.spec.bottom[2]]
    else:
        scorer = _scoring_layer(graph, last, False)
        before, wanted, predictions = (*_shape(scorer), 0, 0)[1], [scorer], scorer.spec.top[:1]
    needed, heads = _ancestors(graph, wanted), list[GraphLayer]()
    for layer in _head_layers(graph, _maker(graph, last, 1) if boxes else scorer, before, heads):
        _recount(specs[graph.layers.index(layer)], layer, before, classes)
    specs[graph.layers.index(last)].MergeFrom(
        schema.LayerParameter(detection_output_param={"num_classes": classes} if boxes else None)
    )
    changed = NetGraph.of(NetChoice(definition)).layers
    kept = [index for index, layer in enumerate(graph.layers) if boxes or layer in needed]
    shape = changed[graph.layers.index(scorer)].tops[0] or ()
    require(
        heads and not any(changed[index].problem for index in kept) and (boxes or shape[1:2] == (classes,)),
        f"{scorer.wired.place}: no layer before it can be resized to give {classes} classes in place of {before}",
    )
    weights = {
        layer.spec.name: _resized(model.weights[layer.spec.name], changed[index].blobs or [], layer in heads)
        for index in kept
        if (layer := graph.layers[index]).blobs
    }
    layers = [specs[index] for index in kept if graph.layers[index] in needed]
    kind: Kind = "boxes" if boxes else "masks" if math.prod(shape[2:]) > 1 else "classes"
    if kind == "masks" and shape[2:] != (size := next(iter(model.deployment.inputs.values()))[2:]):
        sizes = {"height": size[0], "width": size[-1]}
        name = unused_name(f"{predictions[0]}_resized", layers)
        layers.append(
            schema.LayerParameter(name=name, type="Interp", bottom=predictions, top=[name], interp_param=sizes)
        )
        predictions = [name]
    detecting = [specs[index] for index in kept if graph.layers[index] not in needed]
    sizes = {layer.spec.name: size_of(model.weights[layer.spec.name][0]) for layer in heads}
    return Adapted(kind, layers, detecting, predictions, weights, sizes)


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
    """Returns the layer that gives the boxes, or else the output with the longest way from the input."""
    ends = [
        layer
        for index, layer in enumerate(graph.layers)
        if layer.wired.bottoms and any(graph.wiring.is_output(top, index) for top in layer.wired.tops)
    ]
    require(ends, f"{graph.path}: the net has no output")
    ranks = [(layer.wired.layer.gives_boxes, len(_ancestors(graph, [layer]))) for layer in ends]
    best = [layer for layer, rank in zip(ends, ranks, strict=True) if rank >= (max(ranks)[0], max(ranks)[1] * 0.9)]
    names = ", ".join(repr(layer.wired.tops[0]) for layer in best)
    require(len(best) == 1, f"{graph.path}: a classifier, an SSD or a segmenter has one output, but this has {names}")
    last = best[0]
    require(
        not last.wired.layer.gives_boxes or last.spec.detection_output_param.num_classes,
        f"{last.wired.place}: of detectors, only an SSD can be fine-tuned",
    )
    return last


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
    scorer, normalised = layer, False
    while len(layer.inputs) == 1 and not layer.blobs:
        kind, earlier = layer.wired.layer, _maker(graph, layer, 0)
        squashes = "argmax_param" in kind.options or any(isinstance(node.op, ops.Sigmoid) for node in layer.nodes)
        normalised |= kind.gives_probabilities
        if kind.gives_probabilities or squashes or (boxes and scorer is layer and len(_shape(layer)) > 2):
            scorer = earlier
        layer = earlier
    require(normalised or not boxes, f"{scorer.wired.place}: an SSD's confidences must go through a Softmax")
    return scorer


def _head_layers(graph: NetGraph, last: GraphLayer, classes: int, heads: list[GraphLayer]) -> list[GraphLayer]:
    """Returns the layers whose tops count the classes. Adds to `heads` those that make such a top from features."""
    found = [last]
    for layer in found:
        upsamples = any(isinstance(node.op, ops.ConvolutionInputGradient) for node in layer.nodes)
        if _outputs(layer) and not (upsamples and layer.inputs[0].shape[1] == classes):
            heads.append(layer)
            continue
        read = read_by(layer.nodes)  # a Crop takes only a shape from its second bottom
        makers = [_maker(graph, layer, slot) for slot, x in enumerate(layer.inputs) if slot == 0 or x in read]
        found += (maker for maker in dict.fromkeys(makers) if maker not in found)
    return found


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
