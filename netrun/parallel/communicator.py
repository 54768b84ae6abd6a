"""NCCL's communicator, and the thread that makes it, watches it and closes it.

NCCL waits for ever on a broken link, and making or closing a communicator waits for the other ranks. So none of that
happens on the thread that trains. Times count only once every rank has queued a sum: a slow rank is no fault.
"""

import atexit
import os
import threading
import time
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from netrun.backends.cuda import driver
from netrun.backends.cuda.device import Device
from netrun.errors import DeviceError, require
from netrun.parallel.team import Team

TICK_SECONDS = 0.1
CLOSING_SECONDS = 5  # that a process which is ending waits for the other ranks to close too


def patience() -> int:
    """The seconds after which a link counts as broken."""
    text = os.environ.get("NETRUN_NCCL_SECONDS", "300")
    require(text.isdecimal() and int(text), f"NETRUN_NCCL_SECONDS must be a whole number above 0, not {text!r}")
    return int(text)


class Communicator:
    """A failure becomes the device's, so that no result that a broken sum has spoilt can be read."""

    def __init__(self, team: Team, device: Device) -> None:
        self._team, self._device, self._nccl, self._patience = team, device, driver.nccl(), patience()
        self._due: deque[Any] = deque()  # the events that end the rounds which every rank has queued
        self._unmatched = False  # whether a sum is queued that another rank may never queue
        self._closing = threading.Event()
        os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")  # connect now, within the time limit, not in the first sum
        with device.current():
            uid = None if team.rank else self._nccl.get_unique_id()
        made = Future[Any]()
        self._thread = threading.Thread(target=self._live, args=(team.first(uid), made), name="nccl", daemon=True)
        self._thread.start()
        try:
            self._handle = made.result(self._patience)
        except TimeoutError:
            self.close()
            raise DeviceError(self._worded(f"the ranks had not connected after {self._patience} seconds")) from None
        atexit.register(self._close_and_wait)

    def add(self, array: Any, stream: Any) -> None:
        """Queue the sum of a float32 array over the ranks, in place."""
        if self._device.failure:
            raise DeviceError(self._device.failure)
        nccl, address, self._unmatched = self._nccl, array.data.ptr, True
        try:
            self._handle.allReduce(address, address, array.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, stream.ptr)
        except nccl.NcclError as error:
            raise DeviceError(self._device.failure or self._worded(error)) from None

    def expect(self, event: Any) -> None:
        """Wait until every rank has queued the sums so far. From then on this event, which follows them, is due."""
        try:
            self._team.gather(None)
        except BaseException:
            self.close()
            raise
        self._due.append(event)
        self._unmatched = False

    def close(self) -> None:
        """Have the communicator closed once the sums that are due have finished. This does not wait."""
        self._closing.set()

    def _close_and_wait(self) -> None:
        self.close()
        self._thread.join(CLOSING_SECONDS)

    def _live(self, uid: bytes, made: Future[Any]) -> None:
        with suppress(DeviceError), self._device.current():  # `failure` tells the thread that trains
            try:
                handle = self._nccl.NcclCommunicator(self._team.size, uid, self._team.rank)
            except Exception as error:
                made.set_exception(DeviceError(self._worded(f"{error}; each rank needs a GPU of its own")))
                return
            made.set_result(handle)
            if cause := self._watch(handle):
                self._device.failure = self._worded(cause)
                self._team.abandon(self._device.failure)
            if cause or self._unmatched:
                handle.abort()  # ends its kernels, and so any wait for them
            else:
                handle.destroy()
        atexit.unregister(self._close_and_wait)

    def _watch(self, handle: Any) -> str | None:
        """Returns what went wrong, or None once it is time to close."""
        waited = 0.0  # counted in ticks, so that the time for which a job was suspended is left out
        while True:
            try:
                while self._due and self._due[0].done:
                    self._due.popleft()
                    waited = 0
                if self._due or (self._unmatched and not self._closing.is_set()):
                    handle.check_async_error()
            except RuntimeError as error:  # NCCL's or CUDA's
                return driver.first_line(error)
            if self._closing.is_set() and not self._due:
                return None
            if waited >= self._patience:
                return f"a sum that every rank had started made no progress for {self._patience} seconds"
            waited += TICK_SECONDS * bool(self._due)
            time.sleep(TICK_SECONDS)

    def _worded(self, cause: object) -> str:
        return f"NCCL failed on GPU {self._device.number}: {cause}; NCCL_DEBUG=WARN tells more"
