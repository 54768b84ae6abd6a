"""Converts nets, and runs the results as their users would: with no help from netrun."""

import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest

import netrun
from netrun.backends import Backend
from netrun.extras import extra
from netrun.workflows.convert import Options
from netrun.workflows.convert import convert as convert_files
from tests.helpers import build

FORMATS = "onnx", "py"

onnxruntime = extra("onnxruntime")  # with its telemetry off


def convert(files, output, **options):
    """Without PyTorch, a test ends as skipped at its first conversion to it."""
    if str(output).endswith(".py"):
        pytest.importorskip("torch")
    return convert_files(files.split() if isinstance(files, str) else files, output, Options(**options))


def saved(text):
    """Writes net.prototxt and net.caffemodel, with random weights."""
    net, random = build(text, netrun.TEST, backend=Backend()), np.random.default_rng(0)
    for name, blobs in net.params.items():
        for blob in blobs:
            positive = net.layer_dict[name].type in ("BatchNorm", "BN")
            blob.data[...] = random.uniform(0.5, 1.5, blob.shape) if positive else random.normal(0, 0.4, blob.shape)
    net.save("net.caffemodel")
    return net


def loaded(stem):
    return netrun.Net(f"{stem}.prototxt", netrun.TEST, f"{stem}.caffemodel", backend=Backend())


def forward(net, inputs):
    for name, values in inputs.items():
        net.blobs[name].reshape(*values.shape)
    return {name: values.copy() for name, values in net.forward(**inputs).items()}


def drawn(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def module(path="model.py"):
    return runpy.run_path(str(Path(path).resolve()))["load"]()


def execute(path, inputs, outputs, checked=True):
    if str(path).endswith(".onnx"):
        if checked:
            onnx.checker.check_model(path, full_check=True)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        return dict(zip(outputs, onnxruntime.InferenceSession(path, options).run(outputs, inputs), strict=True))
    torch = pytest.importorskip("torch")
    results = module(path)(*map(torch.from_numpy, inputs.values()))
    return {name: (results[name] if isinstance(results, dict) else results).detach().numpy() for name in outputs}


def assert_same(got, want, tolerance=1e-4):
    assert {name: array.shape for name, array in got.items()} == {name: array.shape for name, array in want.items()}
    for name, array in want.items():
        limit = tolerance * np.abs(array).max(initial=0) + 1e-6
        np.testing.assert_allclose(got[name], array, rtol=0, atol=limit, equal_nan=False, err_msg=name)
