"""Tries a kind of GPU and its libraries before their first use, and remembers what failed.

The trials run in a child process, since a CUDA fault spoils the process that meets it. They train nets, so they are in
workflows/gpu_check/trials.py, above this package.
"""

import functools
import hashlib
import importlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from netrun import system
from netrun.backends.cuda.device import open_device
from netrun.backends.cuda.options import CHECKED, Notes
from netrun.errors import DeviceError
from netrun.logs import log

TRIALS = "netrun.workflows.gpu_check.trials"
SECONDS = 300  # after which a child is taken to hang
PACKAGE = Path(__file__).parents[2]


class Trial(NamedTuple):
    """Training one of the built-in nets, and comparing it with the reference."""

    net: str
    precision: str
    options: Sequence[str]


class Outcome(NamedTuple):
    kind: str  # "passed"; "wrong" numbers; an "error"; "busy" if it could not start; or "unfinished"
    detail: str
    bits: str = ""  # a hash of the results


Failures = dict[str, Outcome]  # by option, or by "" if the backend fails with none

_known: dict[str, Failures] = {}  # in case the cache cannot be written


def precisions_of(description: Mapping[str, str]) -> tuple[str, ...]:
    return ("float32", "tf32", "bfloat16") if float(description["Compute capability"]) >= 8 else ("float32",)


def failed_options(gpu: int, description: Mapping[str, str], precision: str) -> set[str]:
    """The options not to use. If the backend fails even without them, an error says how."""
    if os.environ.get("NETRUN_GPU_CHECK") == "0" or precision not in precisions_of(description):
        return set()
    if (failures := recalled(description, precision)) is None:
        with Notes(description).locked("self-check"):
            if (failures := recalled(description, precision)) is None:
                log.info("Checking GPU %d in %s, as this is its first use with these libraries", gpu, precision)
                failures = check(gpu, precision, ["images"])
                remember(description, precision, failures)
                for name in filter(None, failures):
                    log.warning("The GPU option %r failed its check, and stays off: %s", name, failures[name].detail)
    if "" in failures:
        raise DeviceError(
            f"GPU {gpu} failed its check in {precision}: {failures[''].detail}; "
            "`netrun device_query --check` tries again, and prints a report to send to netrun's authors"
        )
    return set(failures)


def recalled(description: Mapping[str, str], precision: str) -> Failures | None:
    """What an earlier check found, if there was one."""
    subject = _subject(description, precision)
    try:
        return {name: Outcome(*fields) for name, fields in json.loads(Notes(description).read(subject) or "")}
    except (ValueError, TypeError):
        return _known.get(subject)


def remember(description: Mapping[str, str], precision: str, failures: Failures) -> None:
    """Wrong numbers are kept for later runs. A backend that only failed to run is tried again by the next."""
    subject = _subject(description, precision)
    _known[subject] = failures
    lasting = all(outcome.kind == "wrong" or (name and outcome.kind == "error") for name, outcome in failures.items())
    Notes(description).write(subject, json.dumps(list(failures.items())) if lasting else "")


def _subject(description: Mapping[str, str], precision: str) -> str:
    return f"self-check of {code_version()} in {precision} on {dict(description)}"


@functools.cache
def code_version() -> str:
    """A hash of the GPU backend's source, which changes more often than netrun's version."""
    files = sorted(path for path in Path(__file__).parent.rglob("*") if path.suffix in (".py", ".cu", ".cuh"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:12]


def check(
    gpu: int, precision: str, nets: Sequence[str], heard: Callable[[Trial, Outcome], None] = lambda *_: None
) -> Failures:
    """Train each net with no option, and then with one more at a time, leaving out those that fail."""
    failures: Failures = {}
    passed: dict[Trial, Outcome] = {}
    while "" not in failures:
        names = tuple(name for name in CHECKED if name not in failures)
        trials = [Trial(net, precision, names[:count]) for count in range(len(names) + 1) for net in nets]
        if not (trials := [trial for trial in trials if trial not in passed]):
            break
        for trial, outcome in zip(trials, _outcomes(gpu, trials), strict=False):
            plain = passed.get(trial._replace(options=()), outcome)
            # Only another plan may round differently.
            if outcome.kind == "passed" and "autotune" not in trial.options and outcome.bits != plain.bits:
                outcome = Outcome("wrong", "it changes the results")
            heard(trial, outcome)
            if outcome.kind != "passed":
                failures[trial.options[-1] if trial.options else ""] = outcome
                break
            passed[trial] = outcome
    return failures


def _outcomes(gpu: int, trials: Sequence[Trial]) -> Iterator[Outcome]:
    """Up to the first that does not pass."""
    for outcome in _in_child(gpu, trials):
        if outcome.kind == "busy":  # if the process that has the GPU to itself is this one, only it can try
            open_device(gpu)
            yield from importlib.import_module(TRIALS).outcomes(gpu, trials)
            return
        yield outcome


def _in_child(gpu: int, trials: Sequence[Trial]) -> Iterator[Outcome]:
    # The child imports what this process would, even where a script has changed sys.path.
    program = f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); import {TRIALS} as t; t.serve(sys.argv[2])"
    paths = [*map(str, sys.path), str(PACKAGE.parent)]
    command = [sys.executable, "-P", "-c", program, json.dumps(paths), json.dumps([gpu, trials])]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=SECONDS)
        last_words = "".join(done.stderr.decode(errors="replace").strip().splitlines()[-1:])
        stopped = -done.returncode in (
            signal.SIGINT,
            *system.HANG_UP_SIGNALS,
            *system.STOP_SIGNALS,
            *system.KILL_SIGNALS,
        )
        ending = Outcome(
            "unfinished" if stopped else "error",
            f"its process ended with status {done.returncode} {last_words}".strip(),
        )
        output = done.stdout
    except subprocess.TimeoutExpired as error:
        output, ending = error.stdout or b"", Outcome("unfinished", f"it had not finished after {SECONDS} seconds")
    except OSError as error:
        output, ending = b"", Outcome("busy", str(error))
    for line in output.decode(errors="replace").splitlines():
        if line.startswith(TRIALS):  # the libraries may print too
            yield Outcome(*json.loads(line.removeprefix(TRIALS)))
    yield ending
