"""Dividing records and summing gradients, within one process."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import netrun
from netrun.backends.cuda.backend import CudaBackend
from netrun.data.batches import Share
from netrun.layer_types.data.source import Source
from netrun.parallel import buckets, local
from netrun.parallel.division import stretch
from netrun.parallel.local import LocalTeam, new_uid
from netrun.parallel.team import Team
from tests.backends.cuda import stand_in
from tests.conftest import REAL_GPU
from tests.helpers import assert_close, build, data, database, project, weights


@pytest.mark.parametrize("size", [2, 3, 5])
def test_shared_memory_gives_every_rank_the_same_weighted_sum(size, monkeypatch):
    monkeypatch.setattr(local, "WINDOW", 256)
    random, uid = np.random.default_rng(size), new_uid()
    arrays = [random.standard_normal((size, count), "f") for count in (0, 1, 63, 64, 65, 1000)]
    want = [np.arange(1, size + 1) @ rows for rows in arrays]

    def rank_main(rank):
        team = LocalTeam(uid, rank, size)
        for rows in arrays:
            team.add(rows[rank], rank + 1)
        return team.gather(rank)

    with ThreadPoolExecutor(size) as threads:
        assert list(threads.map(rank_main, range(size))) == [list(range(size))] * size
    for rows, total in zip(arrays, want, strict=True):
        assert (rows == rows[0]).all()
        np.testing.assert_allclose(rows[0], total, atol=1e-5)


@pytest.mark.parametrize("seed", range(10))
def test_the_ranks_slices_make_up_one_sequence(seed):
    random = np.random.default_rng(seed)
    records, size = random.integers(1, 20), random.integers(2, 5)
    batch = random.integers(size, 30)
    database("lmdb", np.zeros((records, 1, 1, 1)), range(records))
    loaders = [build(data("lmdb", batch)).wiring.of_type(Source)[0].loader for _ in range(size)]
    for rank, loader in enumerate(loaders):
        own = stretch(batch, rank, size)
        loader.divide(Share(own.start, len(own), batch, batch))
    labels = [loader.take().arrays[-1] for _, loader in itertools.product(range(4), loaders)]
    assert np.concatenate(labels).tolist() == (np.arange(4 * batch) % records).tolist()
    assert {loader.place for loader in loaders} == {(4 * batch, b"%08d" % (4 * batch % records))}


def test_nccl_on_one_gpu_changes_nothing_and_starts_during_the_backward_pass(gpu, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 1)
    options = None if REAL_GPU else []  # the stand-in does not show the launches in a graph
    alone, joined = (
        netrun.Solver(project("iter_size: 2"), keep=(), backend=CudaBackend(options=options)) for _ in "ab"
    )
    joined.join(Team())
    alone.step(4)
    joined.step(4)
    assert_close(weights(joined.net), weights(alone.net), 0, 0)
    if not REAL_GPU:
        joined.step(1)  # takes back the arrays that Python has looked at
        seen, enqueue, before = [], stand_in.enqueue, vars(stand_in.state).copy()
        monkeypatch.setattr(stand_in, "enqueue", lambda work: (seen.append(stand_in.state.sums), enqueue(work)))
        joined.step(1)
        assert len(set(seen)) > 2
        assert stand_in.state.sums - before["sums"] == 6
        assert (stand_in.state.waits, stand_in.state.allocations) == (before["waits"], before["allocations"])
