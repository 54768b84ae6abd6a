"""Says what the GPUs are and whether they work, for `netrun device_query`."""

import functools
import platform
from collections.abc import Callable, Sequence

import numpy as np

import netrun
from netrun.backends.cuda import driver, options, self_check
from netrun.backends.cuda.device import open_device
from netrun.errors import DeviceError, NetrunError
from netrun.parallel.launch import launch
from netrun.parallel.sums import NcclSums
from netrun.parallel.team import Team
from netrun.workflows.gpu_check.trial_nets import NETS

Say = Callable[[str], None]


def list_gpus(numbers: Sequence[int], say: Say) -> None:
    _for_each(numbers, say, _recall)


def check_gpus(numbers: Sequence[int], say: Say) -> None:
    """Repeat the self-check on every net and precision, and try NCCL. The result replaces what was remembered."""
    say(f"netrun {netrun.__version__} (GPU code {self_check.code_version()}), NumPy {np.__version__}")
    say(f"Python {platform.python_version()} on {platform.platform()}")
    found: dict[tuple[str, str], self_check.Failures] = {}  # cards of one kind share a record, so faults add up
    _for_each(numbers, say, functools.partial(_check, found))
    if len(numbers) > 1:
        launch(functools.partial(_sum_on_gpus, numbers), len(numbers))
        say(f"NCCL on {len(numbers)} GPUs: passed")
    say("All checks passed")


def _for_each(numbers: Sequence[int], say: Say, examine: Callable[[int, dict[str, str], Say], None]) -> None:
    """A GPU's error comes last, so that it hides no other GPU."""
    errors = []
    for number in numbers:
        try:
            description = driver.describe(number)
            for name, value in {"Device id": number, **description}.items():
                say(f"{name}: {value}")
            examine(number, description, say)
        except NetrunError as error:
            errors.append(str(error))
    if errors:
        raise DeviceError("\n".join(dict.fromkeys(errors)))


def _recall(number: int, description: dict[str, str], say: Say) -> None:
    for precision in self_check.precisions_of(description):
        failures = self_check.recalled(description, precision)
        if failures is None:
            say(f"In {precision}: not checked yet")
        elif "" in failures:
            say(f"In {precision}: not used, after {failures[''].detail}")
        else:
            names = ", ".join(sorted(options.chosen() - set(failures))) or "none"
            say(f"In {precision}: passed; optimisations: {names}")


def _check(
    found: dict[tuple[str, str], self_check.Failures], number: int, description: dict[str, str], say: Say
) -> None:
    def heard(trial: self_check.Trial, outcome: self_check.Outcome) -> None:
        result = "passed, with" if outcome.kind == "passed" else "FAILED:"
        say(f"  {', '.join([trial.precision, trial.net, *trial.options])}: {result} {outcome.detail}")

    failed = []
    for precision in self_check.precisions_of(description):
        failures = self_check.check(number, precision, list(NETS), heard)
        (alike := found.setdefault((repr(description), precision), {})).update(failures)
        self_check.remember(description, precision, alike)
        failed += [f"{precision} with {name}" if name else precision for name in failures]
    _recall(number, description, say)
    if failed:
        raise DeviceError(f"GPU {number} failed in {', '.join(failed)}; please send this report to netrun's authors")


def _sum_on_gpus(numbers: Sequence[int], team: Team) -> None:
    device = open_device(numbers[team.rank])
    sums = NcclSums(team, team.rank + 1, device)
    for size in 1, 1000, 1 << 21:
        values = np.arange(size, dtype=np.float32) % 1001
        with device.active():
            array = device.cupy.asarray(values)
        sums.start(array)
        sums.finish()
        with device.active():
            if not np.array_equal(array.get(), values * sum(range(team.size + 1))):
                raise DeviceError(f"NCCL gives a wrong sum on GPU {device.number}")
