"""Times a net's passes, and each of their layers and ops, for `netrun time`."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from netrun.backends import Backend, default_backend
from netrun.formats import schema
from netrun.formats.definitions.prototxt import read_net
from netrun.formats.files import PathLike
from netrun.logs import log
from netrun.net import Net
from netrun.net.definition.input_shapes import InputShapes
from netrun.net.definition.synthetic_data import with_synthetic_data
from netrun.net.definition.wiring import NetChoice
from netrun.net.runtime.executor import Executor, Stage
from netrun.net.runtime.planned_stage import Segment
from netrun.plan.cost import flops
from netrun.plan.graph import Node


@dataclass(frozen=True)
class TimedStep:
    """One node of the plan, or one pass of a host layer."""

    layer: int
    backward: bool
    what: str
    flops: int = 0
    moved: int = 0  # bytes read and written
    ms: float = 0

    @property
    def speed(self) -> str:
        """Its speed, in the unit of what limits it: arithmetic, by the direct method's count, or memory."""
        amount, unit = (self.flops, "GFLOP/s") if self.flops > self.moved else (self.moved, "GB/s")
        return f"{amount / self.ms / 1e6:,.1f} {unit}" if amount and self.ms else ""


@dataclass(frozen=True)
class Timing:
    """Mean times, in milliseconds. A layer that is fused into a neighbour takes none of its own."""

    layers: list[tuple[str, float, float]]  # name, forward, backward
    steps: list[TimedStep]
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
    synthetic: InputShapes | None = None,
) -> Timing:
    """Whole passes are timed as training runs them. Their steps are then timed one at a time, in the same order."""
    definition = read_net(model)
    if synthetic is not None:
        definition = with_synthetic_data(NetChoice(definition, phase, level, stages), synthetic)
    net = Net(definition, phase, None, level, stages, keep=(), backend=default_backend(training=phase == schema.TRAIN))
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
    order = [(stage, False) for stage in executor.stages] + [(stage, True) for stage in reversed(executor.stages)]
    calls = [pair for stage, back in order for pair in _steps(executor, stage, back)]
    means = _mean_times(executor.backend, [call for _, call in calls], iterations)
    steps = [replace(step, ms=mean) for (step, _), mean in zip(calls, means, strict=True)]
    by_layer = [[0.0, 0.0] for _ in everything]
    for step in steps:
        by_layer[step.layer][step.backward] += step.ms
    names = [wired.layer.name for wired in net.wiring.layers]
    layers = [(name, there, back) for name, (there, back) in zip(names, by_layer, strict=True)]
    return Timing(layers, steps, whole[0], whole[1], iterations)


def _steps(executor: Executor, stage: Stage, backward: bool) -> Iterator[tuple[TimedStep, Callable[[], object]]]:
    if isinstance(stage, Segment):
        program = stage.program()
        for node in program.plan.backward if backward else program.plan.forward:
            moved = sum(program.arrays[value].nbytes for value in (*node.reads(), *node.writes()))
            step = TimedStep(node.layer, backward, describe(node), flops(node), moved)
            yield step, executor.backend.bind([node], program.arrays)
        return
    step = TimedStep(stage.layers.start, backward, "on the host")
    if not backward:
        yield step, stage.forward
    elif executor.has_backward:
        yield step, lambda: stage.backward(stage.layers, True, set(executor.blobs))


def describe(node: Node) -> str:
    fused = "".join(f" + {type(step.op).__name__}" for step in node.epilogue)
    shape = f" -> {'x'.join(map(str, node.output.shape))}" if node.outputs and node.output.shape else ""
    return f"{type(node.op).__name__}{fused}{shape}"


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
