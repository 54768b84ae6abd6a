"""`netrun test`"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from netrun.errors import require
from netrun.formats import schema
from netrun.formats.files import PathLike
from netrun.layer_types.source import Source
from netrun.log import log
from netrun.net import Net
from netrun.solver import Score, Scores

SEED = 0  # a test net may still draw, as for `mirror`, and should score the same every time


@dataclass(frozen=True)
class Evaluation:
    scores: list[Score]
    scored: int  # records
    available: int

    @property
    def loss(self) -> float:
        return sum(score.value * score.loss_weight for score in self.scores)


def log_batch(number: int, batches: int, net: Net) -> None:
    if not number:
        log.info("Running for %d iterations.", batches)
    for score in Scores(net).add().means():
        log.info("Batch %d, %s = %g", number, score.name, score.value)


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
    net = Net(model, schema.TEST, None, level, stages, keep=(), seed=SEED)
    sources = net.wiring.of_type(Source)
    require(sources, f"{model} has no data layer in its TEST phase, so there is nothing to score")
    net.copy_from(*weights)
    unfilled = ", ".join(map(repr, net.parameters.unfilled()))
    require(
        allow_unfilled or not unfilled, f"there are no weights for {unfilled}; --allow-unfilled scores the net anyway"
    )
    log.info("Using %s", net.parameters.backend)

    sizes = {(layer.loader.batch_size, layer.records) for layer in sources}
    batch_size, available = sources[0].loader.batch_size, sources[0].records
    if iterations is None:
        require(len(sizes) == 1, f"the data layers of {model} differ in batch size or length; give --iterations")
        for layer in sources:
            layer.loader.seek(layer.loader.place, layer.loader.seed, stop=layer.loader.place.position + available)
    scored = available if iterations is None else iterations * batch_size
    scores, starts = Scores(net), range(0, scored, batch_size)
    for number, start in enumerate(starts):
        net.executor.forward(net.executor.all_layers).wait()
        scores.add(weight=min(batch_size, scored - start))
        after_batch(number, len(starts), net)
    return Evaluation(scores.means(), scored, available)
