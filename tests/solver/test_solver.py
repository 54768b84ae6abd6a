import shutil
from pathlib import Path

import numpy as np
import pytest

import netrun
from netrun import NetrunError
from netrun.formats import schema
from netrun.solver import Listener, SGDSolver
from tests.helpers import Poisoned, assert_close, dense, exact, layer, project, source, weights, write

TESTED = "test_iter: 2 test_interval: 5 "


def files(folder="out"):
    return sorted(path.name for path in Path(folder).iterdir())


class Recorder(Listener):
    def __init__(self, solver):
        self.events = []
        solver.listeners.append(self)

    def tested(self, *event):
        self.events.append(event)


@pytest.mark.parametrize(
    "options", ["weight_decay: 0.1", 'weight_decay: 0.01 regularization_type: "L1"', "iter_size: 3 clip_gradients: 0.5"]
)
@pytest.mark.parametrize("keep", [None, ()])
def test_the_tuned_backend_trains_as_the_reference_does(options, keep):
    backend = Poisoned()
    tuned, reference = (
        SGDSolver(project(options), keep=keep, backend=backend),
        SGDSolver(project(options), backend=exact()),
    )
    tuned.step(8)
    reference.step(8)
    assert_close(weights(tuned.net), weights(reference.net))
    assert not backend.untuned


def test_a_resumed_run_has_the_bits_of_an_unbroken_one():
    path = project(TESTED + "snapshot: 7 max_iter: 20 iter_size: 2 random_seed: -1")
    unbroken, resumed = netrun.get_solver(path), netrun.get_solver(path)
    first, second = Recorder(unbroken), Recorder(resumed)
    unbroken.solve()
    resumed.solve("out/run_iter_7.solverstate")
    assert_close(weights(resumed.net), weights(unbroken.net), 0, 0)
    assert second.events == first.events[2:]


def test_caffes_solverstate_resumes_at_the_record_that_it_reached():
    solver = netrun.get_solver(project("max_iter: 7"))
    solver.solve()
    state = schema.StoredState.FromString(Path("out/run_iter_7.solverstate").read_bytes())
    state.ClearField("run")
    Path("caffes.solverstate").write_bytes(state.SerializeToString())
    resumed = netrun.get_solver(project())
    resumed.restore("caffes.solverstate")
    assert resumed.net.wiring.layers[0].layer.loader.place == (28, b"00000005")


def test_a_stored_snapshot_of_format_1_still_resumes():
    solver = netrun.get_solver(project("random_seed: 99"))
    solver.restore(Path(__file__).parent / "format_1/run_iter_7.solverstate")
    assert (solver.iter, solver.seed, solver.net.wiring.layers[0].layer.loader.place) == (7, 3, (28, b"00000005"))
    solver.step(3)
    want = netrun.Net("net.prototxt", netrun.TRAIN, Path(__file__).parent / "format_1/run_iter_10.caffemodel")
    assert_close(weights(solver.net), weights(want))


def test_iter_size_equals_a_larger_batch():
    def train(batch, iter_size):
        path = project(f"iter_size: {iter_size}")
        lines = Path("net.prototxt").read_text().replace("batch_size: 4", f"batch_size: {batch}").splitlines(True)
        write("net.prototxt", "".join(line for line in lines if "BatchNorm" not in line and "Dropout" not in line))
        solver = netrun.get_solver(path)
        solver.step(5)
        return weights(solver.net)

    assert_close(train(2, 3), train(6, 1))


def test_python_sees_and_edits_the_weights_between_steps():
    solver = netrun.get_solver(project(TESTED))
    held = solver.net.params["conv"][0].data
    before = held.copy()
    solver.step(1)
    np.testing.assert_allclose(before - held, solver.net.params["conv"][0].diff, atol=1e-7)
    held[...] = 7
    solver.step(1)
    np.testing.assert_allclose(solver.test_nets[0].params["conv"][0].data, 7, atol=0.1)


def test_another_runs_snapshots_are_moved_aside_and_still_resume(logged):
    first = netrun.get_solver(project("snapshot: 2 max_iter: 6"))
    first.solve()
    first.snapshot()
    earlier = files()
    assert len(earlier) == 6
    netrun.get_solver(project("snapshot: 3 max_iter: 6 random_seed: 4")).solve()
    assert files("out/run.previous-1") == earlier
    assert files()[1:] == [f"run_iter_{n}.{kind}" for n in (3, 6) for kind in ("caffemodel", "solverstate")]
    assert logged.text.count("Moved another run's 6 snapshot files") == 1
    resumed = netrun.get_solver("solver.prototxt")
    resumed.restore("out/run.previous-1/run_iter_6.solverstate")
    assert_close(weights(resumed.net), weights(first.net), 0, 0)


@pytest.mark.parametrize(
    ("prefix", "name"), [("", "solver"), ("a/b/", "a/b/solver"), ("train_lmdb", "train_lmdb/solver")]
)
def test_the_solvers_name_stands_in_for_a_prefix(prefix, name):
    netrun.get_solver(project(f'max_iter: 1 snapshot_prefix: "{prefix}"')).solve()
    assert Path(f"{name}_iter_1.caffemodel").exists()


def test_an_unusable_snapshot_folder_is_found_before_training():
    write("out", "a file")
    solver = netrun.get_solver(project())
    with pytest.raises(NetrunError, match="cannot write snapshots in out"):
        solver.solve()
    assert solver.iter == 0


def test_a_folder_removed_during_training_is_made_again():
    solver = netrun.get_solver(project("snapshot: 1"))
    solver.step(1)
    shutil.rmtree("out")
    solver.step(1)
    assert files() == ["run_iter_2.caffemodel", "run_iter_2.solverstate"]


def test_divergence_stops_and_spoils_no_snapshot():
    with pytest.raises(
        NetrunError, match=r"net.prototxt:\d: layer '\w+': .*not finite.* at iteration \d+; try a lower base_lr"
    ):
        netrun.get_solver(project("base_lr: 1e12 snapshot: 1")).solve()
    for path in Path("out").glob("*.caffemodel"):
        assert all(
            np.isfinite(array).all() for array in weights(netrun.Net("net.prototxt", netrun.TEST, path)).values()
        )


def test_the_first_bad_layer_is_named():
    text = source("x", 2, 3) + source("label", 2) + dense("x", "a", 3) + dense("a", "b", 3) + dense("b", "c", 3)
    solver = netrun.get_solver(
        write("s", f'lr_policy: "fixed" net_param {{\n{text}{layer("SoftmaxWithLoss", "c label", "loss")}}}'), keep=()
    )
    solver.net.params["b"][1].data[0] = np.nan
    with pytest.raises(NetrunError, match="s:5: layer 'b': its output is not finite"):
        solver.step(1)


def test_poly_past_max_iter_stays_finite():
    solver = netrun.get_solver(project('lr_policy: "poly" power: 0.5 max_iter: 2'))
    solver.step(5)
    assert all(np.isfinite(array).all() for array in weights(solver.net).values())


def test_a_stop_leaves_a_snapshot_even_without_snapshot_after_train():
    solver = netrun.get_solver(project(TESTED + "snapshot_after_train: false"))

    class Stopper(Listener):
        def testing(self, iteration, index):
            solver.stop_requested = iteration == 10

    solver.listeners.append(Stopper())
    solver.solve()
    assert files() == ["run_iter_10.caffemodel", "run_iter_10.solverstate"]


def test_the_solvers_weights_field():
    first = netrun.get_solver(project("max_iter: 2"))
    first.solve()
    assert_close(
        weights(netrun.get_solver(project('weights: "out/run_iter_2.caffemodel"')).net), weights(first.net), 0, 0
    )


def test_wrong_snapshots():
    solver = netrun.get_solver(project("max_iter: 1"))
    solver.solve()
    with pytest.raises(NetrunError, match="is not a solverstate"):
        solver.restore("out/run_iter_1.caffemodel")
    with pytest.raises(NetrunError, match="not a caffemodel"):
        solver.net.copy_from("out/run_iter_1.solverstate")
    write("net.prototxt", Path("net.prototxt").read_text().replace("num_output: 5", "num_output: 6"))
    with pytest.raises(NetrunError, match="is from another net"):
        netrun.get_solver("solver.prototxt").restore("out/run_iter_1.solverstate")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ('lr_policy: "setp"', "unknown lr_policy 'setp'; did you mean 'step'"),
        ('lr_policy: "step"', "needs a stepsize"),
        ("iter_size: 0", "at least 1"),
    ],
)
def test_bad_settings_name_their_line(options, message):
    path = project(options)
    with pytest.raises(NetrunError, match=f"solver.prototxt:{len(Path(path).read_text().splitlines())}: .*{message}"):
        netrun.get_solver(path)


def test_a_solver_trains_the_weights_that_its_net_has_borrowed():
    alone, borrower, lender = (netrun.get_solver(project("weight_decay: 0.01")) for _ in range(3))
    borrower.net.share_with(lender.net)
    alone.step(3)
    borrower.step(3)
    assert_close(weights(lender.net), weights(alone.net), 0, 0)
