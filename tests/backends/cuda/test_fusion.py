"""The GPU backend's fusions give the reference's numbers, and really happen."""

from collections import Counter

import pytest

from netrun.backends.cuda import backend as cuda_backend
from netrun.backends.cuda import binding, cudnn_plans
from netrun.plan.ops.normalization import RectifiedNorm
from netrun.solver import SGDSolver
from tests.backends.cuda.on_gpu import Watched, compare, on_stand_in, relative_errors
from tests.helpers import (
    assert_close,
    build,
    conv,
    dense,
    exact,
    in_place,
    layer,
    norm,
    pool,
    project,
    run,
    source,
    weights,
    write,
)

pytestmark = pytest.mark.usefixtures("gpu")


def unit(bottom, top, outputs, size, normalised, rectified=True):
    text = conv(bottom, top, outputs, f"kernel_size: {size} pad: {size // 2} bias_term: {not normalised}")
    return text + norm(top) * normalised + in_place("ReLU", top) * rectified


def inception(normalised):
    text = unit("x", "stem", 8, 1, normalised) + unit("stem", "a", 8, 1, normalised)
    text += unit("stem", "b", 16, 3, normalised) + pool("stem", "c", "kernel_size: 3 pad: 1")
    return text + layer("Concat", "a b c", "joined") + unit("joined", "y", 8, 1, normalised)


RESIDUAL = (
    (unit("x", "stem", 16, 3, True) + unit("stem", "a", 8, 1, True) + unit("a", "b", 16, 3, True, False))
    + (layer("Eltwise", "stem b", "c") + in_place("ReLU", "c") + unit("c", "d", 16, 1, True, False))
    + (layer("Eltwise", "c d", "y") + in_place("ReLU", "y"))
)
SQUEEZE = (
    (unit("x", "a", 8, 1, False) + pool("a", "mean", "pool: AVE global_pooling: true") + dense("mean", "s", 8))
    + in_place("Sigmoid", "s")
    + layer("Scale", "a s", "y", "scale_param { axis: 0 }")
)
BLOCKS = {"inception": inception(False), "normalised": inception(True), "residual": RESIDUAL, "squeeze": SQUEEZE}
INPUT = source("x", 3, 8, 7, 6)


@pytest.fixture
def launched(monkeypatch):
    """Counts the kernels that are called, and the steps of the plans that cuDNN is asked for."""
    counts, launch, plan = Counter(), binding.launch, cuda_backend.Tuner.plan

    def counted_launch(device, kernel, *arguments, **options):
        call = launch(device, kernel, *arguments, **options)
        return lambda: counts.update([kernel.split(".")[1]]) or call()

    def counted_plan(tuner, problem):
        chosen = plan(tuner, problem)
        counts.update(step for step in ("addend", "bias", "relu", "gate", "gap") if getattr(chosen.problem, step))
        return chosen

    monkeypatch.setattr(binding, "launch", counted_launch)
    monkeypatch.setattr(cuda_backend.Tuner, "plan", counted_plan)
    return counts


@pytest.fixture
def everything_is_large(monkeypatch):
    for module in cudnn_plans, cuda_backend:
        monkeypatch.setattr(module, "WORTH_COMPILING", 0)


def plan_of(net):
    return net.executor.programs()[0].plan


@pytest.mark.parametrize("keep", [None, ()])
@pytest.mark.parametrize("name", BLOCKS)
def test_blocks(name, keep):
    compare(INPUT + BLOCKS[name], keep=keep)


@on_stand_in
@pytest.mark.parametrize("name", BLOCKS)
def test_blocks_where_cudnn_fuses_nothing(name, monkeypatch, launched):
    plans = cudnn_plans.plans
    monkeypatch.setattr(
        cudnn_plans, "plans", lambda lib, p, *a, **k: plans(lib, p, *a, **k) if p == p.bare else iter(())
    )
    monkeypatch.setattr(Watched, "writes_part", lambda _, node: node.output.shape[2:] == (7, 6) and node.epilogue)
    compare(INPUT + BLOCKS[name], keep=())
    assert not {"addend", "bias", "relu", "gate", "gap"} & launched.keys()


@pytest.mark.usefixtures("everything_is_large")
@pytest.mark.parametrize("name", ["inception", "residual"])
def test_whole_nets_with_the_fusions_that_cudnn_compiles(name, launched):
    text, backend = "force_backward: true\n" + INPUT + BLOCKS[name], Watched("tf32")
    net = build(text, backend=backend, keep=())
    errors = relative_errors(run(net), run(build(text, backend=exact())))
    assert max(errors.values()) < 0.05, errors  # tf32 flips some ReLUs
    assert launched["addend"] and launched["gate"]
    if name == "inception":
        assert len(plan_of(net).parts) == 3
        assert launched["gap"]


def test_normalised_branches_write_into_their_concat_and_keep_no_output_for_their_gradient():
    plan = plan_of(compare(INPUT + BLOCKS["normalised"], keep=()))
    assert len(plan.parts) == 3
    assert [type(node.op) for node in plan.forward].count(RectifiedNorm) == 4


def test_scaling_by_plane_changes_no_layout():
    plan = plan_of(compare(INPUT + SQUEEZE, keep=()))
    assert [type(node.op).__name__ for node in plan.forward].count("Reorder") == 1  # the input's


@pytest.mark.parametrize("name", BLOCKS)
def test_blocks_in_bfloat16(name):
    text = "force_backward: true\n" + INPUT + BLOCKS[name]
    backend = Watched("bfloat16")
    errors = relative_errors(run(build(text, backend=backend, keep=())), run(build(text, backend=exact())))
    assert errors["y.data"] < 0.02
    assert max(errors.values()) < 0.25, errors  # rounding flips some ReLUs
    assert not backend.untuned


def test_a_batch_norm_takes_three_launches_each_way_and_parameters_share_theirs(launched):
    net = build(INPUT + RESIDUAL + layer("Reduction", "y", "z", "loss_weight: 1"), backend=Watched("bfloat16"), keep=())
    run(net)
    assert [launched[name] for name in ("partial_moments", "moments", "affine", "affine_gradient")] == [4] * 4
    assert not launched["update_moments"]
    assert launched["copy_many"] == 3  # the weights; then the gradients, those in float32 apart from the others


@pytest.mark.parametrize("name", BLOCKS)
def test_blocks_accumulate(name):
    text = layer(
        "DummyData", "", "x", 'dummy_data_param { shape { dim: [3, 8, 7, 6] } data_filler { type: "gaussian" } }'
    )
    write("net.prototxt", text + BLOCKS[name] + layer("Reduction", "y", "z", "loss_weight: 0.01"))
    path = write("solver.prototxt", 'net: "net.prototxt" base_lr: 0.01 lr_policy: "fixed" iter_size: 3 random_seed: 1')
    solver, reference = SGDSolver(path, keep=(), backend=Watched()), SGDSolver(path, backend=exact())
    solver.step(3)
    reference.step(3)
    assert_close(weights(solver.net), weights(reference.net))


def test_the_update_writes_the_bfloat16_weights_and_other_writers_are_noticed(launched):
    path = project()
    solver, converting = (SGDSolver(path, keep=(), backend=Watched("bfloat16", [])) for _ in range(2))
    converting.net.parameters.short = None
    copies = []
    for each in solver, converting:
        each.step(2)
        launched.clear()
        each.step(2)
        copies.append(launched["copy_rows"] + launched["copy_many"])
        each.net.params["conv"][0].data[...] *= 2
        each.step(1)
        SGDSolver(path, keep=(), backend=Watched("bfloat16", [])).net.save("fresh.caffemodel")
        each.net.copy_from("fresh.caffemodel")
        each.step(1)
        borrower = SGDSolver(path, keep=(), backend=Watched("bfloat16", []))
        borrower.net.share_with(each.net)
        borrower.step(2)
        each.step(2)
    assert copies[0] < copies[1]
    assert_close(weights(solver.net), weights(converting.net), tolerance=0, floor=0)
