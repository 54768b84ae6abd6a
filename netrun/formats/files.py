"""Finding and reading files, with errors that name them."""

import codecs
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

from google.protobuf.message import DecodeError

from netrun.errors import FileError
from netrun.formats.schema import Message

PathLike = str | os.PathLike[str]

SWAPPED = "the arguments may be swapped: the prototxt comes first, then the weights"


@contextmanager
def accessing(path: PathLike, verb: str = "read") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(f"cannot {verb} {path}: {error.strerror or error}") from None


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "netrun")


def resolve(name: str, named_in: Path) -> Path:
    """Find a file from the working directory, as Caffe does, or else from beside the file that names it."""
    for candidate in Path(name), named_in.parent / name:
        with accessing(candidate):
            if name and candidate.exists():
                return candidate
    folders = dict.fromkeys(str(folder.resolve()) for folder in (Path(), named_in.parent))
    raise FileError(f"{name!r} does not exist" + ("" if Path(name).is_absolute() else f" in {' or '.join(folders)}"))


@dataclass(frozen=True)
class Buffer(os.PathLike[str]):
    """A file's content in memory, which the readers of prototxts and caffemodels take in place of a path."""

    name: str  # for messages
    content: bytes

    def __fspath__(self) -> str:
        return self.name

    __str__ = __fspath__


def open_binary(path: PathLike) -> BinaryIO:
    return BytesIO(path.content) if isinstance(path, Buffer) else Path(path).open("rb")


def read_bytes(path: PathLike, most: int = -1) -> bytes:
    """The whole file, or its first `most` bytes."""
    with accessing(path), open_binary(path) as file:
        content = file.read(most)
    if not content:
        raise FileError(f"{path} is empty")
    if content.startswith(b"version https://git-lfs"):
        raise FileError(f"{path} is a Git LFS pointer, not the file itself; fetch that with `git lfs pull`")
    if content[:200].removeprefix(codecs.BOM_UTF8).lstrip().lower().startswith((b"<!doctype", b"<html")):
        raise FileError(f"{path} is a web page; download the raw file")
    return content


def is_text(content: bytes) -> bool:
    """Whether the content starts without control characters, which every binary message here has."""
    return not re.search(rb"[\0-\x08\x0e-\x19]", content[:4096])


def read_binary(path: PathLike, kind: Any, description: str) -> Message:
    content = read_bytes(path)
    try:
        return kind.FromString(content)
    except DecodeError:
        raise FileError(f"{path} is not a {description}, or is cut short") from None
