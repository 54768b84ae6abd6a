"""Runs a trained net on image files, and gives each one's classes, boxes or raw outputs."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from netrun.errors import DataError, FileError, located, require, shape_text, suggestion
from netrun.formats.datasets import lists
from netrun.formats.definitions.prototxt import read_label_map, read_net
from netrun.formats.files import PathLike
from netrun.layer_types.data.source import stop_after_one_pass
from netrun.net.definition.deploy import Deployment, deploy_net
from netrun.net.definition.graph import GraphLayer, NetGraph
from netrun.net.definition.input_shapes import InputShapes
from netrun.net.definition.model_card import read_card
from netrun.net.definition.wiring import NetChoice
from netrun.plan.graph import Shape
from netrun.workflows.image_files import Overrides, PhotoLayer, PhotoRecipe, Photos, image_files, photo_net, recipe_for

BATCH_VALUES, MOST_IMAGES = 2**23, 256  # in a batch's largest blob; in a batch


class Found(NamedTuple):
    number: int  # of its class
    label: str | None
    score: float
    box: tuple[float, ...] | None = None  # left, top, right and bottom, in the file's pixels


@dataclass(frozen=True)
class Prediction:
    """For one file: its classes or boxes, from the highest score down; or the raw outputs; or an error."""

    image: str
    classes: list[Found] | None = None
    boxes: list[Found] | None = None
    outputs: dict[str, NDArray[Any]] | None = None
    error: str | None = None


def predict(
    model: PathLike,
    weights: PathLike,
    images: Sequence[PathLike],
    overrides: Overrides | None = None,
    *,
    labels: PathLike | None = None,
    top: int = 5,
    threshold: float = 0.5,
    blob: str | None = None,
    raw: bool = False,
    batch_size: int | None = None,
    input_shapes: InputShapes | None = None,
    level: int = 0,
    stages: Sequence[str] = (),
    allow_unfilled: bool = False,
) -> Iterator[Prediction]:
    """A result for each image file, and for each one under a folder. `blob` names the result if it is not plain.

    The net is built at once, and the images are read as the results are taken.
    """
    paths = image_files(images)
    deployment = deploy_net(read_net(model), input_shapes, level, stages)
    card = read_card(weights)
    with located(str(model)):
        recipe = recipe_for(deployment, overrides or Overrides(), card)
    single = _graph(deployment, recipe, 1).check()
    with located(str(model)):
        require(blob in (None, *single.shapes), f"the net has no blob {blob!r}{suggestion(blob or '', single.shapes)}")
        kept = [blob] if blob else single.wiring.outputs if raw else [_result(single)]
    makers = [single.layers[single.wiring.blobs[name][-1]] for name in kept]
    batch_size = min(len(paths), batch_size or _batch_size(single)) if _takes_batches(deployment, single, recipe) else 1
    photos = Photos(paths, recipe)

    net = photo_net(deployment.definition, photos, batch_size, weights, kept)
    if not allow_unfilled:
        net.require_filled()
    detects, shape = _detects(makers[0]), net.blobs[kept[0]].shape
    require(
        raw or detects or _holds_classes(shape, batch_size),
        f"{model}: {kept[0]!r} is {shape_text(shape)}, which is neither classes nor boxes; --raw prints its values",
    )
    names = _names(labels, makers[0], math.prod(shape[1:])) if labels and not raw else {}

    def results() -> Iterator[Prediction]:
        for start in range(0, stop_after_one_pass(net.wiring.of_type(PhotoLayer)) * batch_size, batch_size):
            net.run_batch()
            count = min(batch_size, len(paths) - start)
            split = [
                _by_image(net.blobs[name].values.read(), count, _detects(m))
                for name, m in zip(kept, makers, strict=True)
            ]
            for number, values in enumerate(zip(*split, strict=True), start):
                path, size = paths[number], photos.loaded.pop(number)
                if isinstance(size, DataError):
                    yield Prediction(path, error=str(size))
                elif raw:
                    yield Prediction(path, outputs=dict(zip(kept, values, strict=True)))
                elif detects:
                    yield Prediction(path, boxes=_boxes(values[0], threshold, size, recipe, names))
                else:
                    yield Prediction(path, classes=_classes(values[0].ravel(), top, names))

    return results()


def _graph(deployment: Deployment, recipe: PhotoRecipe, batch_size: int) -> NetGraph:
    return NetGraph.of(NetChoice(deployment.definition), {0: (batch_size, *recipe.shape)})


def _batch_size(single: NetGraph) -> int:
    largest = max(math.prod(shape) for shape in single.shapes.values() if shape is not None)
    return min(max(BATCH_VALUES // largest, 1), MOST_IMAGES)


def _takes_batches(deployment: Deployment, single: NetGraph, recipe: PhotoRecipe) -> bool:
    """Whether samples stay apart. Many published nets write a batch of 1 into a Reshape."""
    for one, two in zip(single.layers, _graph(deployment, recipe, 2).layers, strict=True):
        if one.spec.batch_norm_param.HasField("use_global_stats") and not one.spec.batch_norm_param.use_global_stats:
            return False
        exempt = _detects(one) or one.wired.layer.discards or one.bottoms == two.bottoms != []
        if not exempt and any(not a or a[0] != 1 or b != (2, *a[1:]) for a, b in zip(one.tops, two.tops, strict=True)):
            return False
    return True


def _detects(layer: GraphLayer) -> bool:
    return layer.wired.layer.gives_boxes


def _holds_classes(shape: Shape | None, batch_size: int) -> bool:
    return bool(shape and len(shape) > 1 and shape[0] == batch_size and math.prod(shape[1:]) == max(shape[1:]))


def _result(graph: NetGraph) -> str:
    """The only output, or else the only one that is boxes or probabilities."""
    outputs = graph.wiring.outputs
    makers = {name: graph.layers[graph.wiring.blobs[name][-1]] for name in outputs}
    likely = [  # a second top is a count
        name
        for name, layer in makers.items()
        if name == layer.wired.tops[0] and (_detects(layer) or layer.wired.layer.gives_probabilities)
    ] or outputs
    require(
        len(likely) == 1,
        f"the net's outputs are {', '.join(map(repr, outputs))}; choose one with --blob, or give --raw",
    )
    return likely[0]


def _names(path: PathLike, maker: GraphLayer, classes: int) -> dict[int, str]:
    lines = lists.read_names(Path(path))
    if any(re.match(r"item\s*:?\s*\{", line) for line in lines):
        return read_label_map(path)
    if _detects(maker):
        options = maker.spec.detection_output_param
        classes, background = options.num_classes, options.background_label_id
        if len(lines) == classes - 1 and background >= 0:
            lines.insert(background, "background")
    if len(lines) != classes:
        raise FileError(f"{path} names {len(lines)} classes, but the net has {classes}")
    return dict(enumerate(lines))


def _by_image(values: NDArray[Any], count: int, detections: bool) -> Sequence[NDArray[Any]]:
    if detections:
        rows = values.reshape(-1, 7)
        return [rows[(rows[:, 0] == image) & (rows[:, 1] >= 0), 1:] for image in range(count)]
    return list(np.array(values)) if values.shape[:1] == (count,) else [np.array(values)] * count


def _classes(scores: NDArray[Any], top: int, names: dict[int, str]) -> list[Found]:
    best = np.argsort(-scores, kind="stable")[:top]
    return [
        Found(index, names.get(index), score) for index, score in zip(best.tolist(), scores[best].tolist(), strict=True)
    ]


def _boxes(
    rows: NDArray[Any], threshold: float, size: Shape, recipe: PhotoRecipe, names: dict[int, str]
) -> list[Found]:
    rows = rows[rows[:, 1] >= threshold]
    rows = rows[np.argsort(-rows[:, 1], kind="stable")]
    own, resized, seen = (
        np.tile(sides[::-1], 2) for sides in (size, recipe.transform.resized(*size), recipe.shape[1:])
    )
    corners = np.clip((rows[:, 2:] * seen + (resized - seen) // 2) * own / resized, 0, own)
    return [
        Found(int(index), names.get(int(index)), score, tuple(box))
        for (index, score), box in zip(rows[:, :2].tolist(), corners.tolist(), strict=True)
    ]
