"""Sums stretches of the gradients over the ranks, wherever they are stored."""

import weakref

from netrun.backends import Backend
from netrun.backends.cuda.device import Device
from netrun.parallel.communicator import Communicator
from netrun.parallel.team import Team
from netrun.plan.graph import Array


class HostSums:
    overlaps = False  # whether work can go on between `start` and `finish`

    def __init__(self, team: Team, weight: float) -> None:
        self._team, self._weight = team, weight

    def start(self, array: Array) -> None:
        """Replace the flat array, as the calls so far leave it, by its weighted sum over the ranks."""
        self._team.add(array, self._weight)

    def finish(self) -> None:
        """Later calls see the sums."""


class NcclSums(HostSums):
    """Sums by NCCL. On a stream of its own, which events tie to the backend's. The host waits for neither."""

    overlaps = True

    def __init__(self, team: Team, weight: float, device: Device) -> None:
        super().__init__(team, weight)
        self._device, self._communicator = device, Communicator(team, device)
        weakref.finalize(self, self._communicator.close)
        with device.active():
            # The lower number is the higher priority: the sums must not queue behind the backward pass.
            self._stream = device.cupy.cuda.Stream(non_blocking=True, priority=-1)
            self._ready = device.cupy.cuda.Event(disable_timing=True)

    def start(self, array: Array) -> None:
        with self._device.active(), self._stream:
            self._ready.record(self._device.stream)
            self._stream.wait_event(self._ready)
            array *= self._weight
            self._communicator.add(array, self._stream)

    def finish(self) -> None:
        with self._device.active():
            done = self._device.cupy.cuda.Event(disable_timing=True)
            done.record(self._stream)
            self._communicator.expect(done)
            self._device.stream.wait_event(done)


def sums_on(backend: Backend, team: Team, weight: float) -> HostSums:
    device = getattr(backend, "device", None)
    return NcclSums(team, weight, device) if device else HostSums(team, weight)
