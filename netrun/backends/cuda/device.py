"""One GPU, with the stream and the cuDNN handle that all of netrun's work on it goes through."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from netrun.backends.cuda import driver
from netrun.backends.cuda.options import Notes
from netrun.backends.cuda.transfers import Transfers
from netrun.backends.reference import Call
from netrun.errors import DeviceError
from netrun.plan.graph import Array


class Device:
    def __init__(self, number: int) -> None:
        self.number = number
        self.cupy, self.cudnn = driver.libraries(number)
        self.description = driver.describe(number)
        self.notes = Notes(self.description)
        self._device = self.cupy.cuda.Device(number)
        with self._device:
            self.stream = self.cupy.cuda.Stream(non_blocking=True)
            self.transfers = Transfers(self.cupy, self.stream)
            self.handle = self.cudnn.create_handle()
            self.cudnn.set_stream(handle=self.handle, stream=self.stream.ptr)
        self.module = functools.cache(self._module)

    @contextmanager
    def active(self, wanted: int = 0) -> Iterator[None]:
        """CuPy's calls inside go to this device and stream. `wanted` is the bytes that they ask for, if known."""
        try:
            with self._device, self.stream:
                yield
        except self.cupy.cuda.memory.OutOfMemoryError:
            with self._device:
                pool = self.cupy.get_default_memory_pool()
                needed, available = pool.used_bytes() + wanted, pool.total_bytes() + self._device.mem_info[0]
            raise DeviceError(
                f"out of memory on GPU {self.number}: the net needs at least {needed / 2**30:.1f} GiB, and "
                f"{available / 2**30:.1f} GiB are available; lower batch_size, and raise iter_size to make up for it"
            ) from None

    def allocate(self, size: int) -> Array:
        """Zeroed bytes. CuPy's pool aligns them to 256 bytes or more."""
        with self.active(size):
            return self.cupy.zeros(size, "uint8")

    def _module(self, source: str) -> Any:
        return self.cupy.RawModule(code=source)

    def replayed(self, call: Call) -> Call:
        """The call runs as it is once, which loads its code, and from then on as a graph. It must allocate nothing."""
        warm, graph = False, None

        def replay() -> None:
            nonlocal warm, graph
            if not warm:
                warm = True
                return call()
            if graph is None:
                self.stream.begin_capture()
                try:
                    call()
                finally:
                    captured = self.stream.end_capture()
                graph = captured
            graph.launch(self.stream)

        return replay

    def milliseconds(self, call: Callable[[], None], repeats: int = 3) -> float:
        call()
        start = self.stream.record()
        for _ in range(repeats):
            call()
        stop = self.stream.record()
        stop.synchronize()
        return self.cupy.cuda.get_elapsed_time(start, stop) / repeats


open_device = functools.cache(Device)
