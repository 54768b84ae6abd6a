"""Reads an ONNX file into one plain form: float32, with no functions, and in no opset too old for ONNX Runtime."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from netrun.errors import FileError
from netrun.extras import extra
from netrun.formats.files import accessing, read_bytes

STANDARD = "", "ai.onnx"  # the domain of ONNX's own operators
OLDEST_OPSET, NEWEST_OPSET = 7, 28  # that ONNX Runtime has all kernels for


def read_model(path: Path) -> tuple[list[Any], Any, dict[str, NDArray[Any]]]:
    """Returns the opsets, the graph without its initializers, and their arrays."""
    onnx = extra("onnx")
    try:
        model = onnx.ModelProto.FromString(read_bytes(path))
    except DecodeError:
        raise FileError(f"{path} is not an ONNX model, or is cut short") from None
    if not (model.graph.node and model.graph.output):
        raise FileError(f"{path} holds no graph, so it is not an ONNX model")
    if model.functions:
        model = extra("onnx.inliner").inline_local_functions(model)
    if 0 < (opset := opset_of(model.opset_import)) < OLDEST_OPSET:
        try:
            model = onnx.version_converter.convert_version(model, OLDEST_OPSET)
        except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
            cause = str(error).split("failed: ")[-1]
            raise FileError(f"{path} has opset {opset}, which ONNX cannot raise to {OLDEST_OPSET}: {cause}") from None
    arrays = {tensor.name: _array(tensor, path) for tensor in model.graph.initializer}
    model.graph.ClearField("initializer")
    for graph in graphs(model.graph):
        _make_float32(graph, path)
    model = onnx.ModelProto.FromString(model.SerializeToString())  # only a copy frees what was deleted
    return list(model.opset_import), model.graph, arrays


def opset_of(opsets: list[Any]) -> int:
    return next((each.version for each in opsets if each.domain in STANDARD), 0)


def branches(node: Any) -> list[Any]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def graphs(graph: Any) -> Iterator[Any]:
    """Yields the graph, and all that are inside its nodes."""
    yield graph
    for node in graph.node:
        for branch in branches(node):
            yield from graphs(branch)


def _other_floats() -> tuple[int, ...]:
    kinds = extra("onnx").TensorProto
    return kinds.FLOAT16, kinds.BFLOAT16, kinds.DOUBLE


def _make_float32(graph: Any, path: Path) -> None:
    onnx, attributes = extra("onnx"), [attribute for node in graph.node for attribute in node.attribute]
    for tensor in [*graph.initializer, *(attribute.t for attribute in attributes if attribute.HasField("t"))]:
        tensor.CopyFrom(onnx.numpy_helper.from_array(_array(tensor, path), tensor.name))
    for attribute in attributes:
        if attribute.name in ("to", "dtype", "output_dtype") and attribute.i in _other_floats():
            attribute.i = onnx.TensorProto.FLOAT
    for value in *graph.input, *graph.output, *graph.value_info:
        if value.type.tensor_type.elem_type in _other_floats():
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT


def _array(tensor: Any, path: Path) -> NDArray[Any]:
    onnx = extra("onnx")
    try:
        if tensor.data_location == tensor.EXTERNAL:
            stored = _external_bytes({entry.key: entry.value for entry in tensor.external_data}, path)
            tensor = onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=stored)
        array: NDArray[Any] = onnx.numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError) as error:
        raise FileError(f"{path}: the weights {tensor.name!r} are damaged or cut short: {error}") from None
    if tensor.data_type == tensor.DOUBLE:
        array = np.where(np.isinf(array), array, array.clip(np.finfo("f").min, np.finfo("f").max))
    return array.astype(np.float32) if tensor.data_type in _other_floats() else array


def _external_bytes(entries: dict[str, str], path: Path) -> bytes:
    """Returns a tensor's bytes from another file.

    That may be a link, as in Hugging Face's cache, but only to where the model itself is. Otherwise a stranger's model
    could have any of the user's files copied into its weights.
    """
    file = path.parent / entries["location"]
    with accessing(file):
        real = file.resolve()
        if not any(real.is_relative_to(folder) for folder in (path.parent.resolve(), path.resolve().parent)):
            raise FileError(f"{path} takes weights from {real}, outside its own folder; copy that file beside it")
        with real.open("rb") as stream:
            stream.seek(int(entries.get("offset", 0)))
            return stream.read(min(int(entries.get("length", 0)) or 2**63, real.stat().st_size))
