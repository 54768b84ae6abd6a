"""The trials of the GPU's self-check: small nets that are trained on the GPU and on the reference backend."""

import hashlib
import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from netrun.backends import Backend
from netrun.backends.cuda import driver
from netrun.backends.cuda.backend import CudaBackend
from netrun.backends.cuda.device import Device, OutOfMemoryError, open_device
from netrun.backends.cuda.self_check import TRIALS, Outcome, Trial
from netrun.errors import DeviceError, DivergenceError
from netrun.parallel.team import position
from netrun.solver import Listener, Solver
from netrun.workflows.gpu_check.trial_nets import NETS, write_solver

STEPS = 8
# The error allowed, as a share of the reference's norm: in what a forward pass gives, and in a weight's whole change.
# The second is larger because rounding flips some ReLUs and maxima.
LIMITS = {"float32": (0.002, 0.05), "tf32": (0.02, 0.15), "bfloat16": (0.06, 0.35)}

# One thread that takes some milliseconds, so that the host runs ahead of the GPU as it does with a large net.
_DELAY = """#define KERNEL extern "C" __global__ void
KERNEL delay(float* x, int count) {
  float value = *x;
  for (int i = 0; i < count; ++i) value = value * 0.5f + 1;
  *x = value;
}"""
_DELAY_ROUNDS = 1 << 21


class Results(NamedTuple):
    outputs: dict[str, NDArray[Any]]
    changes: dict[str, NDArray[Any]]  # of the parameters
    accuracy_fits: bool  # whether it is that of the backend's own scores


class _Recorder(Listener):
    def __init__(self, device: Device | None) -> None:
        self.losses: list[float] = []
        self._device, self._cell = device, device.allocate(4) if device else None

    def stepped(self, iteration: int, loss: float, rate: float) -> None:
        self.losses.append(loss)
        if self._device and self._cell is not None:
            with self._device.active():
                arguments = np.uint64(self._cell.data.ptr), np.int32(_DELAY_ROUNDS)
                self._device.module(_DELAY).get_function("delay")((1,), (1,), arguments)


def train(solver_file: Path, backend: Backend) -> Results:
    with _as_only_rank():
        solver = Solver(solver_file, keep=(), backend=backend)
    recorder = _Recorder(getattr(backend, "device", None))
    solver.listeners[:] = [recorder]
    before = _parameters(solver)
    solver.step(1)  # the test needs BatchNorm's statistics, but weights that rounding has not yet moved apart
    tested = {name: values.copy() for name, values in solver.test_nets[0].forward().items()}
    solver.step(STEPS - 1)
    changes = {name: values - before[name] for name, values in _parameters(solver).items()}
    scores, labels = tested["scores_copy"], tested["label_copy"].astype(int)
    own = np.take_along_axis(scores, labels[:, None], 1)
    least, most = ((scores >= own).sum(1) == 1).mean(), ((scores > own).sum(1) == 0).mean()  # these differ by ties
    outputs = {"the losses": np.array(recorder.losses), "the test's scores": scores}
    return Results(outputs, changes, bool(least - 1e-3 <= tested["accuracy"] <= most + 1e-3))


def _parameters(solver: Solver) -> dict[str, NDArray[Any]]:
    owned = solver.net.parameters.owned
    return {f"blob {p.slot} of the layer {p.owner.label!r}": np.array(p.values.read(), float) for p in owned}


@contextmanager
def _as_only_rank() -> Iterator[None]:
    before, (position.rank, position.count) = (position.rank, position.count), (0, 1)
    try:
        yield
    finally:
        position.rank, position.count = before


def compare(got: Results, want: Results, precision: str) -> Outcome:
    worst = []
    for arrays, reference, limit in zip(got[:2], want[:2], LIMITS[precision], strict=True):
        assert isinstance(arrays, dict) and isinstance(reference, dict)
        errors = {name: np.linalg.norm(arrays[name] - x) / np.linalg.norm(x) for name, x in reference.items()}
        for name, error in errors.items():
            if not error <= limit:
                return Outcome("wrong", f"wrong numbers, with an error of {error:.1%} in {name}")
        worst.append(float(max(errors.values())))
    if not got.accuracy_fits:
        return Outcome("wrong", "wrong numbers, in the accuracy")
    bits = hashlib.sha256(b"".join(array.tobytes() for array in (got.outputs | got.changes).values())).hexdigest()
    return Outcome("passed", "errors of {:.0e} in outputs and {:.0e} in updates".format(*worst), bits)


def outcomes(gpu: int, trials: Sequence[Trial]) -> Iterator[Outcome]:
    """Up to the first that does not pass."""
    try:
        open_device(gpu)
    except DeviceError as error:
        yield Outcome("busy", str(error))
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        files = {net: write_solver(NETS[net], Path(folder, net)) for net in {trial.net for trial in trials}}
        wanted = {net: train(file, Backend(np.float64)) for net, file in files.items()}
        for net, precision, options in trials:
            try:
                outcome = compare(train(files[net], CudaBackend(gpu, precision, options)), wanted[net], precision)
            except DivergenceError:
                outcome = Outcome("wrong", "wrong numbers, which are not finite")
            except OutOfMemoryError:
                outcome = Outcome("unfinished", "its memory is full")
            except Exception as error:
                outcome = Outcome("error", driver.first_line(error.__cause__ or error))
            yield outcome
            if outcome.kind != "passed":
                return


def serve(request: str) -> None:
    """The child process's work. It prints a line for each outcome."""
    gpu, trials = json.loads(request)
    for outcome in outcomes(gpu, [Trial(*fields) for fields in trials]):
        print(f"\n{TRIALS}{json.dumps(outcome)}", flush=True)
