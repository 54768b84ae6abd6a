"""Reads an ONNX model and runs it once, which tells every shape and every constant."""

from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from netrun.convert.onnx_files import more_outputs, open_session
from netrun.errors import FileError, NetrunError, located, require, shape_text
from netrun.extras import extra
from netrun.formats import schema
from netrun.formats.files import accessing, read_bytes
from netrun.net.definition.input_shapes import InputShapes, by_name, unknown_shape

LARGE = 2**12  # values of a constant that is fed to ONNX Runtime, which then makes no copy of it


def _read(path: Path) -> tuple[Any, dict[str, NDArray[Any]]]:
    """The model, and apart from it the arrays of its initializers."""
    onnx = extra("onnx")
    try:
        model = onnx.ModelProto.FromString(read_bytes(path))
        with accessing(path):
            onnx.load_external_data_for_model(model, str(path.parent))
        arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    except DecodeError:
        raise FileError(f"{path} is not an ONNX model, or is cut short") from None
    except (onnx.checker.ValidationError, ValueError, TypeError, KeyError) as error:
        raise FileError(f"{path}: cannot read its weights: {error}") from None
    if not (model.graph.node and model.graph.output):
        raise FileError(f"{path} holds no graph, so it is not an ONNX model")
    declared = {value.name for value in model.graph.input}
    for index, tensor in reversed(list(enumerate(model.graph.initializer))):
        if arrays[tensor.name].size > LARGE:
            if tensor.name not in declared:
                model.graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
            del model.graph.initializer[index]
    return onnx.ModelProto.FromString(model.SerializeToString()), arrays  # only a copy frees what was deleted


class Graph:
    def __init__(self, path: Path, input_shapes: InputShapes | None) -> None:
        self.path, (self._model, self.initializers) = path, _read(path)
        graph = self._model.graph
        self.name, self.outputs = graph.name, [value.name for value in graph.output]
        self.opset = next((each.version for each in self._model.opset_import if each.domain in ("", "ai.onnx")), 0)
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
        large = {name: array for name, array in self.initializers.items() if array.size > LARGE}
        try:
            results = open_session(content).run(names, self.inputs | large)
        except NetrunError:
            raise
        except Exception as error:  # ONNX Runtime's exceptions have no other base class
            raise FileError(f"ONNX Runtime cannot run {self.path}: {' '.join(str(error).split())}") from None
        return self.initializers | self.inputs | dict(zip(names, results, strict=True))


def _inputs(declared: list[Any], input_shapes: InputShapes | None) -> dict[str, NDArray[np.float32]]:
    """Returns random values for each input. A free batch size becomes 1."""
    require(declared, "the model has no input")
    layer = schema.LayerParameter(type="Input", top=[value.name for value in declared])
    given, random, inputs = by_name(input_shapes, [layer]), np.random.default_rng(0), {}
    for value in declared:
        name, tensor = value.name, value.type.tensor_type
        require(tensor.elem_type == extra("onnx").TensorProto.FLOAT, f"the input {name!r} is not float32, as blobs are")
        sides = [max(dim.dim_value, 0) or int(not axis) for axis, dim in enumerate(tensor.shape.dim)]
        shape = given.get(name, sides)
        require(shape and all(shape), unknown_shape(name))
        require(
            np.prod(shape, dtype=float) < 2**31, f"the input {name!r}, {shape_text(shape)}, is too large for a blob"
        )
        inputs[name] = random.standard_normal(shape, np.float32)
    return inputs
