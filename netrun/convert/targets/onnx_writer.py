"""Writes an ONNX file without a second copy of its weights, which go in a file of their own if they are too many."""

from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from netrun.extras import extra
from netrun.formats.limits import MOST_WEIGHT_BYTES
from netrun.formats.weights.wire import field, raw, write_pieces

MOST_INSIDE = MOST_WEIGHT_BYTES - 2**24  # bytes of arrays, which leaves room for the graph
SMALL = 1024  # bytes of an array that always stays inside, as runtimes need sizes and axes there
ALIGNMENT = 2**16  # so that every system can map an array


def beside(path: Path, arrays: Mapping[str, NDArray[Any]]) -> list[Path]:
    """The file of external data, if the arrays need one."""
    return [path.with_name(f"{path.name}.data")] * (sum(array.nbytes for array in arrays.values()) > MOST_INSIDE)


def write_model(path: Path, model: Any, arrays: Mapping[str, NDArray[Any]], external: Path | None = None) -> None:
    """Write the model with these initializers. The message loses its graph."""
    onnx, graph, pieces = extra("onnx"), model.graph, [model.graph.SerializeToString()]
    with external.open("wb") if external else nullcontext() as data:
        for name, array in arrays.items():
            kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            tensor, inside = onnx.TensorProto(name=name, dims=array.shape, data_type=kind), []
            if external and data and array.nbytes > SMALL:
                offset = data.seek(data.tell() + -data.tell() % ALIGNMENT)
                place = {"location": external.name, "offset": offset, "length": data.write(raw(array).data)}
                entries = [{"key": key, "value": str(value)} for key, value in place.items()]
                tensor.MergeFrom(onnx.TensorProto(data_location="EXTERNAL", external_data=entries))
            else:
                inside = field(tensor, "raw_data", [raw(array)])
            pieces += field(graph, "initializer", [tensor.SerializeToString(), *inside])
    model.ClearField("graph")
    write_pieces(path, [model.SerializeToString(), *field(model, "graph", pieces)])
