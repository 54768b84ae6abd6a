"""Chooses one of cuDNN's plans for each problem: the likeliest, or the one that proves fastest and right."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from netrun import randomness
from netrun.backends import bfloat16
from netrun.backends.cuda import cudnn_plans
from netrun.backends.cuda.binding import FLOAT, OutputArguments, Pointer, lanes, launch
from netrun.backends.cuda.cudnn_plans import ADDEND, BIAS, GATE, CudnnPlan, Problem
from netrun.backends.cuda.device import Device, OutOfMemoryError
from netrun.backends.cuda.workspace import Workspace
from netrun.backends.reference import Call, in_turn
from netrun.errors import DeviceError, shape_text
from netrun.logs import log
from netrun.plan.graph import Array

WORTH_TIMING = 1 << 24  # multiplications; with fewer, starting the kernel takes most of the time
MOST_SHAPES = 8  # timed for each kind of filter, so that a net whose input size keeps changing is not always tuning
_ANY_SIZE = 1 << 62  # of a workspace


@functools.lru_cache(maxsize=4096)
def _built(device: Device, problem: Problem, limit: int) -> tuple[list[CudnnPlan], Iterator[CudnnPlan]]:
    """The plans that have been built so far, and the rest."""
    return [], cudnn_plans.plans(device.cudnn, problem, limit, handle=device.handle)


def _plans(device: Device, problem: Problem, limit: int) -> Iterator[CudnnPlan]:
    """As cudnn_plans.plans, but none is built twice."""
    built, rest = _built(device, problem, limit)
    yield from built.copy()
    try:
        while plan := next(rest, None):
            built.append(plan)
            yield plan
    except (Exception, KeyboardInterrupt):
        _built.cache_clear()  # `rest` has ended early
        raise


def _name(plan: CudnnPlan) -> str:
    return f"{'bare' if plan.problem == plan.problem.bare else 'fused'} {plan.name}"


@functools.lru_cache(maxsize=4096)
def _find(device: Device, problem: Problem, limit: int, name: str | None = None) -> CudnnPlan | None:
    """The first plan, or the one with this name."""
    with device.active():
        return next((plan for plan in _plans(device, problem, limit) if name in (None, _name(plan))), None)


@functools.lru_cache(maxsize=4096)
def has_plan(device: Device, problem: Problem) -> bool:
    found = len(problem.pad) <= 3 and _find(device, problem, _ANY_SIZE) is not None
    if not (found or problem.inseparable):  # that one has another way to be computed
        shapes = map(shape_text, (problem.w, problem.x))
        log.warning("cuDNN has no plan for filters of %s on %s; that will be slow", *shapes)
    return found


class Tuner:
    """A plan decides the rounding, so a choice that came from timing is kept: for this machine in the device's notes,
    and for this run in `choices`, which a snapshot carries.
    """

    def __init__(self, device: Device, workspace: Workspace, precision: str, deterministic: bool, timing: bool) -> None:
        self.precision, self.deterministic = precision, deterministic
        self.choices: dict[str, str] = {}  # plans' names, by "filter/problem"
        self._device, self._workspace, self._timing = device, workspace, timing

    def plan(self, problem: Problem) -> CudnnPlan:
        device, limit = self._device, self._workspace.limit
        filters = device.description, problem.result, problem.w, problem.stride, problem.dilation
        kind, own = (f"{randomness.derive(0, repr(subject)):x}" for subject in (filters, problem))
        key = f"{kind}/{own}"
        if key not in self.choices and self._timing and problem.multiplications >= WORTH_TIMING:
            timed = Counter(each.split("/")[0] for each in self.choices)
            if timed[kind] < MOST_SHAPES:
                self.choices[key] = self._remembered(problem, limit)
        name = self.choices.get(key)
        chosen = _find(device, problem.bare if name.startswith("bare") else problem, limit, name) if name else None
        return chosen or self._likeliest(problem, limit)

    def _likeliest(self, problem: Problem, limit: int) -> CudnnPlan:
        """Narrow groups stay bare, as their special kernels take no epilogue, and the general ones are far slower."""
        device, plainest = self._device, problem if problem.inseparable else problem.bare
        fused = _find(device, problem, limit) if problem.w[1] >= min(8, problem.x[1]) else None
        plan = fused or _find(device, plainest, limit) or _find(device, plainest, _ANY_SIZE)
        assert plan
        return plan

    def _remembered(self, problem: Problem, limit: int) -> str:
        notes, subject = self._device.notes, (problem, limit)
        if name := notes.read(subject):
            return name
        with notes.locked(subject):  # so that ranks which meet the problem together use one choice
            if not (name := notes.read(subject)):
                if not self.choices:
                    log.info("Timing cuDNN's plans; later runs on this kind of GPU will reuse the results")
                name = _name(self._likeliest(problem, limit))
                with suppress(OutOfMemoryError), self._device.active():  # a later run may have the room to try again
                    notes.write(subject, name := _name(self._fastest(problem, limit)))
                with self._device.active():
                    self._device.cupy.get_default_memory_pool().free_all_blocks()
        return name

    def _fastest(self, problem: Problem, limit: int) -> CudnnPlan:
        problems = dict.fromkeys([problem.bare, problem])
        plans = [*itertools.chain.from_iterable(_plans(self._device, each, limit) for each in problems)]
        allowed = [plan for plan in plans if plan.problem == problem or not problem.inseparable]
        if not allowed or len(plans) < 2 or plans[0].problem != problem.bare:
            return self._likeliest(problem, limit)
        times = [*map(_Trial(self._device, problem, plans).milliseconds, allowed)]
        if min(times) == math.inf:
            shapes = f"filters of {shape_text(problem.w)} on {shape_text(problem.x)}"
            raise DeviceError(f"cuDNN's plans for {shapes} fail or give wrong numbers; try another precision")
        return allowed[times.index(min(times))]


class _Trial:
    """Random operands for a problem, and what the first of the plans makes of them."""

    def __init__(self, device: Device, problem: Problem, plans: list[CudnnPlan]) -> None:
        self._device, self._problem, self._memory = device, problem, dict[int, Array]()
        self._dtype = bfloat16.STORED if problem.itemsize == 2 else FLOAT
        self._channels = problem.shapes[problem.result][1]
        self._operands = {}
        for uid, shape in problem.shapes.items():
            if uid != problem.result:
                self._operands[uid] = self._allocate(math.prod(shape))
                launch(device, "tuning.noise", math.prod(shape), uid, self._operands[uid])()
        self._result_size = problem.size // self._channels * (self._channels + problem.gap)
        self._wanted, self._result = (
            self._allocate(problem.size),
            self._allocate(self._result_size).moved(0, problem.gap),
        )
        self._between = self._allocate(problem.size) if problem.gap else None
        self._workspace = self._allocate(max(plan.workspace for plan in plans) // problem.itemsize + 1)
        in_turn(self._calls(plans[0], self._wanted))()
        self._finishing = self._finishing_time()

    def milliseconds(self, plan: CudnnPlan) -> float:
        """The time of the plan and of what it leaves undone; infinite if it fails, or gives other numbers."""
        device, problem, differs = self._device, self._problem, self._device.allocate(4).view(np.int32)
        launch(device, "tuning.noise", self._result_size, 0, self._result)()
        try:
            calls = self._calls(plan, self._result)
            time = device.milliseconds(calls[0]) + self._finishing * (plan.problem != problem)
            in_turn(calls)()
        except RuntimeError:  # what the frontend raises when an engine refuses to run
            return math.inf
        # A result is a sum of this many products, each about a third in size.
        slack = 0.01 * math.sqrt(problem.multiplications / problem.size) + 0.01
        arguments = self._result, self._channels, problem.gap, self._wanted, slack
        launch(device, "tuning.compare", problem.size, *arguments, Pointer(differs.data.ptr, differs.dtype))()
        return math.inf if differs.get()[0] else time

    def _finishing_time(self) -> float:
        """What an epilogue costs outside cuDNN: the time of copying as many bytes as it reads and writes."""
        problem, size = self._problem, self._problem.size * self._problem.itemsize
        source, target = (self._memory[pointer.address].data for pointer in (self._wanted, self._result))
        copying = self._device.milliseconds(lambda: target.copy_from_device_async(source, size, self._device.stream))
        return copying * (2 + problem.addend + problem.gate) / 2

    def _calls(self, plan: CudnnPlan, y: Pointer) -> list[Call]:
        """The plan's call and, if it leaves the epilogue undone, one for that."""
        problem, operands = self._problem, self._operands
        finished = plan.problem == problem and y.gap == problem.gap
        result = self._between if self._between and not finished else y
        addresses = {uid: (operands.get(uid) or result).address for uid in plan.problem.shapes}
        calls: list[Call] = [functools.partial(plan.execute, addresses, self._workspace.address, self._device.handle)]
        if not finished:
            width = lanes(y, self._channels)
            output = OutputArguments(y, operands.get(ADDEND), problem.relu, operands.get(GATE), self._channels)
            arguments = problem.size // width, result, 0, operands.get(BIAS), output
            calls.append(launch(self._device, "movement.copy_rows", *arguments, width=width))
        return calls

    def _allocate(self, count: int) -> Pointer:
        memory = self._device.allocate(count * self._dtype.itemsize)
        self._memory[memory.data.ptr] = memory
        return Pointer(memory.data.ptr, self._dtype)
