import numpy as np
import pytest

import netrun
from netrun.backends import Backend
from netrun.plan import ops
from netrun.plan.epilogues import adding
from netrun.plan.graph import Node, Value
from netrun.plan.repeats import merge_products
from tests.helpers import RANDOM, Poisoned, assert_close, build, exact, layer, run, source

PRODUCT = ops.MatrixProduct(3, 2, 4, transposed_a=True)


def chain(layers):
    total = Value((3, 4))
    return [
        Node(PRODUCT, (Value((2, 3)), Value((2, 4)), None), (total,), layer, (adding(total),) if index else ())
        for index, layer in enumerate(layers)
    ]


def test_each_layer_keeps_one_product_and_the_sum_stays():
    nodes, random = chain([2, 2, 2, 1, 0, 0]), np.random.default_rng(0)
    merged = merge_products(nodes)
    assert [(n.layer, n.op.depth) for n in merged if isinstance(n.op, ops.MatrixProduct)] == [(2, 6), (1, 2), (0, 4)]
    arrays = {v: random.standard_normal(v.shape) for n in nodes + merged for v in (*n.reads(), n.output)}
    Backend(np.float64).bind(merged, arrays)()
    np.testing.assert_allclose(arrays[nodes[0].output], sum(arrays[n.inputs[0]].T @ arrays[n.inputs[1]] for n in nodes))


def test_a_sum_with_another_kind_of_term_is_left_alone():
    first, last = chain([0, 0])
    nodes = [first, Node(ops.Copy(), (Value((3, 4)),), last.outputs, 0, last.epilogue), last]
    assert merge_products(nodes) == nodes


def recurrent(kind, streams, units):
    options = f"recurrent_param {{ num_output: {units} {RANDOM} }}"
    return source("x", 5, streams, 3) + source("label", 5, streams) + layer(kind, "x label", "y", options)


@pytest.mark.parametrize("seed", range(12))
def test_recurrent_weights_are_packed_once_a_pass(seed):
    random = np.random.default_rng(seed)
    kind, (streams, units) = ["RNN", "LSTM", "PeepholeLSTM"][seed % 3], random.integers(1, [23, 150]).tolist()
    text = "force_backward: true\n" + recurrent(kind, streams, 530 if seed == 1 else units)
    net, reference = build(text, backend=Poisoned(1 + seed % 4)), build(text, backend=exact())
    for turn in range(2):
        assert_close(run(net, turn), run(reference, turn))
        for each in net, reference:
            each.params["y"][2].data[...] *= -0.5
    plan = net.executor.programs()[0].plan
    packings = [type(node.op).__name__ for node in plan.forward + plan.backward].count("PackMatrix")
    assert packings == (6 if kind == "PeepholeLSTM" else 2)


def test_a_test_net_sees_new_recurrent_weights():
    net, reference = (build(recurrent("LSTM", 2, 9), netrun.TEST, backend=b, keep=()) for b in (Poisoned(), exact()))
    inputs = {"x": np.random.default_rng(0).standard_normal((5, 2, 3)), "label": np.ones((5, 2))}
    for _ in range(3):
        assert_close(net.forward(**inputs), reference.forward(**inputs))
        for each in net, reference:
            each.params["y"][2].data[...] *= -2
