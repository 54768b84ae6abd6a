"""The addresses, scratch memory and task sizes with which a CPU op's lowering makes its kernel launches."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from netrun.backends.cpu.jit.compiler import pack
from netrun.backends.cpu.jit.machine import LINE
from netrun.backends.cpu.jit.short import SHORT
from netrun.backends.cpu.jit.simd import Output
from netrun.backends.cpu.thread_pool import Launch, address
from netrun.backends.reference import Arrays
from netrun.backends.tuning import Registry, finish_of
from netrun.plan.graph import Node, Value
from netrun.plan.symbolic import step

Launches = Iterable[Launch]

TASK_FLOATS = 8192  # the least that a memory-bound task should handle: a microsecond or two


tuned = Registry()
gcd = step(math.gcd)


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def round_up(x: int, unit: int) -> int:
    return ceil_div(x, unit) * unit


class Lowered(NamedTuple):
    """A node's launches, whose arguments are packed, and the memory that they need."""

    launches: list[Launch]
    owners: list[NDArray[Any]]
    workspace_size: int
    scratch_size: int


class Binder:
    """Gives addresses to the node being lowered, and measures the working memory that the nodes ask for."""

    node: Node
    sums: Output | None = None  # for a bias's gradient, which the node of the weights' is to give too

    def __init__(self, arrays: Arrays, threads: int, workspace: int, bfloat16: bool = False) -> None:
        self.arrays, self.threads, self.bfloat16 = arrays, threads, bfloat16
        self.kept: list[NDArray[Any]] = []
        self.workspace_size = self.scratch_size = 0
        self._workspace = workspace

    def start(self, node: Node) -> None:
        self.node, self._used = node, 0

    def lowered(self, launches: Launches) -> Lowered:
        packed = [launch._replace(arguments=pack(launch.arguments)) for launch in launches]
        return Lowered(packed, [*self.arrays.values(), *self.kept], self.workspace_size, self.scratch_size)

    def at(self, value: Value | None) -> int:
        if not value:
            return 0
        array = self.arrays[value]
        return address(array) + SHORT if array.itemsize == 2 else address(array)

    def step(self, value: Value | None) -> int:
        """From a pixel of a channels-last value to the next. In a part of a wider image, that passes its channels."""
        if not value:
            return 0
        array = self.arrays[value]
        in_part = array.ndim == 4 and array.strides[1] == array.itemsize < array.strides[3]
        return array.strides[3] // array.itemsize if in_part else value.shape[1]

    def is_part(self, value: Value | None) -> bool:
        return bool(value and len(value.shape) == 4 and self.step(value) != value.shape[1])

    @property
    def inputs(self) -> list[int]:
        return [self.at(value) for value in self.node.inputs]

    @property
    def output(self) -> Output:
        f, y = finish_of(self.node), self.node.output
        assert f
        slopes = self.at(f.slope) if isinstance(f.slope, Value) else 0
        if f.slope and not slopes:
            slopes = self.keep(np.full(y.shape[1], f.slope, np.float32))
        ceiling = int(np.float32(f.ceiling).view(np.uint32)) if f.relu else 0
        return Output(self.at(y), self.at(f.addend), ceiling, self.at(f.gate), slopes)

    def keep(self, table: NDArray[Any]) -> int:
        """The address of a constant array, which then lives as long as the launches."""
        self.kept.append(table)
        return address(table)

    def temporary(self, floats: int) -> int:
        """Memory that this node's launches share, and the next node's overwrite."""
        start = self._workspace + self._used
        self._used += round_up(floats, LINE)
        self.workspace_size = max(self.workspace_size, self._used)
        return start

    @contextmanager
    def reusing(self) -> Iterator[None]:
        """The temporaries taken inside are free again afterwards."""
        used = self._used
        yield
        self._used = used

    def need_scratch(self, floats: int) -> None:
        """Ask for this much memory of its own for each running task."""
        self.scratch_size = max(self.scratch_size, round_up(floats, LINE))

    def share(self, units: int, floats_each: int) -> tuple[int, int]:
        """Split memory-bound work evenly: (units per task, tasks)."""
        return _share(units, floats_each, self.threads)


@step
def _share(units: int, floats_each: int, threads: int) -> tuple[int, int]:
    tasks = max(1, min(units, units * floats_each // TASK_FLOATS, 8 * threads))
    sizes = [ceil_div(units, count) for count in range(tasks // threads * threads, 0, -threads) or [tasks]]
    # The busiest thread's units, and a little for large tasks, which the others cannot take over.
    each = min(sizes, key=lambda each: (ceil_div(units, each * threads) + 1 / 8) * each)
    return each, ceil_div(units, each)
