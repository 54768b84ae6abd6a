"""Kinds of a solver's attributes, which make sure that no assignment to one is ignored."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

Held = TypeVar("Held")


class _Named:
    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name


class ReadOnly(_Named, Generic[Held]):
    """A part that the solver was built with."""

    def __init__(self, get: Callable[[Any], Held]) -> None:
        self._get = get

    def __get__(self, solver: Any, owner: type) -> Held:
        return self if solver is None else self._get(solver)  # type: ignore[return-value]

    def __set__(self, solver: Any, value: object) -> None:
        raise AttributeError(f"a solver's {self.name} cannot be replaced; build another solver")


class FixedList(list[Held]):
    """A list of parts that the solver was built with."""

    def __setitem__(self, index: Any, value: Any) -> None:
        raise TypeError("a solver's nets cannot be replaced; build another solver")


class Setting(_Named):
    """The field of this name in the solver's `param`."""

    def __get__(self, solver: Any, owner: type) -> Any:
        return self if solver is None else getattr(solver.param, self.name)

    def __set__(self, solver: Any, value: object) -> None:
        setattr(solver.param, self.name, value)
