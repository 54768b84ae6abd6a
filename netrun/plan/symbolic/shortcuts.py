"""Recordings that stand in for a slow function of sizes, and the marks that make code record well.

Outside a recording, each mark does nothing. A marked function takes its symbols by position.
"""

import functools
from collections.abc import Callable, Hashable
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar, cast

from netrun.errors import NetrunError
from netrun.logs import log
from netrun.plan.symbolic.recording import Recording, Symbol, pattern

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])

MOST_RECORDINGS = 32  # of one function; the least recently used go
RECORDING_COST = 8  # in ordinary calls
ROOM = 2  # how many times its size in the example a value may be

_current: ContextVar[Recording | None] = ContextVar("recording", default=None)


class Shortcuts:
    """Recordings of one function, each good for the arguments that take the same branches.

    The first is due after `patience` calls. While they do not pay for themselves, each takes twice as long to be due.
    """

    def __init__(self, patience: int) -> None:
        self._functions: list[Callable[..., Any]] = []
        self._parts: dict[Hashable, Callable[..., Any]] = {}
        self._patience, self.recorded, self.hits, self._misses = patience, 0, 0, 0

    def find(self, *arguments: Any) -> Any:
        """The function's result, or None if no recording is good for these arguments."""
        functions = self._functions
        for function in functions:
            try:
                result = function(*arguments)
            except NetrunError:  # the usual way will say where
                break
            if result is not None:
                if function is not functions[0]:
                    self._functions = [function, *(other for other in functions if other is not function)]
                self.hits += 1
                return result
        self._misses += 1
        return None

    def clear(self) -> None:
        self._functions, self._parts = [], {}

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """The function's result, by the quickest way."""
        if (result := self.find(*arguments)) is None:
            result = function(*arguments)
            if self.is_due():
                self.record(function, *arguments)
        return cast(T, result)

    def is_due(self) -> bool:
        """Whether to `record` for the arguments that were last not found."""
        unpaid = max(self.recorded - self.hits // RECORDING_COST, 0)
        return self._misses >= (2**unpaid if self.recorded else self._patience)

    def record(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Call it with these arguments as usual first, so that no cache on its way is filled with symbols."""
        self.recorded, self._misses, recording = self.recorded + 1, 0, Recording(self._parts)
        try:
            result = _within(recording, function, *map(recording.parameter, arguments))
            found = recording.function(recording.parameters, recording.term(result), guarded=True)
            self._functions = [found, *self._functions[: MOST_RECORDINGS - 1]]
        except Exception as error:  # some code takes nothing but a true int; it goes on being called as usual
            log.debug("Sizes cannot be planned for ahead: %r", error, exc_info=True)
        finally:
            recording.close()


def step(function: Function) -> Function:
    """Marks a function that is recorded as one call, where its arguments vary. It may then do anything with them."""

    def recorded(recording: Recording, function: Any, *arguments: Any) -> Any:
        return recording.call(function, *arguments) if recording.term(arguments).varies else function(*arguments)

    return _marked(function, recorded)


def live(function: Function) -> Function:
    """Like `step`, for a function whose result may change even though its arguments do not."""
    return _marked(function, Recording.call)


def apart(function: Function) -> Function:
    """Like `step`, but each call has shortcuts of its own. Its branches then do not multiply those of the others."""

    def recorded(recording: Recording, function: Any, *arguments: Any) -> Any:
        found: dict[str, Symbol] = {}
        key, symbols = pattern((function, arguments), found, {}), [*found.values()]
        if key not in recording.parts:
            rebuild = recording.function(symbols, recording.term(arguments), guarded=False)
            recording.parts[key] = functools.partial(Shortcuts(patience=2).call, lambda *x: function(*rebuild(*x)))
        return recording.call(recording.parts[key], *symbols)

    return _marked(function, recorded)


def by_example(function: Function) -> Function:
    """Marks a choice that only affects speed. What suits the example is then taken for the other sizes too."""

    def recorded(recording: Recording, function: Any, *arguments: Any) -> Any:
        return function(*recording.term(arguments).value)

    return _marked(function, recorded)


def varies(*sizes: int) -> bool:
    """Whether any is a symbol. What is worked out from one is likely to serve a single pass."""
    return any(isinstance(size, Symbol) for size in sizes)


def room(size: int) -> int:
    """How much memory to set aside for this size. It is a plain number, so that addresses do not depend on sizes."""
    if not varies(size):
        return size
    ample: int = ROOM * by_example(int)(size)
    _ = size <= ample  # adds the guard
    return ample


def later(x: T) -> Callable[[], T]:
    """In a recording: a function that builds x, for what is seldom needed."""
    recording = _current.get()
    assert recording
    build = recording.function(recording.parameters, recording.term(x), guarded=False)
    return cast(Callable[[], T], recording.call(functools.partial, build, *recording.parameters))


def _marked(function: Function, recorded: Callable[..., Any]) -> Function:
    @functools.wraps(function)
    def marked(*arguments: Any, **options: Any) -> Any:
        if (recording := _current.get()) is None:
            return function(*arguments, **options)
        return _within(
            None, recorded, recording, functools.partial(function, **options) if options else function, *arguments
        )

    return cast(Function, marked)


def _within(recording: Recording | None, function: Callable[..., T], *arguments: Any) -> T:
    """Calls the function with this recording as the current one. No interrupt can leave it so."""
    context = copy_context()
    context.run(_current.set, recording)
    return context.run(function, *arguments)
