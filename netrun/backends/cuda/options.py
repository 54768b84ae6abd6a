"""The GPU's optimisations, and the notes that are kept about a kind of GPU."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from netrun import system
from netrun.errors import FileError, require, suggestion
from netrun.formats.files import accessing, cache_folder
from netrun.formats.outputs import write_whole

CHECKED = {  # each is on unless it fails the self-check
    "graphs": "replay each pass as a CUDA graph",
    "overlap": "upload batches on a second stream",
    "autotune": "time cuDNN's plans, and remember the fastest",
}
OPTIONS = CHECKED | {"nondeterministic": "allow cuDNN plans whose rounding differs from run to run"}


def chosen() -> frozenset[str]:
    """The options that NETRUN_GPU_OPTIONS lists, separated by commas, or else the default ones."""
    names = frozenset(os.environ.get("NETRUN_GPU_OPTIONS", ",".join(CHECKED)).replace(",", " ").split())
    for name in names:
        require(name in OPTIONS, f"NETRUN_GPU_OPTIONS has {name!r}{suggestion(name, OPTIONS, listing=True)}")
    return names


class Notes:
    """What has been found out about one kind of GPU with one set of libraries. It is only a cache."""

    def __init__(self, description: Mapping[str, str]) -> None:
        self._folder = cache_folder() / f"gpu-{_digest(sorted(description.items()))}"

    def read(self, subject: object) -> str | None:
        with suppress(OSError):
            return self._path(subject).read_text("utf-8", "replace")
        return None

    def write(self, subject: object, text: str) -> None:
        with suppress(FileError), accessing(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            write_whole(self._path(subject), text.encode())

    @contextmanager
    def locked(self, subject: object = "") -> Iterator[None]:
        """Other processes that lock this subject wait meanwhile, unless the cache cannot be written or locked."""
        with ExitStack() as stack:
            with suppress(OSError):
                self._folder.mkdir(parents=True, exist_ok=True)
                system.lock(stack.enter_context(self._path(subject).with_suffix(".lock").open("ab")))
            yield

    def _path(self, subject: object) -> Path:
        return self._folder / _digest(subject)


def _digest(subject: object) -> str:
    return hashlib.sha256(repr(subject).encode()).hexdigest()[:16]
