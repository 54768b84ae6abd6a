"""Minerva's snapshots: a folder with a file of raw float32 for each blob, and for each blob's momentum."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from netrun.convert.blob_layout import BlobLayout
from netrun.convert.model import require_convertible
from netrun.errors import FileError, shape_text
from netrun.formats.files import accessing
from netrun.formats.weights.blobs import Floats, StoredArray
from netrun.formats.weights.named_arrays import Weights, stored
from netrun.formats.weights.solverstate import SolverState
from netrun.formats.weights.wire import raw
from netrun.net.definition.graph import GraphLayer
from netrun.net.definition.input_shapes import unknown_shape
from netrun.net.definition.probe import filtering_op
from netrun.plan import ops
from netrun.plan.graph import Shape

VALUES, MOMENTUM = ("weights", "bias"), ("weightdelta", "biasdelta")  # the ends of the files' names


def _stem(layer: str) -> str:
    return re.sub(r"[/\\\0]", "_", layer)


def _convolves(layer: GraphLayer) -> bool:
    return isinstance(filtering_op(layer), ops.Convolution)


def _check(layout: BlobLayout, names: Iterable[str]) -> None:
    problems, stems = [], dict[str, str]()
    for name in names:
        layer = layout.layers[name]
        dense = isinstance(filtering_op(layer), ops.Linear) and len(layer.wired.bottoms) == 1
        if not (_convolves(layer) or dense):
            problems.append(f"{layer.wired.place}: Minerva stores only Convolution and InnerProduct layers")
        elif (other := stems.setdefault(_stem(name), name)) != name:
            problems.append(f"{layer.wired.place}: its files would have the names of those of {other!r}")
    require_convertible(problems)


def _as_minerva(layer: GraphLayer, slot: int, values: Floats) -> Floats:
    """A view, in Minerva's order: kernels are rotated by 180 degrees, and matrices are inputs x outputs."""
    if slot:
        return values
    if _convolves(layer):
        return np.flip(values, tuple(range(2, values.ndim)))
    matrix = values.reshape(values.shape[-2:])
    return matrix if layer.spec.inner_product_param.transpose else matrix.T


def write_snapshot(folder: Path, layout: BlobLayout, weights: Weights, history: Weights) -> None:
    _check(layout, weights)
    folder.mkdir()
    for kinds, layers, sign in (VALUES, weights, 1), (MOMENTUM, history, -1):
        for name, blobs in layers.items():
            for slot, (kind, blob) in enumerate(zip(kinds, blobs, strict=False)):
                assert blob
                values = np.multiply(_as_minerva(layout.layers[name], slot, blob.values), sign, order="C", dtype="<f4")
                (folder / f"{_stem(name)}_{kind}.dat").write_bytes(raw(values).data)


def shapes_of(layout: BlobLayout, folder: Path) -> dict[str, list[Shape]]:
    """The files have no headers, so the net must tell."""
    for name, layer in layout.layers.items():
        if layer.problem:
            raise layer.problem
        if layer.blobs is None and (folder / f"{_stem(name)}_{VALUES[0]}.dat").exists():
            first = next(each for each in layout.layers.values() if None in each.tops)
            raise FileError(f"{first.wired.place}: {unknown_shape(first.wired.tops[first.tops.index(None)])}")
    return {name: layer.blobs for name, layer in layout.layers.items() if layer.blobs}


def read_snapshot(folder: Path, layout: BlobLayout, shapes: dict[str, list[Shape]], momentum: bool = False) -> Weights:
    """The weights, or their history as Caffe keeps it, of the layers that have files."""
    _check(layout, shapes)
    weights = defaultdict(list)
    for name, own in shapes.items():
        paths = [folder / f"{_stem(name)}_{kind}.dat" for kind in (MOMENTUM if momentum else VALUES)]
        for slot, (path, shape) in enumerate(zip(paths, own, strict=False)) if paths[0].exists() else ():
            with accessing(path):
                if (size := path.stat().st_size) != 4 * math.prod(shape):
                    raise FileError(
                        f"{path} has {size:,} bytes, but {shape_text(shape)} values take {4 * math.prod(shape):,}"
                    )
                values = np.empty(shape, np.float32)
                view = _as_minerva(layout.layers[name], slot, values)
                view[...] = np.fromfile(path, "<f4").reshape(view.shape)
            weights[name].append(stored(-values if momentum else values))
    return dict(weights)


def history_by_layer(layout: BlobLayout, weights: Weights, state: SolverState, path: Path) -> Weights:
    """A solverstate lists it by blob, each shared blob once."""
    owners, history = dict(layout.owners(weights)), state.history
    if state.solver_type not in (None, "SGD", "Nesterov"):
        raise FileError(f"{path} is the state of {state.solver_type}, but Minerva keeps only SGD's momentum")
    order = list(dict.fromkeys(owners.values()))
    if len(history) != len(order):
        cause = (
            "; Minerva keeps only SGD's momentum"
            if len(history) == 2 * len(order)
            else "; give the net that was trained"
        )
        raise FileError(f"{path} has {len(history)} histories, but the net has {len(order)} blobs{cause}")
    result = defaultdict(list)
    for (name, slot), owner in owners.items():
        if name in weights and (blob := weights[name][slot]):
            past = history[order.index(owner)].values
            if past.size != blob.values.size:
                raise FileError(f"{path} is not of this net: layer {name!r} has a history of {shape_text(past.shape)}")
            result[name].append(stored(past.reshape(blob.values.shape)))
    return dict(result)


def history_in_order(layout: BlobLayout, history: Weights, folder: Path) -> list[StoredArray]:
    order = dict.fromkeys(owner for _, owner in layout.owners(history))
    for name, _ in order:
        if name not in history:
            raise FileError(f"{folder} has no momentum for the layer {name!r}; convert it to a .caffemodel")
    return [blob for name, slot in order if (blob := history[name][slot])]
