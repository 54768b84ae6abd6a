"""A conversion's files appear only once they are all written and checked."""

import filecmp
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from netrun.errors import FileError
from netrun.formats.files import accessing, place_for_previous
from netrun.logs import log


@contextmanager
def staged(targets: Sequence[Path], sources: Sequence[Path]) -> Iterator[list[Path]]:
    """Places to write the targets, which are siblings, under their own names.

    The user named only the first. An earlier file in the place of another is moved aside.
    """
    first = targets[0]
    with accessing(first, "write"):
        if len(set(targets)) < len(targets):
            raise FileError(f"this conversion writes a {first.suffix} file beside {first}; choose another suffix")
        for target in filter(Path.exists, targets):
            if any(source.exists() and source.samefile(target) for source in sources):
                raise FileError(f"writing {target} would overwrite an input; choose another name")
        first.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".netrun-", suffix=".partial", dir=first.parent) as folder:
            places = [Path(folder, target.name) for target in targets]
            yield places
            if first.is_dir() and (places[0].is_file() or any(first.iterdir())):
                raise FileError(f"the folder {first} exists already")
            for place, target in reversed(list(zip(places, targets, strict=True))):
                if target != first and target.exists() and not filecmp.cmp(place, target, shallow=False):
                    log.warning("Moved the earlier %s to %s", target, target.rename(place_for_previous(target)))
                place.replace(target)
