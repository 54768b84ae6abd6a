"""Memory on a GPU, and runs of tuned nodes bound to calls on its stream. Any other node runs its definition on CuPy."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netrun.backends.cuda import (  # noqa: F401 (each registers its ops)
    bfloat16,
    channels,
    convolution,
    elementwise,
    scores,
    update,
    windows,
)
from netrun.backends.cuda.binding import Binder, tuned
from netrun.backends.cuda.cudnn_plans import Problem
from netrun.backends.cuda.device import open_device
from netrun.backends.reference import Arrays, Call, in_turn
from netrun.backends.tuning import Tuned, TunedBackend
from netrun.errors import DeviceError
from netrun.plan import ops
from netrun.plan.graph import REAL, Array, Node, Order, Shape, Value
from netrun.plan.layout import channels_last

# With bfloat16 these still work in float32, as do all vectors: statistics, biases and labels.
_ALWAYS_SINGLE = (
    ops.Softmax,
    ops.SoftmaxGradient,
    ops.Labelled,
    ops.PrepareImages,
    ops.BroadcastScale,
    ops.LSTMStep,
    ops.LSTMStepGradient,
)
_REDUCTIONS = ops.Moments, ops.ChannelSums, ops.ProductSum  # from bfloat16 data to float32 vectors


class CudaBackend(TunedBackend):
    registry = tuned
    lag = 2

    def __init__(self, number: int = 0, precision: str = "float32", options: Collection[str] | None = None) -> None:
        super().__init__(np.float32)
        self.device, self.precision = open_device(number), precision
        self.xp, self.place = self.device.cupy, f"GPU {number}"
        self.options = self.device.notes.options() if options is None else frozenset(options)
        if precision == "bfloat16" and float(self.device.description["Compute capability"]) < 8:
            raise DeviceError(f"GPU {number} has no bfloat16, which needs compute capability 8.0")
        self._workspace = self.allocate(1)

    def __str__(self) -> str:
        details = ", ".join([self.device.description["Name"], self.precision, *sorted(self.options)])
        return f"GPU {self.device.number} ({details})"

    def problem(self, node: Node) -> Problem:
        return convolution.problem_of(node, self.precision, "nondeterministic" not in self.options)

    def tuned(self, node: Node) -> Tuned | None:
        found = super().tuned(node)
        if (
            found
            and isinstance(node.op, convolution.KINDS)
            and not convolution.first_plan(self.device, self.problem(node))
        ):
            return None
        return found

    def narrowed(self, node: Node, narrow: Collection[Value]) -> Collection[int]:
        """cuDNN's operands are bfloat16, and other ops work in it once their data comes that way."""
        if self.precision != "bfloat16" or isinstance(node.op, _ALWAYS_SINGLE) or not self.tuned(node):
            return ()
        if isinstance(node.op, convolution.KINDS):
            return 0, 1, len(node.inputs)
        if not any(value in narrow for value in node.inputs):
            return ()
        values = enumerate((*node.inputs, *node.outputs))
        data = [slot for slot, value in values if value and value.dtype == REAL and len(value.shape) >= 2]
        if isinstance(node.op, _REDUCTIONS):
            return [slot for slot in data if slot < len(node.inputs)]
        return data if {0, len(node.inputs)} <= set(data) else ()

    def parameter_order(self, shape: Shape) -> Order:
        return channels_last(shape)

    def dtype(self, value: Value, narrow: bool = False) -> np.dtype[Any]:
        return bfloat16.STORED if narrow else super().dtype(value)

    def allocate(self, size: int) -> Array:
        return self.device.allocate(size)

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
        self.device.stream.synchronize()

    def bind(self, nodes: Sequence[Node], arrays: Arrays) -> Call:
        with self.device.active():
            call = super().bind(nodes, arrays)

        def run() -> None:
            with self.device.active():
                call()

        return run

    def bind_tuned(self, nodes: Sequence[Node], arrays: Arrays) -> Call:
        binder = Binder(self, arrays, self._workspace.data.ptr)
        calls = self.lower(nodes, binder)
        if binder.workspace_size > self._workspace.size:
            self._workspace = self.allocate(binder.workspace_size)
            return self.bind_tuned(nodes, arrays)
        binder.kept.append(self._workspace)
        everything = in_turn(calls)

        def call(owner: Binder = binder) -> None:  # the owner keeps alive what the calls point into
            everything()

        return self.device.replayed(call) if "graphs" in self.options and len(calls) > 1 else call
