"""Outputs that are too large to make in memory, and still appear whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from netrun.formats.files import accessing


@contextmanager
def aside(path: Path) -> Iterator[Path]:
    """A place to make a file or folder, which then becomes `path`. A folder that holds anything is never replaced."""
    target = path.resolve()
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    with accessing(path, "write"):
        try:
            yield partial
            partial.replace(target)
        finally:
            if partial.is_dir():
                shutil.rmtree(partial)
            partial.unlink(missing_ok=True)
