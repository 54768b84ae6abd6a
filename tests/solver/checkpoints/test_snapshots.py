"""Checksums, other experiments, branches, and what is found out before the first iteration."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

import netrun
from netrun import NetrunError
from netrun.backends.cpu import CpuBackend
from netrun.data.database import write_database
from netrun.formats import schema
from netrun.formats.datasets import datum
from netrun.formats.weights import solverstate
from netrun.solver.checkpoints import snapshots
from netrun.workflows.evaluate import evaluate
from netrun.workflows.train import prepare
from tests.helpers import data, dense, layer, project, write
from tests.solver.test_long_runs import resumed_at, saved, trained

KINDS = ["BINARYPROTO", "HDF5"]


def models():
    return {path.read_bytes() for path in Path().rglob("*.caffemodel*")}


def edit(path, kind, change):
    message = kind.FromString(Path(path).read_bytes())
    change(message)
    Path(path).write_bytes(message.SerializeToString())


def make_caffes(*iterations):
    for iteration in iterations:
        edit(f"out/run_iter_{iteration}.solverstate", schema.StoredState, lambda state: state.ClearField("run"))


@pytest.mark.parametrize("slot", [0, 1])
def test_a_binary_snapshot_that_is_cut_anywhere_is_refused(slot):
    solver = trained("max_iter: 1")
    path = solver.snapshots.paths(1)[slot]
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(NetrunError):
            solver.restore("out/run_iter_1.solverstate")


@pytest.mark.parametrize("slot", [0, 1])
@pytest.mark.parametrize("kind", KINDS)
def test_one_changed_bit_is_noticed(kind, slot):
    solver = trained(f"max_iter: 4 snapshot: 2 snapshot_format: {kind}")
    paths = solver.snapshots.paths(4)
    state = solverstate.read_state(paths[1])
    values = [solver.net.params["scores"][1].data, state.history[-1].values][slot]
    content = bytearray(paths[slot].read_bytes())
    content[content.index(values.tobytes())] ^= 1
    paths[slot].write_bytes(content)
    with pytest.raises(NetrunError, match="checksum"):
        solver.restore(paths[1])
    assert resumed_at() == 2


def test_a_solverstate_may_be_given_another_iteration_and_other_weights():
    solver = trained("max_iter: 2")
    solver.net.params["scores"][1].data[...] = 7
    solver.net.save("edited.caffemodel")
    changes = schema.StoredState(iter=9, learned_net="edited.caffemodel")
    edit("out/run_iter_2.solverstate", schema.StoredState, lambda state: state.MergeFrom(changes))
    resumed = prepare("solver.prototxt", "out/run_iter_2.solverstate")
    assert (resumed.iter, resumed.net.params["scores"][1].data[0]) == (9, 7)


def test_without_a_checksum_a_cut_between_layers_is_still_noticed():
    trained("max_iter: 4 snapshot: 2")
    make_caffes(2, 4)
    edit("out/run_iter_4.caffemodel", schema.StoredNet, lambda net: net.layer.__delitem__(slice(3, None)))
    assert resumed_at() == 2


@pytest.mark.parametrize(
    ("change", "named"),
    [("base_lr: 0.5", "base_lr"), ("random_seed: 4 weight_decay: 0.1", "random_seed, weight_decay")],
)
def test_resume_refuses_another_experiment_and_says_what_differs(change, named):
    trained("max_iter: 2")
    with pytest.raises(NetrunError, match=f"differs in its {named}. .* --snapshot out.run_iter_2.solverstate"):
        trained(f"max_iter: 4 {change}", resume=True, keep=1)
    options = {"resume": True, "keep": 1, "snapshot": "out/run_iter_2.solverstate"}
    for stop in 4, 6:
        trained(f"max_iter: {stop} {change}", **options)
    assert saved() == [2, 6]


def test_resume_refuses_another_net_or_other_first_weights():
    trained('max_iter: 1 snapshot_prefix: "a"').net.save("b.caffemodel")
    trained("max_iter: 2", weights=["a_iter_1.caffemodel"])
    assert resumed_at() == 2
    with pytest.raises(NetrunError, match="differs in its first weights"):
        prepare("solver.prototxt", weights=["b.caffemodel"], resume=True)
    write("net.prototxt", Path("net.prototxt").read_text().replace("ReLU", "TanH"))
    with pytest.raises(NetrunError, match="differs in its net"):
        resumed_at()


def test_resume_lets_go_what_does_not_shape_the_weights():
    trained("max_iter: 2")
    trained("max_iter: 4 display: 1 snapshot: 4 test_iter: 1 test_interval: 2 solver_mode: CPU", resume=True, keep=1)
    assert saved() == [4]


def test_resume_does_not_guess_between_two_runs_of_caffes():
    trained("max_iter: 4 snapshot: 2")
    make_caffes(2, 4)
    assert resumed_at() == 4
    os.utime("out/run_iter_2.solverstate", (2**32, 2**32))
    with pytest.raises(NetrunError, match="but was written before it"):
        resumed_at()


@pytest.mark.parametrize("seed", range(6))
def test_no_sequence_of_runs_loses_another_runs_models(seed):
    """Only `keep` deletes, and then only what a run of the same settings led up to."""
    random, made = np.random.default_rng(seed), {0.01: set(), 0.02: set()}
    for _ in range(8):
        rate, options, before = random.choice(list(made)), {"keep": random.choice([None, 1])}, models()
        if random.integers(2):
            options["resume"] = True
        elif saved() and random.integers(3):
            options["snapshot"] = f"out/run_iter_{random.choice(saved())}.solverstate"
        try:
            trained(f"max_iter: {random.integers(1, 9)} snapshot: 2 base_lr: {rate}", **options)
        except snapshots.AmbiguousResumeError:
            continue
        continued = options["keep"] and options.keys() & {"resume", "snapshot"}
        assert before - models() <= (made[rate] if continued else set())
        made[rate] |= models() - before


def test_keep_spares_weights_that_were_saved_over_or_protected():
    solver = prepare(project("snapshot: 1"), keep=2)
    solver.step(2)
    solver.net.save("out/run_iter_1.caffemodel")
    Path("out/run_iter_2.caffemodel").chmod(0o444)
    solver.step(4)
    assert saved() == [1, 2, 5, 6]


def test_each_snapshot_is_read_a_fixed_number_of_times(monkeypatch):
    reads, read_run = [], snapshots.read_run
    monkeypatch.setattr(snapshots, "read_run", lambda path: reads.append(path) or read_run(path))
    trained("max_iter: 30 snapshot: 1")
    trained("max_iter: 60 snapshot: 1", resume=True, keep=2)
    assert (saved(), max(map(reads.count, reads))) == ([59, 60], 3)


@pytest.mark.parametrize(
    ("settings", "name", "message"),
    [
        ("snapshot_format: HDF5", "/fc1/Gemm", "cannot hold the layer name '/fc1/Gemm'"),
        ("snapshot_format: HDF5", "conv/0", "cannot hold the layer name 'conv/0'"),
        (f'snapshot_prefix: "{"a" * 240}"', "scores", "cannot write aaa"),
    ],
)
def test_what_would_stop_the_last_save_stops_the_first_iteration(settings, name, message):
    path = project(settings)
    write("net.prototxt", Path("net.prototxt").read_text().replace('name: "scores"', f'name: "{name}"'))
    solver = prepare(path)
    with pytest.raises(NetrunError, match=re.escape(message)):
        solver.solve()
    assert solver.iter == 0


def test_a_disk_without_room_for_one_snapshot_stops_the_first_iteration():
    resource = pytest.importorskip("resource")
    solver, limits = prepare(project()), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(NetrunError, match=r"cannot write out/run_iter_40\.caffemodel: File too large"):
            solver.solve()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (solver.iter, list(Path("out").iterdir())) == (0, [])


class Lagging(CpuBackend):
    lag, chosen = 2, {"conv 3x3": "engine 7"}

    def choices(self):
        return self.chosen

    def adopt(self, choices):
        self.chosen = dict(choices)


@pytest.mark.parametrize("kind", KINDS)
def test_a_snapshot_carries_the_backends_choices(kind):
    first, second = (netrun.Solver(project(f"snapshot_format: {kind}"), backend=Lagging(1)) for _ in range(2))
    first.snapshot()
    second.net.parameters.backend.chosen = {}
    second.restore(first.snapshots.paths(0)[1])
    assert second.net.parameters.backend.chosen == {"conv 3x3": "engine 7"}


@pytest.mark.parametrize(("backend", "place"), [(CpuBackend, ":1: layer 'data': its output"), (Lagging, ": the loss")])
def test_a_loss_that_is_not_finite_names_its_own_batch(backend, place):
    path = project()
    write_database(Path("db"), (datum.encode(np.full((1, 1, 2), np.nan if i == 5 else 1, "f"), 0) for i in range(20)))
    write("net.prototxt", data("db", 2) + dense("data", "y", 2) + layer("SoftmaxWithLoss", "y label", "loss"))
    batch = "iteration 2; .* from record '00000004' of db to record '00000005' of db"
    with pytest.raises(NetrunError, match=f"net.prototxt{place} .*{batch}"):
        netrun.Solver(path, backend=backend(1)).step(9)


def test_training_and_testing_refuse_databases_that_number_a_class_differently():
    path = project("test_iter: 1 test_interval: 9")
    write("train_lmdb/classes.txt", "a\nb\nc\n"), write("test_lmdb/classes.txt", "a\nb\n")
    netrun.get_solver(path).net.save("w.caffemodel")
    with pytest.raises(NetrunError, match="'a' is label 1 in names, but label 0 in test_lmdb"):
        evaluate("net.prototxt", ["w.caffemodel"], labels=write("names", "b\na\nc\n"))
    write("test_lmdb/classes.txt", "b\nc\n")
    for attempt in lambda: netrun.get_solver(path), lambda: evaluate("net.prototxt", ["w.caffemodel"]):
        with pytest.raises(NetrunError, match=r"'b' is label 1 in train_lmdb.classes\.txt, but label 0 in test_lmdb"):
            attempt()
