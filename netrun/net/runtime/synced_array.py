"""Keeps the C-ordered NumPy array that Python sees in step with a backend's storage."""

import math
import weakref
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from netrun.backends import Backend
from netrun.plan.graph import Array, Shape

Loan = weakref.ref[NDArray[Any]] | None  # to the base of the arrays that Python was given, which lives while any does

_latest = object()


def note_disturbance() -> None:
    """Some parameter of some net is being shown to Python, written to but not by its solver, or given other storage."""
    global _latest
    _latest = object()


def latest_disturbance() -> object:
    """While this stays the same object, a look at the parameters that found nothing to do would find nothing again."""
    return _latest


class Watcher(Protocol):
    def before_change(self, tensor: "Tensor") -> None:
        """The tensor's values may be about to change."""


class Tensor:
    """An array that a backend stores and Python may hold.

    While there is a `mirror`, it holds the values; otherwise `array` does; with neither, every value is `default`.

    The mirror lasts as long as Python holds an array exported from it, and until the next pass after that.
    Where the storage is pinned, it is its own mirror. An interrupt between any two statements loses no values.
    """

    def __init__(self, backend: Backend, shape: Shape, default: float = 0) -> None:
        self.backend, self.shape, self.default = backend, shape, default
        self.array: Array | None = None
        self.mirror: NDArray[Any] | None = None
        self.given = False  # whether a pass has taken the values as its input, and none has replaced them
        self.volatile = False  # whether a pass or a solver may write to the storage at any time
        self.permanent = False  # whether it keeps one storage and shape for good, as a parameter's does
        self.resident = False  # whether a host layer uses it in every pass, so that its mirror is worth keeping
        self._memory: NDArray[Any] | None = None  # flat; the mirror is its start
        self._spare: NDArray[Any] | None = None  # a resident's last mirror, to be used again
        self._capacity = math.prod(shape)  # the most values that it has had
        self.writes = 0  # rises whenever the storage is written to, other than by a pass or a solver
        self._pinned = False
        self._reshaped = False  # by Python, since the last pass; it is likely to be again, so the mirror is kept
        self._returned = False  # whether the last pass returned it; the next is likely to, so the mirror is kept
        self._edited = False  # whether the mirror may have changed since it entered the storage
        self._entered: NDArray[Any] | None = None  # a copy of a held parameter as it entered, to tell an edit by
        self._loan: Loan = None
        self._result: Loan = None  # of what a pass returned
        self._watchers: list[weakref.ref[Watcher]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the values on the host, and belongs to no net."""
        empty = self.mirror is None and self.array is None
        return Loose, (self.backend.real, self.shape, self.default, None if empty else self.read())

    @property
    def version(self) -> object:
        """Equal to an earlier one only if a parameter's values are as they were then."""
        return object() if self.volatile else self.writes

    def watch(self, watcher: Watcher) -> None:
        """Tell it before a parameter can change, but for edits of an array that Python holds already."""
        self._watchers = [*filter(_alive, self._watchers), weakref.ref(watcher)]

    def count_write(self) -> None:
        self.writes += 1
        self._disturb()

    def _disturb(self) -> None:
        if self.permanent:
            note_disturbance()

    def before_change(self) -> None:
        self._disturb()
        for reference in self._watchers:
            if watcher := reference():
                watcher.before_change(self)

    def make_volatile(self) -> None:
        if not self.volatile:
            self.before_change()
            self.volatile = True
            self._disturb()

    def as_entered(self) -> NDArray[Any]:
        """A parameter's values, which have just entered the storage, in an array that will not change."""
        return np.array(self.read()) if self._entered is None or self.volatile else self._entered

    def pin(self, array: Array) -> None:
        """Use this storage for good. Python then gets the storage itself, where it can."""
        self.array, self._pinned = array, self.backend.xp is np and array.flags.c_contiguous and self.mirror is None

    def export(self) -> NDArray[Any]:
        """The values, for Python to read, write and hold."""
        base = self._lend(self._loan)
        self._loan = weakref.ref(base)
        return base[: math.prod(self.shape)].reshape(self.shape)

    def export_result(self) -> NDArray[Any]:
        """Like `export`, but `spare_result` can part the array from the blob."""
        base = self._lend(self._result)
        self._result, self._returned = weakref.ref(base), True
        return base[: math.prod(self.shape)].reshape(self.shape)

    def spare_result(self) -> None:
        """Leave a result that is held as it is, unless Python holds the blob's own array too."""
        if _alive(self._result) and not _alive(self._loan):
            self._use(np.array(self.read(), order="C"))

    def read(self) -> NDArray[Any]:
        """The values, to look at now."""
        if (mirror := self.mirror) is not None:
            return mirror
        if self.array is None:
            return np.full(self.shape, self.default, self.backend.real)
        return self.backend.read(self.array)

    def write(self, values: ArrayLike) -> None:
        self.before_change()
        if self.array is None:
            self.replace(values)
            return
        self.writes, self._entered = self.writes + 1, None
        if self.mirror is not None:
            self.mirror[...] = values
        self.backend.write(self.array, values)
        self.count_write()

    def replace(self, values: ArrayLike) -> None:
        """Take these values on the host, leaving the storage alone: a backward pass may still read that."""
        if self.mirror is None:
            mirror = np.empty(self.shape, self.backend.real)
            mirror[...] = values
            self._use(mirror)
        else:
            self.mirror[...] = values
        self.array = None

    def take(self, other: "Tensor") -> None:
        """Have the other's shape and values."""
        self.reshape(other.shape)
        if other.mirror is not None:
            self.replace(other.mirror)

    def give(self, values: ArrayLike) -> None:
        """Take an input's values just before a forward pass, with as few copies as can be."""
        (self.write if self.given else self.replace)(values)

    def enter(self, array: Array) -> None:
        """Put the values into `array`, before a pass reads them there."""
        self.reshape(array.shape)
        if (mirror := self.mirror) is None:
            if self.array is not array:
                self.backend.write(array, self.default if self.array is None else self.backend.read(self.array))
            self.array, self.given = array, True
            return
        held = self.is_held()
        if self.array is not array or self._may_differ(mirror):
            self._entered = None
            if mirror is not array:
                self.backend.write(array, mirror)
            self.count_write()
            self._entered = mirror.copy() if held and self.permanent and not self.volatile else None
        self.array, self.given, self._edited = array, True, held
        if not (held or self.resident or self._reshaped):
            self._drop_mirror()
        self._reshaped = False

    def enter_again(self, array: Array) -> None:
        """Put Python's edits of what the forward pass left into `array`, before a backward pass reads it."""
        if self.array is array and self.is_mirrored():
            self.enter(array)

    def is_held(self) -> bool:
        """Whether Python has an array that follows the values."""
        return _alive(self._loan) or _alive(self._result)

    def is_mirrored(self) -> bool:
        """Whether the values are on the host, where Python may have written to them."""
        return self.mirror is not None

    def leave(self, array: Array) -> None:
        """Take the values that a pass has written to `array`."""
        self.given = False
        self.reshape(array.shape)  # an in-place layer may have changed it
        self.array = array
        if (mirror := self.mirror) is not None:
            if not (self._returned or self.is_held()):
                self._drop_mirror()
            elif mirror is not array:
                self.backend.read_into(mirror, array)
        self._returned = False

    def vacate(self, keep: bool) -> None:
        """The storage is about to be put to another use."""
        if keep and self.array is not None:
            self._make_mirror()
        self.array = None

    def release(self) -> None:
        """Go back to the default, and to needing no memory."""
        self.array = None
        self._drop_mirror()

    def refill(self) -> None:
        """Go back to the default, before the layer runs that gives the values only that."""

    def before_host_layer(self) -> None:
        """Leave the storage before a host layer writes the values, as a backward pass may need the earlier ones."""
        self.vacate(keep=True)

    def after_host_layer(self) -> None:
        """Note that a host layer has written the values."""

    def reshape(self, shape: Shape, as_caffe: bool = False) -> None:
        """The mirror stays if the number of values does; else arrays exported so far no longer follow the blob.

        `as_caffe`, the values stay, in C order, unless there are to be more of them than ever before.
        """
        if shape == self.shape:
            return
        count = math.prod(shape)
        if count > self._capacity:
            stays, self._capacity = False, count
        elif self.array is None and self._memory is None:
            self.shape = shape
            return
        elif (
            (stays := as_caffe or count == math.prod(self.shape))
            and self.array is not None
            and (as_caffe or self.given)
        ):
            self._make_mirror()
        memory, self._reshaped = self._memory, as_caffe
        if memory is None or not stays:
            self.shape, self.array, self.mirror, self._memory, self._loan, self._result = shape, *[None] * 5
            return
        if count > memory.size:
            self._use(np.concatenate([memory, np.full(count - memory.size, self.default, memory.dtype)]), self.shape)
        assert self._memory is not None
        self.shape, self.array, self.mirror = shape, None, self._memory[:count].reshape(shape)

    def _lend(self, loan: Loan) -> NDArray[Any]:
        self.before_change()
        self._edited = True
        if loan and (base := loan()) is not None:
            return base
        self._make_mirror()
        # Views of this array keep it alive, and not just the memory, because its base is not an array.
        return np.asarray(memoryview(self._memory))  # type: ignore[arg-type]

    def _may_differ(self, mirror: NDArray[Any]) -> bool:
        if (entered := self._entered) is not None and not self.volatile:
            return not same_bits(mirror, entered)
        return self._edited or not self.resident

    def _make_mirror(self) -> None:
        if self._pinned:
            assert self.array is not None
            self.mirror, self._memory = self.array, self.array.reshape(-1)
            self._disturb()
        elif self.mirror is None:
            spare, self._spare = self._spare, None
            if spare is None or spare.shape != self.shape:
                spare = np.empty(self.shape, self.backend.real)
            if self.array is None:
                spare[...] = self.default
            else:
                self.backend.read_into(spare, self.array)
            self._use(spare)

    def _use(self, values: NDArray[Any], shape: Shape | None = None) -> None:
        """Make these C-ordered values the memory, and the first of them a mirror of `shape`, if it is given."""
        memory = values.reshape(-1)
        mirror = values if shape is None else memory[: math.prod(shape)].reshape(shape)
        self.mirror, self._memory, self._loan, self._result = mirror, memory, None, None
        self._disturb()

    def _drop_mirror(self) -> None:
        self._spare, self.mirror, self._memory, self._entered = self.mirror if self.resident else None, None, None, None


class Loose(Tensor):
    """A tensor on the host that no net has made."""

    from_python = True  # in a copy of an `Overwritten`: whether Python has ever written to that

    def __init__(self, real: np.dtype[Any], shape: Shape, default: float = 0, values: ArrayLike | None = None) -> None:
        super().__init__(Backend(real), shape, default)
        if values is not None:
            self.replace(values)


def same_bits(first: NDArray[Any], second: NDArray[Any]) -> bool:
    bits = f"u{first.itemsize}"
    return np.array_equal(first.view(bits), second.view(bits))


def _alive(reference: weakref.ref[Any] | None) -> bool:
    return reference is not None and reference() is not None
