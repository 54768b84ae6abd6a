"""Runs a trained net on image files, for `predict`, `test` and `features`."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from netrun.errors import DataError, located, require, suggestion
from netrun.formats import schema
from netrun.formats.definitions.prototxt import read_net
from netrun.formats.files import PathLike
from netrun.layer_types.data.source import stop_after_one_pass
from netrun.logs import log
from netrun.net import Net
from netrun.net.definition.deploy import Deployment, deploy_net
from netrun.net.definition.graph import GraphLayer, NetGraph
from netrun.net.definition.input_shapes import InputShapes
from netrun.net.definition.model_card import ModelCard, ignored_label, listed_classes, read_card
from netrun.net.definition.wiring import NetChoice
from netrun.plan.graph import Shape
from netrun.workflows.image_files import Overrides, PhotoLayer, Photos, Placement, photo_net, recipe_for
from netrun.workflows.presentation.progress import Progress

BATCH_VALUES, MOST_IMAGES = 2**23, 256  # in a batch's largest blob; in a batch


class Outputs(NamedTuple):
    """The values of some blobs for one file, and where its pixels were in the input or else why they were not."""

    values: Sequence[NDArray[Any]]
    place: Placement | DataError


class ImageModel:
    """A deploy or training net with its weights, and the preprocessing that they need."""

    def __init__(
        self,
        model: PathLike,
        weights: Sequence[PathLike],
        overrides: Overrides | None = None,
        input_shapes: InputShapes | None = None,
        level: int = 0,
        stages: Sequence[str] = (),
        allow_unfilled: bool = False,
    ) -> None:
        self.path, self._weights, self._allow_unfilled = model, weights, allow_unfilled
        choice = NetChoice(read_net(model), schema.TEST, level, stages)
        deployment = deploy_net(choice.definition, input_shapes, level, stages)
        card, ignored = read_card(*weights), ignored_label(choice)
        card = ModelCard(
            card.transform, card.classes or listed_classes(choice), card.ignore_label if ignored is None else ignored
        )
        self._describe(deployment, card, overrides or Overrides())

    def _describe(self, deployment: Deployment, card: ModelCard, overrides: Overrides) -> None:
        self.deployment, self.card = deployment, card
        with located(str(self.path)):
            self.recipe = recipe_for(deployment, overrides, card)
        self.graph = self.graph_for((1, *self.recipe.shape)).check()

    def graph_for(self, shape: Shape) -> NetGraph:
        return NetGraph.of(NetChoice(self.deployment.definition), {self.recipe.blob: shape})

    def maker(self, blob: str) -> GraphLayer:
        """The last layer that writes the blob."""
        known = self.graph.shapes
        require(blob in known, f"{self.path}: the net has no blob {blob!r}{suggestion(blob, known)}")
        return self.graph.layers[self.graph.wiring.blobs[blob][-1]]

    def run(self, paths: Sequence[str], blobs: Sequence[str], batch_size: int | None = None) -> Iterator[Outputs]:
        """The outputs for each file. The net is built at once, and the files are read as the outputs are taken."""
        detections = [self.maker(blob).wired.layer.gives_boxes for blob in blobs]
        batch = min(len(paths), batch_size or self._batch_size()) if self._takes_batches() else 1
        photos = Photos(paths, self.recipe)
        net = photo_net(self.deployment.definition, photos, batch, self._weights, blobs)
        if not self._allow_unfilled:
            net.require_filled()

        def outputs() -> Iterator[Outputs]:
            for start in range(0, stop_after_one_pass(net.wiring.of_type(PhotoLayer)) * batch, batch):
                self._tell_size(net, photos, start)
                net.run_batch()
                count = min(batch, len(paths) - start)
                arrays = (net.blobs[blob].values.read() for blob in blobs)
                split = [by_image(array, count, rows) for array, rows in zip(arrays, detections, strict=True)]
                for number, values in enumerate(zip(*split, strict=True), start):
                    yield Outputs(values, photos.loaded.pop(number))

        return outputs()

    def usable(
        self, paths: Sequence[str], blobs: Sequence[str], progress: Progress
    ) -> Iterator[tuple[int, Sequence[NDArray[Any]], Placement]]:
        """Yields the number and the outputs of each file, but for any that cannot be used, which is warned of."""
        failures = 0
        for number, (values, place) in enumerate(self.run(paths, blobs)):
            if isinstance(place, Placement):
                yield number, values, place
            elif (failures := failures + 1) == len(paths):
                raise DataError(f"{paths[number]}: {place}, and no other image can be used")
            else:
                log.warning("Left out %s: %s", paths[number], place)
            progress(number + 1, len(paths))

    def _tell_size(self, net: Net, photos: Photos, number: int) -> None:
        """Write the next image's height, width and enlargement into the input that takes them, if the net has one."""
        if self.recipe.size_blob:
            height, width = net.wiring.of_type(PhotoLayer)[0].loader.peek().arrays[0].shape[2:]
            scale = height / place.own[0] if isinstance(place := photos.loaded[number], Placement) else 1
            net.blobs[self.recipe.size_blob].data[...] = height, width, scale

    def _batch_size(self) -> int:
        largest = max(math.prod(shape) for shape in self.graph.shapes.values() if shape is not None)
        return min(max(BATCH_VALUES // largest, 1), MOST_IMAGES)

    def _takes_batches(self) -> bool:
        """Whether samples have one size and stay apart. Many published nets write a batch of 1 into a Reshape."""
        if self.recipe.size_step or self.recipe.size_blob:
            return False
        for one, two in zip(self.graph.layers, self.graph_for((2, *self.recipe.shape)).layers, strict=True):
            normalization, layer = one.spec.batch_norm_param, one.wired.layer
            if normalization.HasField("use_global_stats") and not normalization.use_global_stats:
                return False
            exempt = layer.gives_boxes or layer.discards or one.bottoms == two.bottoms != []
            tops = zip(one.tops, two.tops, strict=True)
            if not exempt and any(not a or a[0] != 1 or b != (2, *a[1:]) for a, b in tops):
                return False
        return True


def by_image(values: NDArray[Any], count: int, detections: bool) -> Sequence[NDArray[Any]]:
    """Each image's part of a blob, which holds `count` images' values or rows of detections."""
    if detections:
        rows = values.reshape(-1, 7)
        return [rows[(rows[:, 0] == image) & (rows[:, 1] >= 0), 1:] for image in range(count)]
    return list(np.array(values)) if values.shape[:1] == (count,) else [np.array(values)] * count
