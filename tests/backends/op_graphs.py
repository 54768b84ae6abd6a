"""Random graphs of ops, in combinations that no built-in layer emits. Every blob in one net has the same shape."""

import math
import zlib

import numpy as np

from netrun.formats import schema
from netrun.layer_types import LayerType
from netrun.plan import ops
from netrun.plan.graph import Value
from netrun.plan.ops.linear import around
from netrun.plan.ops.rectifier import PReLU
from tests.helpers import layer, source

ADD, RELU = ops.Sum((1.0, 1.0)), ops.ReLU(0.0)
UNARY = [RELU, RELU, RELU, ops.ReLU(0.3), ops.ReLU(-0.5), ops.TanH(), ops.Sigmoid(), ops.Copy(), ops.Sum((-0.7,))]
UNARY += ops.Sum((1.0,)), ops.ELU(0.5), ops.Swish(1.5), ops.Clip(-0.8, 0.9)
BINARY = [ADD, ADD, ADD, ops.Sum((0.6, -1.0)), ops.Product(), ops.Maximum()]
PARAMETERS = 7


class RandomOps(LayerType, abstract=True):
    """Its name is its seed."""

    bottoms = tops = (1, 2)

    def emit(self, net, *bottoms):
        graph = Graph(net, bottoms, zlib.crc32(self.name.encode()))
        for _ in range(graph.random.integers(2, 8)):
            graph.values.append(graph.pick(STEPS)(graph, graph.recent()))
        return graph.values[:-3:-1]


class Graph:
    def __init__(self, net, bottoms, seed):
        self.net, self.apply, self.values, self.random = net, net.apply, list(bottoms), np.random.default_rng(seed)
        self.shape = _, c, _, width = bottoms[0].shape
        shapes = self.shape, (c,), (c,), (c, c, 3, 3), (c, c, 1, 1), (c, 1, 3, 3), (width, width)
        self.weights = []
        for shape in shapes:
            deviation = 1 if shape == self.shape else math.prod(shape[1:]) ** -0.5
            self.weights.append(net.parameter(shape, schema.FillerParameter(type="gaussian", std=deviation)))

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def recent(self):
        return self.values[-1] if self.random.random() < 0.6 else self.pick(self.values)

    def weight(self, shape):
        """A parameter of this shape, or something made from one, which later steps may take too."""
        first, second = (self.pick([value for value in self.weights if value.shape == shape]) for _ in range(2))
        if self.random.random() < 0.6:
            return first
        unary = self.random.random() < 0.7
        self.weights.append(self.apply(self.pick(UNARY), first) if unary else self.apply(ADD, first, second))
        return self.weights[-1]

    def channels(self):
        return self.pick([self.weight(self.shape[1:2]), None])

    def windows(self, side):
        return ops.Windows(self.shape[2:], self.shape[2:], (side, side), (1, 1), (side // 2, side // 2), (1, 1))


def unary(g, x):
    return g.apply(g.pick(UNARY), x)


def binary(g, x):
    other = g.pick([*g.values, g.weight(g.shape)])
    return g.apply(g.pick(BINARY), *g.pick([(x, other), (other, x)]))


def convolution(g, x):
    c = g.shape[1]
    side, groups = g.pick([(3, 1), (1, 1), (3, c)])
    weights = g.weight((c, c // groups, side, side))
    if g.random.random() < 0.2:
        return g.apply(ops.ConvolutionInputGradient(g.windows(side), groups), x, weights)
    return g.apply(ops.Convolution(g.windows(side), groups), x, weights, g.channels())


def product(g, x):
    rows, width = x.size // g.shape[3], g.shape[3]
    op, weights = ops.MatrixProduct(rows, width, width, transposed_b=g.pick([False, True])), g.weight((width, width))
    if g.random.random() < 0.5:
        return g.apply(op, x, weights, None)
    y = g.apply(ops.Copy(), x, shape=(rows, width))
    for _ in range(g.random.integers(1, 5)):  # as in a recurrent layer
        y = unary(g, g.apply(op, y, weights, None))
    return g.apply(ops.Copy(), y, shape=g.shape)


def affine(g, x):
    return g.apply(
        ops.ChannelAffine(),
        x,
        None,
        None,
        *g.pick([(g.weight(g.shape[1:2]), g.channels()), (None, g.weight(g.shape[1:2]))]),
    )


def normalization(g, x):
    g.net.emit(ops.Moments(), [x], mean := Value(g.shape[1:2]), variance := mean.like())
    return g.apply(ops.ChannelAffine(0.5, True), x, mean, variance, g.channels(), g.channels())


def rectifier(g, x):
    return g.apply(PReLU(), x, g.weight(g.shape[1:2]))


def pooling(g, x):
    windows = g.windows(g.pick([3, 3, 17]))
    if g.random.random() < 0.5:
        return g.apply(ops.AveragePool(windows), x)
    g.net.emit(ops.MaxPool(windows), [x], y := x.like(), Value(x.shape, "uint8" if windows.taps <= 256 else "int32"))
    return y


def across_channels(g, x):
    return g.apply(g.pick([ops.LRN(3, 0.5, 0.75, 1.0), ops.Softmax(1), ops.Softmax(3)]), x)


def sum_and_broadcast(g, x):
    start, stop = sorted(g.random.choice(5, 2, replace=False).tolist())
    sizes = around(g.shape, start, stop)
    sums = g.apply(ops.ProductSum(sizes), x, g.pick([None, g.recent()]), shape=g.shape[start:stop])
    means = unary(g, g.apply(ops.Sum((sizes[1] / x.size,)), sums))
    return g.apply(ops.BroadcastScale(sizes), g.recent(), *g.pick([(means, None), (None, means), (means, means)]))


def join_and_cut(g, x):
    axis, parts = g.pick([0, 1, 1, 2, 3]), (x, g.pick([*g.values, g.weight(g.shape)]))
    size = g.shape[axis]
    whole = g.apply(ops.Concat(axis), *parts, shape=(*g.shape[:axis], 2 * size, *g.shape[axis + 1 :]))
    whole = g.pick([whole, unary(g, whole)])
    starts = g.random.integers(size + 1, size=2).tolist()
    g.values.append(g.apply(ops.Slice(axis, starts[0], starts[0] + size), whole, shape=g.shape))
    return g.apply(ops.Slice(axis, starts[1], starts[1] + size), whole, shape=g.shape)


def transposition(g, x):
    op = ops.Transpose(g.pick([(0, 2, 3, 1), (0, 3, 1, 2), tuple(g.random.permutation(4).tolist())]))
    y = g.apply(op, x, shape=tuple(g.shape[axis] for axis in op.order))
    return g.apply(g.pick([ops.Transpose(op.inverse), ops.Copy()]), g.pick([y, unary(g, y)]), shape=g.shape)


def tiling(g, x):
    sizes = g.shape[0], g.shape[1], math.prod(g.shape[2:])
    return g.apply(ops.Tile(sizes), g.apply(ops.Slice(1, 0, 1), x, shape=(sizes[0], 1, *g.shape[2:])), shape=g.shape)


STEPS = [unary] * 5 + [binary] * 5 + [convolution] * 3 + [product, affine, affine, normalization, rectifier, pooling]
STEPS += across_channels, sum_and_broadcast, join_and_cut, transposition, tiling


def random_graph(seed):
    """A net of RandomOps layers, some of which share weights, and the names of its blobs. The last is the loss."""
    random = np.random.default_rng(seed)
    shape = [int(random.choice(sizes)) for sizes in ([1, 2, 3], [1, 3, 8, 19], [1, 4, 5], [2, 3, 9])]
    text, blobs = source("x", *shape), ["x"]
    for index in range(random.integers(1, 5)):
        bottoms = [blobs[-1], *random.choice(blobs, random.integers(2))]
        tops = [f"b{index}_{top}" for top in range(random.integers(1, 3))]
        shared = "".join(f'param {{ name: "w{i}" }} ' for i in range(random.choice([0, 3, PARAMETERS])))
        text += layer("RandomOps", " ".join(bottoms), " ".join(tops), shared, name=f"{seed}_{index}")
        blobs += tops[::-1]
    text += source("target", *shape) + layer("EuclideanLoss", f"{blobs[-1]} target", "loss")
    return "force_backward: true\n" * int(random.random() < 0.7) + text, blobs
