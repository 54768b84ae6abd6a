"""Finds out whether there is a GPU to run on, and if not, what is missing."""

import ctypes
import importlib
import warnings
from typing import Any

from netrun.errors import DeviceError


def _driver() -> tuple[int, int]:
    """The newest CUDA major version that the driver runs, and the number of GPUs."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise DeviceError("the NVIDIA driver is missing (there is no libcuda.so.1)") from None
    version, count = ctypes.c_int(), ctypes.c_int()
    status = library.cuInit(0) or library.cuDeviceGetCount(ctypes.byref(count))
    if status or not count.value:
        raise DeviceError(f"the NVIDIA driver finds no GPU (CUDA error {status}); check CUDA_VISIBLE_DEVICES")
    library.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, count.value


def _load_runtime() -> None:
    """cuDNN and its frontend open these by bare name, which finds a wheel's copy only once it is loaded."""
    pathfinder = importlib.import_module("cuda.pathfinder")
    for name in "cudart", "nvrtc", "cublasLt":
        pathfinder.load_nvidia_dynamic_lib(name)


def _how_to_install(cuda_version: int) -> str:
    return f"run `pip install '.[cuda{min(cuda_version, 13)}]'` in netrun's source folder"


def load_libraries(cuda_version: int = 13) -> tuple[Any, Any]:
    """The modules cupy and cudnn. This needs no GPU."""
    install, what = _how_to_install(cuda_version), "CuPy"
    try:
        cupy = importlib.import_module("cupy")
        what = "the CUDA runtime"
        _load_runtime()
        what = "cuDNN"
        cudnn = importlib.import_module("cudnn")
        cudnn.backend_version()
    except (ImportError, OSError, RuntimeError) as error:
        raise DeviceError(f"{what} is missing ({str(error).strip().splitlines()[0]}); {install}") from None
    return cupy, cudnn


def libraries(device: int = 0) -> tuple[Any, Any]:
    """The modules cupy and cudnn, if the GPU with this number is there to use."""
    version, count = _driver()
    if version < 12:
        raise DeviceError(f"the NVIDIA driver runs only CUDA {version}; netrun needs one for CUDA 12 or later")
    if not 0 <= device < count:
        raise DeviceError(f"there is no GPU {device}: the numbers run from 0 to {count - 1}")
    cupy, cudnn = load_libraries(version)
    if (needed := cupy.cuda.runtime.runtimeGetVersion() // 1000) > version:
        raise DeviceError(
            f"CuPy is built for CUDA {needed}, but the driver runs only {version}; use the cuda{version} extra"
        )
    return cupy, cudnn


def nccl() -> Any:
    """CuPy's NCCL module."""
    with warnings.catch_warnings(action="ignore"):  # CuPy's own advice, when the library is missing
        module = importlib.import_module("cupy.cuda.nccl")
    if not module.available:
        raise DeviceError(f"NCCL is missing; {_how_to_install(_driver()[0])}")
    return module


def describe(device: int) -> dict[str, str]:
    cupy, cudnn = libraries(device)
    properties = cupy.cuda.runtime.getDeviceProperties(device)
    return {
        "Name": properties["name"].decode(),
        "Compute capability": f"{properties['major']}.{properties['minor']}",
        "Multiprocessors": str(properties["multiProcessorCount"]),
        "Memory": f"{properties['totalGlobalMem'] / 2**30:.1f} GiB",
        "CuPy": cupy.__version__,
        "cuDNN": str(cudnn.backend_version()),
    }


def gpu_count() -> int:
    return _driver()[1]
