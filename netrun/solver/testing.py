"""Scores a test net. Each rank takes a stretch of the batches that one alone would."""

from collections.abc import Callable

from netrun.layer_types.data.source import Source
from netrun.net import Net
from netrun.parallel.division import stretch
from netrun.parallel.team import Team
from netrun.solver.events import Score, Scores


def score(net: Net, batches: int, iteration: int, team: Team, stopped: Callable[[], bool]) -> list[Score] | None:
    """The means of the outputs, or None if any rank has been `stopped`."""
    shared, scores = team.size > 1 and _can_start_anywhere(net), Scores(net)
    own = stretch(batches, team.rank, team.size) if shared else range(0 if team.rank else batches)
    loaders = [layer.loader for layer in net.wiring.of_type(Source) if shared]
    for loader in loaders:
        loader.skip(own.start)
    net.executor.moment = iteration, own.start
    with net.synchronised():
        for _ in own:
            if stopped():
                break
            net.executor.forward(net.executor.all_layers).wait()
            scores.add()
    if any(team.gather(stopped())):
        return None
    for loader in loaders:  # the last rank has got to the end
        loader.seek(team.gather(loader.place)[-1], loader.seed)
    return scores.share(team).means()


def _can_start_anywhere(net: Net) -> bool:
    """Whether no layer but those with a loader remembers the earlier batches."""
    others = (wired.layer for wired in net.wiring.layers if not isinstance(wired.layer, Source))
    return not (net.wiring.staged or net.parameters.states or any(layer.progress() is not None for layer in others))
