"""Copies between the host and the device that the host does not wait for. They go through pinned memory."""

import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netrun.plan.graph import Array

OVERLAP_BYTES = 1 << 16  # a smaller upload is not worth a second stream

_pinned = weakref.WeakValueDictionary[int, NDArray[np.uint8]]()  # by address; CuPy pins memory for every GPU


class _Slot:
    """What one copy at a time needs. `memory` is the pinned array that it reads or writes, which it keeps alive."""

    def __init__(self, cupy: Any, size: int) -> None:
        self.size = size
        self.own: NDArray[np.uint8] | None = None
        self.memory: NDArray[Any]
        self.on_device: Array | None = None
        self.arrived, self.finished = (cupy.cuda.Event(disable_timing=True) for _ in range(2))


class Transfers:
    """Arrays must be C-contiguous, and the device active. A slot is used again once its last copy has finished.

    `current` makes the device current, for what is called from elsewhere.
    """

    def __init__(self, cupy: Any, stream: Any, current: Callable[[], AbstractContextManager[None]]) -> None:
        self._cupy, self._stream, self._second = cupy, stream, cupy.cuda.Stream(non_blocking=True)
        self._current = current
        self._slots: dict[int, deque[_Slot]] = defaultdict(deque)  # by size, oldest first

    def pinned(self, size: int) -> NDArray[np.uint8]:
        """Bytes that `upload` sends from where they are. They return to CuPy's pool when nothing refers to them."""
        with self._current():
            memory = np.frombuffer(memoryview(self._cupy.cuda.alloc_pinned_memory(size)), np.uint8, size)
        _pinned[memory.ctypes.data] = memory
        return memory

    def upload(self, array: Array, values: Any, overlap: bool) -> None:
        """With `overlap` the bytes travel while earlier work still runs, and only a copy on the device waits for it."""
        slot = self._take(array)
        if self._is_ready(values, array):
            slot.memory = values
        else:
            self._stage(slot, array)[...] = values
        address = slot.memory.ctypes.data
        if overlap and array.nbytes >= OVERLAP_BYTES:
            if slot.on_device is None:
                slot.on_device = self._cupy.empty(slot.size, "uint8")
                self._stream.synchronize()  # the pool may hand out memory that the first stream is still using
            slot.on_device.data.copy_from_host_async(address, array.nbytes, self._second)
            slot.arrived.record(self._second)
            self._stream.wait_event(slot.arrived)
            array.data.copy_from_device_async(slot.on_device.data, array.nbytes, self._stream)
        else:
            array.data.copy_from_host_async(address, array.nbytes, self._stream)
        slot.finished.record(self._stream)
        self._slots[slot.size].append(slot)

    def download(self, arrays: Sequence[Array]) -> Callable[[], list[NDArray[Any]]]:
        """Start copying. The result, to be called once, waits for the values as they are now."""
        slots = [self._take(array) for array in arrays]
        for slot, array in zip(slots, arrays, strict=True):
            array.data.copy_to_host_async(self._stage(slot, array).ctypes.data, array.nbytes, self._stream)
            slot.finished.record(self._stream)

        def collect() -> list[NDArray[Any]]:
            values = []
            with self._current():
                for slot in slots:
                    slot.finished.synchronize()
                    values.append(slot.memory.copy())
                    self._slots[slot.size].appendleft(slot)
            return values

        return collect

    def _is_ready(self, values: Any, array: Array) -> bool:
        """Whether the values are pinned, and laid out as the array is."""
        return (
            isinstance(values, np.ndarray)
            and (values.shape, values.dtype, values.flags.c_contiguous) == (array.shape, array.dtype, True)
            and values.ctypes.data in _pinned
        )

    def _stage(self, slot: _Slot, array: Array) -> NDArray[Any]:
        """The slot's own memory, in the array's shape and type."""
        if slot.own is None:
            slot.own = self.pinned(slot.size)
        slot.memory = slot.own[: array.nbytes].view(array.dtype).reshape(array.shape)
        return slot.memory

    def _take(self, array: Array) -> _Slot:
        assert array.flags.c_contiguous
        size = 1 << max(array.nbytes - 1, 255).bit_length()
        slots = self._slots[size]
        return slots.popleft() if slots and slots[0].finished.done else _Slot(self._cupy, size)
