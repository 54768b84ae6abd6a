"""Loads a net's weights from files, and saves them."""

import os
from collections.abc import Collection, Sequence
from typing import Any

from netrun.errors import FileError, suggestion
from netrun.formats.files import PathLike
from netrun.formats.weights import caffemodel, hdf5_snapshots
from netrun.logs import log
from netrun.net.core import Core
from netrun.net.definition import vocabularies
from netrun.net.definition.model_card import card_of
from netrun.net.runtime.blob import Blob

MOST_HINTS = 20  # each takes a search through all the names


def load(core: Core, paths: Sequence[PathLike]) -> None:
    """Take the layers whose names match from each file in turn, and warn of those that are in none."""
    paths = [os.fsdecode(path) for path in paths]
    parameters, unused = core.parameters, dict[str, list[int]]()
    for path in paths:
        weights = caffemodel.read_weights(path)
        vocabularies.require_same_words(core.wiring, path, weights)
        if not parameters.load(weights, str(path)) and parameters.by_layer:
            raise FileError(
                f"{path} has weights for none of the layers of {core.wiring.definition.path}: "
                f"it has {_some(weights) or 'no weights'}, and the net has {_some(parameters.by_layer)}"
            )
        unused |= {
            name: [array.values.size for array in arrays if array]
            for name, arrays in weights.items()
            if name not in parameters.by_layer
        }
    for count, name in enumerate(parameters.unfilled() if paths else ()):
        sizes = [parameter.value.size for parameter, _ in parameters.by_layer[name]]
        hint = suggestion(name, [other for other in unused if unused[other] == sizes]) if count < MOST_HINTS else ""
        log.warning("The layer %r is not in %s%s", name, " or ".join(map(str, paths)), hint)


def save(core: Core, path: PathLike, diffs: bool) -> None:
    """Write a caffemodel."""

    def arrays(blob: Blob) -> tuple[Any, Any]:
        return blob.read(), blob.read(diff=True) if diffs else None

    check_saveable(core, diffs)
    layers = ((wired.layer.definition, map(arrays, core.parameters.blobs(wired))) for wired in core.wiring.layers)
    caffemodel.write_weights(os.fsdecode(path), core.wiring.name, layers, **_extras(core))


def save_hdf5(core: Core, path: PathLike, diffs: bool) -> None:
    """Write the weights as HDF5. As in Caffe, a blob that several layers share by name is written once."""
    own = {
        (wired.layer.name, slot): blob
        for wired in core.wiring.layers
        for slot, blob in enumerate(core.parameters.blobs(wired))
        if not core.parameters.is_shared(wired, slot)
    }
    gradients = {key: blob.read(diff=True) for key, blob in own.items() if diffs}
    values = {key: blob.read() for key, blob in own.items()}
    hdf5_snapshots.write_weights(os.fsdecode(path), values, gradients, **_extras(core))


def check_saveable(core: Core, diffs: bool, histories: int = 0) -> None:
    """Raise an error unless protobuf's files can hold the weights, and a solver's state with that many for each."""
    layers = core.wiring.layers
    counts = [blob.count for wired in layers for blob in core.parameters.blobs(wired)]
    around = sum(wired.layer.definition.ByteSize() + 8 for wired in layers) + 64 * len(counts) + 2**12
    state = histories * sum(parameter.value.size for parameter in core.parameters.owned)
    for what, count, file in (
        ("weights", (1 + diffs) * sum(counts), "caffemodel"),
        ("solver's histories", state, "solverstate"),
    ):
        if 4 * count + around > caffemodel.SIZE_LIMIT:
            raise FileError(
                f"{core.wiring.definition.path}: the {what} take {count / 2**28:.1f} GiB, "
                f"but a {file} holds at most 2; use HDF5, as with snapshot_format: HDF5"
            )


def _extras(core: Core) -> dict[str, bytes]:
    """What is saved with the weights, by its field."""
    return {"vocabularies": vocabularies.packed(core.wiring), "card": card_of(core.wiring, core.recipe.choice).packed()}


def _some(names: Collection[str]) -> str:
    return ", ".join(map(repr, list(names)[:3])) + "..." * (len(names) > 3)
