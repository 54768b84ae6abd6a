"""What scripts do to a solver: they set its rate and settings, copy it, and interrupt it."""

import copy
import pickle
import sys

import numpy as np
import pytest

import netrun
from netrun import NetrunError
from netrun.solver import Listener
from netrun.solver.metrics import Metrics
from tests.helpers import assert_close, project, weights


class Recorder(Listener):
    def __init__(self):
        self.rates, self.tests = [], []

    def stepped(self, iteration, loss, rate):
        self.rates.append(rate)

    def tested(self, iteration, index, scores):
        self.tests.append(scores)


def recorded(settings=""):
    solver = netrun.get_solver(project(settings))
    solver.listeners.append(Recorder())
    return solver


def test_a_rate_that_is_set_is_used_and_the_policy_goes_on_from_it():
    solver = recorded('base_lr: 0.04 lr_policy: "multistep" gamma: 0.5 stepvalue: [1, 3]')
    solver.step(1)
    assert solver.lr == pytest.approx(0.02)
    solver.lr *= 0.1
    solver.step(3)
    solver.iter = 2
    solver.step(1)
    assert solver.listeners[-1].rates == pytest.approx([0.04, 0.002, 0.002, 0.001, 0.002])
    solver.lr, solver.momentum, before = 0, 0, weights(solver.net)["conv", 0]
    solver.step(1)
    assert (weights(solver.net)["conv", 0] == before).all()


@pytest.mark.parametrize("on_param", [False, True])
@pytest.mark.parametrize(
    ("name", "value"), [("base_lr", 0.5), ("weight_decay", 0.5), ("clip_gradients", 0.125), ("iter_size", 2)]
)
def test_a_changed_setting_acts_as_in_a_resumed_solver_with_that_file(name, value, on_param):
    solver = recorded()
    solver.step(2)
    solver.snapshot()
    setattr(solver.param if on_param else solver, name, value)
    want = recorded(f"{name}: {value}")
    want.restore("out/run_iter_2.solverstate")
    for each in solver, want:
        each.step(2)
    assert_close(weights(solver.net), weights(want.net), 0, 0)


def test_what_cannot_change_says_so():
    solver = recorded('lr_policy: "poly" power: 1 max_iter: 1')
    for name in "net", "test_nets", "param", "rule":
        with pytest.raises(AttributeError, match=f"{name} cannot be replaced"):
            setattr(solver, name, None)
    with pytest.raises(TypeError, match="cannot be replaced"):
        solver.test_nets[:] = [solver.net]
    for name, value, message in ("net", "x", "net cannot change"), ("iter_size", 0, "iter_size must be at least 1"):
        before = getattr(solver.param, name)
        setattr(solver.param, name, value)
        with pytest.raises(NetrunError, match=message):
            solver.step(1)
        setattr(solver.param, name, before)
    solver.step(1)
    with pytest.raises(NetrunError, match=r"no base_lr gives the rate 0\.1"):
        solver.lr = 0.1


def test_a_new_prefix_and_attributes_on_the_net_are_taken_in_stride():
    solver = recorded()
    solver.net.parameters = solver.net.executor = solver.net.save = "the script's own"
    solver.param.snapshot_prefix = "other"
    solver.step(1)
    solver.snapshot()
    copy.deepcopy(solver).restore("other_iter_1.solverstate")


def test_a_solver_takes_what_caffe_does():
    netrun.get_solver(project('regularization_type: "none" max_iter: -1 display: -2')).step(2)
    solver = netrun.get_solver(project('type: "AdaDelta" delta: 0'))
    solver.step(2)
    assert all(np.isfinite(values).all() for values in weights(solver.net).values())
    solver = netrun.get_solver(project('lr_policy: ""'))
    with pytest.raises(NetrunError, match="there is no lr_policy"):
        solver.step(1)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda things: pickle.loads(pickle.dumps(things))])
def test_a_copy_goes_on_as_the_original_does_but_on_its_own(duplicate):
    solver = recorded('type: "Adam" test_iter: 2 test_interval: 2 display: 1')
    solver.listeners.insert(0, Metrics(solver, solver.snapshots.prefix))
    solver.param.max_iter, solver.lr, solver.note = 3, 0.01, "mine"
    solver.solve()
    twin, net = duplicate((solver, solver.net))
    assert (type(twin), twin.iter, twin.note, twin.net is net) == (netrun.AdamSolver, 3, "mine", True)
    before = weights(solver.net)
    twin.step(4)
    assert_close(weights(solver.net), before, 0, 0)
    solver.step(4)
    assert_close(weights(twin.net), weights(solver.net), 0, 0)
    assert vars(twin.listeners[-1]) == vars(solver.listeners[-1])


def interrupted(solver, after):
    """Runs a step, with an interrupt at the call or return of that number. Returns whether it got so far."""
    events = iter(range(after, -1, -1))

    def trace(frame, event, argument):
        if event == "c_call" and argument.__name__ == "__exit__":
            return  # this would skip a lock's release, which no signal can: Python handles one only after the call
        if "netrun" in frame.f_globals.get("__name__", "") and next(events, 1) == 0:
            raise KeyboardInterrupt

    sys.setprofile(trace)
    try:
        solver.step(1)
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("first", [False, True])
def test_after_an_interrupt_anywhere_in_a_step_the_solver_still_trains_rightly(first):
    settings, random = "test_iter: 1 test_interval: 1 display: 1 snapshot: 1", np.random.default_rng(0)
    want = recorded(f'{settings} snapshot_prefix: "want"')
    want.step(2)
    solver, count = recorded(settings), 0
    for after in random.integers(0, 40000 if first else 3000, 12 if first else 30).tolist():
        solver = recorded(settings) if first else solver
        count += interrupted(solver, after)
        solver.restore("want_iter_1.solverstate")
        solver.step(1)
        assert_close(weights(solver.net), weights(want.net), 0, 0)
        assert solver.listeners[-1].tests[-1] == want.listeners[-1].tests[-1]
    assert count > 8
