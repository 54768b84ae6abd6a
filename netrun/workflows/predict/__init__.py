"""Runs a trained net on image files, and gives each one's classes, boxes, mask or raw outputs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from netrun.errors import DataError, require
from netrun.formats.files import PathLike
from netrun.net.definition.input_shapes import InputShapes
from netrun.workflows.image_files import Overrides, image_files
from netrun.workflows.predict.image_model import ImageModel, Outputs
from netrun.workflows.predict.pictures import Gallery, outside
from netrun.workflows.predict.readers import BoxReader, MaskReader, class_names, reader_for


class Found(NamedTuple):
    number: int  # of its class
    label: str | None
    score: float  # in a mask, the class's share of the pixels
    box: tuple[float, ...] | None = None  # left, top, right and bottom, in the file's pixels

    @property
    def name(self) -> str:
        return self.label or f"class {self.number}"


@dataclass(frozen=True)
class Prediction:
    """For one file: its classes or boxes, from the highest score down; or a mask; or the raw outputs; or an error."""

    image: str
    classes: list[Found] | None = None
    boxes: list[Found] | None = None
    shares: list[Found] | None = None  # of the classes in the mask
    mask: NDArray[Any] | None = None  # the class of each of the file's pixels
    outputs: dict[str, NDArray[Any]] | None = None
    error: str | None = None

    @property
    def found(self) -> list[Found]:
        return self.classes or self.boxes or self.shares or []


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
    draw: PathLike | None = None,
    batch_size: int | None = None,
    input_shapes: InputShapes | None = None,
    level: int = 0,
    stages: Sequence[str] = (),
    allow_unfilled: bool = False,
) -> Iterator[Prediction]:
    """A result for each image file, and for each one under a folder. `blob` names the result if it is not plain.

    The net is built at once. The images are read, and drawn into the folder `draw`, as the results are taken.
    """
    require(not (raw and draw), "raw values cannot be drawn; give either --raw or --draw")
    paths = outside(draw, image_files(images)) if draw else image_files(images)
    trained = ImageModel(model, [weights], overrides, input_shapes, level, stages, allow_unfilled)
    reader = None if raw else reader_for(trained, blob, threshold, may_guess=bool(labels or draw))
    blobs = reader.blobs if reader else [blob] if blob else trained.graph.wiring.outputs
    names, gallery = class_names(trained, reader, labels) if reader else [], Gallery(draw, paths) if draw else None

    def found(number: int, score: float, *box: float) -> Found:
        return Found(int(number), names[int(number)] or None, score, box or None)

    def ranked(scores: NDArray[Any], count: int) -> list[Found]:
        return [found(number, float(scores[number])) for number in np.argsort(-scores, kind="stable")[:count]]

    def prediction(path: str, outputs: Outputs) -> Prediction:
        if isinstance(outputs.place, DataError):
            return Prediction(path, error=str(outputs.place))
        if not reader:
            return Prediction(path, outputs=dict(zip(blobs, outputs.values, strict=True)))
        read = reader.read(outputs.values, outputs.place)
        if isinstance(reader, BoxReader):
            result = Prediction(path, boxes=[found(*row) for row in read[read[:, 1] >= np.float32(threshold)].tolist()])
        elif isinstance(reader, MaskReader):
            shares = np.bincount(read.ravel()) / read.size
            result = Prediction(path, shares=ranked(shares, int(np.count_nonzero(shares))), mask=read)
        else:
            result = Prediction(path, classes=ranked(read, top))
        if gallery:
            captions = [(each.number, f"{each.name}: {each.score:.0%}", each.box) for each in result.found]
            gallery.add(path, captions[:1] if result.classes else captions, result.mask)
        return result

    return map(prediction, paths, trained.run(paths, blobs, batch_size))
