"""A broken link between GPUs ends in an error, and a slow rank does not."""

import gc
import os
import sys
import threading
import time
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from netrun import NetrunError
from netrun.backends import staging
from netrun.backends.cuda import driver
from netrun.backends.cuda.device import Device
from netrun.parallel import communicator
from netrun.parallel.communicator import Communicator
from netrun.parallel.run import Devices, on_ranks
from netrun.parallel.sums import NcclSums
from netrun.parallel.team import RankLostError, Team
from netrun.workflows.train import prepare
from tests.helpers import project
from tests.parallel.support import call, mpiexec


@pytest.fixture
def link(gpu, monkeypatch):
    """A device of its own, and NCCL's communicator as a mock. The time limit passes in a hundred quick ticks."""
    monkeypatch.setattr(staging, "use", lambda _: None)  # this device is to fail
    handle, ended = Mock(), threading.Event()
    handle.abort.side_effect = handle.destroy.side_effect = ended.set
    nccl = Mock(NcclError=RuntimeError, **{"NcclCommunicator.return_value": handle})
    monkeypatch.setattr(driver, "nccl", lambda: nccl)
    monkeypatch.setattr(communicator, "time", SimpleNamespace(sleep=lambda _: time.sleep(0.0005)))
    monkeypatch.setenv("NETRUN_NCCL_SECONDS", "10")
    return SimpleNamespace(
        device=Device(0), team=Mock(wraps=Team(), rank=0, size=1), nccl=nccl, handle=handle, ended=ended
    )


def summing(link):
    (joined := Communicator(link.team, link.device)).add(Mock(), Mock())
    return joined


@pytest.mark.parametrize("reported", [False, True])
def test_a_sum_that_never_ends_is_aborted_and_no_result_can_be_read(reported, link):
    joined = summing(link)
    joined.expect(SimpleNamespace(done=False))
    link.handle.check_async_error.side_effect = RuntimeError("remote error") if reported else None
    assert link.ended.wait(60) and link.handle.abort.called and link.team.abandon.called
    for use in link.device.synchronize, lambda: link.device.allocate(1), lambda: joined.add(Mock(), Mock()):
        with pytest.raises(
            NetrunError, match="NCCL failed on GPU 0: " + ("remote error" if reported else "a sum that")
        ):
            use()


def test_waiting_for_a_slow_rank_has_no_limit(link):
    joined, event = summing(link), SimpleNamespace(done=False)

    def slow(_):
        while link.handle.check_async_error.call_count < 300:
            assert not link.ended.wait(0.01)
        event.done = True

    link.team.gather = slow
    joined.expect(event)
    joined.close()
    assert link.ended.wait(60) and link.handle.destroy.called and not link.device.failure


def test_a_sum_that_a_lost_rank_will_never_join_is_aborted(link):
    joined, link.team.gather = summing(link), Mock(side_effect=RankLostError)
    with pytest.raises(RankLostError):
        joined.expect(SimpleNamespace(done=False))
    assert link.ended.wait(60) and link.handle.abort.called


def test_dropping_a_solver_closes_its_communicator_without_waiting_for_the_others(link):
    closers = []
    link.handle.destroy.side_effect = lambda: (closers.append(threading.current_thread()), link.ended.set())
    NcclSums(link.team, 1, link.device)
    gc.collect()
    assert link.ended.wait(60) and closers != [threading.current_thread()]


def test_ranks_that_cannot_connect_give_up(link, monkeypatch):
    monkeypatch.setattr(communicator, "patience", lambda: 0.01)
    link.nccl.NcclCommunicator.side_effect = lambda *_: link.ended.wait(60) and link.handle
    with pytest.raises(NetrunError, match="the ranks had not connected"):
        Communicator(link.team, link.device)
    link.ended.set()


def troubled(rank):
    """Rank 1 is slow for longer than the limit. Later its link loses every sum, and tells nobody."""
    solver = prepare("solver.prototxt", rank=rank)
    solver.step(3)
    time.sleep(7 * rank.team.rank)
    solver.step(3)
    print("outlasted the slow rank", flush=True)
    if rank.team.rank:
        solver.replica.buckets._sums._communicator._handle.allReduce = lambda *_: None
    solver.solve()


@pytest.mark.skipif("EMU_BUILD" not in os.environ, reason="needs the emulator's NCCL")
@pytest.mark.parametrize("how", ["netrun", "mpi"])
def test_two_emulated_ranks(how, gpu):
    project("display: 1")
    script = f"import sys, {__name__} as t; t.main()"
    said = call(*(mpiexec(2) if how == "mpi" else []), sys.executable, "-c", script, ok=False, NETRUN_NCCL_SECONDS="5")
    assert said.count("outlasted the slow rank") == 2
    assert "rank 0: NCCL failed on GPU 0: a sum that every rank had started made no progress for 5 seconds" in said
    assert "Snapshotting" not in said


def main():
    on_ranks(troubled, Devices(gpus=[0, 1]))
