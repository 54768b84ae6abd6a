"""Sums stretches of the gradients over the ranks, wherever they are stored."""

from collections.abc import Iterator
from contextlib import contextmanager

from netrun.backends import Backend
from netrun.backends.cuda import driver
from netrun.backends.cuda.device import Device
from netrun.errors import DeviceError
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
    """On a stream of its own, which events tie to the backend's. The host waits for neither."""

    overlaps = True

    def __init__(self, team: Team, weight: float, device: Device) -> None:
        super().__init__(team, weight)
        self._device, self._nccl = device, driver.nccl()
        cuda = self._device.cupy.cuda
        with self._calling():
            uid = team.first(None if team.rank else self._nccl.get_unique_id())
            self._communicator = self._nccl.NcclCommunicator(team.size, uid, team.rank)
            # The lower number is the higher priority: the sums must not queue behind the backward pass.
            self._stream = cuda.Stream(non_blocking=True, priority=-1)
            self._ready, self._done = (cuda.Event(disable_timing=True) for _ in range(2))

    def start(self, array: Array) -> None:
        nccl, address = self._nccl, array.data.ptr
        with self._calling(), self._stream:
            self._ready.record(self._device.stream)
            self._stream.wait_event(self._ready)
            array *= self._weight
            self._communicator.allReduce(
                address, address, array.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, self._stream.ptr
            )

    def finish(self) -> None:
        with self._calling():
            self._done.record(self._stream)
            self._device.stream.wait_event(self._done)

    @contextmanager
    def _calling(self) -> Iterator[None]:
        try:
            with self._device.active():
                yield
        except self._nccl.NcclError as error:
            raise DeviceError(
                f"NCCL failed on GPU {self._device.number} ({error}); each rank needs a GPU of its own, "
                "and NCCL_DEBUG=WARN tells more"
            ) from None


def sums_on(backend: Backend, team: Team, weight: float) -> HostSums:
    device = getattr(backend, "device", None)
    return NcclSums(team, weight, device) if device else HostSums(team, weight)
