"""The tuned kernels use raw addresses. Here every buffer borders on a page that cannot be read or written."""

import contextlib
import ctypes
import mmap

import numpy as np
import pytest

import netrun
from netrun import NetrunError, system
from netrun.backends.cpu import CpuBackend, offset_tables
from netrun.backends.reference import in_turn
from tests.backends import cases
from tests.backends.cases import after_pooling, random_convolution, random_depthwise
from tests.helpers import RANDOM, assert_close, build, conv, dense, exact, layer, pool, project, run, source

LAYERS = cases.LAYERS | cases.LARGE_WINDOWS
PAGE = mmap.PAGESIZE


def forbid(address):
    page = ctypes.c_void_p(address), ctypes.c_size_t(PAGE)
    if system.WINDOWS:
        assert ctypes.windll.kernel32.VirtualProtect(*page, 1, ctypes.byref(ctypes.c_ulong()))
    else:
        assert not ctypes.CDLL(None).mprotect(*page, 0)


def fenced(size, at_end):
    inner = -(-size // PAGE) * PAGE
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * PAGE), np.uint8)
    for offset in 0, PAGE + inner:
        forbid(memory.ctypes.data + offset)
    return memory[PAGE + (inner - size) * at_end :][:size]


class Fenced(CpuBackend):
    """Runs each node on copies of its arrays, with no more working memory than it asks for."""

    def __init__(self, seed, precision="float32"):
        self.at_end = seed % 2
        super().__init__(1 + seed % 3, precision)

    def _floats(self, count):
        memory = fenced(4 * count, self.at_end).view(np.float32)
        memory[...] = np.nan
        return memory

    def takes_as_parts(self, node):
        return ()

    def bind_tuned(self, nodes, arrays):
        return in_turn([self._bind_one(node, arrays) for node in nodes])

    def _bind_one(self, node, arrays):
        own = {value: arrays[value] for value in (*node.reads(), *node.writes())}
        copies = {
            value: np.ndarray(a.shape, a.dtype, fenced(a.nbytes, self.at_end), 0, a.strides) for value, a in own.items()
        }
        fresh = CpuBackend(self.threads, self.precision)
        fresh._floats = self._floats
        job = fresh.bind_tuned([node], copies)

        def call():
            for value, copy in copies.items():
                copy[...] = own[value]
            job()
            for value in copies if node.op.changes_inputs else node.writes():
                own[value][...] = copies[value]

        return call


def compare(text, seed):
    for phase, head in (netrun.TRAIN, "force_backward: true\n"), (netrun.TEST, ""):
        nets = (build(head + text, phase, backend=backend) for backend in (Fenced(seed), exact()))
        assert_close(*map(run, nets))


@pytest.mark.parametrize("name", LAYERS)
def test_layers_at_random_shapes(name):
    random = np.random.default_rng(list(name.encode()))
    for seed in range(2):
        shape = [int(random.integers(2, most)) for most in (4, 70, 12, 20)]
        compare(source("in", *shape) + after_pooling(LAYERS[name]), seed)


@pytest.mark.parametrize("seed", range(100, 124))
def test_random_convolutions(seed, monkeypatch):
    if seed % 3 == 0:
        monkeypatch.setattr(offset_tables, "MOST_STORED", 0)
    compare(random_convolution(seed), seed)


@pytest.mark.parametrize("seed", range(100, 112))
def test_depthwise_3x3(seed):
    compare(random_depthwise(seed), seed // 2)


@pytest.mark.parametrize("seed", range(16))
def test_random_nets(seed):
    random = np.random.default_rng(seed)
    channels, text = int(random.choice([3, 20, 33])), ""
    first = source("b0", int(random.integers(1, 4)), channels, *random.integers(14, 24, 2).tolist())
    for i in range(4):
        x, y, size = f"b{i}", f"b{i + 1}", random.choice([3, 3, 5])
        options = f"kernel_size: {size} pad: {size // 2} stride: {random.choice([1, 1, 2])}"
        kind = random.integers(4)
        if kind == 0:
            text += pool(x, y, f"pool: AVE {options}")
        elif kind == 1:
            text += conv(x, y, channels, f"{options} group: {channels}")
        else:
            channels = int(random.choice([7, 32, 70]))
            text += conv(x, y, channels, options).replace(
                "Convolution", "Deconvolution" if kind == i else "Convolution"
            )
    compare(first + text + dense("b4", "y", 5), seed)


@pytest.mark.parametrize("seed", range(2))
def test_training_from_a_database(seed):
    losses = []
    for backend in Fenced(seed), exact():
        solver = netrun.Solver(project("clip_gradients: 1"), backend=backend)
        solver.step(3)
        losses.append(float(solver.net.blobs["loss"].data))
    assert losses[0] == pytest.approx(losses[1], 1e-4)


WILD = [-1, 5, 6, 0.5, 1e9, -1e9, 3e38, np.inf, -np.inf, np.nan]
INDEXING = {
    "loss": layer("SoftmaxWithLoss", "x i", "y"),
    "accuracy": layer("Accuracy", "x i", "y"),
    "hinge": layer("HingeLoss", "x i", "y"),
    "multinomial": layer("MultinomialLogisticLoss", "x i", "y"),
    "embed": layer("Embed", "i", "y", f"embed_param {{ input_dim: 5 num_output: 7 {RANDOM} }}"),
    "reindex": layer("BatchReindex", "x i", "y"),
}


@pytest.mark.parametrize("name", INDEXING)
def test_a_wild_index_is_an_error(name):
    for seed in range(2):
        net = build(
            "force_backward: true\n" + source("x", 5, 5) + source("i", 5) + INDEXING[name], backend=Fenced(seed)
        )
        for index in WILD:
            net.blobs["i"].data[...] = [0, 1, index, 3, 4]
            with pytest.raises(NetrunError, match="layer 'y'"):
                net.forward()
            net.backward()


REGION_POOLING = {
    "ROIPooling": "roi_pooling_param { pooled_h: 3 pooled_w: 2 }",
    "PSROIPooling": "psroi_pooling_param { output_dim: 5 group_size: 2 spatial_scale: 1 }",
}


@pytest.mark.parametrize("kind", REGION_POOLING)
@pytest.mark.parametrize("seed", range(2))
def test_wild_regions_stay_inside_the_image(seed, kind):
    text = source("x", 2, 20, 6, 7) + source("rois", 40, 5) + layer(kind, "x rois", "y", REGION_POOLING[kind])
    net, random = build("force_backward: true\n" + text, backend=Fenced(seed)), np.random.default_rng(seed)
    net.blobs["x"].data[...] = 1
    for images in [0, 1], WILD:
        net.blobs["rois"].data[...] = random.choice(WILD, (40, 5))
        net.blobs["rois"].data[:, 0] = random.choice(images, 40)
        with contextlib.suppress(NetrunError):
            assert set(np.unique(net.forward()["y"])) <= {0, 1}
        net.backward()
