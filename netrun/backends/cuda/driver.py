"""Finds out whether there is a GPU to run on, and if not, what is missing. None of this takes a GPU's memory."""

import ctypes
import importlib
import os
import sys
import warnings
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from netrun import system
from netrun.errors import DeviceError

OLDEST_CARD = 5.0  # compute capability
OLDEST_CARD_OF_CUDA_13 = 7.5  # and of cuDNN 9.11
OLDEST_CUDNN, CUDNN_WITHOUT_OLD_CARDS = 91002, 91100

NOT_INITIALISED, _STUB_LIBRARY, _NO_DEVICE = 3, 34, 100  # CUDA's errors
AFTER_FORK = 'CUDA does not work in a process that was forked after using it; use multiprocessing\'s "spawn" method'
_CAPABILITY = 75, 76  # CUDA's attributes for its two digits


class NoGpuError(DeviceError):
    """The machine has no NVIDIA driver, or no GPU."""


def _driver() -> Any:
    try:
        library = ctypes.CDLL(system.CUDA_DRIVER)
    except OSError:
        raise NoGpuError(f"the NVIDIA driver is missing (there is no {system.CUDA_DRIVER})") from None
    status = library.cuInit(0)
    if status in (_STUB_LIBRARY, _NO_DEVICE):
        raise NoGpuError(f"the NVIDIA driver finds no GPU (CUDA error {status}); check CUDA_VISIBLE_DEVICES")
    if status:
        advice = AFTER_FORK if status == NOT_INITIALISED else "see whether `nvidia-smi` works"
        raise DeviceError(f"the NVIDIA driver does not start (CUDA error {status}); {advice}")
    return library


def _ask(function: str, *arguments: int) -> int:
    """The number that this function of the driver gives through its first parameter."""
    answer = ctypes.c_int()
    if status := getattr(_driver(), function)(ctypes.byref(answer), *arguments):
        raise DeviceError(f"the NVIDIA driver's {function} failed (CUDA error {status})")
    return answer.value


def gpu_count() -> int:
    if not (count := _ask("cuDeviceGetCount")):
        raise NoGpuError("the NVIDIA driver finds no GPU; check CUDA_VISIBLE_DEVICES")
    return count


def _capability(device: int) -> float:
    major, minor = (_ask("cuDeviceGetAttribute", digit, _ask("cuDeviceGet", device)) for digit in _CAPABILITY)
    return major + minor / 10


def _extra_for(device: int) -> str:
    old = _ask("cuDriverGetVersion") < 13000 or _capability(device) < OLDEST_CARD_OF_CUDA_13
    return "cuda12" if old else "cuda13"


def _how_to_install(extra: str, afresh: bool = False) -> str:
    """The two extras' packages overwrite each other's files, so one cannot be installed over the other."""
    return f"run `pip install '.[{extra}]'` in netrun's source folder" + ", in a new virtual environment" * afresh


@contextmanager
def _meanwhile(mapping: MutableMapping[str, Any], key: str, value: Any) -> Iterator[None]:
    before = {key: mapping[key]} if key in mapping else {}
    mapping[key] = value
    try:
        yield
    finally:
        del mapping[key]
        mapping.update(before)


def _load(name: str) -> Path:
    """Load one of NVIDIA's libraries, from a wheel if there is one. Its bare name then finds that copy."""
    return Path(importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib(name).abs_path)


def _load_runtime() -> None:
    # Where the machine has two runtimes, cuDNN's frontend would pick one for itself.
    os.environ.setdefault("CUDNN_FRONTEND_CUDART_LIB_NAME", str(_load("cudart")))
    for name in "nvrtc", "cublasLt":
        _load(name)


def _load_cudnn() -> Any:
    """cuDNN's frontend. Left alone, it imports PyTorch, and both it and cuDNN prefer a cuDNN on LD_LIBRARY_PATH."""
    folder = _load("cudnn").parent
    for part in "graph", "ops", "cnn", "engines_*", "heuristic", "ext":  # each may need those before it
        for path in sorted(folder.glob(system.CUDNN_PART.format(part))):
            ctypes.CDLL(str(path))
    with _meanwhile(os.environ, "LD_LIBRARY_PATH", ""), _meanwhile(sys.modules, "torch", sys.modules.get("torch")):
        return importlib.import_module("cudnn")


def load_libraries(extra: str = "cuda13") -> tuple[Any, Any]:
    """The modules cupy and cudnn. This needs no GPU."""
    what = "CuPy"
    try:
        cupy = importlib.import_module("cupy")
        what = "the CUDA runtime"
        _load_runtime()
        what = "cuDNN"
        cudnn = sys.modules.get("cudnn") or _load_cudnn()
        version = cudnn.backend_version()
    except (ImportError, OSError, RuntimeError) as error:
        cause = first_line(error.__cause__ or error)  # CuPy wraps it in a banner
        raise DeviceError(f"{what} is missing ({cause}); {_how_to_install(extra)}") from None
    if version < OLDEST_CUDNN:
        raise DeviceError(f"{_load('cudnn')} is cuDNN {_dotted(version)}, which is too old; {_how_to_install(extra)}")
    builds = _cuda_versions(cupy)
    if len(set(builds.values())) > 1:
        listed = ", ".join(f"{name} for {major}" for name, major in builds.items())
        raise DeviceError(
            f"the libraries are for different versions of CUDA ({listed}), as when PyTorch has brought its own; "
            + _how_to_install(extra, afresh=True)
        )
    return cupy, cudnn


def _cuda_versions(cupy: Any) -> dict[str, int]:
    """The major version of CUDA that each library is built for."""
    return {
        "CuPy": cupy.cuda.driver.get_build_version() // 1000,
        "NVRTC": cupy.cuda.nvrtc.getVersion()[0],
        "cuDNN": ctypes.CDLL(str(_load("cudnn"))).cudnnGetCudartVersion() // 1000,
    }


def libraries(device: int = 0) -> tuple[Any, Any]:
    """The modules cupy and cudnn, if the GPU with this number is there, and they can serve it."""
    count, version = gpu_count(), _ask("cuDriverGetVersion") // 1000
    if not 0 <= device < count:
        raise DeviceError(f"there is no GPU {device}: the numbers run from 0 to {count - 1}")
    capability, extra = _capability(device), _extra_for(device)
    card = f"GPU {device} has compute capability {capability:.1f}"
    if capability < OLDEST_CARD:
        raise DeviceError(f"{card}, and netrun needs {OLDEST_CARD} or more")
    if version < 12:
        raise DeviceError(f"the NVIDIA driver runs only CUDA {version}; netrun needs one for CUDA 12 or later")
    cupy, cudnn = load_libraries(extra)
    built, switch = _cuda_versions(cupy)["CuPy"], _how_to_install(extra, afresh=True)
    if built > version:
        raise DeviceError(f"CuPy is built for CUDA {built}, but the driver runs only {version}; {switch}")
    if capability < OLDEST_CARD_OF_CUDA_13 and (built >= 13 or cudnn.backend_version() >= CUDNN_WITHOUT_OLD_CARDS):
        culprit = f"CUDA {built}" if built >= 13 else f"cuDNN {_dotted(cudnn.backend_version())}"
        raise DeviceError(f"{card}, which {culprit} no longer serves; {switch}")
    return cupy, cudnn


def nccl() -> Any:
    """CuPy's NCCL module."""
    with warnings.catch_warnings(action="ignore"):  # CuPy's own advice, when the library is missing
        module = importlib.import_module("cupy.cuda.nccl")
    if system.WINDOWS:
        raise DeviceError("several GPUs need NCCL, which does not exist for Windows; train on one, or under WSL")
    if not module.available:
        raise DeviceError(f"NCCL is missing; {_how_to_install(_extra_for(0))}")
    return module


def describe(device: int) -> dict[str, str]:
    """The kind of card, and the versions of all that runs on it."""
    cupy, cudnn = libraries(device)
    properties = cupy.cuda.runtime.getDeviceProperties(device)
    version, release = _ask("cuDriverGetVersion"), system.nvidia_release()
    return {
        "Name": properties["name"].decode(),
        "Compute capability": f"{properties['major']}.{properties['minor']}",
        "Multiprocessors": str(properties["multiProcessorCount"]),
        "Memory": f"{properties['totalGlobalMem'] / 2**30:.1f} GiB",
        "Driver": f"{release}, " * bool(release) + f"for CUDA {version // 1000}.{version % 1000 // 10}",
        "NVRTC": ".".join(map(str, cupy.cuda.nvrtc.getVersion())),
        "CuPy": cupy.__version__,
        "cuDNN": _dotted(cudnn.backend_version()),
    }


def _dotted(version: int) -> str:
    """One of cuDNN's version numbers, which have had another digit since 9."""
    major, rest = divmod(version, 10000 if version >= 90000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
