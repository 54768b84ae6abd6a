"""Keeps compiled CPU kernels on the disk, in place of Numba's cache.

Numba's shares an index between processes without a lock, runs whatever a damaged file holds, and fails where it cannot
write. Here each kernel is one file that appears whole, and begins with a checksum of its key and its content.
"""

import functools
import hashlib
import pickle
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from numba.core.ccallback import CFunc
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps

from netrun.errors import FileError
from netrun.formats.files import accessing
from netrun.formats.outputs import write_whole
from netrun.logs import log

CHECKSUM_BYTES = 32


def cached_cfunc(function: Callable[..., None], signature: Any, options: Mapping[str, Any], folder: Path) -> Any:
    """Like `numba.cfunc`. The folder's name must change whenever any source that is compiled in does."""
    compiled = CFunc(function, (signature.args, signature.return_type), {}, dict(options))
    compiled._cache = _Cache(function, folder)  # type: ignore[attr-defined]
    compiled.compile()
    return compiled


class _Cache:
    """Has the two methods that Numba calls."""

    def __init__(self, function: Callable[..., None], folder: Path) -> None:
        self._function, self._folder = function, folder

    def load_overload(self, signature: Any, context: Any) -> Any:
        path = self._path(context.codegen())
        with suppress(OSError):
            content = path.read_bytes()
            if content[:CHECKSUM_BYTES] == _checksum(path, content[CHECKSUM_BYTES:]):
                return CompileResult._rebuild(context, *pickle.loads(content[CHECKSUM_BYTES:]))
        _say_once(log.info, f"Compiling CPU kernels; later runs will find them in {self._folder.parent}")
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        assert not result.library.has_dynamic_globals, "an address in this process would be stored"
        path, content = self._path(result.codegen), dumps(result._reduce())
        try:
            with accessing(self._folder):
                self._folder.mkdir(parents=True, exist_ok=True)
            write_whole(path, _checksum(path, content) + content)
        except FileError:
            _say_once(log.warning, f"Cannot write in {self._folder.parent}, so every run compiles; set XDG_CACHE_HOME")

    def _path(self, codegen: Any) -> Path:
        function, code = self._function, self._function.__code__
        closure = dumps([cell.cell_contents for cell in function.__closure__ or ()])
        key = function.__qualname__, code.co_firstlineno, closure, codegen.magic_tuple(), sys.version_info[:2]
        digest = hashlib.sha256(repr(key).encode()).hexdigest()[:24]
        return self._folder / f"{Path(code.co_filename).stem}.{function.__name__}.{digest}"


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


@functools.cache
def _say_once(say: Callable[[str, str], None], text: str) -> None:
    say("%s", text)
