"""Chooses which values are stored in a shorter floating-point type, such as bfloat16.

Where kernels work in one type, as a GPU's do, the operands of products are, and other ops work in that type once their
data comes that way. Statistics, labels, losses and the sums over a batch stay in float32.
Where kernels convert as they load and store, as a CPU's do, a value is short if all that touch it can take it so.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from netrun.plan import ops
from netrun.plan.graph import REAL, Node, Value, written_by

BFLOAT16 = "bfloat16"
PRODUCTS = ops.Convolution, ops.ConvolutionInputGradient, ops.ConvolutionWeightGradient, ops.MatrixProduct

_ALWAYS_FULL = (
    ops.Softmax,
    ops.SoftmaxGradient,
    ops.Labelled,
    ops.GatherGradient,
    ops.CenterStep,
    ops.RegionMaxGradient,
    ops.RegionMeanGradient,
    ops.PrepareImages,
    ops.LSTMStep,
    ops.LSTMStepGradient,
)
_REDUCTIONS = ops.Moments, ops.ChannelSums, ops.ProductSum  # their results are float32


class Precision(Protocol):
    """What this pass needs to know of a backend."""

    def short_type(self, node: Node) -> str | None:
        """The shorter type that the node can work in, if one was asked for."""

    def takes_short(self, node: Node) -> Collection[Value]:
        """The values that the node can convert from and to bfloat16 by itself, if that was asked for."""


def short_values(
    nodes: Sequence[Node], backend: Precision, within: Mapping[Value, Value], full: Collection[Value]
) -> set[Value]:
    """Those that need no conversion of their own. A value has the type of the one that it lies `within`."""
    short = written_by(nodes).union(within).difference(full)
    for node in nodes:
        short -= {*node.reads(), *node.writes()}.difference(backend.takes_short(node))
    alike = [{*node.inputs, node.output} for node in nodes if isinstance(node.op, ops.Concat | ops.Slice)]
    alike += map(set, within.items())
    while mixed := [values for values in alike if short & values and not short >= values]:
        short.difference_update(*mixed)
    return short


def slot_types(node: Node, backend: Precision, shortened: Collection[Value]) -> Sequence[str | None]:
    """The type for each of the node's inputs and outputs, or None for its own. `shortened` values have one so far."""
    values = *node.inputs, *node.outputs
    slots = _short_slots(node, shortened) if (short := backend.short_type(node)) else ()
    return [short if slot in slots else None for slot in range(len(values))]


def _short_slots(node: Node, shortened: Collection[Value]) -> Collection[int]:
    output = len(node.inputs)
    if isinstance(node.op, PRODUCTS):
        return range(output + 1)
    if isinstance(node.op, _ALWAYS_FULL) or not any(value in shortened for value in node.inputs):
        return ()
    if isinstance(node.op, ops.BroadcastScale):  # the scale and the bias are statistics, whatever their shapes
        return (0, output) if node.inputs[0] in shortened else ()
    values = enumerate((*node.inputs, *node.outputs))
    data = [slot for slot, value in values if value and value.dtype == REAL and len(value.shape) >= 2]
    if isinstance(node.op, _REDUCTIONS):
        return [slot for slot in data if slot < output]
    return data if {0, output} <= set(data) else ()
