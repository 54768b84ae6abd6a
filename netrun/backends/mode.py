"""Chooses the backend of the nets and solvers built from now on. A net stays where it was built."""

import weakref
from dataclasses import dataclass, field

from netrun.backends.cuda import driver, options, self_check
from netrun.backends.cuda.device import Device, open_device
from netrun.backends.reference import Backend
from netrun.errors import DeviceError, require, suggestion
from netrun.logs import log

PRECISIONS = ("float32", "tf32", "bfloat16")


@dataclass
class Mode:
    gpu: bool = False
    device: int = 0
    insisting: bool = False  # whether a GPU that cannot be used is an error, or a reason to use the CPU
    precision: str | None = None
    threads: int | None = None
    opened: dict[int, Device] = field(default_factory=dict)
    on_cpu: weakref.WeakSet[Backend] = field(default_factory=weakref.WeakSet)  # those given out, while nets use them


_mode = Mode()


def set_mode_cpu() -> None:
    _mode.gpu = False


def set_mode_gpu(*, quiet: bool = False) -> None:
    """Run on a GPU if one can be used; if not, say why, and stay on the CPU.

    With `quiet`, nothing is said on a machine that has no NVIDIA driver or no GPU.
    """
    try:
        _require_any_gpu()
    except DeviceError as error:
        if not (quiet and isinstance(error, driver.NoGpuError)):
            _explain(error)
    else:
        _mode.gpu, _mode.insisting = True, False
        if _mode.on_cpu:  # Caffe would move them
            log.warning("The nets that are built already stay on the CPU; call set_mode_gpu() before building a net")
            _mode.on_cpu.clear()


def _require_any_gpu() -> None:
    """Cards may differ, and `set_device` may be yet to come."""
    errors = []
    for number in sorted(range(driver.gpu_count()), key=lambda number: number != _mode.device):
        try:
            driver.libraries(number)
            return
        except DeviceError as error:
            errors.append(error)
    raise errors[0]


def _explain(error: DeviceError) -> None:
    log.warning("Running on the CPU, not a GPU: %s", error)


def set_device(device: int) -> None:
    """The GPU that `set_mode_gpu` means."""
    _mode.device = device


def use_gpu(device: int) -> None:
    """Run on this GPU, or raise an error that says what is missing."""
    driver.libraries(device)
    _mode.gpu, _mode.device, _mode.insisting = True, device, True


def set_precision(precision: str | None) -> None:
    """None, the default, means tf32 for a solver on a GPU that has it, and otherwise float32."""
    require(
        precision in (None, *PRECISIONS),
        f"unknown precision {precision!r}{suggestion(str(precision), PRECISIONS, listing=True)}",
    )
    _mode.precision = precision


def set_threads(count: int | None) -> None:
    """On the CPU. None, the default, means every core that is allowed."""
    require(count is None or count >= 1, f"the number of threads must be at least 1, not {count}")
    _mode.threads = count


def synchronize() -> None:
    """Wait for the calls made so far on the GPU in use, if there is one."""
    if _mode.gpu and _mode.device in _mode.opened:
        _mode.opened[_mode.device].synchronize()


def default_backend(training: bool = False) -> Backend:
    if _mode.gpu and not _mode.insisting and _mode.device in range(driver.gpu_count()):
        try:
            _prepare(_mode.device, training)
        except DeviceError as error:
            _explain(error)
            _mode.gpu = False
    backend = backend_on(_mode.device if _mode.gpu else None, training)
    if not _mode.gpu:
        _mode.on_cpu.add(backend)
    return backend


def _prepare(gpu: int, training: bool) -> tuple[str, frozenset[str]]:
    """Check the GPU, and open it. Returns the precision and the options to use."""
    description = driver.describe(gpu)
    precision = _mode.precision or ("tf32" if training else "float32")
    if precision == "tf32" and precision not in self_check.precisions_of(description):
        if gpu not in _mode.opened:
            log.info("GPU %d has no tf32, which needs compute capability 8.0, so it computes in float32", gpu)
        precision = "float32"
    chosen = options.chosen() - self_check.failed_options(gpu, description, precision)
    _mode.opened[gpu] = open_device(gpu)
    return precision, chosen


def backend_on(gpu: int | None, training: bool = False) -> Backend:
    """That GPU's or, for None, the CPU's."""
    # Each backend is slow to import, and needs libraries that the other does not.
    if gpu is not None:
        from netrun.backends.cuda.backend import CudaBackend

        return CudaBackend(gpu, *_prepare(gpu, training))
    return cpu_backend(_mode.threads)


def cpu_backend(threads: int | None) -> Backend:
    from netrun.backends.cpu import CpuBackend
    from netrun.backends.cpu.jit.machine import HAS_BFLOAT16

    if _mode.precision == "bfloat16" and HAS_BFLOAT16:
        return CpuBackend(threads, _mode.precision)
    if _mode.precision not in (None, "float32"):
        needed = "a GPU, or a processor with AVX512-BF16" if _mode.precision == "bfloat16" else "a GPU"
        log.warning("The CPU computes in float32; %s needs %s", _mode.precision, needed)
    return CpuBackend(threads)
