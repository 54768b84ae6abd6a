"""The GPU's optional optimisations.

No check without a GPU can show that these work, so each stays off until tools/gpu-check has passed it on the
machine, with the same GPU and libraries. NETRUN_GPU_OPTIONS, a list separated by commas, overrides that.
"""

import hashlib
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from netrun.errors import FileError, require, suggestion
from netrun.formats.files import accessing, cache_folder, write_whole

CHECKED = {
    "graphs": "replay each pass as a CUDA graph",
    "overlap": "upload batches on a second stream",
    "autotune": "time cuDNN's plans, with and without a fused bias and ReLU, and remember the fastest",
}
OPTIONS = CHECKED | {"nondeterministic": "allow cuDNN plans whose rounding differs from run to run"}


class Notes:
    """What has been found out about one kind of GPU with one set of libraries. It is only a cache."""

    def __init__(self, description: Mapping[str, str]) -> None:
        self._folder = cache_folder() / f"gpu-{_digest(sorted(description.items()))}"

    def read(self, subject: object) -> str | None:
        with suppress(OSError):
            return self._path(subject).read_text(errors="replace")
        return None

    def write(self, subject: object, text: str) -> None:
        with suppress(FileError), accessing(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            write_whole(self._path(subject), text.encode())

    def record_passed(self, options: Collection[str]) -> None:
        self.write("passed", ",".join(options))

    def options(self) -> frozenset[str]:
        asked = os.environ.get("NETRUN_GPU_OPTIONS")
        if asked is None:
            return frozenset(CHECKED).intersection((self.read("passed") or "").split(","))
        names = frozenset(asked.replace(",", " ").split())
        for name in names:
            require(name in OPTIONS, f"NETRUN_GPU_OPTIONS has {name!r}{suggestion(name, OPTIONS, listing=True)}")
        return names

    def _path(self, subject: object) -> Path:
        return self._folder / _digest(subject)


def _digest(subject: object) -> str:
    return hashlib.sha256(repr(subject).encode()).hexdigest()[:16]
