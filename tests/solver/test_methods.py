"""AdamW, warm-up, cosine, plateau, epochs, the best snapshot, early stopping and the moving average."""

import copy
from pathlib import Path

import numpy as np
import pytest

import netrun
from netrun import NetrunError
from netrun.backends.cpu import CpuBackend
from netrun.solver import Listener, Solver
from netrun.workflows.train import prepare
from tests.helpers import assert_close, dense, exact, layer, project, source, weights, write

TESTED = "test_iter: 2 test_interval: 3 "
PLATEAU = 'lr_policy: "plateau" gamma: 0.5 plateau_winsize: [3, 3, 3, 3] '
EVERYTHING = (
    TESTED
    + PLATEAU.replace("3", "2")
    + 'type: "AdamW" weight_decay: 0.1 rampup_interval: 4 average_loss: 2 ema_decay: 0.8 '
)
EVERYTHING += 'best_output: "accuracy" max_iter: 30 '


class Recorder(Listener):
    def __init__(self, solver):
        self.rates, self.losses, self.tests = [], [], {}
        solver.listeners.append(self)

    def stepped(self, iteration, loss, rate):
        self.rates.append(rate)
        self.losses.append(loss)

    def tested(self, iteration, index, scores):
        self.tests[iteration] = {score.name: score.value for score in scores}


def recorded(options, **settings):
    solver = Solver(project(options), **{"backend": exact()} | settings)
    recorder = Recorder(solver)
    solver.solve()
    return solver, recorder


def snapshots():
    return sorted(int(path.stem.rpartition("_")[2]) for path in Path("out").glob("*.solverstate"))


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(params=["reference", "cpu", "gpu"])
def backend(request):
    if request.param != "gpu":
        return exact() if request.param == "reference" else CpuBackend(2)
    request.getfixturevalue("gpu")
    from netrun.backends.cuda.backend import CudaBackend

    return CudaBackend(0, "float32")


def test_adamw_and_the_moving_average_are_pytorchs(torch, backend):
    mults = "param { lr_mult: 1 } param { lr_mult: 2 decay_mult: 0.5 }"
    net = (
        source("x", 6, 5) + source("y", 6, 3) + dense("x", "fit", 3, extra=mults) + layer("EuclideanLoss", "fit y", "e")
    )
    settings = 'type: "AdamW" base_lr: 0.05 lr_policy: "fixed" weight_decay: 0.3 delta: 0.01 ema_decay: 0.7'
    solver = Solver(write("s.prototxt", f"{settings} random_seed: 1 net_param {{ {net} }}"), backend=backend)
    model = torch.nn.Linear(5, 3)
    model.load_state_dict(
        {k: torch.tensor(b.data) for k, b in zip(["weight", "bias"], solver.net.params["fit"], strict=True)}
    )
    groups = [{"params": model.weight}, {"params": model.bias, "lr": 0.1, "weight_decay": 0.15}]
    optimizer = torch.optim.AdamW(groups, 0.05, eps=0.01, weight_decay=0.3)
    average = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.7))
    average.update_parameters(model)
    random = np.random.default_rng(0)
    for _ in range(12):
        x, y = random.standard_normal((6, 5), "f"), random.standard_normal((6, 3), "f")
        solver.net.blobs["x"].data[...], solver.net.blobs["y"].data[...] = x, y
        solver.step(1)
        optimizer.zero_grad()
        ((model(torch.tensor(x)) - torch.tensor(y)).square().sum() / 12).backward()
        optimizer.step()
        average.update_parameters(model)
    solver.snapshot()
    saved = netrun.Net(write("net.prototxt", net), netrun.TEST, weights="s_iter_12.caffemodel")
    for own, theirs in (solver.net, model), (saved, average.module):
        assert_close(weights(own), {("fit", i): p.detach().numpy() for i, p in enumerate(theirs.parameters())}, 1e-5)


@pytest.mark.parametrize(
    ("options", "make"),
    [
        ('lr_policy: "cosine" min_lr: 0.002', lambda s, o: s.CosineAnnealingLR(o, 12, 0.002)),
        ("rampup_interval: 5 rampup_lr: 0.005 rampup_power: 1", lambda s, o: s.LinearLR(o, 0.25, total_iters=5)),
        (
            'lr_policy: "cosine" rampup_interval: 4 rampup_lr: 0.002 rampup_power: 1',
            lambda s, o: s.SequentialLR(o, [s.LinearLR(o, 0.1, total_iters=4), s.CosineAnnealingLR(o, 8)], [4]),
        ),
    ],
)
def test_rates_are_pytorchs(torch, options, make):
    optimizer, rates = torch.optim.SGD([torch.zeros(1)], 0.02), []
    scheduler = make(torch.optim.lr_scheduler, optimizer)
    for _ in range(12):
        rates += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    assert recorded(f"{options} max_iter: 12")[1].rates == pytest.approx(rates)


def test_a_plateau_is_pytorchs(torch, backend):
    _, seen = recorded(PLATEAU + "average_loss: 2", backend=backend)
    optimizer, rates = torch.optim.SGD([torch.zeros(1)], 0.02), []
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(
        optimizer, factor=0.5, patience=2, threshold=0, min_lr=0.00125
    )
    for loss in seen.losses:
        scheduler.step(loss)
        rates += scheduler.get_last_lr()
    assert seen.rates == pytest.approx(rates)
    assert len(set(rates)) > 3


def test_the_warm_up_and_min_lr_are_nvidias():
    rates = recorded('lr_policy: "poly" power: 2 base_lr: 0.1 min_lr: 0.02 rampup_interval: 4 max_iter: 6')[1].rates
    assert rates == pytest.approx([0.02, 0.02, 0.025, 0.05625, 0.02 + 0.08 / 9, 0.02 + 0.08 / 36])


def test_setting_the_rate_allows_for_min_lr():
    solver = Solver(project('lr_policy: "cosine" min_lr: 0.001'), backend=exact())
    solver.iter, solver.lr = 25, 0.005
    assert solver.lr == pytest.approx(0.005)


def in_epochs(options):
    project("max_iter: 1 " + options, records=20)
    return write("solver.prototxt", Path("solver.prototxt").read_text().replace("max_iter: 1 ", ""))


def test_epochs_become_iterations():
    options = (
        "max_epochs: 10 test_iter: 1 test_interval_epochs: 2 snapshot_epochs: 0.01 rampup_epochs: 0.8 iter_size: 2"
    )
    p = Solver(in_epochs(options + ' lr_policy: "step" stepsize_epochs: 4 stepvalue_epochs: [2, 6]')).param
    assert (p.max_iter, p.test_interval, p.snapshot, p.rampup_interval, p.stepsize) == (25, 5, 1, 2, 10)
    assert p.stepvalue == [5, 15]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("max_epochs: 2", "give max_epochs or max_iter, not both"),
        ("snapshot_epochs: -1", "snapshot_epochs must come to from 0"),
        ("rampup_epochs: nan", "rampup_epochs must come to from 0"),
        ('lr_policy: "plateau"', "needs a plateau_winsize"),
        ("ema_decay: 1", "ema_decay must be"),
        ("min_lr: -1", "min_lr must be at least 0"),
        ("patience: 3", "need a best_output"),
        ('best_output: "accuracy"', "needs a test net"),
        (TESTED + 'best_output: "acuracy"', "has no output 'acuracy'.*accuracy"),
    ],
)
def test_faults_are_named_with_their_line(options, message):
    with pytest.raises(NetrunError, match=rf"solver.prototxt:\d+.*{message}"):
        Solver(project(options), backend=exact())


@pytest.mark.parametrize(("goal", "choose"), [("", min), ("best_goal: HIGHEST", max)])
def test_keep_spares_the_best_snapshot(goal, choose):
    solver = prepare(project(TESTED + f'best_output: "loss" {goal} snapshot: 4 base_lr: 0.3 max_iter: 32'), keep=1)
    seen = Recorder(solver)
    solver.solve()
    best = choose(seen.tests, key=lambda iteration: seen.tests[iteration]["loss"])
    assert 32 in seen.tests
    assert solver.best.iteration == best < 32
    assert snapshots() == [best, 32]


def test_patience_stops_a_run_and_its_resumption_but_not_step():
    options = TESTED + 'best_output: "loss" best_goal: HIGHEST patience: 2'
    solver, _ = recorded(options)
    assert solver.iter == solver.best.iteration + 6 == snapshots()[-1] < 40
    resumed = prepare(project(options), resume=True)
    resumed.solve()
    assert resumed.iter == solver.iter
    resumed.step(7)
    assert resumed.iter == solver.iter + 7


def test_tests_and_caffemodels_have_the_average():
    solver, seen = recorded("test_iter: 5 test_interval: 8 max_iter: 8 ema_decay: 0.9")
    saved = netrun.Net("net.prototxt", netrun.TEST, weights="out/run_iter_8.caffemodel")
    assert np.mean([float(saved.forward()["loss"]) for _ in range(5)]) == pytest.approx(seen.tests[8]["loss"], 1e-4)
    assert_close(weights(solver.net), weights(recorded("max_iter: 8")[0].net), 0, 0)
    assert not np.allclose(saved.params["conv"][0].data, solver.net.params["conv"][0].data, 0.01)


@pytest.mark.parametrize("kind", ["BINARYPROTO", "HDF5"])
def test_every_method_resumes_bit_for_bit(kind):
    path, suffix = project(EVERYTHING + f"snapshot: 7 snapshot_format: {kind}"), ".h5" * (kind == "HDF5")
    unbroken = Solver(path)
    first = Recorder(unbroken)
    unbroken.solve()
    assert len(set(first.rates[4:])) > 2
    last = Path(f"out/run_iter_30.caffemodel{suffix}")
    wanted = weights(netrun.Net("net.prototxt", netrun.TEST, weights=last))
    for state in list(Path("out").rename("first").glob("*.solverstate*")):
        resumed = Solver(path)
        resumed.restore(state)
        start, second = resumed.iter, Recorder(resumed)
        resumed.solve()
        assert (second.rates, resumed.best) == (first.rates[start:], unbroken.best)
        assert second.tests == {at: scores for at, scores in first.tests.items() if at >= start}
        assert_close(weights(resumed.net), weights(unbroken.net), 0, 0)
        assert_close(weights(netrun.Net("net.prototxt", netrun.TEST, weights=last)), wanted, 0, 0)


def test_a_copy_goes_on_alike():
    solver = Solver(project(EVERYTHING))
    solver.step(11)
    twin = copy.deepcopy(solver)
    seen = Recorder(solver), Recorder(twin)
    solver.step(15)
    twin.step(15)
    assert (seen[0].rates, seen[0].tests, solver.best) == (seen[1].rates, seen[1].tests, twin.best)


def test_a_branch_may_add_or_drop_the_average():
    averaged, _ = recorded("max_iter: 5 ema_decay: 0.9", backend=None)
    with pytest.raises(NetrunError, match="differs in its ema_decay"):
        prepare(project("max_iter: 9"), resume=True)
    plain = prepare(project("max_iter: 9"), "out/run_iter_5.solverstate")
    assert_close(weights(plain.net), weights(averaged.net), 0, 0)
    plain.solve()
    again = prepare(project("ema_decay: 0.5"), "out/run_iter_9.solverstate")
    assert_close(weights(again.net), weights(plain.net), 0, 0)
