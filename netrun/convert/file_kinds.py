"""Tells what each of the files given to a conversion is."""

from collections.abc import Sequence
from pathlib import Path

from netrun.errors import FileError
from netrun.formats.files import PathLike, accessing, is_text

SUFFIXES = {
    ".binaryproto": "binaryproto",
    ".caffemodel": "caffemodel",
    ".npy": "npy",
    ".npz": "npz",
    ".onnx": "onnx",
    ".prototxt": "prototxt",
    ".py": "pytorch",
    ".safetensors": "safetensors",
    ".solverstate": "solverstate",
}
WEIGHTS = ("caffemodel", "safetensors", "npz", "minerva")


def kind_of(path: Path) -> str:
    """Returns the file's format, by its suffix or else its content."""
    with accessing(path):
        if path.is_dir():
            if not any(path.glob("*.dat")):
                raise FileError(f"{path} is a folder, but no Minerva snapshot: it has no .dat files")
            return "minerva"
        with path.open("rb") as file:
            start = file.read(4096)
    kind = SUFFIXES.get(Path(path.name.lower().removesuffix(".h5")).suffix)
    if kind == "pytorch" or (not kind and start.startswith((b"PK\3\4", b"\x80"))):
        raise FileError(f"{path} is a program or a pickle, which netrun never runs; export its model to ONNX")
    return kind or ("prototxt" if is_text(start) else "caffemodel")


def by_kind(paths: Sequence[PathLike]) -> dict[str, Path]:
    """Returns the files, which may come in any order, by their kinds."""
    found: dict[str, Path] = {}
    for path in map(Path, paths):
        kind = kind_of(path)
        for other, earlier in found.items():
            if other == kind or {other, kind} <= set(WEIGHTS):
                raise FileError(
                    f"{earlier} and {path} are both {'weights' if kind in WEIGHTS else kind}; give only one"
                )
            if not {other, kind} <= {*WEIGHTS, "prototxt", "solverstate"}:
                raise FileError(f"{earlier} and {path} cannot be converted together")
        found[kind] = path
    return found
