"""The reference backend, which runs each op's own definition. The others derive from it and override what is slow."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from netrun.backends.host_memory import require_memory
from netrun.errors import DeviceError
from netrun.plan import ops
from netrun.plan.graph import REAL, Array, Node, Order, Shape, Value
from netrun.plan.layout import plain
from netrun.plan.memory import ALIGNMENT
from netrun.plan.precision import BFLOAT16
from netrun.plan.symbolic import step

Call = Callable[[], None]
Arrays = Mapping[Value, Array]


class Backend:
    xp: Any = np
    place = "reference"  # backends with the same place can share parameters
    lag = 0  # how many iterations the solver may queue before it looks at a result
    # These, and the methods from `absorbs` to `size_of`, answer the planner. Its Target describes them.
    shares_launches = False
    most_centred = 0
    part_unit = 1

    def __init__(self, real: DTypeLike = np.float32) -> None:
        self.real = np.dtype(real)

    def __str__(self) -> str:
        return f"the reference backend in {self.real}"

    def choices(self) -> dict[str, str]:
        """What has been chosen by timing, and changes the rounding. A snapshot carries this."""
        return {}

    def adopt(self, choices: Mapping[str, str]) -> None:
        """Repeat another run's `choices` in the passes bound from now on, where they apply to this device."""

    def absorbs(self, node: Node) -> bool:
        return False

    def rewritten(self, forward: Sequence[Node], pinned: Collection[Value], cuts: Collection[int]) -> Sequence[Node]:
        return forward

    def packed(self, node: Node) -> Sequence[Node]:
        return [node]

    def takes_as_parts(self, node: Node) -> Collection[Value]:
        return ()

    def demands(self, node: Node, plain_inputs: bool) -> Sequence[Order | None]:
        return [None] * (len(node.inputs) + len(node.outputs))

    def parameter_order(self, shape: Shape) -> Order:
        return plain(shape)

    def short_type(self, node: Node) -> str | None:
        return None

    def takes_short(self, node: Node) -> Collection[Value]:
        return ()

    def dtype(self, value: Value, stored: str | None = None) -> np.dtype[Any]:
        """The type of the value's array. `stored` is the shorter type that a plan may have given it."""
        if stored == BFLOAT16:
            return np.dtype(np.uint16)  # NumPy has no such type, and kernels only need its bits
        return self.real if value.dtype == REAL else np.dtype(value.dtype)

    def size_of(self, value: Value, stored: str | None = None) -> int:
        return value.size * self.dtype(value, stored).itemsize

    def allocate(self, size: int) -> Array:
        """Aligned, zeroed bytes."""
        require_memory(size)
        try:
            memory = np.zeros(size + ALIGNMENT, np.uint8)
        except MemoryError:
            raise DeviceError(
                f"out of memory: the net needs another {size / 2**30:.1f} GiB; lower batch_size, and raise iter_size"
            ) from None
        return memory[-memory.ctypes.data % ALIGNMENT :][:size]

    def view(self, memory: Array, offset: int, value: Value, order: Order, dtype: str | None = None) -> Array:
        """The value's array, in `memory` from the byte `offset` on."""
        stored = memory[offset : offset + self.size_of(value, dtype)].view(self.dtype(value, dtype))
        return stored.reshape([value.shape[axis] for axis in order]).transpose([*map(order.index, range(len(order)))])

    def read(self, array: Array) -> NDArray[Any]:
        """The array's values on the host; the array itself if it is there already."""
        return array

    def read_into(self, target: NDArray[Any], array: Array) -> None:
        target[...] = self.read(array)

    def write(self, array: Array, values: Any) -> None:
        array[...] = values

    def upload(self, array: Array, values: Any) -> None:
        """Like `write`, to a C-contiguous array, without waiting for the calls before it."""
        array[...] = values

    def download(self, arrays: Sequence[Array]) -> Callable[[], list[NDArray[Any]]]:
        """The result, to be called once, gives what these C-contiguous arrays hold after the calls so far."""
        copies = [array.copy() for array in arrays]
        return lambda: copies

    def synchronize(self) -> None:
        """Wait for the calls made so far."""

    def bind(self, nodes: Sequence[Node], arrays: Arrays) -> Call:
        """One call that runs the nodes in order."""
        return in_turn([self.bind_definition(node, arrays) for node in nodes])

    @step
    def bind_definition(self, node: Node, arrays: Arrays) -> Call:
        inputs, outputs = ([value and arrays[value] for value in values] for values in (node.inputs, node.outputs))
        epilogue = [(op, [arrays[value] for value in operands]) for op, operands in node.epilogue]
        xp = self.xp
        # A sum over an empty batch is zero. Only Concat makes something of an empty input.
        empty = not all(value.size for value in node.reads()) and not isinstance(node.op, ops.Concat)

        def call() -> None:
            with np.errstate(all="ignore"):
                if empty:
                    results = tuple(xp.zeros(value.shape if value else 0) for value in node.outputs)
                else:
                    results = node.op.compute(xp, *inputs)
                for output, result in zip(outputs, results if isinstance(results, tuple) else (results,), strict=False):
                    if output is None:
                        continue
                    result = result.reshape(output.shape)
                    for op, operands in epilogue if output is outputs[0] else ():
                        result = op.compute(xp, result, *operands)
                    output[...] = result

        return call


@step
def in_turn(calls: Sequence[Call]) -> Call:
    def call() -> None:
        for each in calls:
            each()

    return calls[0] if len(calls) == 1 else call
