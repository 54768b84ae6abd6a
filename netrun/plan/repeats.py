"""Passes for a weight that one layer uses many times, as a recurrent one does."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from netrun.plan import ops
from netrun.plan.graph import Node, Value


def pack_once(nodes: Sequence[Node], packed: Callable[[Node], Sequence[Node]]) -> list[Node]:
    """Products with one right operand share a packed copy of it. `packed` gives its node and the new product."""
    keys = {node: (node.layer, node.op, node.inputs[1]) for node in nodes if type(node.op) is ops.MatrixProduct}
    uses = Counter(keys.values())
    copies: dict[object, Value] = {}
    result: list[Node] = []
    for node in nodes:
        if node in keys and uses[keys[node]] > 2:
            *packing, product = packed(node)
            (a, b, bias), key = product.inputs, keys[node]
            if key not in copies:
                copies[key] = b
                result += packing
            node = replace(product, inputs=(a, copies[key], bias))
        result.append(node)
    return result


def merge_products(backward: Sequence[Node]) -> list[Node]:
    """A layer's sum of products a' b becomes one product of all the a and all the b, stacked.

    Each shallow product would read and write the whole gradient, and push the weights out of the cache.
    """
    writers: dict[tuple[int, Value], list[Node]] = defaultdict(list)
    for node in backward:
        writers[node.layer, node.output].append(node)
    replaced: dict[Node, list[Node]] = {}
    for terms in writers.values():
        if len(terms) > 1 and all(term.op == terms[0].op and _stackable(term) for term in terms):
            replaced |= {term: [] for term in terms} | {terms[-1]: _merged(terms)}
    return [new for node in backward for new in replaced.get(node, [node])]


def _stackable(node: Node) -> bool:
    op = node.op
    return (
        isinstance(op, ops.MatrixProduct)
        and (op.transposed_a, op.transposed_b) == (True, False)
        and [value and value.shape for value in node.inputs] == [(op.depth, op.rows), (op.depth, op.columns), None]
    )


def _merged(terms: Sequence[Node]) -> list[Node]:
    first, op = terms[0], terms[0].op
    assert isinstance(op, ops.MatrixProduct)
    depth = len(terms) * op.depth
    a, b = (
        Node(ops.Concat(0), tuple(term.inputs[slot] for term in terms), (Value((depth, width)),), first.layer)
        for slot, width in enumerate((op.rows, op.columns))
    )
    return [a, b, replace(first, op=replace(op, depth=depth), inputs=(a.output, b.output, None))]
