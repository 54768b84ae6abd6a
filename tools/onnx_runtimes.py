"""Runs ONNX files in each runtime that this Python has, for tools/check-conversions. It needs no netrun.

Beside each MODEL.onnx lies MODEL.npz, with arrays named in:BLOB and out:BLOB. A line of JSON is printed for each run.
"""

import importlib.util
import json
import multiprocessing
import os
import sys
from pathlib import Path

import numpy as np

sys.modules["openvino_telemetry"], os.environ["ORT_DISABLE_TELEMETRY"] = None, "1"


def run_onnxruntime(runtime, path, inputs, outputs):
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    return runtime.InferenceSession(path, options).run(outputs, inputs)


def run_openvino(runtime, path, inputs, outputs):
    results = runtime.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(inputs)
    return [results[name] for name in outputs]


def run_opencv(runtime, path, inputs, outputs):
    net = runtime.dnn.readNetFromONNX(path)
    for name, values in inputs.items():
        net.setInput(values, name)
    return net.forward(outputs)


RUNTIMES = {"onnxruntime": run_onnxruntime, "openvino": run_openvino, "cv2": run_opencv}


def error(want, got):
    """As a share of the largest value. Detections, which are 1 x 1 x count x 7, may come in any order."""
    if want.shape != got.shape:
        return np.inf
    if want.shape[:2] + want.shape[3:] == (1, 1, 7):
        want, got = (rows[0, 0, np.lexsort(rows[0, 0].T[[2, 1, 0]])] for rows in (want, got))
    return float(np.abs(got - want).max() / np.abs(want).max())


def recorded(path):
    """The inputs and the outputs."""
    with np.load(path) as arrays:
        return [{n.removeprefix(end): arrays[n] for n in arrays if n.startswith(end)} for end in ("in:", "out:")]


def report(runtime, path, result):
    print(json.dumps([f"{runtime.__name__} {runtime.__version__.partition('-')[0]}", path, result]), flush=True)


def attempt(runtime, path):
    inputs, want = recorded(Path(path).with_suffix(".npz"))
    try:
        result = max(map(error, want.values(), RUNTIMES[runtime.__name__](runtime, path, inputs, list(want))))
    except Exception as failure:
        result = " ".join(str(failure).split())[-300:]
    report(runtime, path, result)


if __name__ == "__main__":
    for runtime in map(importlib.import_module, filter(importlib.util.find_spec, RUNTIMES)):
        for path in sys.argv[1:]:  # each in a process of its own, as a runtime may crash
            child = multiprocessing.get_context("fork").Process(target=attempt, args=(runtime, path))
            child.start()
            child.join()
            if child.exitcode:
                report(runtime, path, f"crashed with {child.exitcode}")
