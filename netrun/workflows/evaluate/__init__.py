"""Scores a trained net on its test data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from netrun.data.images import ImageBatcher
from netrun.data.multiview import EveryView
from netrun.errors import DataError, DefinitionError, FileError, located, require
from netrun.formats import schema
from netrun.formats.datasets.class_names import first_conflict, read_class_names
from netrun.formats.definitions.prototxt import NetDefinition, read_net
from netrun.formats.files import PathLike
from netrun.formats.weights.blobs import Floats
from netrun.layer_types import type_of
from netrun.layer_types.data.source import Source, stop_after_one_pass
from netrun.logs import log
from netrun.net import Net
from netrun.net.definition.model_card import listed_classes, read_card
from netrun.net.definition.wiring import NetChoice
from netrun.solver import Score, Scores, classes
from netrun.workflows.evaluate.classification import Tally, find_head
from netrun.workflows.evaluate.quality import AP_VERSION, Quality, of_tally, of_verdicts

SEED = 0  # a test net may still draw, as for `mirror`, and should score the same every time


@dataclass(frozen=True)
class Evaluation:
    scores: list[Score]
    scored: str  # how much of the data
    tally: Tally | None = None  # if the net is a classifier or a segmenter
    views: int = 1  # that voted in the tally
    quality: Quality | None = None  # if it is one of those, or a detector
    names: Sequence[str] = ()  # of the classes

    @property
    def loss(self) -> float:
        return sum(score.value * score.loss_weight for score in self.scores)


def log_batch(number: int, batches: int, net: Net) -> None:
    if not number:
        log.info("Running for %d iterations.", batches)
    for score in _means(Scores(net).add(), net):
        log.info("Batch %d, %s = %g", number, score.name, score.value)


def _means(scores: Scores, net: Net) -> list[Score]:
    """Those of the outputs that can be averaged, which verdicts on boxes and counts of pixels cannot."""
    layers = net.wiring.layers
    tables = {wired.tops[0] for wired in layers if wired.layer.gives_verdicts}
    tables.update(top for wired in layers if wired.layer.gives_pixel_counts for top in wired.tops[1:])
    return [score for score in scores.means() if score.name not in tables]


def trained_net(
    model: NetDefinition,
    weights: Sequence[PathLike],
    level: int,
    stages: Sequence[str],
    allow_unfilled: bool,
    keep: Sequence[str] = (),
) -> Net:
    net = Net(model, schema.TEST, None, level, stages, keep=keep, seed=SEED)
    require(not net.inputs, f"{model.path} takes its input from a program; give it a data layer, or name a folder")
    net.copy_from(*weights)
    if not allow_unfilled:
        net.require_filled()
    log.info("Using %s", net.parameters.backend)
    return net


def evaluate(
    model: PathLike,
    weights: Sequence[PathLike],
    iterations: int | None = None,
    level: int = 0,
    stages: Sequence[str] = (),
    allow_unfilled: bool = False,
    after_batch: Callable[[int, int, Net], None] = log_batch,
    multiview: bool = False,
    needs_classes: bool = False,
    labels: PathLike | None = None,
    ap_version: str = AP_VERSION,
) -> Evaluation:
    """The mean of each output over `iterations` batches, or else over exactly one pass through the data.

    With `multiview`, every view of an image votes in the tally, and the outputs are those of the plain centre.
    `labels` is a file of the classes' names, which the data must not contradict. Those of the data or of the weights
    are the default. See `average_precisions` for `ap_version`.
    """
    definition = read_net(model)
    train, test = (NetChoice(definition, phase, level, stages) for phase in (schema.TRAIN, schema.TEST))
    classes.require_same_classes(train, [test])
    head = find_head(test.specs())
    require(
        head or not (multiview or needs_classes),
        f"{model} does not show where its class scores and labels are; give its TEST phase an Accuracy layer",
    )
    if labels and head and (listed := dict(classes.class_lists(test)).get(head.labels)):
        classes.require_same_numbers(Path(labels), listed)
    judged = [spec.top[0] for spec in test.specs() if type_of(spec).gives_verdicts and spec.top][-1:]
    kept = [head.scores, head.labels, *judged] if head else judged
    net = trained_net(definition, weights, level, stages, allow_unfilled, kept)
    given, carried = read_class_names(Path(labels)) if labels else [], read_card(*weights).classes
    for _, path in list(classes.class_lists(test))[:1]:
        if conflict := first_conflict(carried, read_class_names(path)):
            name, trained, stored = conflict
            raise DataError(
                f"the weights were trained with {name!r} as label {trained}, but it is label {stored} in {path}; "
                "build that database again with `netrun dataset --classes`, or name the folder of images"
            )
    names = given or listed_classes(test) or carried
    sources, scores, tally = net.wiring.of_type(Source), Scores(net), Tally(head) if head else None
    with located(str(model)):
        views = _show_every_view(sources) if multiview else 1
        batches = iterations or stop_after_one_pass(sources)
    scored, verdicts = 0, list[Floats]()
    for number in range(batches):
        start, votes = sources[0].loader.place.position if sources else 0, []
        for view in range(views):
            net.run_batch()
            if not view:
                records = 1 if not sources else sources[0].loader.place.position - start or _upcoming(sources[0])
                scores.add(weight=records)
                scored += records
                after_batch(number, batches, net)
            if head:
                votes.append(net.blobs[head.scores].values.read().copy())
        if tally:
            tally.add(votes, net.blobs[tally.head.labels].values.read())
        verdicts += (np.array(net.blobs[blob].values.read()) for blob in judged)
    amount = f"{scored} records of {sources[0].records}" if sources else f"{batches} batches"
    if tally and given and len(given) != tally.classes and not (tally.by_pixel and len(given) == tally.classes + 1):
        raise FileError(f"there are {len(given)} class names, but the net has {tally.classes} classes")
    quality = of_verdicts(verdicts, ap_version, names) if verdicts else of_tally(tally, names) if tally else None
    return Evaluation(_means(scores, net), amount, tally, views, quality, names)


def _upcoming(source: Source) -> int:
    return len(source.loader.peek().arrays[0])


def _show_every_view(sources: Sequence[Source]) -> int:
    """Have the data layer give every view of each batch. Returns the number of views."""
    batcher = sources[0].loader.batcher if len(sources) == 1 else None
    if not isinstance(batcher, ImageBatcher):
        raise DefinitionError("--multiview needs the data to come from one Data or ImageData layer")
    if not batcher.crop:
        log.warning("The layer %r has no crop_size, so the only views are the image and its mirror", sources[0].name)
    views = sources[0].loader.batcher = EveryView(batcher)
    sources[0].skip_to(sources[0].loader.place.position)
    return len(views.views)
