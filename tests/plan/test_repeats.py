import numpy as np

from netrun.backends import Backend
from netrun.plan import ops
from netrun.plan.graph import Epilogue, Node, Value
from netrun.plan.repeats import merge_products

PRODUCT = ops.MatrixProduct(3, 2, 4, transposed_a=True)


def chain(layers):
    total = Value((3, 4))
    return [
        Node(PRODUCT, (Value((2, 3)), Value((2, 4)), None), (total,), layer, Epilogue(total if index else None))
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
