"""The GPU backend against the reference: on the stand-in, or on a real GPU when tools/gpu-check runs these."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import netrun
from netrun import NetrunError
from netrun.backends import bfloat16
from netrun.backends.cuda import driver, options
from netrun.backends.cuda.backend import CudaBackend
from netrun.backends.cuda.binding import tuned
from netrun.cli import netrun as command_group
from netrun.solver import Listener, SGDSolver
from tests.backends.cases import LAYERS, SHAPES, after_pooling, random_convolution
from tests.backends.cuda import stand_in
from tests.backends.cuda.on_gpu import Watched, compare, on_stand_in, relative_errors
from tests.conftest import REAL_GPU
from tests.helpers import assert_close, build, conv, data, database, dense, exact, layer, project, run, source, weights
from tests.plan.nets import random_net

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.parametrize("name", LAYERS)
def test_layer(name):
    for shape in [*SHAPES, (3, 24, 23, 19)]:
        untuned = {"wide lrn": ["LRN", "LRNGradient"], "im2col": ["Unfold", "UnfoldGradient"]}.get(name, [])
        for text in source("x", *shape) + LAYERS[name], source("in", *shape) + after_pooling(LAYERS[name]):
            compare(text, untuned)


@pytest.mark.parametrize("name", LAYERS)
def test_layer_in_bfloat16(name):
    """The layer follows an identity convolution of values that bfloat16 holds exactly, so its own rounding shows."""

    def results(backend, channels):
        text = source("in", 3, channels, 6, 5) + conv("in", "x", channels, "kernel_size: 1") + LAYERS[name]
        net = build("force_backward: true\n" + text, backend=backend)
        net.params["x"][0].data[..., 0, 0], net.params["x"][1].data[...] = np.eye(channels), 0
        return {key: array for key, array in run(net, rounded=True).items() if not key.startswith("x/")}

    for channels in 16, 5:
        errors = relative_errors(results(Watched("bfloat16"), channels), results(exact(), channels))
        assert max(errors.values()) < (0.1 if "ReLU" in LAYERS[name] else 0.02), errors  # rounding flips some ReLUs


@pytest.mark.parametrize("seed", range(24))
def test_random_convolution(seed):
    compare(random_convolution(seed))


@pytest.mark.parametrize("shape", [(2, 4, 9), (2, 4, 5, 4, 6)])
def test_convolution_over_one_axis_and_three(shape):
    compare(source("x", *shape) + conv("x", "y", 8, "kernel_size: 3 stride: 2 pad: 1"))


def test_a_convolution_that_cudnn_lacks_runs_its_definition(logged):
    text = "force_backward: true\n" + source("x", 1, 2, 3, 3, 3, 3) + conv("x", "y", 2, "kernel_size: 2")
    assert_close(run(build(text, backend=Watched("bfloat16"))), run(build(text, backend=exact())))
    assert "cuDNN has no plan" in logged.text


@pytest.mark.parametrize("seed", range(12))
def test_whole_nets(seed):
    want = run(build(random_net(seed), backend=exact()))
    for keep in None, ():
        assert_close(run(build(random_net(seed), backend=Watched(), keep=keep)), want, floor=2e-5)


@pytest.mark.parametrize(
    "extra",
    [
        "weight_decay: 0.1",
        'type: "Adam" base_lr: 0.001 delta: 0.001',
        'iter_size: 2 clip_gradients: 0.5 weight_decay: 0.01 regularization_type: "L1"',
    ],
)
@pytest.mark.parametrize("chosen", [None, *([[name] for name in options.OPTIONS] if not REAL_GPU else [])])
def test_whole_nets_train(extra, chosen):
    path, backend = project(extra + " test_iter: 2 test_interval: 3"), Watched(options=chosen)
    solver, reference = SGDSolver(path, backend=backend), SGDSolver(path, backend=exact())
    solver.step(8)
    reference.step(8)
    assert_close(weights(solver.net), weights(reference.net))
    assert not backend.untuned


@pytest.mark.parametrize(("precision", "limit"), [("tf32", 0.01), ("bfloat16", 0.05)])
def test_whole_nets_train_at_lower_precision(precision, limit):
    path = project("test_iter: 2 test_interval: 100")
    solver, reference = SGDSolver(path, keep=(), backend=Watched(precision)), SGDSolver(path, backend=exact())
    solver.step(5)
    reference.step(5)
    assert max(relative_errors(weights(solver.net), weights(reference.net)).values()) < limit
    solver.step(40)
    assert solver.test_nets[0].forward()["accuracy"] == 1


def test_whole_nets_read_large_batches():
    images = np.random.default_rng(0).integers(0, 256, (30, 3, 64, 64))
    text = data(database("db", images, range(30)), 16, "crop_size: 60 mirror: true mean_value: [1, 2, 3] scale: 0.5")
    net, reference = (
        build(text, backend=Watched(options=None if REAL_GPU else ["overlap"])),
        build(text, backend=exact()),
    )
    for _ in range(6):
        assert_close(net.forward(), reference.forward())


def test_only_data_after_a_convolution_is_bfloat16():
    text = (
        source("x", 2, 8, 1, 1)
        + source("ids", 1, 1, 1, 1)
        + layer("Concat", "ids ids", "label", "concat_param { axis: 0 }")
    )
    net = build(text + dense("x", "s", 1000) + layer("SoftmaxWithLoss", "s label", "loss"), backend=Watched("bfloat16"))
    net.blobs["ids"].data[...] = 999
    net.forward()
    assert net.blobs["label"].data.ravel().tolist() == [999, 999]
    stored = {name: blob.values.array.dtype for name, blob in net.blobs.items()}
    assert [name for name, dtype in stored.items() if dtype == bfloat16.STORED] == ["s"]


def test_bfloat16_rounds_to_even_on_host_and_device():
    x = np.float32([1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8 - 2**-20, 3.4e38, np.nan, 0, 7, -np.inf])
    want = np.float32([1, 1 + 2**-6, -1 - 2**-7, np.inf, np.nan, 0, 7, -np.inf])
    np.testing.assert_array_equal(bfloat16.widen(bfloat16.narrow(x)), want)
    net = build(source("x", 8, 1) + dense("x", "y", 1, "bias_term: false"), backend=Watched("bfloat16"))
    net.params["y"][0].data[...] = 1
    np.testing.assert_array_equal(net.forward(x=x[:, None])["y"][:, 0], want)


def test_snapshots_move_between_cpu_and_gpu():
    path = project("snapshot: 4 max_iter: 12")
    unbroken = netrun.get_solver(path)
    unbroken.solve()
    gpu = SGDSolver(path, backend=Watched())
    gpu.restore("out/run_iter_4.solverstate")
    gpu.step(4)
    cpu = netrun.get_solver(path)
    cpu.solve("out/run_iter_8.solverstate")
    assert_close(weights(cpu.net), weights(unbroken.net))


def test_late_errors_name_their_iteration_and_spoil_nothing():
    solver = SGDSolver(project("snapshot: 6"), backend=Watched())
    solver.step(4)
    solver.net.params["scores"][1].data[0] = np.inf
    before = weights(solver.net)
    with pytest.raises(NetrunError, match="the loss is nan at iteration 4;.*record '00000016'"):
        solver.step(10)
    np.testing.assert_array_equal(solver.net.params["conv"][0].data, before["conv", 0])
    assert not Path("out").exists()


def test_a_late_label_error_names_its_record():
    database("train_lmdb", np.zeros((40, 3, 8, 8)), [0] * 21 + [3] + [0] * 18)
    with pytest.raises(NetrunError, match="record '00000021' of train_lmdb has the label 3"):
        SGDSolver(project(), backend=Watched()).step(10)


def test_listeners_hear_of_every_iteration_in_order():
    solver, heard = SGDSolver(project("display: 7"), backend=Watched()), []
    solver.listeners.append(
        type("Heard", (Listener,), {"stepped": lambda _, iteration, *__: heard.append(iteration)})()
    )
    solver.step(20)
    assert heard == list(range(20))


@on_stand_in
@pytest.mark.parametrize("chosen", [[], ["graphs", "overlap", "autotune"]])
def test_a_step_allocates_nothing_and_never_waits_for_its_own_work(chosen):
    solver = SGDSolver(project("clip_gradients: 1"), keep=(), backend=Watched("bfloat16", chosen))
    solver.step(6)
    before, behind = (stand_in.state.allocations, stand_in.state.waits), []
    solver.listeners.append(
        type("Heard", (Listener,), {"stepped": lambda _, done, *__: behind.append(solver.iter - done)})()
    )
    solver.step(20)
    assert (stand_in.state.allocations, stand_in.state.waits) == before
    assert behind[:-2] == [CudaBackend.lag] * 18


def test_running_out_of_memory():
    text = source("b0", 2**15, 2**15) + "".join(layer("TanH", f"b{i}", f"b{i + 1}") for i in range(99))
    with pytest.raises(
        NetrunError, match=r"out of memory on GPU 0: the net needs at least 40\d\.\d GiB, .*raise iter_size"
    ):
        build(text, backend=Watched()).forward()


@pytest.mark.parametrize(
    ("settings", "flags", "used"),
    [
        ("solver_mode: GPU", [], "GPU 0 .*tf32"),
        ("", ["--precision", "bfloat16"], "GPU 0 .*bfloat16"),
        ("solver_mode: CPU", ["-gpu", "0", "--precision=float32"], "GPU 0 .*float32"),
        ("solver_mode: CPU", [], "CPU"),
    ],
)
def test_train_chooses_the_device_and_says_so(settings, flags, used, logged):
    CliRunner().invoke(
        command_group.commands["train"], [project(settings + " max_iter: 3"), *flags], catch_exceptions=False
    )
    assert re.search(f"Using {used}", logged.text)
    assert "Optimization Done." in logged.text


def test_the_other_commands_and_set_mode_gpu(logged):
    netrun.set_mode_gpu()
    netrun.get_solver(project()).solve()
    netrun.set_mode_cpu()
    for command, arguments in (
        (command_group.commands["test"], ["out/run_iter_40.caffemodel"]),
        (command_group.commands["time"], ["-iterations", "2"]),
    ):
        CliRunner().invoke(
            command,
            ["net.prototxt", *arguments, "--gpu", "all" if driver.gpu_count() == 1 else "0"],
            catch_exceptions=False,
        )
    assert re.search(
        "Using GPU 0 .*float32(.|\n)*accuracy = 1(.|\n)*Using GPU 0 .*tf32(.|\n)*Benchmark ends", logged.text
    )
    assert (
        "Device id: 0" in CliRunner().invoke(command_group.commands["device_query"], [], catch_exceptions=False).output
    )


@pytest.mark.parametrize("order", ["0, 2, 3, 1", "0, 3, 1, 2", "1, 0, 3, 2"])
def test_permute(order):
    text = "force_backward: true\n" + source("x", 2, 3, 5, 7) + conv("x", "a", 4)
    text += layer("Permute", "a", "b", f"permute_param {{ order: [{order}] }}") + conv("b", "y", 2, "kernel_size: 1")
    net = build(text, backend=(backend := Watched()))
    net.forward(end="b")  # without a cut, the transposition is only a view
    assert_close(run(net), run(build(text, backend=exact())))
    assert "Transpose" in {type(node.op).__name__ for node in net.executor.programs()[0].plan.forward} - backend.untuned


def test_the_cases_reach_every_tuned_op():
    seen = set()
    for text in [*LAYERS.values(), conv("x", "y", 2)]:
        plan = (
            build("force_backward: true\n" + source("x", 2, 3, 5, 7) + text, backend=Watched())
            .executor.programs()[0]
            .plan
        )
        seen |= {type(node.op) for node in plan.forward + plan.backward}
    elsewhere = {"PrepareImages", "Update", "SumOfSquares", "Copy", "StopGradient", "Transpose"}  # other tests
    elsewhere |= {"ChannelAffineGradient"}  # test_fusion.py
    elsewhere |= {"Accuracy", "CenterStep", "Interpolate", "Gather", "GatherGradient"}  # test_kernels.py
    elsewhere |= {"MatchPriors", "MinePriors"}  # test_multibox.py
    elsewhere |= {"RegionMax", "RegionMaxGradient", "RegionMean", "RegionMeanGradient"}
    elsewhere |= {"Centred", "CorrectedConvolution", "NormalizedConvolution"}  # test_bottlenecks.py
    elsewhere |= {"NormalizedFilters", "NormalizedFiltersGradient"}
    assert {kind.__name__ for kind in tuned.keys() - seen} <= elsewhere


def test_with_no_gpu():
    def call(*arguments):
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOG_minloglevel": "0"}
        return subprocess.run(
            [sys.executable, "-m", "netrun", *arguments], capture_output=True, text=True, env=environment
        )

    for done in call("device_query"), call("train", project(), "--gpu", "0"):
        assert done.returncode == 1
        assert re.fullmatch("netrun: error: the NVIDIA driver (is missing|finds no GPU).*\n", done.stderr)
    done = call("train", project("solver_mode: GPU max_iter: 1"))
    assert (done.returncode, done.stderr.count("Running on the CPU, not a GPU: the NVIDIA driver")) == (0, 1)
