"""Narrows the backbone of an exported ONNX model to float16 or int8. Its inputs, outputs and heads stay float32."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from netrun.convert.model import Arrays
from netrun.convert.targets.vocabulary import Names
from netrun.errors import require
from netrun.extras import extra

PER_CHANNEL_OPSET = 13  # the first whose DequantizeLinear takes a scale for each channel

_PRODUCTS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
_OF_FIRST_INPUT = {"AveragePool", "Flatten", "GlobalAveragePool", "GlobalMaxPool", "MaxPool", "Pad", "Reshape"}
_OF_FIRST_INPUT |= {"Resize", "Slice", "Transpose"}  # whose other inputs are sizes
_FOLLOWERS = _OF_FIRST_INPUT | {"Add", "Clip", "Concat", "LeakyRelu", "Max", "Mul", "PRelu", "Relu", "Sigmoid", "Tanh"}


def _backbone(graph: Any) -> list[Any]:
    """The products with weights, and the plain nodes between them. A square is left out, as it would overflow."""
    weights = {tensor.name for tensor in graph.initializer}
    products = {node.name for node in graph.node if node.op_type in _PRODUCTS and node.input[1] in weights}
    require(products, "the net has no Convolution or InnerProduct to narrow")
    leading, narrow, nodes = set[str](), set[str](), []
    for node in reversed(graph.node):
        if node.name in products or leading.intersection(node.output):
            leading.update(node.input)
    for node in graph.node:
        plain = (node.op_type in _FOLLOWERS and len(set(node.input)) == len(node.input)) or node.op_type == "Resize"
        if node.name in products or (plain and narrow.intersection(node.input) and node.output[0] in leading):
            nodes.append(node)
            narrow.add(node.output[0])
    return nodes


def to_half(model: Any) -> Any:
    """Returns the model, changed. A value keeps its name, whichever type it has."""
    onnx, graph = extra("onnx"), model.graph
    chosen, stored = {node.name for node in _backbone(graph)}, {tensor.name: tensor for tensor in graph.initializer}
    names = Names([*stored, *(name for node in graph.node for name in (node.name, *node.input, *node.output))])
    halves, nodes = dict[str, str](), []

    def cast(source: str, result: str, to: int) -> None:
        nodes.append(onnx.helper.make_node("Cast", [source], [result], names.new(f"{result}/Cast"), to=to))

    def halved(name: str) -> str:
        if name not in halves:
            halves[name] = names.new(f"{name}_half")
            if name in stored:
                values = onnx.numpy_helper.to_array(stored[name])
                require(np.abs(values).max() <= np.finfo("e").max, f"{name!r} has values too large for float16")
                graph.initializer.append(onnx.numpy_helper.from_array(values.astype("e"), halves[name]))
            else:
                cast(name, halves[name], onnx.TensorProto.FLOAT16)
        return halves[name]

    wide = {*_read([node for node in graph.node if node.name not in chosen]), *(value.name for value in graph.output)}
    for node in graph.node:
        if node.name not in chosen:
            nodes.append(node)
            continue
        count, result = 1 if node.op_type in _OF_FIRST_INPUT else None, node.output[0]
        node.input[:count] = list(map(halved, node.input[:count]))
        nodes.append(node)
        node.output[0] = halves[result] = names.new(f"{result}_half") if result in wide else result
        if result in wide:
            cast(halves[result], result, onnx.TensorProto.FLOAT)
    read = {*wide, *_read(nodes)}
    kept = onnx.GraphProto(node=nodes, initializer=[tensor for tensor in graph.initializer if tensor.name in read])
    graph.ClearField("node")
    graph.ClearField("initializer")
    graph.MergeFrom(kept)
    return model


def _read(nodes: Sequence[Any]) -> Iterator[str]:
    for node in nodes:
        yield from node.input
        for attribute in node.attribute:
            yield from _read(attribute.g.node)


@np.errstate(invalid="ignore")  # it also takes ranges that it will not use, and a detector's are infinite
def to_int8(model: Any, samples: Iterator[Arrays], scratch: Path) -> Any:
    """Returns the model with QuantizeLinear and DequantizeLinear nodes, for the ranges that the samples reach."""
    onnx, _, quantization = map(extra, ("onnx", "onnxruntime", "onnxruntime.quantization"))
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    quantization.quant_utils.add_pre_process_metadata(model)  # which would only fold it again
    quantization.quantize_static(
        model,
        scratch,
        SimpleNamespace(get_next=lambda: next(samples, None)),
        per_channel=model.opset_import[0].version >= PER_CHANNEL_OPSET,
        nodes_to_quantize=[node.name for node in _backbone(model.graph)],
        use_external_data_format=True,
    )
    result = onnx.load(scratch)
    result.producer_name, result.producer_version = model.producer_name, ""
    onnx.helper.set_model_props(result, metadata)
    return result
