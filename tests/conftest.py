import logging
import os
import shutil

import pytest

from netrun.backends import mode, staging
from netrun.backends.cuda import device, options
from netrun.logs import log
from netrun.parallel import team
from tests.backends import stand_in

REAL_GPU = "NETRUN_TEST_GPU" in os.environ  # tools/gpu-check sets it
if not REAL_GPU:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(autouse=True)
def fresh_start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(mode, "_mode", mode.Mode())
    monkeypatch.setattr(team.position, "rank", 0)
    monkeypatch.setattr(team.position, "count", 1)


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    """Makes GPU 0 available."""
    monkeypatch.setenv("NETRUN_GPU_CHECK", "0")  # a test must meet a fault, and not be moved to the CPU
    if REAL_GPU:
        return
    if not shutil.which("g++"):
        pytest.skip("the stand-in for a GPU needs g++")
    stand_in.install(monkeypatch.setattr)
    monkeypatch.setattr(options, "cache_folder", lambda: tmp_path / "cache")
    monkeypatch.delenv("NETRUN_GPU_OPTIONS", raising=False)
    monkeypatch.setattr(staging, "_allocate", None)
    device.open_device.cache_clear()


@pytest.fixture
def logged(caplog, monkeypatch):
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    with caplog.at_level(logging.INFO, "netrun"):
        yield caplog
