"""`netrun caffe-root`: writes a folder that stands in for a built Caffe."""

import shlex
import sys
from pathlib import Path

from netrun.errors import FileError
from netrun.formats.files import PathLike, accessing, write_whole

TOOLS = ("caffe", "compute_image_mean", "convert_imageset", "extract_features")
_MARK = "# Written by `netrun caffe-root`, which replaces only files that have this line.\n"


def write_root(folder: PathLike) -> None:
    """Write python/caffe and build/tools. If another's file is in the way, nothing is written."""
    files = {Path(folder, "python/caffe/__init__.py"): f"{_MARK}import netrun.alias\n\nnetrun.alias.install()\n"}
    for tool in TOOLS:
        command = shlex.join([sys.executable, "-m", "netrun", *([] if tool == "caffe" else [tool])])
        for name in tool, f"{tool}.bin":
            files[Path(folder, "build/tools", name)] = f'#!/bin/sh\n{_MARK}exec {command} "$@"\n'
    with accessing(folder, "write in"):
        if foreign := [str(path) for path in files if _is_foreign(path)]:
            raise FileError(f"netrun did not write {', '.join(foreign)}; move that away, or choose another folder")
        for parent in {path.parent for path in files}:
            parent.mkdir(parents=True, exist_ok=True)
        for path, text in files.items():
            write_whole(path, text.encode(errors="surrogateescape"))
            if text.startswith("#!"):
                mode = path.stat().st_mode
                path.chmod(mode | (mode & 0o444) >> 2)  # whoever may read it may run it


def _is_foreign(path: Path) -> bool:
    return path.is_symlink() or (path.exists() and not (path.is_file() and _MARK.encode() in path.read_bytes()))
