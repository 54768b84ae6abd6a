"""The layers' cases that were recorded from Caffe 1.0, run in the other formats."""

import json
from pathlib import Path

import numpy as np
import pytest

import netrun
from netrun.backends import Backend
from tests.convert.runners import FORMATS, assert_same, convert, execute

CASES = Path(__file__).parents[1] / "reference" / "layers"
SPECS = json.loads((CASES / "cases.json").read_text())
# These score, train, draw or read data, or have no output to speak of.
OTHER = (
    "loss",
    "accuracy",
    "bn_train",
    "bn_three",
    "dropout_train",
    "phase_wins",
    "_data",
    "filter_",
    "silence",
    "input_shapes",
)
NAMES = [name for name in SPECS if not any(word in name for word in OTHER) and name not in ("filter", "parameter")]


@pytest.mark.parametrize("name", NAMES)
def test_exports_give_caffes_numbers(name):
    with np.load(CASES / f"{name}.npz") as recorded:
        net = netrun.Net(CASES / f"{name}.prototxt", netrun.TEST, backend=Backend())
        for layer, blobs in net.params.items():
            for slot, blob in enumerate(blobs):
                blob.data[...] = recorded.get(f"0/param/{layer}/{slot}", blob.data)
        net.save("net.caffemodel")
        inputs = {blob: np.asarray(recorded[f"0/in/{blob}"], np.float32) for blob in net.inputs}
        want = {blob: recorded[f"0/out/{blob}"] for blob in net.outputs}
    for suffix in FORMATS:
        convert([CASES / f"{name}.prototxt", "net.caffemodel"], f"model.{suffix}")
        assert_same(execute(f"model.{suffix}", inputs, list(want)), want)
