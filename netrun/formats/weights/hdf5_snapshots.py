"""Reads and writes the HDF5 forms of a caffemodel and a solverstate."""

import io
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from netrun.errors import FileError, located
from netrun.formats import schema
from netrun.formats.files import PathLike, accessing
from netrun.formats.hdf5_files import opened
from netrun.formats.limits import MOST_VALUES
from netrun.formats.outputs import write_whole
from netrun.formats.schema import Message
from netrun.formats.weights import blobs
from netrun.formats.weights.blobs import Floats, StoredArray


def is_hdf5(path: PathLike) -> bool:
    with accessing(path), open(path, "rb") as file:  # noqa: PTH123
        return file.read(4) == b"\x89HDF"


@contextmanager
def _reading(path: PathLike, description: str) -> Iterator[Any]:
    try:
        with opened(path) as file:
            yield file
    except (OSError, KeyError, ValueError, TypeError, AttributeError, RuntimeError, OverflowError, DecodeError):
        raise FileError(f"{path} is not a {description}, or is cut short or damaged") from None


def _write(path: PathLike, groups: list[str], datasets: Mapping[str, Any]) -> None:
    import h5py  # slow to import

    content = io.BytesIO()
    with h5py.File(content, "w") as file:
        for name in groups:
            file.require_group(name)
        file.update(datasets)
    write_whole(path, content.getvalue())


def read_weights(path: PathLike) -> dict[str, list[StoredArray | None]]:
    """Returns each layer's arrays. A shared one is stored only with its first layer, and is None or missing after."""
    slots: dict[str, dict[int, StoredArray]] = defaultdict(dict)

    def visit(name: str, item: Any) -> None:
        if hasattr(item, "dtype"):
            layer, _, slot = name.rpartition("/")
            if item.external or item.is_virtual:
                raise FileError(f"{path}: layer {layer!r} keeps its values in another file")
            if item.size > MOST_VALUES:
                raise FileError(f"{path}: layer {layer!r} has a blob past the limit of {MOST_VALUES:,} values")
            slots[layer][int(slot)] = StoredArray(np.asarray(item, np.float32), four_axes=False)

    with _reading(path, "caffemodel") as file:
        file["data"].visititems(visit)
    return {layer: [arrays.get(slot) for slot in range(min(max(arrays), 99) + 1)] for layer, arrays in slots.items()}


def check_names(blobs: Collection[tuple[str, int]]) -> None:
    """Raises an error unless each (layer, slot) can be a data set's path, in which a slash starts a group."""
    taken = {f"{layer}/{slot}" for layer, slot in blobs}
    for layer, _ in blobs:
        parts = layer.split("/")
        groups = ("/".join(parts[:count]) for count in range(1, len(parts) + 1))
        if {"", "."} & set(parts) or "\0" in layer or not taken.isdisjoint(groups):
            raise FileError(f"HDF5 cannot hold the layer name {layer!r}; rename it, or use the binary format")


def write_weights(
    path: PathLike,
    data: Mapping[tuple[str, int], Floats],
    diffs: Mapping[tuple[str, int], Floats],
    **extras: bytes,
) -> None:
    with located(f"cannot write {path}"):
        check_names(data)
    sides = {"data": data, "diff": diffs}
    datasets = {
        f"{side}/{layer}/{slot}": np.float32(x) for side, arrays in sides.items() for (layer, slot), x in arrays.items()
    }
    extra = {name: np.frombuffer(content, np.uint8) for name, content in extras.items() if content}
    _write(path, ["data"], {**datasets, **extra})


def read_extra(path: PathLike, name: str) -> bytes:
    with _reading(path, "caffemodel") as file:
        return file[name][()].tobytes() if name in file else b""


def read_state(path: PathLike) -> Message:
    with _reading(path, "solverstate") as file:
        state = schema.StoredState(learned_net=file["learned_net"][()].decode())
        state.iter, state.current_step = (int(file[name][0]) for name in ("iter", "current_step"))
        for slot in range(len(file["history"])):
            blobs.store(state.history.add(), np.asarray(file["history"][str(slot)]))
    state.run.MergeFrom(read_run(path))
    return state


def read_run(path: PathLike) -> Message:
    with _reading(path, "solverstate") as file:
        return schema.StoredState().run.FromString(file["netrun"][()].tobytes() if "netrun" in file else b"")


def write_state(path: PathLike, state: Message) -> None:
    datasets = {
        "iter": np.array([state.iter], np.int32),
        "current_step": np.array([state.current_step], np.int32),
        "learned_net": np.array(state.learned_net.encode(), f"S{len(state.learned_net.encode()) + 1}"),
        "netrun": np.frombuffer(state.run.SerializeToString(), np.uint8),
    }
    _write(
        path,
        ["history"],
        datasets | {f"history/{i}": blobs.to_array(blob).values for i, blob in enumerate(state.history)},
    )
