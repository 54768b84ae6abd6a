"""Scores a test net. Each rank takes a stretch of the batches that one alone would."""

from collections.abc import Callable

import numpy as np

from netrun.formats.schema import Message
from netrun.formats.weights.blobs import Floats
from netrun.layer_types.data.source import Source
from netrun.layer_types.forks.detectors.average_precision import average_precisions
from netrun.logs import log
from netrun.net import Net
from netrun.parallel.division import stretch
from netrun.parallel.team import Team
from netrun.plan.ops.objectives.segmentation import class_ious
from netrun.solver.events import Score, Scores


def score(
    net: Net, batches: int, iteration: int, team: Team, stopped: Callable[[], bool], param: Message
) -> list[Score] | None:
    """The means of the outputs, or None if any rank has been `stopped`.

    Verdicts on detections give one score for the whole test, the mAP, and so do counts of pixels, the mean IoU.
    """
    summaries = _summaries(net, param)
    kept: dict[str, list[Floats]] = {name: [] for name in summaries}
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
            for name, arrays in kept.items():
                arrays.append(np.array(net.blobs[name].read()))
    if any(team.gather(stopped())):
        return None
    for loader in loaders:  # the last rank has got to the end
        loader.seek(team.gather(loader.place)[-1], loader.seed)
    results = [mean for mean in scores.share(team).means() if mean.name not in kept]
    for name, arrays in kept.items() if batches else ():
        results.append(Score(name, summaries[name]([array for part in team.gather(arrays) for array in part]), 0))
    return sorted(results, key=lambda result: net.outputs.index(result.name))


def _summaries(net: Net, param: Message) -> dict[str, Callable[[list[Floats]], float]]:
    """How to score each output that is not averaged. With eval_type "detection", any layer may give verdicts."""
    layers, detecting = net.wiring.layers, param.eval_type == "detection"
    verdicts = [top for wired in layers if wired.layer.gives_verdicts for top in wired.tops]
    verdicts += (name for name in net.outputs if detecting and net.blobs[name].shape[3:] == (5,))
    counts = [top for wired in layers if wired.layer.gives_pixel_counts for top in wired.tops[1:]]
    ways = dict.fromkeys(verdicts, lambda arrays: _mean_precision(arrays, param)) | dict.fromkeys(counts, _mean_iou)
    return {name: ways[name] for name in net.outputs if name in ways}


def _mean_iou(counts: list[Floats]) -> float:
    ious = class_ious(np, np.sum(counts, 0, float))
    return float(np.nansum(ious) / max(np.isfinite(ious).sum(), 1))


def _mean_precision(verdicts: list[Floats], param: Message) -> float:
    """As in SSD, a class with no true box counts as 0."""
    precisions = average_precisions(np.concatenate([rows.reshape(-1, 5) for rows in verdicts]), param.ap_version)
    values = np.nan_to_num(list(precisions.values()))
    for kind, value in zip(precisions, values, strict=True) if param.show_per_class_result else ():
        log.info("class%d: %g", kind, value)
    return float(values.sum() / max(len(values), 1))


def _can_start_anywhere(net: Net) -> bool:
    """Whether no layer but those with a loader remembers the earlier batches."""
    others = (wired.layer for wired in net.wiring.layers if not isinstance(wired.layer, Source))
    return not (net.wiring.staged or net.parameters.states or any(layer.progress() is not None for layer in others))
