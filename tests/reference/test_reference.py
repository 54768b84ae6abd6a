from pathlib import Path

import pytest

import netrun
from netrun.backends import Backend
from tests.reference import replay

CASES = {
    f"{group}/{name}": (folder, name, spec) for group, folder, name, spec in replay.cases(str(Path(__file__).parent))
}


@pytest.mark.parametrize("backend", ["cpu", "reference", "gpu"])
@pytest.mark.parametrize("case", sorted(CASES))
def test_matches_caffe(case, backend, monkeypatch, request):
    if backend == "gpu":
        request.getfixturevalue("gpu")
        netrun.set_mode_gpu()
        netrun.set_precision("float32")
    if backend == "reference":
        monkeypatch.setattr("netrun.backends.cpu.CpuBackend", lambda threads: Backend())
    assert replay.check(netrun, *CASES[case]) == []
