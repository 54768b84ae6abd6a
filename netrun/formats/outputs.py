"""The one policy by which netrun writes, moves and deletes files: nothing that it did not just make is destroyed.

An output is made in a hidden folder, and takes its name only once it is whole. It never takes the place of one of the
job's inputs, of a folder that holds anything, or of a write-protected file. Any other file that has the name is kept as
NAME.previous-N, and hands on its permissions. A pipe or a device is written to, and stays what it is.
"""

import enum
import filecmp
import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from netrun import system
from netrun.errors import FileError
from netrun.formats.files import PathLike, accessing
from netrun.logs import log

NAME_SHOWN = 50  # characters of an output's name that its hidden folder has, which may take 4 bytes each


class Earlier(enum.Enum):
    """What becomes of a different file that has an output's name."""

    KEEP = enum.auto()  # as NAME.previous-N
    REFUSE = enum.auto()  # it stays, and nothing is written
    REPLACE = enum.auto()  # for netrun's own caches, and for a script's call that replaces a file in Caffe too


@contextmanager
def writing(path: PathLike, inputs: Iterable[PathLike] = (), earlier: Earlier = Earlier.KEEP) -> Iterator[Path]:
    """Gives the place to make a file or folder, which becomes `path` if the block ends without an error."""
    with writing_together([Path(path)], inputs, earlier) as (place,):
        yield place


@contextmanager
def writing_together(
    paths: Sequence[Path], inputs: Iterable[PathLike] = (), earlier: Earlier = Earlier.KEEP
) -> Iterator[list[Path]]:
    """Gives a place for each of several outputs of one folder. None takes its name before all are made."""
    check(paths, inputs)
    with drafting(paths) as places:
        yield places
        publish(places, paths, earlier)


def write_output(
    path: PathLike, content: bytes, inputs: Iterable[PathLike] = (), earlier: Earlier = Earlier.KEEP
) -> None:
    with writing(path, inputs, earlier) as place:
        place.write_bytes(content)


def write_whole(path: PathLike, content: bytes) -> None:
    """Writes a file in place of any earlier one; see `Earlier.REPLACE`."""
    write_output(path, content, earlier=Earlier.REPLACE)


def check(paths: Iterable[PathLike], inputs: Iterable[PathLike] = ()) -> None:
    """Raises an error if an output could not take its name. The inputs are looked at only if a name is taken."""
    taken = []
    for path in map(Path, paths):
        with accessing(path, "write"):
            if path.is_file() or path.is_dir():
                taken.append(path)
    for source in inputs if taken else ():
        for path in taken:
            with suppress(OSError):  # a missing input is reported by whatever reads it
                if path.samefile(source):
                    raise FileError(f"{path} is also an input; choose another name for the output")
    for path in taken:
        with accessing(path, "write"):
            if path.is_dir() and any(path.iterdir()):
                raise FileError(f"the folder {path} exists already; remove it, or choose another name")
            if _is_protected(path):
                raise FileError(f"cannot write {path}: it is write-protected")


@contextmanager
def drafting(paths: Sequence[Path]) -> Iterator[list[Path]]:
    """Gives places with the outputs' own names, in a hidden folder that is then removed with whatever it holds."""
    with accessing(paths[0], "write"):
        home = Path(tempfile.gettempdir()) if _is_stream(paths[0]) else Path(os.path.realpath(paths[0])).parent
        name = paths[0].name[:NAME_SHOWN] * (home.suffix != ".partial")  # Windows' paths end at 260 characters
        folder = home / f".{name}.{os.urandom(4).hex()}.partial"
        folder.mkdir(system.DRAFTS_MODE)
        try:
            yield [folder / (path.name or "output") for path in paths]
        except FileError as error:
            shown = os.path.join(paths[0].parent, "").removeprefix(f".{os.sep}")  # noqa: PTH118
            raise type(error)(str(error).replace(f"{folder}{os.sep}", shown)) from None
        finally:
            try:
                folder.rmdir()
            except OSError:  # its drafts were not published
                shutil.rmtree(folder, ignore_errors=True)


def publish(places: Sequence[Path], paths: Sequence[Path], earlier: Earlier) -> None:
    """Gives finished drafts their names, in order, once they are all on the disk."""
    check(paths)
    for place, path in zip(places, paths, strict=True):
        with accessing(path, "write"):
            if (earlier is Earlier.REFUSE or place.is_dir()) and would_displace(place, path):
                raise FileError(f"{path} exists already; remove it, or choose another name")
            for file in filter(Path.is_file, [place, *place.rglob("*")]):
                with file.open("r+b") as stream:
                    os.fsync(stream.fileno())
    for place, path in zip(places, paths, strict=True):
        with accessing(path, "write"):
            if _is_stream(path):
                with place.open("rb") as source, path.open("wb") as sink:
                    shutil.copyfileobj(source, sink)
                continue
            target = Path(os.path.realpath(path))
            if target.exists():
                _hand_on_access(target, place)
            if earlier is Earlier.KEEP and would_displace(place, path):
                set_aside(target if path.is_symlink() else path)
            elif place.is_dir() and target.is_file():  # which is empty
                target.unlink()
            elif place.is_dir() and target.is_dir():  # likewise; Windows replaces no folder
                target.rmdir()
            place.replace(target)


def would_displace(place: Path, path: Path) -> bool:
    """Whether `path` is a file that holds something other than the draft at `place` does."""
    if not (path.is_file() and path.stat().st_size):
        return False
    filecmp.clear_cache()  # it trusts times
    return not (place.is_file() and filecmp.cmp(place, path, shallow=False))


def set_aside(path: Path, suffix: str = "") -> Path:
    """Moves a file or folder to the first free NAME.previous-N, which `suffix` then ends. Returns that."""
    with accessing(path, "move"):
        moved = path.rename(_free_name(str(path).removesuffix(suffix), suffix))
    log.warning("Moved the earlier %s to %s", path, moved)
    return moved


def set_aside_together(paths: Iterable[Path], name: Path) -> Path:
    """Moves files into a new folder, the first free NAME.previous-N. Returns that."""
    folder = _free_name(str(name))
    with accessing(folder, "move earlier files to"):
        folder.mkdir()
        for path in paths:
            path.rename(folder / path.name)
    return folder


def discard(paths: Sequence[Path]) -> None:
    """Deletes files of one folder that the caller has proved its own, unless one of them is write-protected."""
    with accessing(paths[0], "delete"):
        if not any(path.exists() and _is_protected(path) for path in paths):
            with suppress(OSError):  # not every system syncs folders
                descriptor = os.open(paths[0].parent, os.O_RDONLY)
                try:
                    os.fsync(descriptor)  # what takes their place reaches the disk before they leave it
                finally:
                    os.close(descriptor)
            for path in paths:
                path.unlink(missing_ok=True)


def clear_drafts(prefix: Path) -> None:
    """Removes the hidden folders that killed processes left while they wrote PREFIX_iter_* or PREFIX_metrics.*."""
    stems = (re.escape(f"{prefix.name}{end}"[:NAME_SHOWN]) for end in ("_iter_", "_metrics.", "."))
    draft = re.compile(rf"\.({'|'.join(stems)}).*\.partial")
    for folder in prefix.parent.glob(".*.partial"):
        if draft.fullmatch(folder.name):
            shutil.rmtree(folder, ignore_errors=True)


def _free_name(stem: str, suffix: str = "") -> Path:
    return next(Path(name) for n in itertools.count(1) if not os.path.lexists(name := f"{stem}.previous-{n}{suffix}"))


def _hand_on_access(old: Path, new: Path) -> None:
    system.copy_owner(old, new)
    if old.is_dir() == new.is_dir():
        with suppress(OSError):
            shutil.copymode(old, new)


def _is_stream(path: Path) -> bool:
    return path.exists() and not (path.is_file() or path.is_dir())


def _is_protected(path: Path) -> bool:
    return not path.stat().st_mode & 0o222
