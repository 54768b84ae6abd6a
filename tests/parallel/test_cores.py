"""Ranks keep to the cores that they are given, with all their threads."""

import json
import sys
from pathlib import Path

import pytest

from netrun import system
from netrun.parallel import hosts
from netrun.parallel.team import Team
from tests.parallel.support import NETRUN, call, mpiexec, with_layer

CORES = system.allowed_cores()[:2]


@pytest.mark.skipif(sys.platform == "darwin" or len(CORES) < 2, reason="needs two cores, and a way to keep to them")
@pytest.mark.parametrize("how", ["workers", "mpi"])
def test_two_ranks_divide_the_cores_of_their_job(how):
    train = [*NETRUN, "train", with_layer("Census", "max_iter: 3")]
    given = f"import subprocess, sys; from netrun import system; system.keep_to_cores({CORES}); "
    command = [*mpiexec(2), *train] if how == "mpi" else [*train, "--workers", "2"]
    assert "(1 thread," in call(sys.executable, "-c", f"{given}subprocess.check_call(sys.argv[1:])", *command)
    for rank, core in enumerate(CORES):
        assert json.loads(Path(f"cores-{rank}").read_text()) == {"allowed": [core], "decoders": 1}


def test_only_ranks_with_the_same_host_and_cores_divide_them(monkeypatch):
    class Cluster(Team):
        rank = 3

        def gather(self, own):
            return [("elsewhere", own[1]), (own[0], [0, 1]), own, own, own]

    taken = []
    monkeypatch.setattr(system, "allowed_cores", lambda: [2, 8, 3, 9, 4, 10])
    monkeypatch.setattr(system, "keep_to_cores", taken.extend)
    hosts.take_cores(seat := hosts.find_seat(Cluster()))
    assert (seat.local_rank, taken) == (2, [3, 9])
