"""Makes sure that a net is scored on labels that mean what its training labels did."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from netrun.data.database import CLASSES
from netrun.errors import DataError, FileError
from netrun.formats.datasets.class_names import first_conflict, read_class_names
from netrun.formats.files import resolve
from netrun.net.definition.wiring import NetChoice


def require_same_classes(train: NetChoice, tests: Iterable[NetChoice]) -> None:
    """Compares the databases that fill the same blob with labels. Only those made from class folders list theirs."""
    trained = dict(class_lists(train))
    for test in tests:
        for blob, path in class_lists(test):
            if blob in trained:
                require_same_numbers(trained[blob], path)


def class_lists(net: NetChoice) -> Iterator[tuple[str, Path]]:
    """Yields each blob of labels that comes from a database with a list of classes, and that list."""
    for spec in net.specs():
        if spec.data_param.source and len(spec.top) > 1:
            with suppress(FileError):
                yield spec.top[1], resolve(f"{spec.data_param.source}/{CLASSES}", net.definition.path)


def require_same_numbers(first: Path, second: Path) -> None:
    """Raises an error if two lists of classes give one name different numbers. Either may have names of its own."""
    if conflict := first_conflict(read_class_names(first), read_class_names(second)):
        name, one, other = conflict
        raise DataError(
            f"the class {name!r} is label {one} in {first}, but label {other} in {second}; "
            f"build that database again with `netrun dataset --classes {first}`"
        )
