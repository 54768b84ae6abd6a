"""Weights as arrays with names, apart from any running net, and the table of the formats that hold them."""

import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from netrun.errors import FileError, require, suggestion
from netrun.formats import schema
from netrun.formats.files import accessing
from netrun.formats.schema import Message
from netrun.formats.weights import caffemodel
from netrun.formats.weights.blobs import StoredArray
from netrun.formats.weights.wire import raw
from netrun.logs import log

Weights = Mapping[str, Sequence[StoredArray | None]]  # by layer; None for a blob that an earlier layer has
Named = Mapping[str, NDArray[Any]]

_SLOTS = {"weight": 0, "bias": 1}  # PyTorch's names for them
MOST_BLOBS = 1000  # of a layer


def stored(values: NDArray[Any]) -> StoredArray:
    """Returns the values as a float32 blob. One with four axes may come from an old caffemodel, which pads to four."""
    return StoredArray(np.asarray(values, np.float32, order="C"), values.ndim == 4)


def named(weights: Weights) -> dict[str, NDArray[np.floating]]:
    """Returns the arrays under the names LAYER.0, LAYER.1 and so on."""
    return {
        f"{layer}.{slot}": stored(blob.values).values
        for layer, blobs in weights.items()
        for slot, blob in enumerate(blobs)
        if blob
    }


def _by_layer(arrays: Named, path: Path) -> Weights:
    layers: dict[str, dict[int, StoredArray]] = {}
    for name, array in arrays.items():
        layer, dot, ending = name.rpartition(".")
        slot = int(ending) if ending.isdecimal() else _SLOTS.get(ending, MOST_BLOBS)
        if not dot or slot >= MOST_BLOBS or slot in layers.setdefault(layer, {}):
            raise FileError(
                f"{path}: the array {name!r} is not a layer's blob; their names are LAYER.0, LAYER.1 and so on, or "
                "LAYER.weight and LAYER.bias. To bring a whole PyTorch model over, export it to ONNX and convert that"
            )
        if not isinstance(array, np.ndarray) or array.dtype.kind not in "fiu":
            raise FileError(f"{path}: the array {name!r} does not hold real numbers")
        layers[layer][slot] = stored(array)
    if not layers:
        raise FileError(f"{path} holds no arrays")
    return {layer: [blobs.get(slot) for slot in range(max(blobs) + 1)] for layer, blobs in layers.items()}


def read_npz(path: Path) -> Weights:
    try:
        with accessing(path), path.open("rb") as file:
            content = np.load(file, allow_pickle=False)
            if isinstance(content, np.ndarray):
                raise FileError(f"{path} holds one array with no name, not a net's weights")
            arrays = dict(content)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise FileError(f"{path} is damaged, or holds pickled objects, which netrun never loads") from None
    return _by_layer(arrays, path)


def write_npz(path: Path, weights: Weights) -> None:
    with path.open("wb") as file:
        np.savez(file, **named(weights))  # type: ignore[arg-type]


def read_safetensors(path: Path) -> Weights:
    try:
        with accessing(path):
            return _by_layer(safetensors.numpy.load_file(path), path)
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:
        raise FileError(f"{path} is not a safetensors file of float16, float32 or float64 arrays: {error}") from None


def save_arrays(path: Path, arrays: Named) -> None:
    path.touch()
    mode = path.stat().st_mode  # the library's own file is private to its owner
    try:
        safetensors.numpy.save_file({name: np.asarray(array, order="C") for name, array in arrays.items()}, path)
    except safetensors.SafetensorError as error:
        raise FileError(f"cannot write {path.name}: {error}") from None
    path.chmod(mode)


def write_caffemodel(path: Path, weights: Weights, net: Message = None, **extras: bytes) -> None:
    """Writes the definitions of the net's layers with their weights, and by name alone any others that have some."""
    net, left = net or schema.NetParameter(), dict(weights)

    def saved(name: str) -> Iterator[caffemodel.Saved]:
        for slot, blob in enumerate(left.pop(name, ())):
            require(blob, f"the layer {name!r} lacks its blob {slot}; if it shares that blob, give the prototxt")
            assert blob
            yield blob, None

    defined = {layer.name for layer in net.layer}
    layers = *net.layer, *(schema.LayerParameter(name=name) for name in weights if name not in defined)
    caffemodel.write_weights(path, net.name, ((layer, saved(layer.name)) for layer in layers), **extras)


READERS: dict[str, Callable[[Path], Weights]] = {
    "caffemodel": caffemodel.read_weights,
    "npz": read_npz,
    "safetensors": read_safetensors,
}
WRITERS: dict[str, Callable[[Path, Weights], None]] = {
    "caffemodel": write_caffemodel,
    "npz": write_npz,
    "safetensors": lambda path, weights: save_arrays(path, named(weights)),
}


def fingerprints(weights: Weights) -> dict[str, tuple[tuple[int, ...], int]]:
    """Enough to tell whether arrays came back the same, once they themselves are gone from memory."""
    return {name: (array.shape, zlib.crc32(raw(array).data)) for name, array in named(weights).items()}


def require_filled(
    unfilled: Sequence[str], learned: Collection[str], weights: Weights, source: str, allowed: bool
) -> None:
    """Raises an error or warns if some of the net's `learned` layers, those in `unfilled`, were given no weights."""
    unused = [name for name in weights if name not in learned]
    lines = [f"  {name!r}{suggestion(name, unused)}" for name in unfilled]
    if unfilled and not source:
        raise FileError("give the net's weights too, or --random-weights")
    if unfilled and len(unfilled) == len(learned):
        raise FileError(f"{source} has weights for none of the net's layers; its first is {next(iter(weights), '')!r}")
    if unfilled and not allowed:
        raise FileError("\n".join([f"{source} has no weights for these layers (--allow-unfilled goes on):", *lines]))
    for name in unfilled:
        log.warning("The layer %r is not in %s%s", name, source, suggestion(name, unused))
