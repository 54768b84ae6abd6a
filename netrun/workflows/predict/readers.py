"""Tells what a net's outputs mean, and reads them as classes, boxes or a mask."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from netrun.data.resizing import resize
from netrun.errors import FileError, require, shape_text
from netrun.formats.datasets.class_names import BACKGROUND, is_label_map, read_class_names
from netrun.formats.datasets.examples import Kind
from netrun.formats.files import PathLike
from netrun.layer_types.forks.detectors.proposal import region_detections
from netrun.logs import log
from netrun.net.definition.graph import GraphLayer
from netrun.plan import ops
from netrun.workflows.image_files import Placement, centre
from netrun.workflows.predict.image_model import ImageModel

Values = Sequence[NDArray[Any]]  # of a reader's blobs, for one image

SIZE_STEP = 32  # the stride of most nets
LONGEST_SIDE = 2048  # of an image that a segmenter takes whole


@dataclass(frozen=True)
class Reader:
    """The blobs that hold a net's result. This class reads a score for each class."""

    kind: ClassVar[Kind] = "classes"  # as a data set calls it

    blobs: Sequence[str]
    classes: int
    sure: bool = True  # that the values are of classes, and not, say, features
    background: int = -1  # the class that a detector never reports, if any

    def read(self, values: Values, place: Placement) -> NDArray[Any]:
        return values[0].ravel()


class BoxReader(Reader):
    """Reads rows of (class, score, left, top, right, bottom), from the highest score down, in the file's pixels."""

    kind = "boxes"

    def read(self, values: Values, place: Placement) -> NDArray[Any]:
        rows = values[0][np.argsort(-values[0][:, 1], kind="stable")]
        own, resized, seen = (np.tile(sides[::-1], 2) for sides in place)
        corners = np.clip((rows[:, 2:] * seen + np.trunc((resized - seen) / 2)) * own / resized, 0, own)
        return np.column_stack([rows[:, :2], corners])


class RegionReader(BoxReader):
    """Reads those rows from the regions, probabilities, corrections and image size of Faster R-CNN and R-FCN."""

    def read(self, values: Values, place: Placement) -> NDArray[Any]:
        return super().read([region_detections(values[0].reshape(-1, 5), *values[1:])[:, 1:]], place)


class MaskReader(Reader):
    """Reads the class of each of the file's pixels, from maps of scores or from one map of probabilities."""

    kind = "masks"

    def read(self, values: Values, place: Placement) -> NDArray[Any]:
        [maps] = values
        (height, width), (rows, columns) = place.own, place.seen
        mask, best = np.zeros(place.own, np.min_scalar_type(self.classes)), np.full(place.own, -np.inf, np.float32)
        # All the maps at once would take too much memory for a large photograph.
        for number, scores in enumerate(maps if len(maps) > 1 else [1 - maps[0], maps[0]]):
            if place.resized != place.seen:
                [scores] = centre(resize(scores[None], rows, columns), place.resized)
            [scores] = resize(scores[None], height, width)
            np.putmask(mask, scores >= best, number)  # the later class wins a tie, as in Accuracy and ArgMax
            np.maximum(best, scores, out=best)
        return mask


def reader_for(model: ImageModel, blob: str | None, lowest_score: float, may_guess: bool) -> Reader:
    """The reader of the blob or else of the net's plain result, for which the model is then set up.

    A detector is to report boxes down to `lowest_score`. If `may_guess`, any stack of maps is taken for a segmenter's.
    """
    if model.recipe.size_blob and not blob:
        return _region_reader(model)
    blob = blob or _result(model)
    maker, shape = model.maker(blob), model.graph.shapes[blob] or ()
    if maker.wired.layer.gives_boxes:
        options = maker.wired.layer.param
        if options.confidence_threshold > lowest_score:
            options.confidence_threshold = lowest_score
        if hasattr(options, "background_label_id"):
            return BoxReader([blob], options.num_classes, background=options.background_label_id)
        return BoxReader([blob], options.num_classes + 1, background=0)  # as in YOLO, whose classes count from 1
    sure = _origin(model, blob).wired.layer.gives_probabilities
    if len(shape) > 1 and shape[0] == 1 and math.prod(shape[1:]) == max(shape[1:]):
        return Reader([blob], math.prod(shape), sure)
    if len(shape) == 4 and shape[1] == 1 and _ends_in(maker, ops.TopK):
        blob, shape, sure = maker.spec.bottom[0], maker.bottoms[0] or (), True
    is_map = len(shape) == 4 and shape[0] == 1
    sure = is_map and (_ends_in(maker, ops.Sigmoid) if shape[1] == 1 else sure or len(model.card.classes) == shape[1])
    require(
        sure or (is_map and shape[1] > 1 and may_guess),
        f"{model.path}: {blob!r} is {shape_text(shape)}, which is neither classes nor boxes; --raw prints its values"
        + ", and --draw or --labels takes them for each pixel's classes" * (is_map and shape[1] > 1),
    )
    if not sure:
        log.warning("Taking %r, which is %s, for the scores of each pixel's classes", blob, shape_text(shape))
    _show_whole_images(model, blob)
    return MaskReader([blob], max(shape[1], 2), sure)


def class_names(model: ImageModel, reader: Reader, labels: PathLike | None) -> list[str]:
    """A name for each class, from a file or else from the model. One that is not known is empty."""
    names = read_class_names(Path(labels)) if labels else list(model.card.classes)
    if len(names) == reader.classes - 1 and reader.background >= 0 and not (labels and is_label_map(Path(labels))):
        names.insert(reader.background, BACKGROUND)
    if labels and len(names) != reader.classes and not is_label_map(Path(labels)):
        raise FileError(f"{labels} names {len(names)} classes, but the net has {reader.classes}")
    fitting = labels or reader.sure or len(names) == reader.classes
    return [*(names if fitting else []), *[""] * reader.classes][: reader.classes]


def _result(model: ImageModel) -> str:
    """The only output, or else the only one that is boxes or probabilities."""
    outputs = model.graph.wiring.outputs
    likely = [  # a second top is a count
        name
        for name, maker in zip(outputs, map(model.maker, outputs), strict=True)
        if name == maker.wired.tops[0] and (maker.wired.layer.gives_boxes or maker.wired.layer.gives_probabilities)
    ] or outputs
    require(
        len(likely) == 1,
        f"{model.path}: the net's outputs are {', '.join(map(repr, outputs))}; choose one with --blob, or give --raw",
    )
    return likely[0]


def _region_reader(model: ImageModel) -> RegionReader:
    regions = [each.wired.tops[0] for each in model.graph.layers if each.wired.layer.proposes_regions]
    outputs = [name for name in model.graph.wiring.outputs if not _origin(model, name).wired.layer.proposes_regions]
    scores = [name for name in outputs if _origin(model, name).wired.layer.gives_probabilities]
    require(
        (len(regions), len(scores), len(outputs)) == (1, 1, 2),
        f"{model.path}: the net does not end in each region's probabilities and corrections; --raw prints its outputs",
    )
    blobs = [*regions, *scores, *(set(outputs) - set(scores)), model.recipe.size_blob]
    return RegionReader(blobs, math.prod((model.graph.shapes[scores[0]] or ())[1:]), background=0)


def _origin(model: ImageModel, blob: str) -> GraphLayer:
    """The layer that computes the blob's values, before any that only give them another shape."""
    maker = model.maker(blob)
    while maker.wired.layer.shares_values and maker.spec.bottom[0] != blob:
        maker = model.maker(blob := maker.spec.bottom[0])
    return maker


def _ends_in(layer: GraphLayer, op: type) -> bool:
    return any(isinstance(node.op, op) for node in layer.nodes[-1:])


def _show_whole_images(model: ImageModel, blob: str) -> None:
    """Have a segmenter that was trained on crops take whole images: at that scale if it can, and else squeezed."""
    recipe, (channels, height, width) = model.recipe, model.recipe.shape
    if not recipe.crops:
        return
    larger, mean = model.graph_for((1, channels, height + SIZE_STEP, width + SIZE_STEP)), recipe.transform.read_mean()
    fixed = any(layer.problem for layer in larger.layers) or larger.shapes[blob] == model.graph.shapes[blob]
    if fixed or (mean is not None and mean.size > len(mean)):
        model.recipe = replace(recipe, transform=replace(recipe.transform, size=(height, width)))
    else:
        model.recipe = replace(recipe, size_step=SIZE_STEP, longest=LONGEST_SIDE)
