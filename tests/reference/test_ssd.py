"""Replays what SSD's fork (weiliu89/caffe, at 4817bf8b) gave on a CPU. Its convert_annoset wrote the LMDB."""

from pathlib import Path

import numpy as np
import pytest

import netrun
from tests.helpers import assert_close, write

FOLDER = Path(__file__).with_name("ssd")
RECORDED = dict(np.load(FOLDER / "recorded.npz"))


def recorded(case, kind):
    return {key.split("/")[-1]: array for key, array in RECORDED.items() if key.startswith(f"{case}/{kind}/")}


@pytest.mark.parametrize("device", ["cpu", "gpu"])
@pytest.mark.parametrize("case", [key.removesuffix("/net") for key in RECORDED if key.endswith("/net")])
def test_matches_the_fork(case, device, monkeypatch, request):
    if device == "gpu":
        request.getfixturevalue("gpu")
        netrun.set_mode_gpu()
    path = Path(write("net.prototxt", RECORDED[f"{case}/net"].item().decode())).resolve()
    monkeypatch.chdir(FOLDER)
    net = netrun.Net(path, netrun.TEST)
    got = net.forward(**recorded(case, "in"))
    if "label" in got:  # without the spare rows
        got["label"] = got["label"][:, :, got["label"][0, 0, :, 0] >= 0]
    assert_close(got, recorded(case, "out"))
    if diffs := recorded(case, "diff"):
        assert_close({name: net.backward()[name] for name in diffs}, diffs)
