"""Binds runs of tuned nodes to jobs for the thread pool; any other node runs its definition."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from netrun.backends.cpu import (  # noqa: F401 (each registers its ops)
    channels,
    convolution,
    elementwise,
    gemm,
    images,
    lrn,
    movement,
    pooling,
    scores,
    update,
)
from netrun.backends.cpu.binding import TUNED, Binder, Tuned
from netrun.backends.cpu.machine import LINE, VECTORS, usable_cores
from netrun.backends.cpu.pool import Job, Launch, address
from netrun.backends.reference import Arrays, Backend, Call, in_turn
from netrun.plan.graph import Epilogue, Node, Order, Shape
from netrun.plan.layout import plain


class CpuBackend(Backend):
    def __init__(self, threads: int | None = None) -> None:
        super().__init__(np.float32)
        self.threads = threads or usable_cores()
        self._workspace = self._floats(LINE)
        self._scratch = self._floats(self.threads * LINE).reshape(self.threads, -1)

    def __str__(self) -> str:
        return f"CPU ({self.threads} thread{'s' * (self.threads > 1)}, {VECTORS}, float32)"

    def tuned(self, node: Node) -> Tuned | None:
        found = TUNED.get(type(node.op))
        if found is None or not (found.epilogue or node.epilogue == Epilogue()):
            return None
        return found if all(value.size for value in (*node.reads(), *node.writes())) and found.applies(node) else None

    def absorbs(self, node: Node) -> bool:
        found = self.tuned(node)
        return found is not None and found.epilogue

    def demands(self, node: Node) -> Sequence[Order | None]:
        found = self.tuned(node)
        return found.orders(node) if found else super().demands(node)

    def parameter_order(self, shape: Shape) -> Order:
        return convolution.FILTER_ORDER if len(shape) == 4 else plain(shape)

    def bind(self, nodes: Sequence[Node], arrays: Arrays) -> Call:
        calls: list[Call] = []
        for is_tuned, run in itertools.groupby(nodes, lambda node: self.tuned(node) is not None):
            if is_tuned:
                calls.append(self._job(list(run), arrays))
            else:
                calls += (self.bind_definition(node, arrays) for node in run)
        return in_turn(calls)

    def _job(self, nodes: Sequence[Node], arrays: Arrays) -> Job:
        binder = Binder(arrays, self.threads, address(self._workspace))
        launches: list[Launch] = []
        for node in nodes:
            binder.start(node)
            launches += TUNED[type(node.op)].lower(node.op, binder)
        if binder.scratch_size > self._scratch.shape[1]:
            self._scratch = self._floats(self.threads * binder.scratch_size).reshape(self.threads, -1)
        if binder.workspace_size > self._workspace.size:
            self._workspace = self._floats(binder.workspace_size)
            return self._job(nodes, arrays)
        return Job(launches, self._scratch, (arrays, binder.kept, self._workspace))

    def _floats(self, count: int) -> NDArray[np.float32]:
        return self.allocate(4 * count).view(np.float32)
