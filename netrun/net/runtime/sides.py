"""A blob's shape as Python gets it: a tuple that, like pycaffe's, a script may change for its own use."""

from collections.abc import Iterator
from typing import Any


class Sides(tuple[int, ...]):
    """Assigning to an item changes this object alone, as in `shape[0] = 1; blob.reshape(*shape)`."""

    def __setitem__(self, index: Any, sides: Any) -> None:
        edited = list(self)
        edited[index] = sides
        vars(self)["edited"], self.__class__ = tuple(edited), _Edited

    def __reduce__(self) -> tuple[Any, ...]:
        return Sides, (tuple(self),)


class _Edited(Sides):
    """A tuple's own items are fixed, so all that reads them is given the edited ones."""

    edited: tuple[int, ...]

    def __iter__(self) -> Iterator[int]:
        return iter(self.edited)

    def __radd__(self, other: Any) -> Any:
        return other + self.edited


def _delegate(name: str) -> None:
    setattr(_Edited, name, lambda self, *arguments: getattr(self.edited, name)(*arguments))


for _name in "getitem", "len", "contains", "eq", "ne", "hash", "add", "repr":
    _delegate(f"__{_name}__")
