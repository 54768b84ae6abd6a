"""What NVIDIA's own libraries can check with no GPU."""

import importlib.util
import itertools
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

import netrun
from netrun.backends import Backend
from netrun.backends.cuda import binding, cudnn_plans, driver
from netrun.backends.cuda.lowering import convolution
from netrun.backends.formulas import Formula
from netrun.formats.definitions.prototxt import read_net
from netrun.net.definition.gradient_flow import Flow
from netrun.net.definition.graph import NetGraph
from netrun.net.definition.wiring import NetChoice, Wiring
from netrun.net.runtime.parameters import StoredParameters
from netrun.net.runtime.plan_request import plan_request
from netrun.plan.planner import make_plan
from netrun.plan.precision import PRODUCTS
from tests.backends.cuda import stand_in

ROOT = Path(__file__).parents[3]
installed = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ["cupy", "cudnn"])),
    reason="CuPy and cuDNN are absent; the cuda13 extra has them",
)
H100 = {
    "deviceVer": 900, "multiProcessorCount": 132, "warpSize": 32, "maxSharedMemoryPerBlock": 49152,
    "maxSharedMemoryPerBlockOptin": 232448, "reservedSharedMemoryPerBlock": 1024, "oversizedSharedMemoryPerBlock": 0,
    "maxRegistersPerSM": 65536, "regsPerBlock": 65536, "maxCtasPerSM": 32, "maxThreadsPerBlock": 1024,
    "maxThreadsPerSM": 2048, "l2CacheSize": 52428800, "totalGlobalMem": 85017493504, "smClockRateKHz": 1980000,
    "memClockRateKHz": 2619000, "maxBlockSize": [1024, 1024, 64], "maxGridSize": [2**31 - 1, 65535, 65535],
    "supportCoopLaunch": 1, "pciDeviceId": 0, "isTccDriver": 0, "cudaDeviceId": 0, "driverVer": 13000,
    "smCountOrigin": 0, "memoryBusWidth": 5120, "deviceName": "H100",
}  # fmt: skip
VARIANTS = {"elementwise": list(map(int, Formula)), "update": range(6), "lrn": [0, 2, 8]}
VARIANTS |= dict.fromkeys(["channels", "pooling", "regions"], (0, 1))
SECOND_TYPES = {"movement": ["float", "bfloat16"], "pooling": ["unsigned char", "int"]}
ONLY_FLOAT = "lookup", "regions", "scores"
GPU_BATCHES = json.loads((ROOT / "tools/benchmark/gpu_batches.json").read_text())


@installed
@pytest.mark.parametrize("architecture", ["80", "90"])
@pytest.mark.parametrize("file", [path.stem for path in sorted((ROOT / "netrun/backends/cuda/kernels").glob("*.cu"))])
def test_every_kernel_compiles(file, architecture):
    driver.load_libraries()
    from cupy_backends.cuda.libs import nvrtc

    widths = [("float", 1), ("float", 4)] + [("bfloat16", 1), ("bfloat16", 8)] * (file not in ONLY_FLOAT)
    for (stored, width), variant in itertools.product(widths, VARIANTS.get(file, [0])):
        for converted in SECOND_TYPES.get(file, [stored]):
            source = binding.source(file, stored, converted, width, variant)
            program = nvrtc.createProgram(source, f"{file}.cu", [], [])
            try:
                nvrtc.compileProgram(program, [f"-arch=sm_{architecture}", "--std=c++17", "-ftz=true"])
            finally:
                assert not nvrtc.getProgramLog(program).strip()
            code = nvrtc.getPTX(program).decode()
            assert nvrtc.getCUBIN(program)
            nvrtc.destroyProgram(program)
            assert not re.search(r"\.f64|\.local", code), "double precision or stack memory would be slow"
            # The launcher's reading of each signature must be the compiler's.
            for name, parameters in re.findall(r"\.entry (\w+)\((.*?)\)", code, re.DOTALL):
                bits = ["64" if is_pointer else "32" for _, is_pointer in binding._signature(file, name)]
                assert re.findall(r"\.param \.[usfb](\d+)", parameters) == bits


@installed
@pytest.mark.parametrize("precision", ["float32", "tf32", "bfloat16"])
@pytest.mark.parametrize("name", GPU_BATCHES)
def test_cudnn_has_h100_plans_for_the_benchmark(name, precision):
    _, cudnn = driver.load_libraries()
    target = {"device_property": cudnn.create_device_properties(json.dumps(H100)), "sm_version": 90}
    definition = read_net(ROOT / f"prototxts/benchmark/{name}.prototxt")
    definition.message.force_backward = True
    for shape in definition.message.layer[0].input_param.shape:
        shape.dim[0] = GPU_BATCHES[name]
    wiring, parameters = Wiring(NetChoice(definition, netrun.TRAIN)), StoredParameters(Backend())
    graph = NetGraph(wiring, {}, parameters).check()
    plan = make_plan(plan_request(graph, ["data"], frozenset(), Flow(wiring, parameters), repeatable=False), Backend())
    nodes = [node for node in plan.forward + plan.backward if isinstance(node.op, PRODUCTS)]
    problems = {convolution.problem_of(node, precision, deterministic=True) for node in nodes}
    assert {problem.result for problem in problems} == {cudnn_plans.X, cudnn_plans.W, cudnn_plans.Y}
    limit = 1 << 30
    for problem in problems:
        found = next(cudnn_plans.plans(cudnn, problem, limit, **target), None)
        assert found, problem
        assert found.name
        assert found.workspace <= limit
    fused = [replace(problem, bias=True, relu=True) for problem in problems if problem.result == cudnn_plans.FORWARD]
    assert any(next(cudnn_plans.plans(cudnn, problem, limit, **target), None) for problem in fused)


@installed
def test_the_stand_in_has_only_what_the_libraries_have():
    cupy, cudnn = driver.load_libraries()
    pairs = [
        (stand_in.CuPy, cupy),
        (stand_in.CuPy.cuda, cupy.cuda),
        (stand_in.Stream, cupy.cuda.Stream),
        (stand_in.Graph, cudnn.pygraph),
        (stand_in.Graph(), cudnn.pygraph),
        (stand_in.DeviceArray, cupy.ndarray),
        (stand_in.DeviceArray(1).data, cupy.cuda.MemoryPointer),
    ]
    for fake, real in pairs:
        assert [name for name in vars(fake) if name[0] != "_" and not hasattr(real, name)] == []


@installed
def test_cupy_has_every_function_that_the_definitions_use():
    cupy, _ = driver.load_libraries()
    names = {name for path in (ROOT / "netrun").rglob("*.py") for name in re.findall(r"\bxp\.(\w+)", path.read_text())}
    assert len(names) > 20
    assert [name for name in names if not hasattr(cupy, name)] == []
