"""`netrun time`"""

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from netrun.backends import Backend, default_backend
from netrun.formats import schema
from netrun.formats.files import PathLike
from netrun.log import log
from netrun.net import Net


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
    program = executor.program()
    steps = [
        (direction, layer, executor.backend.bind(list(nodes), program.arrays))
        for direction, sequence in enumerate([program.plan.forward, program.plan.backward])
        for layer, nodes in itertools.groupby(sequence, lambda node: node.layer)
    ]
    by_layer = [[0.0, 0.0] for _ in everything]
    for (direction, layer, _), mean in zip(
        steps, _mean_times(executor.backend, [call for *_, call in steps], iterations), strict=True
    ):
        by_layer[layer][direction] += mean
    names = [wired.layer.name for wired in net.wiring.layers]
    layers = [(name, there, back) for name, (there, back) in zip(names, by_layer, strict=True)]
    return Timing(layers, whole[0], whole[1], iterations)


def _mean_times(backend: Backend, calls: Sequence[Callable[[], None]], rounds: int) -> list[float]:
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
