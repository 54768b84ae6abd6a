"""`netrun time`"""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from netrun.backends import Backend, default_backend
from netrun.formats import schema
from netrun.formats.files import PathLike
from netrun.logs import log
from netrun.net import Net
from netrun.net.executor import Executor, Stage
from netrun.net.segment import Segment


@dataclass(frozen=True)
class Timing:
    """Mean times, in milliseconds. A layer that is fused into a neighbour takes none of its own."""

    layers: list[tuple[str, float, float]]  # name, forward, backward
    forward: float
    backward: float
    iterations: int


def time_net(
    model: PathLike,
    iterations: int = 50,
    phase: int = schema.TRAIN,
    level: int = 0,
    stages: Sequence[str] = (),
    weights: Sequence[PathLike] = (),
) -> Timing:
    """Whole passes are timed as training runs them. The layers are then timed one at a time, in the same order."""
    net = Net(model, phase, None, level, stages, keep=(), backend=default_backend(training=phase == schema.TRAIN))
    if weights:
        net.copy_from(*weights)
    executor, everything = net.executor, net.executor.all_layers
    log.info("Using %s", executor.backend)

    def forward() -> None:
        executor.forward(everything).wait()

    def backward() -> None:
        if executor.has_backward:
            executor.backward(everything, accumulate=False)

    whole = _mean_times(executor.backend, [forward, backward], iterations)
    order = [(stage, 0) for stage in executor.stages] + [(stage, 1) for stage in reversed(executor.stages)]
    steps = [step for stage, direction in order for step in _steps(executor, stage, direction)]
    by_layer = [[0.0, 0.0] for _ in everything]
    for (direction, layer, _), mean in zip(
        steps, _mean_times(executor.backend, [call for *_, call in steps], iterations), strict=True
    ):
        by_layer[layer][direction] += mean
    names = [wired.layer.name for wired in net.wiring.layers]
    layers = [(name, there, back) for name, (there, back) in zip(names, by_layer, strict=True)]
    return Timing(layers, whole[0], whole[1], iterations)


def _steps(executor: Executor, stage: Stage, direction: int) -> Iterator[tuple[int, int, Callable[[], object]]]:
    """(direction, layer, call), in the order of the forward pass (0) or the backward one (1)."""
    if isinstance(stage, Segment):
        program = stage.program()
        for layer, nodes in itertools.groupby(
            program.plan.backward if direction else program.plan.forward, lambda node: node.layer
        ):
            yield direction, layer, executor.backend.bind(list(nodes), program.arrays)
    elif not direction:
        yield direction, stage.layers.start, lambda: stage.forward(stage.layers, executor.moment)
    elif executor.has_backward:
        yield direction, stage.layers.start, lambda: stage.backward(stage.layers, True, set(executor.blobs))


def _mean_times(backend: Backend, calls: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    for call in [*calls, *calls]:  # compiles, touches the memory, and captures graphs
        call()
    backend.synchronize()
    totals = [0.0] * len(calls)
    for _ in range(rounds):
        for index, call in enumerate(calls):
            start = time.perf_counter()
            call()
            backend.synchronize()
            totals[index] += time.perf_counter() - start
    return [1000 * total / rounds for total in totals]
