"""`netrun test`"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from netrun.errors import located, require
from netrun.formats import schema
from netrun.formats.files import PathLike
from netrun.layer_types.source import Source, stop_after_one_pass
from netrun.logs import log
from netrun.net import Net
from netrun.solver import Score, Scores

SEED = 0  # a test net may still draw, as for `mirror`, and should score the same every time


@dataclass(frozen=True)
class Evaluation:
    scores: list[Score]
    scored: str  # how much of the data

    @property
    def loss(self) -> float:
        return sum(score.value * score.loss_weight for score in self.scores)


def log_batch(number: int, batches: int, net: Net) -> None:
    if not number:
        log.info("Running for %d iterations.", batches)
    for score in Scores(net).add().means():
        log.info("Batch %d, %s = %g", number, score.name, score.value)


def trained_net(
    model: PathLike,
    weights: Sequence[PathLike],
    level: int,
    stages: Sequence[str],
    allow_unfilled: bool,
    keep: Sequence[str] = (),
) -> Net:
    net = Net(model, schema.TEST, None, level, stages, keep=keep, seed=SEED)
    require(not net.inputs, f"{model} takes its input from a program; give it a data layer")
    net.copy_from(*weights)
    unfilled = ", ".join(map(repr, net.parameters.unfilled()))
    require(
        allow_unfilled or not unfilled, f"there are no weights for {unfilled}; --allow-unfilled runs the net anyway"
    )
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
) -> Evaluation:
    """The mean of each output over `iterations` batches, or else over exactly one pass through the data."""
    net = trained_net(model, weights, level, stages, allow_unfilled)
    sources, scores = net.wiring.of_type(Source), Scores(net)
    with located(str(model)):
        batches = iterations or stop_after_one_pass(sources)
    scored = 0
    for number in range(batches):
        start = sources[0].loader.place.position if sources else 0
        net.executor.forward(net.executor.all_layers).wait()
        records = sources[0].loader.place.position - start if sources else 1
        scores.add(weight=records)
        scored += records
        after_batch(number, batches, net)
    return Evaluation(scores.means(), f"{scored} records of {sources[0].records}" if sources else f"{batches} batches")
