from pathlib import Path

import numpy as np
import pytest

import netrun
from netrun.backends import Backend
from tests.helpers import assert_close, build, layer, source
from tests.reference import replay

CASES = {
    f"{group}/{name}": (folder, name, spec) for group, folder, name, spec in replay.cases(str(Path(__file__).parent))
}


@pytest.mark.parametrize("backend", ["cpu", "reference", "gpu"])
@pytest.mark.parametrize("case", sorted(CASES.keys() - {"nets/loss_weights"}))
def test_matches_caffe(case, backend, monkeypatch, request):
    if backend == "gpu":
        request.getfixturevalue("gpu")
        netrun.set_mode_gpu()
        netrun.set_precision("float32")
    if backend == "reference":
        monkeypatch.setattr("netrun.backends.cpu.CpuBackend", lambda threads: Backend())
    assert replay.check(netrun, *CASES[case]) == []


def test_the_one_case_that_records_a_fault_of_caffes():
    """A HingeLoss of weight 0 leaves its margins in its bottom's diff, and Caffe adds them to the real gradient.

    netrun leaves them out. A second loss that has just those margins as its gradient gives Caffe's numbers.
    """
    folder, name, _ = CASES["nets/loss_weights"]
    recorded, text = np.load(f"{folder}/{name}.npz"), Path(folder, f"{name}.prototxt").read_text()
    text += source("margins", 5, 4) + layer(
        "Eltwise", "b margins", "leak", "loss_weight: 1 eltwise_param { operation: PROD }"
    )
    net = build(text)
    for blob in "x", "label":
        net.blobs[blob].data[...] = recorded[f"0/in/{blob}"]
    blobs = {f"{owner}/{i}": blob for owner, own in net.params.items() for i, blob in enumerate(own)}
    for key, blob in blobs.items():
        blob.data[...] = recorded[f"0/param/{key}"]
    assert_close({f"0/out/{key}": net.forward()[key] for key in ("main", "aux", "watched")}, recorded)
    signs = 1 - 2 * np.eye(4)[net.blobs["label"].data.astype(int)]
    net.blobs["margins"].data[...] = np.maximum(0, 1 + signs * net.blobs["b"].data)
    net.forward()
    net.backward()
    assert_close({f"0/param_diff/{key}": blob.diff for key, blob in blobs.items()}, recorded)
