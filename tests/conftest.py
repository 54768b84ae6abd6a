import logging
import os
import shutil

import pytest

from netrun import system
from netrun.backends import mode, staging
from netrun.backends.cuda import device, options
from netrun.backends.cuda.backend import CudaBackend
from netrun.logs import log
from netrun.parallel import team
from netrun.plan import ops
from tests.backends.cuda import stand_in

REAL_GPU = "NETRUN_TEST_GPU" in os.environ  # tools/gpu-check sets it, and .ci/run for emulated GPUs
if not REAL_GPU:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
ON_CUDNN = ops.Convolution, ops.ConvolutionInputGradient, ops.ConvolutionWeightGradient, ops.MatrixProduct
SKIPPED = "netrun/skipped"  # in pytest's cache


def pytest_addoption(parser):
    parser.addoption("--last-skipped", action="store_true", help="Run only the tests that the last run skipped.")


def pytest_configure(config):
    config.addinivalue_line("markers", "posix: needs what Windows lacks, such as fork, sh, modes or symbolic links")


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(config, items):
    for item in items:
        given = item.callspec.params.values() if hasattr(item, "callspec") else ()
        if "gpu" in [*item.fixturenames, *(value for value in given if isinstance(value, str))]:
            item.add_marker("gpu")
        if system.WINDOWS and item.get_closest_marker("posix"):
            item.add_marker(pytest.mark.skip(reason="needs POSIX"))
    if config.getoption("--last-skipped"):
        skipped = set(config.cache.get(SKIPPED, []))  # tests, and whole files
        items[:] = [item for item in items if {item.nodeid, item.nodeid.partition("::")[0]} & skipped]


def pytest_terminal_summary(terminalreporter, config):
    if hasattr(config, "cache") and not hasattr(config, "workerinput"):
        config.cache.set(SKIPPED, [report.nodeid for report in terminalreporter.stats.get("skipped", [])])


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
        fallen_back = watch_convolutions(monkeypatch)
        yield
        assert not fallen_back, "convolutions fell back from cuDNN"
        return
    if system.WINDOWS or not shutil.which("g++"):
        pytest.skip("the stand-in for a GPU needs g++, and POSIX")
    stand_in.install(monkeypatch.setattr)
    monkeypatch.setattr(options, "cache_folder", lambda: tmp_path / "cache")
    monkeypatch.delenv("NETRUN_GPU_OPTIONS", raising=False)
    device.open_device.cache_clear()
    yield
    device.open_device.cache_clear()
    staging.use(None)


def watch_convolutions(monkeypatch):
    """The list of convolutions and products that ran their definitions, though they are of a kind that cuDNN has."""
    fallen_back, bind = [], CudaBackend.bind_definition

    def bind_definition(backend, node, arrays):
        operands = [*node.inputs[:2], node.output]
        if isinstance(node.op, ON_CUDNN) and all(x.size and len(x.shape) <= 5 for x in operands):
            fallen_back.append(node.op)
        return bind(backend, node, arrays)

    monkeypatch.setattr(CudaBackend, "bind_definition", bind_definition)
    return fallen_back


@pytest.fixture
def logged(caplog, monkeypatch):
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    with caplog.at_level(logging.INFO, "netrun"):
        yield caplog
