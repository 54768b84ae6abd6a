"""Imports the ONNX operators that rearrange or select values."""

import itertools
from typing import Any

import numpy as np

from netrun.convert.from_onnx.node import ALL, OnnxNode, imports
from netrun.convert.from_onnx.symbols import SymbolicBlob, concatenate, resized
from netrun.errors import require

_DATA_SLOTS = {"Scatter": (0, 2), "ScatterElements": (0, 2), "ScatterND": (0, 2), "TensorScatter": (0, 1)}


@imports("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze", integers=True)
def _reshape(n: OnnxNode) -> SymbolicBlob:
    swap = n.source("Transpose")
    groups = swap and swap.get("perm") == [0, 2, 1, 3, 4] and swap.source("Reshape")
    shuffles = groups and groups.x.shape == n.result and resized(n.result, 1) == resized(resized(groups.result, 1), 1)
    if groups and shuffles and n.writer.allows("ShuffleChannel"):
        return groups.x.apply("ShuffleChannel", group=groups.result[1])
    return n.x.reshape(n.result)


@imports("Transpose", integers=True)
def _transpose(n: OnnxNode) -> SymbolicBlob:
    return n.x.transpose(n.get("perm", range(n.x.ndim)[::-1]))


@imports("Expand", integers=True)
def _expand(n: OnnxNode) -> SymbolicBlob:
    return n.x.expand(n.result)


@imports("Tile", integers=True)
def _tile(n: OnnxNode) -> SymbolicBlob:
    return n.x.tile(n.constant(1).tolist())


@imports("Concat", varying=ALL, integers=True)
def _concat(n: OnnxNode) -> SymbolicBlob:
    return concatenate([n.writer.symbol(part) for part in n.operands if part.size], n.axis(1))


@imports("Split", integers=True)
def _split(n: OnnxNode) -> list[SymbolicBlob]:
    sizes = [n.graph.values[name].shape[n.axis(0)] for name in n.outputs]
    return n.x.split(list(itertools.accumulate(sizes[:-1])), n.axis(0))


@imports("Slice", integers=True)
def _slice(n: OnnxNode) -> SymbolicBlob:
    x, starts = n.x, n.setting(1, "starts")
    axes, steps = n.setting(3, "axes", range(len(starts))), n.setting(4, "steps", [1] * len(starts))
    for axis, start, step in zip(axes, starts, steps, strict=True):
        first = min(range(x.shape[axis])[start:].start, x.shape[axis] - 1)
        x = x.take(first + step * np.arange(n.result[axis]), axis % x.ndim)
    return x


@imports("Gather", varying=2, integers=True)
def _gather(n: OnnxNode) -> SymbolicBlob:
    (table, indices), axis = n.operands, n.axis(0)
    if isinstance(table, SymbolicBlob) or axis:
        return n.x.take(n.constant(1), axis).reshape(n.result)
    rows = table.reshape(len(table), -1)
    options = {"input_dim": len(rows), "num_output": rows.shape[1], "bias_term": False}
    y: SymbolicBlob = indices.apply("Embed", shape=(*indices.shape, rows.shape[1]), blobs=[rows], **options)
    return y.reshape(n.result)


@imports("DepthToSpace", integers=True)
def _depth_to_space(n: OnnxNode) -> SymbolicBlob:
    x, block, channels = n.x, n.get("blocksize"), n.result[1]
    if n.get("mode") == "CRD":
        x = x.reshape(resized(x.shape, 1, channels, block, block)).transpose([0, 1, 4, 2, 5, 3])
    else:
        x = x.reshape(resized(x.shape, 1, block, block, channels)).transpose([0, 3, 4, 1, 5, 2])
    return x.reshape((*x.shape[:4], -1)).reshape(n.result)  # one side at a time, which leaves both free


@imports("SpaceToDepth", integers=True)
def _space_to_depth(n: OnnxNode) -> SymbolicBlob:
    x, block = n.x, n.get("blocksize")
    for axis in 3, 2:
        x = x.reshape(resized(x.shape, axis, -1, block))
    return x.transpose([0, 1, 3, 5, 2, 4] if n.get("mode") == "CRD" else [0, 3, 5, 1, 2, 4]).reshape(n.result)


@imports("CenterCropPad", "Compress", "GatherElements", "GatherND", "ReverseSequence", "Trilu", integers=True)
@imports(*_DATA_SLOTS, varying=3, integers=True)
def _rearrangement(n: OnnxNode) -> SymbolicBlob:
    """Imports an operator that only moves values, by trying it on their numbers. Number 0 stands for a zero."""
    require(n.get("reduction", "none") == "none", "Caffe cannot scatter with a reduction")
    parts, numbered = [n.writer.symbol([0])], list[Any]()
    for slot, x in enumerate(n.operands):
        if slot in _DATA_SLOTS.get(n.kind, [0]):
            numbered.append(np.arange(x.size, dtype=np.float32).reshape(x.shape) + sum(part.size for part in parts))
            parts.append(n.writer.symbol(x.reshape([-1])))
        else:
            n.constant(slot)
            numbered.append(n.graph.values.get(n.inputs[slot]))
    source = concatenate(parts, 0)
    require(source.size <= 2**24, "it has more values than a float32 can number")
    return source.take(n.probe(numbered).astype(int), 0).reshape(n.result)
