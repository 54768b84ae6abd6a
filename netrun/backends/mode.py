"""Chooses the backend of the nets and solvers built from now on. A net stays where it was built."""

from dataclasses import dataclass

from netrun.backends.cuda import driver
from netrun.backends.cuda.device import open_device
from netrun.backends.reference import Backend
from netrun.errors import DeviceError, require, suggestion
from netrun.logs import log

PRECISIONS = ("float32", "tf32", "bfloat16")


@dataclass
class Mode:
    gpu: bool = False
    device: int = 0
    precision: str | None = None
    threads: int | None = None


_mode = Mode()


def set_mode_cpu() -> None:
    _mode.gpu = False


def set_mode_gpu(*, quiet: bool = False) -> None:
    """Run on a GPU if there is one; if not, say why, and stay on the CPU."""
    try:
        driver.libraries()
    except DeviceError as error:
        if not quiet:
            log.warning("Running on the CPU, not a GPU: %s", error)
    else:
        _mode.gpu = True


def set_device(device: int) -> None:
    """The GPU that `set_mode_gpu` means."""
    _mode.device = device


def use_gpu(device: int) -> None:
    """Run on this GPU, or raise an error that says what is missing."""
    driver.libraries(device)
    _mode.gpu, _mode.device = True, device


def set_precision(precision: str | None) -> None:
    """On a GPU. None, the default, means tf32 for a solver and float32 for a net of its own."""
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
    if _mode.gpu:
        open_device(_mode.device).stream.synchronize()


def default_backend(training: bool = False) -> Backend:
    return backend_on(_mode.device if _mode.gpu else None, training)


def backend_on(gpu: int | None, training: bool = False) -> Backend:
    """That GPU's or, for None, the CPU's."""
    # Each backend is slow to import, and needs libraries that the other does not.
    if gpu is not None:
        from netrun.backends.cuda.backend import CudaBackend

        return CudaBackend(gpu, _mode.precision or ("tf32" if training else "float32"))
    from netrun.backends.cpu import CpuBackend

    if _mode.precision not in (None, "float32"):
        log.warning("The CPU computes in float32; %s needs a GPU", _mode.precision)
    return CpuBackend(_mode.threads)
