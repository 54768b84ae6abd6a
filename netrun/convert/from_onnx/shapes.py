"""Imports the ONNX operators that rearrange or select values as Caffe's layers."""

import itertools
from collections.abc import Sequence

from netrun.convert.from_onnx.importer import OnnxNode, imports
from netrun.errors import require


@imports("Flatten", "Reshape", "Squeeze", "Unsqueeze")
def _reshape(n: OnnxNode) -> str:
    return n.reshaped(n.blob(), n.shape(), n.result)


@imports("Concat")
def _concat(n: OnnxNode) -> str:
    parts = [n.blob(slot) for slot in range(len(n.inputs))]
    return n.add("Concat", parts, concat_param={"axis": n.get("axis") % len(n.result)})


def _cut(n: OnnxNode, blob: str, axis: int, points: Sequence[int]) -> list[str]:
    if not points:
        return [blob]
    return n.add_many("Slice", [blob], len(points) + 1, slice_param={"axis": axis, "slice_point": points})


def span(n: OnnxNode, blob: str, axis: int, size: int, start: int, stop: int) -> str:
    return _cut(n, blob, axis, [point for point in (start, stop) if 0 < point < size])[start > 0]


@imports("Split")
def _split(n: OnnxNode) -> list[str]:
    axis = n.get("axis", 0) % len(n.result)
    sizes = [n.importer.values[name].shape[axis] for name in n.outputs]
    require(all(sizes), "Caffe cannot make an empty part")
    return _cut(n, n.blob(), axis, list(itertools.accumulate(sizes[:-1])))


@imports("Slice")
def _slice(n: OnnxNode) -> str:
    starts, blob, shape = n.setting(1, "starts"), n.blob(), n.shape()
    require(set(n.setting(4, "steps", [1])) == {1} and all(n.result), "Caffe cuts only unbroken runs of values")
    for axis, start in zip(n.setting(3, "axes", range(len(starts))), starts, strict=True):
        first = range(shape[axis])[start:].start
        blob = span(n, blob, axis % len(shape), shape[axis], first, first + n.result[axis])
    return blob


@imports("Transpose")
def _transpose(n: OnnxNode) -> str:
    """Caffe 1.0 has no Permute. Moving one axis is cutting along it, and joining the pieces along its new place."""
    before, after = n.shape(), n.result
    order = list(n.get("perm", range(len(before))[::-1]))
    long = [axis for axis in order if before[axis] > 1]
    if long == sorted(long):
        return n.reshaped(n.blob(), before, after)
    movable = [axis for axis in long if (rest := [other for other in long if other != axis]) == sorted(rest)]
    require(movable, "Caffe can move only one axis at a time")
    axis = min(movable, key=before.__getitem__)
    require(before[axis] <= 1024, f"moving an axis would take {before[axis]} layers in Caffe")
    place = order.index(axis)
    piece, turned = (*before[:axis], 1, *before[axis + 1 :]), (*after[:place], 1, *after[place + 1 :])
    pieces = [n.reshaped(blob, piece, turned) for blob in _cut(n, n.blob(), axis, range(1, before[axis]))]
    return n.add("Concat", pieces, concat_param={"axis": place})
