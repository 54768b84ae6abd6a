"""Each tuned op against the reference backend in float64, on awkward shapes."""

import numpy as np
import pytest

import netrun
from netrun.backends.cpu import binding, offset_tables
from netrun.backends.cpu.binding import tuned
from netrun.backends.cpu.conv import convolution, winograd
from tests.backends import cases
from tests.backends.cases import SHAPES, after_pooling, random_convolution
from tests.helpers import RANDOM, Poisoned, assert_close, build, conv, dense, exact, in_place, layer, pool, run, source

LAYERS = cases.LAYERS | cases.LARGE_WINDOWS


def compare(text, threads=2, untuned=()):
    """The second pass accumulates the parameters' gradients."""
    backend, text = Poisoned(threads), "force_backward: true\n" + text
    net, reference = build(text, backend=backend), build(text, backend=exact())
    for seed in range(2):
        assert_close(run(net, seed), run(reference, seed))
    assert backend.untuned <= set(untuned)


@pytest.mark.parametrize("name", LAYERS)
def test_layer(name):
    for threads, shape in enumerate(SHAPES, 1):
        for text in source("x", *shape) + LAYERS[name], source("in", *shape) + after_pooling(LAYERS[name]):
            compare(text, threads, ["Reorder"] * (name == "softmax 0"))


def test_the_layer_cases_reach_every_tuned_op():
    seen = set()
    for text in [*LAYERS.values(), conv("x", "y", 2)]:
        plan = build("force_backward: true\n" + source("x", 2, 3, 5, 7) + text).executor.programs()[0].plan
        seen |= {type(node.op) for node in plan.forward + plan.backward}
    elsewhere = {
        "PrepareImages",
        "Update",
        "SumOfSquares",
        "Copy",
        "Transpose",
        "Interpolate",
        "RegionMax",
        "RegionMean",
        "RegionMeanGradient",
        "PackFilters",
        "PackMatrix",
        "PackedProduct",
        "PackedConvolution",
        "Gather",
        "GatherGradient",
        "MatchPriors",
        "MinePriors",
    }  # data, solver and net tests
    assert {kind.__name__ for kind in tuned.keys() - seen} <= elsewhere


@pytest.mark.parametrize("seed", range(12))
def test_groups_within_a_vector(seed):
    random, width = np.random.default_rng(seed), [2, 4, 8][seed % 3]
    groups, kernel, stride, dilation = (
        int(random.choice(sizes)) for sizes in ([2, 5, 9], [1, 3, 3], [1, 2], [1, 1, 2])
    )
    options = f"kernel_size: {kernel} stride: {stride} dilation: {dilation} pad: {kernel // 2} group: {groups}"
    compare(source("x", 2, groups * width, 7, 17) + conv("x", "y", groups * width, options), 1 + seed % 3)


@pytest.mark.parametrize("seed", range(16))
def test_deconvolution_of_few_channels(seed):
    random = np.random.default_rng(seed)
    kernel, stride, pad = (random.integers(low, high, 2).tolist() for low, high in [(1, 10), (1, 6), (0, 3)])
    options = f"kernel_size: {kernel} stride: {stride} pad: {pad} dilation: {1 + (seed % 5 == 0)}"
    text = source("x", 2, 3, 6, 19) + conv("x", "y", [1, 3, 21][seed % 3], options).replace("Conv", "Deconv")
    compare(text, 1 + seed % 3)
    x = random.standard_normal((2, 3, 6, 19))
    assert_close(*(build(text, netrun.TEST, backend=backend).forward(x=x) for backend in (Poisoned(), exact())))


@pytest.mark.parametrize("seed", range(40))
def test_random_convolution(seed):
    compare(random_convolution(seed), threads=1 + seed % 5)


@pytest.mark.parametrize(
    ("shape", "outputs", "options"),
    [
        ((3, 300, 13, 11), 277, "kernel_size: 1"),  # several blocks of each kind
        ((1, 2100, 2, 2), 9, "kernel_size: 1"),  # a split depth in the forward pass
        ((9, 3, 45, 41), 20, "kernel_size: 7 stride: 2 pad: 3"),  # and in the weight gradient
        ((2, 4, 3, 3), 4200, "kernel_size: 2 group: 2"),
    ],
)
def test_large_direct_convolution(shape, outputs, options):
    compare(source("x", *shape) + conv("x", "y", outputs, options), threads=3)


@pytest.mark.parametrize("seed", range(24))
def test_depthwise_3x3(seed, monkeypatch):
    monkeypatch.setattr(binding, "TASK_FLOATS", [1, 200, 8192][seed % 3])
    compare(cases.random_depthwise(seed), threads=1 + seed % 5)


@pytest.mark.parametrize("threads", [2, 3, 8])
def test_every_thread_gets_a_like_share(threads):
    for units in range(8 * threads, 300):
        each, tasks = binding.Binder({}, threads, 0).share(units, binding.TASK_FLOATS)
        assert (tasks - 1) * each < units <= tasks * each
        assert -(-tasks // threads) * each <= 1.13 * -(-units // threads)
    for tiles in range(8 * threads, 100):  # of an image with too few outputs to divide
        assert -(-tiles // winograd._divide(tiles, 10_000, 1, 32, 8, threads)[0]) > threads // 2


def test_input_gradient_in_several_batches(monkeypatch):
    monkeypatch.setattr(convolution, "COLUMN_FLOATS", 1000)
    text = source("x", 5, 3, 9, 9) + conv("x", "a", 3, "kernel_size: 1") + in_place("ReLU", "a")
    compare(text + conv("a", "y", 4, "kernel_size: 3 stride: 2") + pool("a", "z"))


@pytest.mark.parametrize("seed", range(200, 212))
def test_offsets_that_tasks_work_out_and_kernels_in_pieces(seed, monkeypatch):
    monkeypatch.setattr(offset_tables, "MOST_STORED", 0)
    monkeypatch.setattr(convolution, "MOST_COLUMN_FLOATS", [1, 4000, 20000][seed % 3])
    first, rest = random_convolution(seed).split("\n", 1)
    gated = layer("ReLU", "in", "x") + layer("TanH", "x", "z")
    compare(first.replace('"x"', '"in"') + gated + rest + dense("y", "scores", 7), threads=1 + seed % 3)


@pytest.mark.parametrize(("r", "m"), [(r, m) for r, choices in winograd.TILES.items() for m in choices])
def test_winograd(r, m, monkeypatch):
    monkeypatch.setattr(winograd, "best_tile", lambda *_, **__: m)
    shapes = [
        ((1, 1, r, r), 1, 0, 1),
        ((2, 19, 9, 14), 70, 1, 1),
        ((3, 34, 4, 6), 38, r + 1, 2),
        ((9, 8, 37, 33), 24, 2, 1),
    ]
    for threads, (shape, outputs, pad, groups) in enumerate([*shapes, ((1, 290, 6, 5), 275, 2, 1)], 1):
        compare(source("x", *shape) + conv("x", "y", outputs, f"kernel_size: {r} pad: {pad} group: {groups}"), threads)
    residual = conv("x", "a", 18, f"kernel_size: {r} pad: {r // 2}") + in_place("ReLU", "a")
    residual += (
        conv("a", "b", 18, f"kernel_size: {r} pad: {r // 2}") + layer("Eltwise", "a b", "y") + in_place("ReLU", "y")
    )
    text = "force_backward: true\n" + source("x", 2, 5, 7, 6) + residual
    assert_close(run(build(text, backend=Poisoned(), keep=())), run(build(text, backend=exact())))


@pytest.mark.parametrize("kind", ["Sigmoid", "TanH", "Softmax"])
def test_functions_over_their_whole_range(kind):
    values = np.geomspace(1e-20, 1e20, 4001)
    x = np.float32([*values, *-values, *np.linspace(-100, 100, 4000)]).reshape(-1, 2)
    text = source("x", *x.shape) + layer(kind, "x", "y")
    got, want = (build(text, backend=backend).forward(x=x)["y"] for backend in (Poisoned(), exact()))
    np.testing.assert_allclose(got, want, rtol=1e-6 if kind != "Softmax" else 1e-5, atol=2e-38)


@pytest.mark.parametrize(
    "name",
    [
        "relu",
        "sigmoid",
        "tanh",
        "lrn",
        "wide lrn",
        "max pool",
        "global max pool",
        "wide max pool",
        "inner product",
        "softmax 1",
    ],
)
def test_nan_is_passed_on(name):
    net = build(source("x", 1, 3, 4, 4) + LAYERS[name])
    net.blobs["x"].data[0, 1, 2, 2] = np.nan
    assert np.isnan(net.forward()["y"]).any()


@pytest.mark.parametrize("kind", ["Convolution", "Deconvolution"])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((3, 6), "group: 2"),
        ((2, 6, 11), "kernel_size: 4 stride: 2 pad: 1 dilation: 2"),
        ((2, 6, 5, 4, 7), "kernel_size: [2, 3, 1] stride: [2, 1, 2] pad: [1, 0, 0] dilation: [2, 1, 1] group: 2"),
        ((2, 48, 4, 12, 12), "kernel_size: 3 pad: 1"),
        ((2, 36, 3, 5, 5), "kernel_size: 3 pad: 1 group: 36"),
        ((2, 6, 5, 7), "kernel_size: [3, 5] dilation: [40, 9] pad: [40, 18] stride: [1, 2]"),
        ((2, 36, 1, 4), "kernel_size: 3 dilation: 5 pad: 5 group: 36"),
        ((2, 36, 5, 6), "kernel_size: 4 stride: 2 pad: 1 group: 36"),
    ],
)
def test_other_numbers_of_axes_and_deconvolution(kind, shape, options):
    compare(
        source("x", *shape) + conv("x", "y", 36, options).replace("Convolution", kind),
        untuned=["Reorder"] * (len(shape) == 2),
    )


@pytest.mark.parametrize("seed", range(24))
def test_random_sliding_windows(seed):
    random = np.random.default_rng(seed)
    size, stride, channels = [(3, 1), (3, 2), (5, 1)][seed % 3] + (int(random.choice([2, 16, 37])),)
    options = (
        f"kernel_h: {random.integers(1, 5)} kernel_w: {size} stride: {stride} pad_h: 0 pad_w: {random.integers(size)}"
    )
    text = source("x", 2, channels, 5, int(random.integers(11, 40)))
    compare(text + conv("x", "y", channels, f"{options} group: {channels}") + pool("x", "z", options), 1 + seed % 4)


@pytest.mark.parametrize("seed", range(12))
def test_wide_windows_over_long_rows(seed):
    random = np.random.default_rng(seed)
    size, stride = int(random.integers(8, 60)), int(random.choice([1, 1, 2, 5]))
    options = f"kernel_h: 2 kernel_w: {size} stride_h: 1 stride_w: {stride} pad_h: 1 pad_w: {random.integers(size)}"
    text = source("x", 1, 9, 3, int(random.integers(100, 400))) + pool("x", "a", f"pool: AVE {options}")
    text += pool("x", "b", options) + conv("x", "c", 9, f"{options} group: 9") + conv("x", "d", 4, options)
    compare(text, 1 + seed % 3)


@pytest.mark.parametrize(("groups", "inputs", "outputs"), [(32, 4, 4), (6, 1, 2), (10, 7, 3), (9, 2, 1), (4, 20, 8)])
@pytest.mark.parametrize("options", ["kernel_size: 3 pad: 1", "kernel_size: [1, 2] stride: 2"])
def test_narrow_groups(groups, inputs, outputs, options):
    compare(source("x", 2, groups * inputs, 13, 12) + conv("x", "y", groups * outputs, f"{options} group: {groups}"))


@pytest.mark.parametrize("method", ["MAX", "AVE"])
def test_global_pooling_of_whole_vectors(method):
    compare(source("x", 3, 136, 5, 3) + pool("x", "y", f"pool: {method} global_pooling: true"))


@pytest.mark.parametrize("backend", [Poisoned, exact])
@pytest.mark.parametrize("seed", range(12))
def test_max_pooling_finds_the_first_of_equal_maxima(seed, backend):
    random = np.random.default_rng(seed)
    size = [2, 3, 16, 17, 24, 30][seed % 6]
    stride, pad = int(random.integers(1, size + 1)), int(random.integers(1, size))
    x = np.float32(random.choice([-np.inf, 0, 1, 2], (2, 5, 30, 30), p=[0.9, 0.09, 0.007, 0.003]))
    options = f"pooling_param {{ kernel_size: {size} stride: {stride} pad: {pad} }}"
    got = build(source("x", *x.shape) + layer("Pooling", "x", "y at", options), backend=backend()).forward(x=x)
    places = np.arange(900).reshape(30, 30)
    for index in np.ndindex(got["y"].shape[2:]):
        window = ..., *(slice(max(i * stride - pad, 0), i * stride - pad + size) for i in index)
        values = x[window].reshape(2, 5, -1)
        assert (got["y"][..., *index] == values.max(2)).all()
        assert (got["at"][..., *index] == places[window].ravel()[values.argmax(2)]).all()


@pytest.mark.parametrize("threads", [1, 3])
def test_means_of_regions(threads):
    random = np.random.default_rng(threads)
    x, regions = random.standard_normal((2, 45, 9, 11)), random.uniform(-3, 14, (300, 5))
    regions[:, 0] = random.integers(2, size=300)
    text = "force_backward: true\n" + source("x", *x.shape) + source("regions", *regions.shape)
    text += layer(
        "PSROIPooling", "x regions", "y", "psroi_pooling_param { output_dim: 5 group_size: 3 spatial_scale: 1 }"
    )
    results = []
    for backend in Poisoned(threads), exact():
        net = build(text, backend=backend)
        y = net.forward(x=x, regions=regions)["y"].copy()
        results.append({"y": y, "dx": net.backward(y=np.cos(np.arange(y.size)).reshape(y.shape))["x"]})
    assert_close(*results)


@pytest.mark.parametrize("units", [1, 37, 5000])
def test_embed(units):
    compare(
        source("label", 9, 7)
        + layer("Embed", "label", "y", f"embed_param {{ input_dim: 5 num_output: {units} {RANDOM} }}"),
        3,
    )
