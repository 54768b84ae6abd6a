"""Reads an ONNX model and runs it once, which tells every shape and every constant."""

from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from netrun.convert.onnx_files import more_outputs, open_session
from netrun.errors import FileError, located, require, shape_text
from netrun.extras import extra
from netrun.formats import schema
from netrun.formats.files import accessing, read_bytes
from netrun.net import data_shapes
from netrun.net.data_shapes import InputShapes


class Graph:
    def __init__(self, path: Path, input_shapes: InputShapes | None) -> None:
        self.path, onnx = path, extra("onnx")
        try:
            self._model = onnx.ModelProto.FromString(read_bytes(path))
            with accessing(path):
                onnx.load_external_data_for_model(self._model, str(path.parent))
        except DecodeError:
            raise FileError(f"{path} is not an ONNX model, or is cut short") from None
        except (onnx.checker.ValidationError, ValueError) as error:
            raise FileError(f"{path}: cannot read its external data: {error}") from None
        graph = self._model.graph
        if not (graph.node and graph.output):
            raise FileError(f"{path} holds no graph, so it is not an ONNX model")
        self.name, self.outputs = graph.name, [value.name for value in graph.output]
        self.opset = next((each.version for each in self._model.opset_import if each.domain in ("", "ai.onnx")), 0)
        self.initializers = {tensor.name: tensor for tensor in graph.initializer}
        with located(str(path)):
            self.inputs = _inputs([value for value in graph.input if value.name not in self.initializers], input_shapes)
        self.variables = set(self.inputs)  # the values that depend on more than the inputs' shapes
        self.nodes = []  # those that make such values
        for node in graph.node:
            nested = any(attribute.HasField("g") for attribute in node.attribute)
            if nested or (node.op_type not in ("Shape", "Size") and self.variables.intersection(node.input)):
                self.variables.update(filter(None, node.output))
                self.nodes.append(node)

    def run(self) -> dict[str, NDArray[Any]]:
        """Every value in the graph."""
        names = [name for node in self._model.graph.node for name in node.output if name]
        content = self._model.SerializeToString() + more_outputs(set(names).difference(self.outputs))
        to_array = extra("onnx").numpy_helper.to_array
        extra("onnxruntime")
        try:
            results = open_session(content).run(names, self.inputs)
        except Exception as error:  # ONNX Runtime's exceptions have no other base class
            raise FileError(f"ONNX Runtime cannot run {self.path}: {' '.join(str(error).split())}") from None
        constants = {name: to_array(tensor) for name, tensor in self.initializers.items()}
        return constants | self.inputs | dict(zip(names, results, strict=True))


def _inputs(declared: list[Any], input_shapes: InputShapes | None) -> dict[str, NDArray[np.float32]]:
    """Random values. A free batch size becomes 1."""
    require(declared, "the model has no input")
    layer = schema.LayerParameter(type="Input", top=[value.name for value in declared])
    given, random, inputs = data_shapes.by_name(input_shapes, [layer]), np.random.default_rng(0), {}
    for value in declared:
        name, tensor = value.name, value.type.tensor_type
        require(tensor.elem_type == extra("onnx").TensorProto.FLOAT, f"the input {name!r} is not float32, as blobs are")
        sides = [max(dim.dim_value, 0) or int(not axis) for axis, dim in enumerate(tensor.shape.dim)]
        shape = given.get(name, sides)
        require(shape and all(shape), data_shapes.unknown_shape(name))
        require(
            np.prod(shape, dtype=float) < 2**31, f"the input {name!r}, {shape_text(shape)}, is too large for a blob"
        )
        inputs[name] = random.standard_normal(shape, np.float32)
    return inputs
