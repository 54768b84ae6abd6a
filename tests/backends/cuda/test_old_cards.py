"""The checks of test_libraries.py for cards before Turing. They run where the cuda12 extra is installed."""

import json
import re
from importlib import metadata

import pytest

from netrun.backends.cuda import cudnn_plans, driver
from tests.backends.cuda import test_libraries as checks

pytestmark = pytest.mark.skipif(not any(metadata.distributions(name="cupy-cuda12x")), reason="needs the cuda12 extra")
CARDS = {52: (24, 49152), 60: (56, 49152), 61: (20, 49152), 70: (80, 98304)}  # multiprocessors, and shared memory


@pytest.mark.parametrize("card", CARDS)
def test_every_kernel_compiles(card, monkeypatch):
    nvrtc = driver.load_libraries()[0].cuda.nvrtc
    log = nvrtc.getProgramLog
    monkeypatch.setattr(nvrtc, "getProgramLog", lambda code: re.sub("nvrtc: warning: .* deprecated.*", "", log(code)))
    for path in (checks.ROOT / "netrun/backends/cuda/kernels").glob("*.cu"):
        checks.test_every_kernel_compiles(path.stem, card)


@pytest.mark.parametrize("name", checks.GPU_BATCHES)
@pytest.mark.parametrize("card", CARDS)
def test_cudnn_has_plans_for_the_benchmark(card, name, monkeypatch):
    properties = dict(zip(["multiProcessorCount", "maxSharedMemoryPerBlockOptin"], CARDS[card], strict=True))
    properties |= {"deviceVer": 10 * card, "reservedSharedMemoryPerBlock": 0, "driverVer": 12090}
    described = driver.load_libraries()[1].create_device_properties(json.dumps(checks.H100 | properties))
    plans = cudnn_plans.plans
    monkeypatch.setattr(
        cudnn_plans, "plans", lambda *given, **_: plans(*given, device_property=described, sm_version=card)
    )
    checks.test_cudnn_has_h100_plans_for_the_benchmark(name, "float32")
