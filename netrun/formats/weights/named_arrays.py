"""Weights as named arrays, apart from any running net."""

import zipfile
import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from netrun.errors import FileError, require, suggestion
from netrun.formats import schema
from netrun.formats.files import accessing
from netrun.formats.schema import Message
from netrun.formats.weights.blobs import StoredArray
from netrun.formats.weights.wire import field, raw, write_pieces
from netrun.logs import log

Weights = Mapping[str, Sequence[StoredArray | None]]  # by layer; None for a blob that an earlier layer has
Named = Mapping[str, NDArray[Any]]

_SLOTS = {"weight": 0, "bias": 1}  # PyTorch's names for them
MOST_BLOBS = 1000  # of a layer


def stored(values: NDArray[Any]) -> StoredArray:
    """An array with four axes may have come from an old caffemodel, which pads every shape to four."""
    return StoredArray(np.asarray(values, np.float32, order="C"), values.ndim == 4)


def named(weights: Weights) -> dict[str, NDArray[np.floating]]:
    """As LAYER.0, LAYER.1..."""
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
        layers[layer][slot] = stored(numbers(array, f"{path}: the array {name!r}"))
    if not layers:
        raise FileError(f"{path} holds no arrays")
    return {layer: [blobs.get(slot) for slot in range(max(blobs) + 1)] for layer, blobs in layers.items()}


def numbers(array: Any, place: str) -> NDArray[Any]:
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "fiu":
        raise FileError(f"{place} does not hold real numbers")
    return array


def load_numpy(path: Path) -> Any:
    """An array, or those of an archive by name. Nothing is unpickled."""
    try:
        with accessing(path), path.open("rb") as file:
            content = np.load(file, allow_pickle=False)
            return content if isinstance(content, np.ndarray) else dict(content)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise FileError(f"{path} is damaged, or holds pickled objects, which netrun never loads") from None


def read_npz(path: Path) -> Weights:
    arrays = load_numpy(path)
    if isinstance(arrays, np.ndarray):
        raise FileError(f"{path} holds one array with no name, not a net's weights")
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


def write_safetensors(path: Path, weights: Weights) -> None:
    save_arrays(path, named(weights))


def write_caffemodel(path: Path, weights: Weights, name: str = "", layers: Iterable[Message] = ()) -> None:
    """With the definitions of these layers, and by name alone any others that have weights."""
    net, layers, left = schema.NetParameter(name=name or None), list(layers), dict(weights)
    defined = {layer.name for layer in layers}
    pieces = [net.SerializeToString()]
    for layer in *layers, *(schema.LayerParameter(name=each) for each in weights if each not in defined):
        definition = schema.LayerParameter()
        definition.CopyFrom(layer)
        definition.ClearField("blobs")
        parts = [definition.SerializeToString()]
        for slot, blob in enumerate(left.pop(layer.name, ())):
            require(blob, f"the layer {layer.name!r} lacks its blob {slot}; if it shares that blob, give the prototxt")
            assert blob
            parts += field(layer, "blobs", _blob(blob))
        pieces += field(net, "layer", parts)
    write_pieces(path, pieces)


def _blob(blob: StoredArray) -> list[Any]:
    shape = blob.values.shape
    if blob.four_axes and shape[0] == 1:  # its true number of axes is unknown, and this form fits any
        head = schema.StoredBlob(**dict(zip(("num", "channels", "height", "width"), shape, strict=True)))
    else:
        head = schema.StoredBlob(shape={"dim": shape})
    return [head.SerializeToString(), *field(head, "data", [raw(stored(blob.values).values)])]


def fingerprints(weights: Weights) -> dict[str, tuple[tuple[int, ...], int]]:
    """Enough to tell whether arrays came back the same, once they themselves are gone from memory."""
    return {name: (array.shape, zlib.crc32(raw(array).data)) for name, array in named(weights).items()}


def require_filled(
    unfilled: Sequence[str], learned: Collection[str], weights: Weights, source: str, allowed: bool
) -> None:
    """`learned` names the net's layers that have weights, and `unfilled` those that have been given none."""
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
