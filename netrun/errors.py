"""The exceptions that netrun raises, and the helpers that word them."""

import difflib
import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class NetrunError(Exception):
    """The base class: something is wrong with the input, and the message says what and where."""


class FileError(NetrunError):
    """A file cannot be read or written, or does not hold what it should."""


class DefinitionError(NetrunError):
    """A net or solver asks for something impossible."""


class DataError(NetrunError):
    """A record or label is unusable."""


class DeviceError(NetrunError):
    """A device or its software is missing, or its memory is too small."""


class DivergenceError(NetrunError):
    """The loss or the weights are no longer finite."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise DefinitionError(message)


@contextmanager
def located(place: str) -> Iterator[None]:
    """Put `place` in front of the message of any netrun error raised inside."""
    try:
        yield
    except NetrunError as error:
        raise type(error)(f"{place}: {error}") from None


@contextmanager
def also(builtin: type[Exception]) -> Iterator[None]:
    """Make any netrun error raised inside an instance of `builtin` too, for scripts that catch what pycaffe raises."""
    try:
        yield
    except NetrunError as error:
        if isinstance(error, builtin):
            raise
        kinds = getattr(error, "kinds", (type(error),))
        raise _joined_error((*kinds, builtin), str(error)).with_traceback(error.__traceback__) from None


def _joined_error(kinds: tuple[type, ...], message: str) -> Exception:
    return _joined_class(kinds)(message)


@functools.cache
def _joined_class(kinds: tuple[type, ...]) -> type[Exception]:
    members = {
        "kinds": kinds,
        "__str__": Exception.__str__,  # KeyError would put the message in quotes
        "__reduce__": lambda error: (_joined_error, (kinds, str(error))),  # pickle cannot find the class by its name
    }
    return type(kinds[0].__name__, kinds, members)


def suggestion(name: str, known: Iterable[str], *, listing: bool = False) -> str:
    """The end of a message about an unknown name: the nearest known one or, with `listing`, else all of them."""
    folded = {candidate.lower(): candidate for candidate in known}
    if folded.get(name.lower()) == name:  # `require` words its message whether or not it is needed
        return ""
    for nearest in difflib.get_close_matches(name.lower(), folded, n=1, cutoff=0.7):
        return f"; did you mean {folded[nearest]!r}?"
    return f"; known: {', '.join(sorted(folded.values()))}" if listing else ""


def shape_text(shape: Iterable[int]) -> str:
    return " x ".join(map(str, shape)) or "scalar"
