"""Binds runs of tuned nodes to jobs for the thread pool."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netrun.backends import bfloat16
from netrun.backends.cpu.binding import Binder, Lowered, round_up, tuned
from netrun.backends.cpu.conv import convolution
from netrun.backends.cpu.jit.machine import LINE, VECTORS
from netrun.backends.cpu.kernels import (  # noqa: F401 (each registers its ops)
    batch_norm,
    broadcasts,
    elementwise,
    gather,
    im2col,
    images,
    lrn,
    lstm,
    movement,
    multibox,
    resampling,
    softmax,
    update,
)
from netrun.backends.cpu.matmul import gemm, matrices, packing  # noqa: F401 (each registers its ops)
from netrun.backends.cpu.pooling import methods  # noqa: F401 (each registers its ops)
from netrun.backends.cpu.thread_pool import Job, Pool, address
from netrun.backends.reference import Arrays
from netrun.backends.tuning import TunedBackend, finish_of
from netrun.plan import ops
from netrun.plan.graph import Array, Node, Order, Shape, Value
from netrun.plan.layout import plain
from netrun.plan.precision import BFLOAT16
from netrun.plan.symbolic import apart, live
from netrun.system import usable_cores


class CpuBackend(TunedBackend):
    registry = tuned
    place = "cpu"
    most_centred = 1 << 22  # a larger value leaves the caches anyway, and packs more tightly

    def __init__(self, threads: int | None = None, precision: str = "float32") -> None:
        super().__init__(np.float32)
        self.threads, self.precision = threads or usable_cores(), precision
        self._pool = Pool(self.threads)
        self._workspace = self._floats(LINE)
        self._scratch = self._floats(self.threads * LINE).reshape(self.threads, -1)

    def __str__(self) -> str:
        return f"CPU ({self.threads} thread{'s' * (self.threads > 1)}, {VECTORS}, {self.precision})"

    def parameter_order(self, shape: Shape) -> Order:
        return convolution.filter_order(shape) if len(shape) > 2 else plain(shape)

    def packed(self, node: Node) -> Sequence[Node]:
        return packing.packed(node, self.precision == BFLOAT16) if self.tuned(node) else [node]

    def takes_short(self, node: Node) -> Collection[Value]:
        """An epilogue's addend may be short wherever the output may."""
        if self.precision != BFLOAT16 or not (found := self.tuned(node)) or not (f := finish_of(node)):
            return ()
        values, slots = (*node.inputs, *node.outputs), found.short(node)
        others = {value for slot, value in enumerate(values) if slot not in slots} | {f.gate}
        able = [*(values[slot] for slot in slots), f.addend if len(node.inputs) in slots else None]
        return {v for v in able if v and len(v.shape) == 4 and v.shape[1] % 2 == 0} - others

    def read(self, array: Array) -> NDArray[Any]:
        return bfloat16.widen(array) if array.dtype == bfloat16.STORED else array

    def write(self, array: Array, values: Any) -> None:
        if array.size >= movement.WORTH_A_JOB and isinstance(values, np.ndarray):
            launch = movement.launch_assignment(Binder({}, self.threads, 0), array, values)
            if launch:
                Job([launch], self._pool, self._scratch, ())()
                return
        array[...] = values

    def read_into(self, target: NDArray[Any], array: Array) -> None:
        self.write(target, array)

    def bind_tuned(self, nodes: Sequence[Node], arrays: Arrays) -> Job:
        workspace = self._workspace_address()
        groups = self._grouped(nodes)
        own = (
            {value: arrays[value] for node in group for value in (*node.reads(), *node.writes())} for group in groups
        )
        job = self._job([self._lowered(group, each, workspace) for group, each in zip(groups, own, strict=True)])
        return job or self.bind_tuned(nodes, arrays)

    def _grouped(self, nodes: Sequence[Node]) -> list[tuple[Node, ...]]:
        """Each node alone, but for a bias's gradient, which joins the weights' gradient after it where it can."""
        groups: list[tuple[Node, ...]] = []
        for node in nodes:
            if groups and convolution.gives_sums(node, self.precision == BFLOAT16):
                sums = groups[-1][-1]
                only_dy = set(sums.reads()) - {*sums.outputs} == {node.inputs[1]} and not any(sums.inputs[1:])
                if type(sums.op) is ops.ChannelSums and only_dy:
                    groups[-1] = sums, node
                    continue
            groups.append((node,))
        return groups

    @live
    def _workspace_address(self) -> int:
        return address(self._workspace)

    @apart
    def _lowered(self, group: tuple[Node, ...], arrays: Arrays, workspace: int) -> Lowered:
        binder = Binder(arrays, self.threads, workspace, self.precision == BFLOAT16)
        for sums in group[:-1]:
            binder.start(sums)
            binder.sums = binder.output
        return binder.lowered(self.lower(group[-1:], binder))

    @live
    def _job(self, nodes: Sequence[Lowered]) -> Job | None:
        """None if the workspace has had to grow, which outdates the launches."""
        if (needed := max(node.scratch_size for node in nodes)) > self._scratch.shape[1]:
            each = _grown(self._scratch.shape[1], needed)
            self._scratch = self._floats(self.threads * each).reshape(self.threads, -1)
        if (needed := max(node.workspace_size for node in nodes)) > self._workspace.size:
            self._workspace = self._floats(_grown(self._workspace.size, needed))
            return None
        launches = [launch for node in nodes for launch in node.launches]
        return Job(launches, self._pool, self._scratch, ([node.owners for node in nodes], self._workspace))

    def _floats(self, count: int) -> NDArray[np.float32]:
        return self.allocate(4 * count).view(np.float32)


def _grown(size: int, needed: int) -> int:
    """A new size for working memory. Earlier jobs keep the old blocks, which come to at most twice the newest."""
    return max(needed, round_up(size + size // 2, LINE) if size > LINE else 0)
