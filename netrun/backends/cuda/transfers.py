"""Copies between the host and the device that the host does not wait for. They go through pinned memory."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netrun.plan.graph import Array

OVERLAP_BYTES = 1 << 16  # a smaller upload is not worth a second stream


class _Slot:
    def __init__(self, cupy: Any, size: int) -> None:
        self.memory = np.frombuffer(cupy.cuda.alloc_pinned_memory(size), np.uint8, size)
        self.address = self.memory.ctypes.data
        self.on_device: Array | None = None
        self.arrived, self.finished = (cupy.cuda.Event(disable_timing=True) for _ in range(2))

    def like(self, array: Array) -> NDArray[Any]:
        return self.memory[: array.nbytes].view(array.dtype).reshape(array.shape)


class Transfers:
    """Arrays must be C-contiguous, and the device active. A slot is used again once its last copy has finished."""

    def __init__(self, cupy: Any, stream: Any) -> None:
        self._cupy, self._stream, self._second = cupy, stream, cupy.cuda.Stream(non_blocking=True)
        self._slots: dict[int, deque[_Slot]] = defaultdict(deque)  # by size, oldest first

    def upload(self, array: Array, values: Any, overlap: bool) -> None:
        """With `overlap` the bytes travel while earlier work still runs, and only a copy on the device waits for it."""
        slot = self._take(array)
        slot.like(array)[...] = values
        if overlap and array.nbytes >= OVERLAP_BYTES:
            if slot.on_device is None:
                slot.on_device = self._cupy.empty(slot.memory.size, "uint8")
                self._stream.synchronize()  # the pool may hand out memory that the first stream is still using
            slot.on_device.data.copy_from_host_async(slot.address, array.nbytes, self._second)
            slot.arrived.record(self._second)
            self._stream.wait_event(slot.arrived)
            array.data.copy_from_device_async(slot.on_device.data, array.nbytes, self._stream)
        else:
            array.data.copy_from_host_async(slot.address, array.nbytes, self._stream)
        slot.finished.record(self._stream)
        self._slots[slot.memory.size].append(slot)

    def download(self, arrays: Sequence[Array]) -> Callable[[], list[NDArray[Any]]]:
        """Start copying. The result, to be called once, waits for the values as they are now."""
        slots = [self._take(array) for array in arrays]
        for slot, array in zip(slots, arrays, strict=True):
            array.data.copy_to_host_async(slot.address, array.nbytes, self._stream)
            slot.finished.record(self._stream)

        def collect() -> list[NDArray[Any]]:
            values = []
            for slot, array in zip(slots, arrays, strict=True):
                slot.finished.synchronize()
                values.append(slot.like(array).copy())
                self._slots[slot.memory.size].appendleft(slot)
            return values

        return collect

    def _take(self, array: Array) -> _Slot:
        assert array.flags.c_contiguous
        size = 1 << max(array.nbytes - 1, 255).bit_length()
        slots = self._slots[size]
        return slots.popleft() if slots and slots[0].finished.done else _Slot(self._cupy, size)
