"""How much arithmetic a node does."""

from netrun.plan import ops
from netrun.plan.compounds import Compound, expanded
from netrun.plan.graph import Node


def flops(node: Node) -> int:
    """Of a product or convolution, by the direct method: two for each multiplication. Other nodes count as none."""
    op = node.op
    if isinstance(op, Compound):
        return sum(map(flops, expanded([node])))
    if isinstance(op, ops.MatrixProduct):
        return 2 * op.rows * op.depth * op.columns
    if isinstance(op, ops.Convolution):
        x, y = node.inputs[0], node.output
    elif isinstance(op, ops.ConvolutionInputGradient):
        x, y = node.output, node.inputs[0]
    elif isinstance(op, ops.ConvolutionWeightGradient):
        x, y = node.inputs
    else:
        return 0
    return 2 * y.size * x.shape[1] // op.groups * op.windows.taps
