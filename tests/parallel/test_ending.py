"""How jobs of several ranks end: by a failure, a kill or a signal."""

import os
import queue
import re
import signal
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

import netrun
from netrun import NetrunError, system
from netrun.parallel import signals
from netrun.parallel.run import Devices, on_ranks
from netrun.parallel.team import Team
from tests.helpers import project, write
from tests.parallel.support import NETRUN, OPEN_MPI, call, environment, mpiexec, training, with_layer


def troubled(trouble="", snapshot=5):
    return with_layer("Trouble", f"max_iter: 100000000 display: 5 snapshot: {snapshot}", trouble)


def ranks():
    return [int(path.name[4:]) for path in Path().glob("pid-*")]


def running(pid):
    if system.WINDOWS:
        return pytest.importorskip("psutil").pid_exists(pid)
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().rpartition(")")[2].split()[0] != "Z"


def all_ended():
    """mpiexec does not wait for the ranks that it kills."""
    deadline = time.monotonic() + 20
    while any(map(running, ranks())) and time.monotonic() < deadline:
        time.sleep(0.01)
    return not any(map(running, ranks()))


@pytest.mark.parametrize(
    ("how", "trouble", "cause"),
    [
        ("workers", "raise", r"netrun: error: rank 1: Traceback.*layers\.py.*ValueError: a layer's own mistake\n$"),
        ("workers", "die", r"netrun: error: rank 1: it (was ended by signal 9 \(Killed|exited with status 9)"),
        ("mpi", "raise", r"netrun: error: rank 1: Traceback.*ValueError: a layer's own mistake"),
        ("mpi", "die", r"signal 9"),
    ],
)
def test_a_failing_rank_ends_the_job_without_waiting_for_the_others(how, trouble, cause):
    log = call(*training(how), troubled(trouble), ok=False)
    assert re.search(cause, log, re.DOTALL), log
    assert len(ranks()) == 2
    assert all_ended()
    assert not Path("waited").exists()
    netrun.get_solver("solver.prototxt").restore("out/run_iter_5.solverstate")


@contextmanager
def under_way(how):
    command = [*training(how), troubled(snapshot=0)]
    own_group = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP} if system.WINDOWS else {"process_group": 0}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment(), **own_group) as process:
        next(line for line in process.stderr if "Iteration 10," in line)
        yield process


def assert_stops_with_one_snapshot(process):
    rest = process.stderr.read()
    assert (process.wait(), rest.count("Optimization stopped early.")) == (0, 1), rest
    assert len(list(Path("out").glob("*.solverstate"))) == 1
    assert all_ended()


@pytest.mark.posix
@pytest.mark.parametrize(
    ("how", "name", "group"),
    [
        ("workers", "SIGINT", True),
        ("workers", "SIGTERM", False),
        ("mpi", "SIGUSR1", False),
        pytest.param("mpi", "SIGINT", True, marks=pytest.mark.skipif(OPEN_MPI, reason="its launcher kills the ranks")),
    ],
)
def test_a_signal_gives_one_snapshot(how, name, group):
    with under_way(how) as process:
        os.kill(-process.pid if group else process.pid, getattr(signal, name))
        assert_stops_with_one_snapshot(process)


@pytest.mark.posix
def test_a_job_that_its_mpi_launcher_kills_resumes_from_the_spare_snapshot():
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup, the launcher would ignore it
    with under_way("mpi") as process:
        next(line for line in process.stderr if any(Path("out").glob("*.solverstate")))
        process.send_signal(signal.SIGHUP)
        process.stderr.read()
    assert all_ended()
    assert netrun.get_solver("solver.prototxt").newest_snapshot() in Path("out").glob("*.solverstate")


@pytest.mark.parametrize("how", ["workers", "mpi"])
def test_touching_the_stop_file_gives_one_snapshot(how):
    with under_way(how) as process:
        Path("out/run.stop").touch()
        assert_stops_with_one_snapshot(process)


def test_a_stop_file_that_an_earlier_run_left_does_nothing_until_it_is_touched(monkeypatch):
    monkeypatch.setattr(signals, "WATCH_SECONDS", 0.001)
    os.utime(write("run.stop", ""), (1, 1))
    heard = queue.SimpleQueue()
    with signals.handled({}, heard.put), signals.watching(Path("run.stop")):
        with pytest.raises(queue.Empty):
            heard.get(timeout=0.05)
        Path("run.stop").touch()
        assert heard.get(timeout=60) == "stop"


def test_no_rank_outlives_a_launcher_that_is_killed():
    with under_way("workers") as process:
        process.kill()
        process.stderr.read()
    assert len(ranks()) == 2
    assert all_ended()


def test_a_missing_mpi_library_is_one_line():
    pytest.importorskip("mpi4py")
    said = call(*NETRUN, "train", "solver", ok=False, PMI_SIZE="2", MPI4PY_LIBMPI=str(Path("libmpi").resolve()))
    assert re.fullmatch("netrun: error: mpi4py finds no MPI library .*libmpi.*\n", said)


def test_a_mistake_that_all_ranks_meet_is_reported_once():
    assert (
        call(*training("workers"), "nothing", ok=False)
        == "netrun: error: cannot read nothing: No such file or directory\n"
    )


def test_ranks_with_different_solvers_are_refused():
    write("other.prototxt", Path(project("base_lr: 0.5")).read_text())
    command = [*mpiexec(1), *NETRUN, "train", project(), ":", "-n", "1", *NETRUN, "train", "other.prototxt"]
    assert "ranks 0 and 1 differ in their solver or net" in call(*command, ok=False)


@pytest.mark.parametrize(
    ("devices", "message"), [(Devices([0, 1], 2), "not both"), (Devices([1, 1]), "names a GPU twice")]
)
def test_impossible_devices(devices, message):
    with pytest.raises(NetrunError, match=message):
        on_ranks(print, devices)


def test_batches_that_cannot_be_split():
    netrun.set_solver_count(5)
    with pytest.raises(NetrunError, match="cannot divide a batch of 4 among 5 ranks"):
        netrun.Solver(project(), split_batch=True)
    with pytest.raises(NetrunError, match="call set_solver_count"):
        netrun.Solver(project()).join(Team())
    netrun.set_solver_count(2)
    summed = 'type: "SoftmaxWithLoss" loss_param { normalization: NONE }'
    write("net.prototxt", Path("net.prototxt").read_text().replace('type: "SoftmaxWithLoss"', summed))
    with pytest.raises(NetrunError, match="layer 'loss': --split-batch averages"):
        netrun.Solver("solver.prototxt", split_batch=True)
