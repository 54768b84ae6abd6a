"""Trains every solver in the folder, in one set of ranks:  python -m tests.parallel.jobs TAG [RANKS [gpu]]

Starting ranks takes longer than these runs do. Each rank leaves what it saw in TAG/SOLVER-RANK.pickle.
"""

import functools
import os
import pickle
import sys
from pathlib import Path

import netrun
from netrun.parallel import buckets
from netrun.parallel.run import Devices, on_ranks
from netrun.solver import Listener
from netrun.workflows.train import prepare
from tests.backends.cuda import stand_in
from tests.helpers import weights


class Recorder(Listener):
    def __init__(self):
        self.figures = {}

    def tested(self, iteration, index, scores):
        self.figures |= {("test", iteration, index, score.name): score.value for score in scores}

    def scored(self, iteration, scores):
        self.figures |= {("train", iteration, score.name): score.value for score in scores}

    def stepped(self, iteration, loss, rate):
        self.figures["loss", iteration] = loss


def train(path, **options):
    """A solver whose name says so splits its batch, or resumes from the solverstate of the same name."""
    state = path.with_suffix(".solverstate")
    solver = prepare(path, state if state.exists() else None, split_batch="split" in path.stem, **options)
    solver.listeners.append(recorder := Recorder())
    solver.solve()
    return weights(solver.net), recorder.figures


def work(tag, rank):
    if rank.gpu is not None and "NETRUN_TEST_GPU" not in os.environ:
        stand_in.install(setattr, rank.team.size)
    buckets.BUCKET_BYTES = 256
    netrun.set_precision("float32")
    for path in sorted(Path().glob("*.solver")):
        result = train(path, rank=rank)
        Path(tag, f"{path.stem}-{rank.team.rank}.pickle").write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    tag, ranks, gpu = [*sys.argv[1:], None, None][:3]
    Path(tag).mkdir(exist_ok=True)
    devices = Devices(gpus=range(int(ranks))) if gpu else Devices(workers=ranks and int(ranks), threads=1)
    on_ranks(functools.partial(work, tag), devices)
