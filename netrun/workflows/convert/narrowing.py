"""Writes an exported ONNX model again in float16 or int8, and measures what that costs."""

import functools
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from netrun.convert.check import Agreement, MismatchError, difference, worst
from netrun.convert.model import Arrays
from netrun.convert.targets.onnx_precision import to_half, to_int8
from netrun.convert.targets.onnx_writer import write_model
from netrun.errors import NetrunError, require
from netrun.extras import extra
from netrun.formats import schema
from netrun.layer_types import Role, role_of, type_of
from netrun.layer_types.forks.detectors.average_precision import match_detections
from netrun.logs import log
from netrun.net.definition.graph import NetGraph
from netrun.net.definition.input_shapes import brings_data
from netrun.net.definition.wiring import NetChoice
from netrun.plan.graph import Shape
from netrun.workflows.convert.job import ConversionJob
from netrun.workflows.convert.running import OnnxFile, data_samples, filled, photo_samples
from netrun.workflows.datasets.folders import read_folder
from netrun.workflows.evaluate.classification import Tally, find_head
from netrun.workflows.evaluate.examples import evaluate_images
from netrun.workflows.evaluate.quality import AP_VERSION, Quality, of_tally, of_verdicts
from netrun.workflows.image_files import Overrides, Placement, image_files, recipe_for
from netrun.workflows.predict.image_model import ImageModel, Outputs, by_image

MOST_CALIBRATED, MOST_COMPARED, MOST_SCORED = 200, 20, 2000  # samples; the last is of a net's own test data

Samples = Callable[[], Iterator[Arrays]]
Scorer = Callable[[OnnxFile], Quality]


def narrow(job: ConversionJob, exact: Path, paths: Sequence[Path], made_up: Arrays) -> None:
    """Write the model at `exact` to the paths, narrowed. The `made_up` inputs serve if there are no real ones."""
    o, onnx, before = job.options, extra("onnx"), OnnxFile(exact)
    source, given, score = _from_folder(job, o.images) if o.images else _from_test_data(job, before, made_up)

    def samples(count: int) -> Iterator[Arrays]:
        return (filled(sample, before.inputs) for sample in itertools.islice(given(), count))

    model = onnx.load(exact)
    model = (
        to_int8(model, samples(MOST_CALIBRATED), exact.with_name(f"{exact.name}.int8")) if o.int8 else to_half(model)
    )
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    model.graph.ClearField("initializer")
    write_model(paths[0], model, arrays, *paths[1:])

    after, found, kind = OnnxFile(paths[0], inner=o.half), list[Agreement](), "int8" if o.int8 else "float16"
    for sample in samples(MOST_COMPARED):
        want, got = before(sample), after(sample)
        for name, values in got.items():
            if values.dtype == np.float16 and not np.isfinite(values).all():
                raise MismatchError(f"{name!r} overflows float16 on {source}; nothing was written")
        found += (Agreement(*difference(*_common(want[name], got[name])), name) for name in want)
    job.result.narrowing = f"In {kind}, on {source}, {worst(found).size}"
    if score:
        try:
            old, new = score(before), score(OnnxFile(paths[0]))
            job.result.narrowing = f"{old} in float32 and {new.value:.2%} in {kind}, on {source}"
        except NetrunError as error:
            log.warning("The model is not scored: %s", error)


def _common(want: np.ndarray, got: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The arrays or, of detections, which come in any number and order, the best scores."""
    if want.shape[:2] + want.shape[3:] != (1, 1, 7):
        return want, got
    count = min(want.shape[2], got.shape[2])
    return np.sort(want[0, 0, :, 2])[-count:], np.sort(got[0, 0, :, 2])[-count:]


def _from_folder(job: ConversionJob, folder: str) -> tuple[str, Samples, Scorer | None]:
    """The training images calibrate, if the folder has labels and splits."""
    recipe, paths = recipe_for(job.deployment, Overrides()), image_files([folder])
    try:
        paths, labelled = [example.image for example in read_folder(folder).split("train", "val", "test")], True
    except NetrunError as error:
        log.warning("The model is not scored: %s", error)
        labelled = False
    random.Random(0).shuffle(paths)

    def samples() -> Iterator[Arrays]:
        return (sample for sample, place in photo_samples(paths, recipe) if isinstance(place, Placement))

    def score(file: OnnxFile) -> Quality:
        quality = evaluate_images(_Exported(job, file), folder).quality
        assert quality
        return quality

    require(next(samples(), None), f"none of the images in {folder} can be used")
    return f"the images in {folder}", samples, score if labelled else None


class _Exported(ImageModel):
    """The job's net, with an ONNX file to compute it."""

    def __init__(self, job: ConversionJob, file: OnnxFile) -> None:
        self.path, self._file = job.output, file
        self._describe(job.deployment, job.final_card, Overrides())

    def graph_for(self, shape: Shape) -> NetGraph:
        fixed = self._file.inputs[self.recipe.blob]
        return super().graph_for((shape[0], *(size or free for size, free in zip(fixed[1:], shape[1:], strict=True))))

    def run(self, paths: Sequence[str], blobs: Sequence[str], batch_size: int | None = None) -> Iterator[Outputs]:
        for sample, place in photo_samples(paths, self.recipe):
            if not isinstance(place, Placement):
                yield Outputs([], place)
                continue
            inputs = filled(sample, self._file.inputs)
            values, count = self._file(inputs) | dict(inputs), len(inputs[self.recipe.blob])
            require(values.keys() >= set(blobs), f"its score needs the blobs {', '.join(map(repr, blobs))} as outputs")
            yield Outputs([by_image(values[b], count, self.maker(b).wired.layer.gives_boxes)[0] for b in blobs], place)


def _from_test_data(job: ConversionJob, file: OnnxFile, made_up: Arrays) -> tuple[str, Samples, Scorer | None]:
    specs = NetChoice(job.definition, schema.TEST, job.options.level, job.options.stages).specs()
    sources = [spec for spec in specs if brings_data(spec) and role_of(spec) is not Role.INPUT]
    samples = functools.partial(data_samples, sources, job.definition.path, job.options.preprocess)
    try:
        tops = next(samples()).keys() if sources else set[str]()
        require(tops >= file.inputs.keys(), "the net reads no test data")
    except NetrunError as error:
        require(job.options.half, f"--int8 needs inputs to calibrate on, but {error}; give --images FOLDER")
        if sources:
            log.warning("Using random inputs: %s", error)
        return "random inputs", lambda: iter([made_up]), None
    head, judges = find_head(specs), [spec for spec in specs if type_of(spec).gives_verdicts]
    labels = judges[-1].bottom[1] if judges else head.labels if head else ""

    def score(file: OnnxFile) -> Quality:
        tally, verdicts = head and Tally(head), []
        for sample in itertools.islice(samples(), MOST_SCORED):
            values = file(filled(sample, file.inputs))[file.outputs[0]]
            if judges:
                options = judges[-1].detection_evaluate_param
                classes = set(range(options.num_classes)) - {options.background_label_id}
                settings = options.overlap_threshold, options.evaluate_difficult_gt
                verdicts.append(match_detections(values, sample[labels], sorted(classes), *settings))
            elif tally:
                tally.add([values], sample[labels])
        return of_tally(tally, []) if tally and not judges else of_verdicts(verdicts, AP_VERSION, [])

    scored = labels in tops and len(file.outputs) == 1 and not job.options.outputs
    return f"the test data (at most {MOST_SCORED} records)", samples, score if scored else None
