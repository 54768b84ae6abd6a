"""The check that a GPU gets at its first use."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from click.testing import CliRunner

import netrun
from netrun import NetrunError
from netrun.backends import default_backend, use_gpu
from netrun.backends.cuda import options, self_check
from netrun.backends.cuda.backend import CudaBackend
from netrun.backends.cuda.self_check import Outcome, Trial
from netrun.cli import netrun as command_group
from netrun.plan import ops
from netrun.workflows.gpu_check import trials as gpu_trials
from tests.backends.cuda import stand_in
from tests.conftest import REAL_GPU
from tests.helpers import write

ALL = {"graphs", "overlap", "autotune"}
PASSED = Outcome("passed", "", "bits")


@pytest.fixture
def child(gpu, monkeypatch):
    """Stands in for the child process. `faults` has an outcome by option, or by "" for none; `tried` grows."""
    if REAL_GPU:
        pytest.skip("tests/backends/cuda/test_runs.py has the real child")

    def in_child(gpu, trials):
        for trial in trials:
            in_child.tried.append(trial)
            yield next((in_child.faults[name] for name in ["", *trial.options] if name in in_child.faults), PASSED)

    in_child.tried, in_child.faults = [], {}
    monkeypatch.setattr(self_check, "_in_child", in_child)
    monkeypatch.setattr(self_check, "_known", {})
    monkeypatch.delenv("NETRUN_GPU_CHECK")
    netrun.set_mode_gpu()
    return in_child


def new_process(child):
    self_check._known.clear()
    child.tried.clear()
    netrun.set_mode_gpu()


def test_each_precision_and_set_of_libraries_is_checked_once(child, monkeypatch):
    assert default_backend(training=True).options == ALL
    assert {trial.precision for trial in child.tried} == {"tf32"}
    new_process(child)
    assert default_backend(training=True).options == ALL and not child.tried
    default_backend()
    assert {trial.precision for trial in child.tried} == {"float32"}
    new_process(child)
    monkeypatch.setitem(stand_in.DESCRIPTION, "cuDNN", "another")
    default_backend()
    assert child.tried


@pytest.mark.parametrize("name", sorted(ALL))
@pytest.mark.parametrize("kind", ["wrong", "error"])
def test_an_option_that_fails_stays_off_and_spoils_no_other(name, kind, child, logged, monkeypatch):
    child.faults[name] = Outcome(kind, "the reason")
    assert default_backend().options == ALL - {name}
    assert f"{name!r} failed its check, and stays off: the reason" in logged.text
    new_process(child)
    monkeypatch.setenv("NETRUN_GPU_OPTIONS", f"{name}, nondeterministic")
    assert default_backend().options == {"nondeterministic"} and not child.tried


def test_only_the_autotuner_may_change_a_bit(child):
    child.faults = dict.fromkeys(["overlap", "autotune"], Outcome("passed", "", "other bits"))
    assert default_backend().options == {"graphs", "autotune"}


def test_wrong_numbers_keep_the_gpu_out_of_use_until_a_long_check_passes(child, logged):
    child.faults[""] = Outcome("wrong", "wrong numbers")
    assert not isinstance(default_backend(), CudaBackend)
    assert "Running on the CPU, not a GPU: GPU 0 failed its check in float32: wrong numbers" in logged.text
    query = command_group.commands["device_query"]
    with pytest.raises(NetrunError, match="GPU 0 failed in float32, tf32, bfloat16"):
        CliRunner().invoke(query, ["--check"], catch_exceptions=False)
    child.faults.clear()
    new_process(child)
    use_gpu(0)
    with pytest.raises(NetrunError, match="failed its check"):
        default_backend()
    assert "In float32: not used, after wrong numbers" in CliRunner().invoke(query).output
    assert CliRunner().invoke(query, ["--check"]).output.endswith("All checks passed\n")
    assert isinstance(default_backend(), CudaBackend)


@pytest.mark.parametrize("kind", ["error", "unfinished"])
def test_a_check_that_could_not_run_is_tried_again(kind, child):
    child.faults[""] = Outcome(kind, "its memory is full")
    assert not isinstance(default_backend(), CudaBackend)
    child.faults.clear()
    new_process(child)
    assert isinstance(default_backend(), CudaBackend)


def test_a_cache_that_is_damaged_or_cannot_be_written_costs_only_a_check(child, monkeypatch):
    default_backend()
    for note in options.cache_folder().glob("gpu-*/*"):
        note.write_bytes(b'[["\xff')
    for folder in options.cache_folder(), options.cache_folder().with_name(write("a file", "")):
        monkeypatch.setattr(options, "cache_folder", lambda folder=folder: folder)
        new_process(child)
        assert default_backend().options == default_backend().options == ALL
        assert len(child.tried) == 4


def test_of_several_ranks_one_checks(child, monkeypatch):
    arrived, recalled = threading.Barrier(3), self_check.recalled
    mine = threading.local()

    def recall_together(*arguments):
        found = recalled(*arguments)
        if not vars(mine):
            mine.waited = arrived.wait()
        return found

    monkeypatch.setattr(self_check, "recalled", recall_together)
    with ThreadPoolExecutor(3) as ranks:
        list(ranks.map(lambda gpu: self_check.failed_options(gpu, stand_in.DESCRIPTION, "tf32"), range(3)))
    assert len(child.tried) == 4


def test_a_mistyped_option_is_named(child, monkeypatch):
    monkeypatch.setenv("NETRUN_GPU_OPTIONS", "graph")
    with pytest.raises(NetrunError, match="did you mean 'graphs'"):
        default_backend()


def test_a_process_that_has_the_gpu_to_itself_checks_it_itself(child):
    child.faults[""] = Outcome("busy", "")
    netrun.set_solver_count(2)
    netrun.set_solver_rank(1)
    assert default_backend().options == ALL
    assert netrun.solver_rank() == 1


@pytest.mark.posix
@pytest.mark.parametrize(("signal", "kind"), [(6, "error"), (15, "unfinished")])
def test_a_child_that_crashes_or_is_stopped_is_an_outcome(signal, kind, monkeypatch):
    printing = """print('noise\\ncrashing["passed", ""]', flush=True)"""
    write("crashing.py", f"import signal\ndef serve(_): {printing}; signal.raise_signal({signal})")
    monkeypatch.syspath_prepend(".")
    monkeypatch.setattr(self_check, "TRIALS", "crashing")
    first, second = self_check._in_child(0, [Trial("images", "tf32", ())] * 2)
    assert (first.kind, second) == ("passed", Outcome(kind, f"its process ended with status -{signal}"))


@pytest.mark.parametrize("precision", ["tf32", "bfloat16"])
def test_the_trials_pass_with_room_to_spare_on_tuned_ops(precision, gpu, monkeypatch):
    limits = {name: tuple(np.divide(pair, 2)) for name, pair in gpu_trials.LIMITS.items()}
    monkeypatch.setattr(gpu_trials, "LIMITS", limits)
    nets = list(gpu_trials.NETS) if REAL_GPU else ["images"]
    outcomes = list(gpu_trials.outcomes(0, [Trial(net, precision, sorted(ALL)) for net in nets]))
    assert [outcome.kind for outcome in outcomes] == ["passed"] * len(nets), outcomes


@pytest.mark.parametrize("kind", [ops.LRNGradient, ops.ConvolutionWeightGradient, ops.Accuracy])
def test_the_loosest_trial_finds_an_op_that_is_wrong(kind, gpu, monkeypatch):
    """Here the op's result is left as it was in memory, as by a kernel that does not run."""
    bind = CudaBackend.bind
    monkeypatch.setattr(
        CudaBackend,
        "bind",
        lambda self, nodes, arrays: bind(self, [n for n in nodes if type(n.op) is not kind], arrays),
    )
    [outcome] = gpu_trials.outcomes(0, [Trial("images", "bfloat16", ())])
    assert outcome.kind == "wrong", outcome
