"""One GPU, with the stream and the cuDNN handle that all of netrun's work on it goes through."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from netrun.backends import staging
from netrun.backends.cuda import driver
from netrun.backends.cuda.options import Notes
from netrun.backends.cuda.transfers import Transfers
from netrun.backends.reference import Call
from netrun.errors import DeviceError
from netrun.logs import log
from netrun.plan.graph import Array

_LIBRARIES = "cupy", "cupy_backends", "cuda", "nvmath", "cudnn"
_ADVICE = {  # by CUDA's error
    2: "its memory, or the host's, is full; `nvidia-smi` lists the processes that use it",
    driver.NOT_INITIALISED: driver.AFTER_FORK,
    46: "another process has it to itself; choose another with --gpu",
}


class OutOfMemoryError(DeviceError):
    """The GPU's memory cannot hold what was asked for."""


class Device:
    def __init__(self, number: int) -> None:
        self.number = number
        self.cupy, self.cudnn = driver.libraries(number)
        self.description = driver.describe(number)
        self.notes = Notes(self.description)
        self.failure: str | None = None  # any thread may set this, once results can no longer be trusted
        self._device, self._warned = self.cupy.cuda.Device(number), False
        with self.current():
            self.stream = self.cupy.cuda.Stream(non_blocking=True)
            self.transfers = Transfers(self.cupy, self.stream, self.current)
            self.handle = self.cudnn.create_handle()
            self.cudnn.set_stream(handle=self.handle, stream=self.stream.ptr)
        self.module = functools.cache(self._module)
        staging.use(self.transfers.pinned)

    @contextmanager
    def current(self) -> Iterator[None]:
        """CUDA's calls inside go to this device, and their errors become DeviceErrors."""
        try:
            # CuPy goes back to the device before, which in a new thread is GPU 0, and that would take GPU 0 too.
            if not self.cupy.cuda.driver.ctxGetCurrent():
                self._device.use()
            with self._device:
                yield
        except Exception as error:
            # cuDNN's frontend raises plain RuntimeErrors.
            if type(error) is not RuntimeError and type(error).__module__.partition(".")[0] not in _LIBRARIES:
                raise
            advice = _ADVICE.get(getattr(error, "status", 0), "`netrun device_query --check` tests it")
            raise DeviceError(
                self.failure or f"GPU {self.number} failed ({driver.first_line(error)}); {advice}"
            ) from error
        if self.failure:
            raise DeviceError(self.failure)

    @contextmanager
    def active(self, wanted: int = 0) -> Iterator[None]:
        """CuPy's calls inside go to this device and stream. `wanted` is the bytes that they ask for, if known."""
        with self.current():
            try:
                with self.stream:
                    yield
            except self.cupy.cuda.memory.OutOfMemoryError:
                pool = self.cupy.get_default_memory_pool()
                needed, available = pool.used_bytes() + wanted, pool.total_bytes() + self._device.mem_info[0]
                raise OutOfMemoryError(
                    f"out of memory on GPU {self.number}: the net needs at least {needed / 2**30:.1f} GiB, and "
                    f"{available / 2**30:.1f} GiB are available; lower batch_size, and raise iter_size to make up "
                    "for it"
                ) from None

    def synchronize(self) -> None:
        """Wait for the calls made so far."""
        with self.current():
            self.stream.synchronize()

    def allocate(self, size: int) -> Array:
        """Zeroed bytes. CuPy's pool aligns them to 256 bytes or more."""
        with self.active(size):
            return self.cupy.zeros(size, "uint8")

    def _module(self, source: str) -> Any:
        return self.cupy.RawModule(code=source)

    def replayed(self, call: Call) -> Call:
        """The call runs as it is once, which loads its code, and from then on as a graph. It must allocate nothing."""
        following: Call | None = None
        warm = False

        def replay() -> None:
            nonlocal warm, following
            if not warm:
                warm = True
                return call()
            following = following or self._captured(call)
            following()

        return replay

    def _captured(self, call: Call) -> Call:
        """The launch of the call's graph or, if that cannot be made, the call itself. Capturing runs nothing."""
        try:
            self.stream.begin_capture()
            try:
                call()
            finally:
                graph = self.stream.end_capture()
        except Exception as error:  # if the call is at fault, it fails again by itself
            if not self._warned:
                log.warning("A pass cannot be a CUDA graph (%s), so it runs call by call", driver.first_line(error))
            self._warned = True
            return call
        return functools.partial(graph.launch, self.stream)

    def milliseconds(self, call: Callable[[], None], repeats: int = 3) -> float:
        call()
        start = self.stream.record()
        for _ in range(repeats):
            call()
        stop = self.stream.record()
        stop.synchronize()
        return self.cupy.cuda.get_elapsed_time(start, stop) / repeats


open_device = functools.cache(Device)
