"""What Caffe's users ran into, on the smallest inputs that show it. The other such cases are with their own parts."""

from unittest.mock import Mock

import numpy as np
import pytest

from netrun.backends.cpu.conv import depthwise
from netrun.backends.cpu.pooling import stencil
from netrun.backends.cuda.backend import CudaBackend
from netrun.plan.ops.scatter import summed_by_row
from netrun.workflows.train import prepare
from tests.backends.cuda import stand_in
from tests.backends.cuda.on_gpu import on_stand_in
from tests.convert.runners import FORMATS, convert, execute, saved
from tests.helpers import Poisoned, assert_close, build, conv, data, database, exact, layer, pool, run, source, write


def training(solver=""):
    text = data(database("db", np.ones((7, 1, 2, 2)), np.arange(7) % 2), 3)
    text += layer("InnerProduct", "data", "scores", "inner_product_param { num_output: 2 }")
    write("net.prototxt", text + layer("SoftmaxWithLoss", "scores label", "loss"))
    return write("solver.prototxt", f'net: "net.prototxt" lr_policy: "fixed" max_iter: 14 {solver}')


def everywhere(net, x):
    """The top `y` from netrun and from each export."""
    net.save("net.caffemodel")
    yield net.forward(x=x)["y"]
    for suffix in FORMATS:
        convert("net.prototxt net.caffemodel", f"model.{suffix}")
        yield execute(f"model.{suffix}", {"x": np.float32(x)}, ["y"])["y"]


def test_a_missing_filler_means_zeros_and_training_says_so(logged):
    assert not prepare(training()).net.params["scores"][0].data.any()
    assert "layer 'scores': its weights start as zeros" in logged.text


def test_training_says_when_test_iter_does_not_cover_the_test_set(logged):
    prepare(training("test_iter: 2 test_interval: 5"))
    assert "Test net #0 covers 6 records (test_iter x batch_size), but has 7" in logged.text


def test_training_says_how_long_an_epoch_is(logged):
    prepare(training("iter_size: 2"))
    assert "An epoch is 1.16667 iterations, so max_iter is 12 epochs" in logged.text


@pytest.mark.parametrize(("factor", "want"), [(2, 1), (0, 3 / 1e-5**0.5)])
def test_batch_norms_third_blob_divides_its_statistics_and_zero_means_none(factor, want):
    net = saved(source("x", 1, 1) + layer("BatchNorm", "x", "y"))
    for blob, value in zip(net.params["y"], (2, 8, factor), strict=True):
        blob.data[...] = value
    np.testing.assert_allclose(list(everywhere(net, [[3]])), want, rtol=1e-5)


@pytest.mark.parametrize(("option", "side"), [("", 57), ("round_mode: FLOOR", 56), ("ceil_mode: false", 56)])
def test_pooling_rounds_up_unless_told(option, side):
    net = saved(source("x", 1, 1, 112, 112) + pool("x", "y", f"kernel_size: 3 stride: 2 pad: 1 {option}"))
    assert {y.shape for y in everywhere(net, np.ones((1, 1, 112, 112)))} == {(1, 1, side, side)}


def test_average_pooling_counts_its_padding():
    net = saved(source("x", 1, 1, 3, 3) + pool("x", "y", "pool: AVE kernel_size: 3 pad: 1"))
    for y in everywhere(net, np.ones((1, 1, 3, 3))):
        np.testing.assert_allclose(y[0, 0], np.outer([2, 3, 2], [2, 3, 2]) / 9, rtol=1e-6)


@pytest.mark.parametrize("keep", [None, ()])
def test_the_maximum_of_two_slices_survives_planning(keep):
    text = "force_backward: true\n" + source("x", 2, 3, 5, 5)
    text += conv("x", "c", 6)
    text += layer("Slice", "c", "a b") + layer("Eltwise", "a b", "y", "eltwise_param { operation: MAX }")
    want = run(build(text, backend=exact()))
    np.testing.assert_equal(want["y.data"], np.maximum(want["c.data"][:, :3], want["c.data"][:, 3:]))
    assert_close(run(build(text, backend=Poisoned(), keep=keep)), want)


@pytest.mark.parametrize("kind", ["Convolution", "ConvolutionDepthwise", "DepthwiseConvolution"])
@pytest.mark.parametrize(
    ("size", "module", "name"), [(3, depthwise, "weight_gradient"), (5, stencil, "launch_correlation")]
)
def test_a_group_for_each_channel_takes_the_depthwise_kernels(kind, size, module, name, monkeypatch):
    monkeypatch.setattr(module, name, kernel := Mock(wraps=getattr(module, name)))
    options = f"convolution_param {{ num_output: 512 group: 512 kernel_size: {size} }}"
    text = "force_backward: true\n" + source("x", 1, 512, 6, 6) + layer(kind, "x", "y", options)
    run(build(text, backend=(backend := Poisoned())))
    assert kernel.called and not backend.untuned


@on_stand_in
@pytest.mark.parametrize("options", [None, ["nondeterministic"]])
def test_a_gpu_refuses_cudnn_plans_that_do_not_repeat_unless_asked(options, gpu, monkeypatch):
    refusals = []

    class Graph(stand_in.Graph):
        def __init__(self, **settings):
            super().__init__(**settings)
            self.deselect_numeric_notes = refusals.append

    monkeypatch.setattr(stand_in.cudnn, "pygraph", Graph)
    text = "force_backward: true\n" + source("x", 1, 3, 5, 13) + conv("x", "y", 7)
    run(build(text, backend=CudaBackend(0, "float32", options)))
    assert {stand_in.cudnn.numerical_note.NONDETERMINISTIC in notes for notes in refusals} == {not options}


@pytest.mark.parametrize("count", [0, 1, 2, 7, 64, 65])
@pytest.mark.parametrize("size", [1, 9])
def test_sums_into_rows_do_not_depend_on_the_order_of_a_gpus_threads(count, size):
    random = np.random.default_rng(count)
    rows, values = random.integers(size, size=count), random.standard_normal((count, 3), "f")
    want, *got = np.zeros((3, size, 3), "f")
    np.add.at(want, rows, values)
    rows, sums = summed_by_row(np, rows, values)
    for result in got:
        order = random.permutation(count)
        np.add.at(result, rows[order], sums[order])
    np.testing.assert_equal(*got)
    np.testing.assert_allclose(got[0], want, atol=1e-5)
