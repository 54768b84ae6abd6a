"""Memory on a GPU, and runs of tuned nodes bound to calls on its stream. Any other node runs its definition on CuPy."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netrun.backends import bfloat16
from netrun.backends.cuda.autotune import Tuner, has_plan
from netrun.backends.cuda.binding import CudaBinder, tuned
from netrun.backends.cuda.cudnn_plans import WORTH_COMPILING
from netrun.backends.cuda.device import OutOfMemoryError, open_device
from netrun.backends.cuda.lowering import (  # noqa: F401 (each registers its ops)
    channels,
    convolution,
    covariance,
    elementwise,
    gather,
    movement,
    multibox,
    pooling,
    scores,
    update,
)
from netrun.backends.cuda.options import chosen
from netrun.backends.cuda.workspace import Workspace
from netrun.backends.reference import Arrays, Call, in_turn
from netrun.backends.tuning import Tuned, TunedBackend
from netrun.errors import DeviceError
from netrun.plan import bottlenecks, ops
from netrun.plan.graph import Array, Node, Order, Shape, Value
from netrun.plan.layout import channels_last
from netrun.plan.ops.normalization import RectifiedNorm
from netrun.plan.precision import BFLOAT16, PRODUCTS

_WRITE_PARTS = ops.ChannelAffine, RectifiedNorm, ops.MaxPool, ops.AveragePool, ops.LRN, ops.Interpolate


class CudaBackend(TunedBackend):
    registry = tuned
    lag = 2
    shares_launches = True
    part_unit = 8  # the widest pack

    def __init__(self, number: int = 0, precision: str = "float32", options: Collection[str] | None = None) -> None:
        super().__init__(np.float32)
        self.device, self.precision = open_device(number), precision
        self.xp, self.place = self.device.cupy, f"GPU {number}"
        self.options = chosen() if options is None else frozenset(options)
        if precision == BFLOAT16 and float(self.device.description["Compute capability"]) < 8:
            raise DeviceError(f"GPU {number} has no bfloat16, which needs compute capability 8.0")
        self._workspace = Workspace(self.device)
        self._tuner = Tuner(
            self.device, self._workspace, precision, "nondeterministic" not in self.options, "autotune" in self.options
        )

    def __str__(self) -> str:
        details = ", ".join([self.device.description["Name"], self.precision, *sorted(self.options)])
        return f"GPU {self.device.number} ({details})"

    def choices(self) -> dict[str, str]:
        return dict(self._tuner.choices)

    def adopt(self, choices: Mapping[str, str]) -> None:
        self._tuner.choices.update(choices)

    def tuned(self, node: Node) -> Tuned | None:
        found = super().tuned(node)
        if found and isinstance(node.op, PRODUCTS):
            problem = convolution.problem_of(node, self.precision, self._tuner.deterministic)
            return found if has_plan(self.device, problem) else None
        return found

    def rewritten(self, forward: Sequence[Node], pinned: Collection[Value], cuts: Collection[int]) -> Sequence[Node]:
        if self.precision == BFLOAT16 and not cuts:  # whose own rounding hides the folding's
            forward = bottlenecks.fold_norms(forward, pinned, self.absorbs)
        return super().rewritten(forward, pinned, cuts)

    def takes_as_parts(self, node: Node) -> Collection[Value]:
        if isinstance(node.op, ops.Slice) and node.op.axis == 1 and self.tuned(node):
            return {value for step in node.epilogue for value in step.operands}.difference(node.inputs)
        return [node.output] if node.outputs and self.writes_part(node) else ()

    def writes_part(self, node: Node) -> bool:
        # Only a kernel that cuDNN compiles can. For a smaller result, the Concat's one copy is the better.
        direct = isinstance(node.op, ops.Convolution) and node.output.size >= WORTH_COMPILING
        able = isinstance(node.op, _WRITE_PARTS) or (direct and self.precision != "float32")
        return able and self.tuned(node) is not None

    def short_type(self, node: Node) -> str | None:
        return BFLOAT16 if self.precision == BFLOAT16 and self.tuned(node) else None

    def parameter_order(self, shape: Shape) -> Order:
        return channels_last(shape)

    def allocate(self, size: int) -> Array:
        while True:
            try:
                return self.device.allocate(size)
            except OutOfMemoryError:
                if not self._workspace.economise():
                    raise

    def read(self, array: Array) -> NDArray[Any]:
        with self.device.active():
            values = array.get()
        return bfloat16.widen(values) if values.dtype == bfloat16.STORED else values

    def write(self, array: Array, values: Any) -> None:
        values = bfloat16.narrow(values) if array.dtype == bfloat16.STORED else np.asarray(values, array.dtype)
        with self.device.active():
            array[...] = self.xp.asarray(values)

    def upload(self, array: Array, values: Any) -> None:
        with self.device.active():
            self.device.transfers.upload(array, values, "overlap" in self.options)

    def download(self, arrays: Sequence[Array]) -> Callable[[], list[NDArray[Any]]]:
        with self.device.active():
            return self.device.transfers.download(arrays)

    def synchronize(self) -> None:
        self.device.synchronize()

    def bind(self, nodes: Sequence[Node], arrays: Arrays) -> Call:
        with self.device.active():
            call = super().bind(nodes, arrays)

        def run() -> None:
            with self.device.active():
                call()

        return run

    def bind_tuned(self, nodes: Sequence[Node], arrays: Arrays) -> Call:
        lowered, version = self._lower(nodes, arrays), self._workspace.version

        def call() -> None:
            nonlocal lowered, version
            if version != self._workspace.version:
                lowered, version = self._lower(nodes, arrays), self._workspace.version
            lowered()

        return call

    def _lower(self, nodes: Sequence[Node], arrays: Arrays) -> Call:
        """The nodes' calls, in a workspace that holds them. If memory is short, they take leaner plans."""
        while True:
            binder = CudaBinder(self.device, self._tuner, arrays, self._workspace.address)
            calls = binder.lower(nodes)
            if binder.workspace_size <= self._workspace.size:
                break
            try:
                self._workspace.grow(binder.workspace_size)
            except OutOfMemoryError:
                if not self._workspace.economise():
                    raise
        everything = in_turn(calls)

        def call(owner: CudaBinder = binder) -> None:  # the owner keeps alive what the calls point into
            everything()

        return self.device.replayed(call) if "graphs" in self.options and len(calls) > 1 else call
