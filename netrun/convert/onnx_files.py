"""Runs ONNX files."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from netrun import system
from netrun.errors import FileError, NetrunError
from netrun.extras import extra


def more_outputs(names: Iterable[str]) -> bytes:
    """Returns bytes that, appended to a model's, make these values outputs too."""
    onnx = extra("onnx")
    outputs = [onnx.ValueInfoProto(name=name) for name in names]
    return onnx.ModelProto(graph=onnx.GraphProto(output=outputs)).SerializeToString()


@contextmanager
def running(path: Path) -> Iterator[None]:
    """Turns ONNX Runtime's exceptions, which have no base class of their own, into an error that names the file."""
    try:
        yield
    except (NetrunError, MemoryError):
        raise
    except Exception as error:
        raise FileError(f"ONNX Runtime cannot run {path}: {' '.join(str(error).split())}") from None


def open_session(model: Path | bytes, folder: Path | None = None) -> Any:
    """Returns a session that runs the graph as written, and makes no second copy of the weights.

    The external data of a model that is given as bytes is in `folder`.
    """
    runtime = extra("onnxruntime")
    runtime.disable_telemetry_events()  # for a runtime that the caller's own code loaded earlier
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena, options.log_severity_level = False, 4
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.intra_op_num_threads = system.usable_cores()  # else it pins threads to cores that are not ours
    if folder:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    return runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
