"""Runs ONNX files on real inputs: image files, or a net's test data."""

import copy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from netrun.convert.model import Arrays, Shapes
from netrun.convert.onnx_files import more_outputs, open_session, running
from netrun.convert.targets.onnx_metadata import read_onnx_card
from netrun.errors import DataError
from netrun.extras import extra
from netrun.formats import schema
from netrun.formats.definitions.prototxt import NetDefinition
from netrun.formats.files import read_bytes
from netrun.formats.schema import Message
from netrun.layer_types.data.source import Source, stop_after_one_pass
from netrun.net import Net
from netrun.net.definition.input_shapes import batched, input_layer
from netrun.workflows.evaluate import SEED
from netrun.workflows.image_files import PhotoRecipe, Photos, Placement, photo_net


class OnnxFile:
    """A model in ONNX Runtime. It gives its outputs or, if `inner`, every value that it computes."""

    def __init__(self, path: Path, inner: bool = False) -> None:
        self.path, content = path, read_bytes(path)
        with running(path):
            graph = extra("onnx").ModelProto.FromString(content).graph
            self.outputs = [value.name for value in graph.output]
            self.names = [name for node in graph.node for name in node.output if name] if inner else self.outputs
            self.steps = {f"{node.name}/{node.op_type}" for node in graph.node}  # netrun's names for what is no blob
            self._session = open_session(content + more_outputs(set(self.names).difference(self.outputs)), path.parent)
        self.card, declared = read_onnx_card(path), self._session.get_inputs()
        self.inputs = {x.name: tuple(n if isinstance(n, int) else 0 for n in x.shape) for x in declared}  # 0 if free

    def __call__(self, inputs: Arrays) -> dict[str, Any]:
        with running(self.path):
            return dict(zip(self.names, self._session.run(self.names, dict(inputs)), strict=True))


def filled(sample: Arrays, shapes: Shapes) -> Arrays:
    """The sample, repeated for those of these inputs whose batch is fixed."""
    batches = {name: shape[0] if shape and len(sample[name]) == 1 else 0 for name, shape in shapes.items()}
    return {name: np.repeat(sample[name], batch or 1, 0) for name, batch in batches.items()}


def photo_samples(paths: Sequence[str], recipe: PhotoRecipe) -> Iterator[tuple[Arrays, Placement | DataError]]:
    """Each file as a net's inputs, and where its pixels are in those or else what is wrong with it."""
    photos, input_only = Photos(paths, recipe), schema.NetParameter(layer=[input_layer("input", {recipe.blob: ()})])
    for number, sample in enumerate(_one_pass(photo_net(NetDefinition(input_only, Path(), {}), photos, 1, [], []))):
        place = photos.loaded.pop(number)
        if recipe.size_blob and isinstance(place, Placement):
            sample[recipe.size_blob] = np.array([[*place.seen, place.seen[0] / place.own[0]]], np.float32)
        yield sample, place


def data_samples(sources: Sequence[Message], net_path: Path, raw: bool) -> Iterator[Arrays]:
    """The tops of these data layers, a record at a time. If `raw`, images get no mean, scale or other order."""
    net = schema.NetParameter(layer=copy.deepcopy(sources))
    for spec in net.layer:
        for name in "include", "exclude":
            spec.ClearField(name)
        if part := batched(spec):
            part.batch_size = 1
        for name in ("mean_file", "mean_value", "scale", "channel_scale", "rgb") if raw else ():
            spec.transform_param.ClearField(name)
    return _one_pass(Net(NetDefinition(net, net_path, {}), schema.TEST, seed=SEED))


def _one_pass(net: Net) -> Iterator[dict[str, Any]]:
    for _ in range(stop_after_one_pass(net.wiring.of_type(Source))):
        net.run_batch()
        yield {name: np.array(net.blobs[name].values.read()) for name in net.outputs}
