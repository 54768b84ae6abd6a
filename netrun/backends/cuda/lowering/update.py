"""The solver's update: one launch for all the parameters."""

import dataclasses

from netrun.backends.cuda.binding import Calls, CudaBinder, lanes, tuned
from netrun.backends.cuda.lowering.channels import Columns, column_sums
from netrun.backends.tuning import all_plain
from netrun.plan import ops


@tuned(ops.Update, orders=all_plain, epilogue=False)
def update(op: ops.Update, binder: CudaBinder) -> Calls:
    blocks, size = binder.node.inputs[3].shape[0], binder.node.inputs[4].size
    width = lanes(binder.inputs[4], size // blocks)
    settings = size // blocks // width, *dataclasses.astuple(op)[1:]  # all but the rule
    arrays = *binder.inputs, [*binder.outputs, None][0]
    yield binder.launch("update.update", size // width, *arrays, *settings, width=width, variant=int(op.rule))


@tuned(ops.SumOfSquares)
def sum_of_squares(op: ops.SumOfSquares, binder: CudaBinder) -> Calls:
    [x], size = binder.inputs, binder.node.inputs[0].size
    yield from column_sums(binder, Columns(1, size, 1), x, x, binder.output, of_products=True)
