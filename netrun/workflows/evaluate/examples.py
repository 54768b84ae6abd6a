"""Scores a deploy or training net on image files with classes, boxes or masks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netrun.errors import DataError, require, shape_text
from netrun.formats.datasets.examples import Example
from netrun.formats.datasets.targets import IGNORED
from netrun.formats.files import PathLike
from netrun.layer_types.forks.detectors.average_precision import match_detections
from netrun.logs import log
from netrun.net.definition.input_shapes import InputShapes
from netrun.plan.graph import Shape
from netrun.workflows.datasets.folders import read_folder
from netrun.workflows.evaluate import Evaluation
from netrun.workflows.evaluate.classification import Head, Tally
from netrun.workflows.evaluate.quality import AP_VERSION, of_tally, of_verdicts
from netrun.workflows.image_files import Overrides
from netrun.workflows.predict.image_model import ImageModel
from netrun.workflows.predict.readers import BoxReader, MaskReader, Reader, class_names, reader_for
from netrun.workflows.presentation.progress import Progress, silent

LOWEST_SCORE = 0.01  # of a box that counts towards an average precision, as in SSD's test nets


def evaluate_folder(
    model: PathLike,
    weights: Sequence[PathLike],
    folder: PathLike,
    overrides: Overrides | None = None,
    *,
    labels: PathLike | None = None,
    blob: str | None = None,
    ap_version: str = AP_VERSION,
    input_shapes: InputShapes | None = None,
    level: int = 0,
    stages: Sequence[str] = (),
    allow_unfilled: bool = False,
    needs_classes: bool = False,
    progress: Progress = silent,
) -> Evaluation:
    """The score on a folder that `netrun dataset` can read: on its test images, or else its val images, or else all.

    Its classes are matched with the model's by name or, if those have none, by their order.
    """
    trained = ImageModel(model, weights, overrides, input_shapes, level, stages, allow_unfilled)
    return evaluate_images(trained, folder, labels, blob, ap_version, needs_classes, progress)


def evaluate_images(
    trained: ImageModel,
    folder: PathLike,
    labels: PathLike | None = None,
    blob: str | None = None,
    ap_version: str = AP_VERSION,
    needs_classes: bool = False,
    progress: Progress = silent,
) -> Evaluation:
    """As `evaluate_folder`, for a model that is loaded."""
    reader = reader_for(trained, blob, LOWEST_SCORE, may_guess=True)
    names = class_names(trained, reader, labels)
    require(
        not (needs_classes and isinstance(reader, BoxReader)),
        f"{trained.path} finds boxes, which have no confusion matrix",
    )
    numbers = _numbers(reader)
    wanted = [names[number] if number >= 0 else "background" for number in numbers] if any(names) else None
    dataset = read_folder(folder, wanted, kind=reader.kind)
    if not any(names):
        require(
            len(dataset.classes) == len(numbers) or isinstance(reader, MaskReader),
            f"{folder} has {len(dataset.classes)} classes, and the net {len(numbers)}; name the net's with --labels",
        )
        log.warning("The model has no names for its classes, so they are taken in the order of those in %s", folder)
        found = dict(zip(numbers, dataset.classes, strict=False))
        names = [found.get(number, "") for number in range(reader.classes)]
    return _evaluate(trained, reader, dataset.split("test", "val", "train"), names, ap_version, progress)


def _numbers(reader: Reader) -> list[int]:
    """The net's class for each label of the examples, whose boxes have 0 for the background. -1 if it has none."""
    others = [number for number in range(reader.classes) if number != reader.background]
    return [reader.background, *others] if isinstance(reader, BoxReader) else others


def _evaluate(
    model: ImageModel,
    reader: Reader,
    examples: Sequence[Example],
    names: Sequence[str],
    ap_version: str,
    progress: Progress,
) -> Evaluation:
    require(examples, "there are no images to score")
    head = Head("", "", None, model.card.ignore_label if isinstance(reader, MaskReader) else None, normalised=False)
    tally, verdicts, scored, strays = Tally(head, reader.classes), [], 0, set[int]()
    for number, values, place in model.usable([example.image for example in examples], reader.blobs, progress):
        example, result, scored = examples[number], reader.read(values, place), scored + 1
        if isinstance(reader, BoxReader):
            verdicts.append(_verdicts(result, example, place.own, _numbers(reader)))
        elif isinstance(reader, MaskReader):
            [mask] = example.read_mask()
            if mask.shape != place.own:
                raise DataError(f"{example.mask} is {shape_text(mask.shape)}, but its image is {shape_text(place.own)}")
            tally.add_mask(result, mask)
            strays.update(np.unique(mask[mask >= reader.classes]).tolist())
        else:
            tally.add([result[None]], np.array([example.label]))
    if strays := strays - {IGNORED, head.ignore_label}:
        log.warning(
            "Left out the pixels labelled %s, as the net has no such class", ", ".join(map(str, sorted(strays)))
        )
    quality = of_verdicts(verdicts, ap_version, names) if verdicts else of_tally(tally, names)
    return Evaluation([], f"{scored} images of {len(examples)}", None if verdicts else tally, 1, quality, names)


def _verdicts(rows: NDArray[Any], example: Example, size: Shape, numbers: Sequence[int]) -> NDArray[Any]:
    """See `match_detections`. As in Pascal VOC, a difficult box need not be found, and finding it is no mistake."""
    assert example.boxes is not None
    found, truths = np.zeros((len(rows), 7)), np.zeros((len(example.boxes), 8))
    found[:, 1:] = rows / (1, 1, *size[::-1], *size[::-1])
    truths[:, 1], truths[:, 3:] = np.take(numbers, example.boxes[:, 0].astype(int)), example.boxes[:, 1:]
    return match_detections(found, truths, numbers[1:], count_difficult=False)
