"""The one block of working memory that all of a backend's passes share."""

from netrun.backends.cuda.device import Device
from netrun.plan.graph import Array

LARGEST_LIMIT = 4 << 30  # bytes
SHARE = 16  # of a card's memory, one part in this many may go to a cuDNN plan


class Workspace:
    """Calls hold addresses in it, so they must be bound again whenever `version` has changed.

    `limit` is the most that one of cuDNN's plans may ask for. It starts from the card's size, not from what is free,
    so that other processes do not change the plans and their rounding unless memory runs out.
    """

    def __init__(self, device: Device) -> None:
        self._device, self.version = device, 0
        self._memory: Array | None = None
        with device.active():
            self.limit = min(LARGEST_LIMIT, device.cupy.cuda.Device(device.number).mem_info[1] // SHARE)

    @property
    def address(self) -> int:
        return 0 if self._memory is None else self._memory.data.ptr

    @property
    def size(self) -> int:
        return 0 if self._memory is None else self._memory.size

    def grow(self, size: int) -> None:
        self._release()
        self._memory = self._device.allocate(size)

    def economise(self) -> bool:
        """Give the memory back, and lower the limit. Returns whether it could be lowered."""
        if not self.limit:
            return False
        self.limit = self.limit // 4 if self.limit >= 4 << 20 else 0
        self._release()
        return True

    def _release(self) -> None:
        self._memory, self.version = None, self.version + 1
        with self._device.active():  # the pool would split the block, and then never return it
            self._device.cupy.get_default_memory_pool().free_all_blocks()
