"""Convolutions and matrix products on cuDNN. A matrix product is a 1 x 1 convolution, which a CUDA graph can hold."""

import functools
from dataclasses import replace
from typing import Any

from netrun.backends.cuda.binding import Calls, CudaBinder, tuned
from netrun.backends.cuda.cudnn_plans import ADDEND, BIAS, GATE, Problem, W, X, Y
from netrun.backends.cuda.lowering.movement import stored
from netrun.backends.tuning import all_channels_last, all_plain
from netrun.plan import ops
from netrun.plan.graph import Node
from netrun.plan.ops.covariance import CorrectedConvolution, NormalizedConvolution
from netrun.plan.precision import PRODUCTS


def roles(op: Any) -> tuple[int, int, int]:
    """Which tensors a node's first input, second input and output are."""
    if isinstance(op, ops.MatrixProduct):
        return (Y, X, W) if op.transposed_a else (X, W, Y) if op.transposed_b else (Y, W, X)
    if isinstance(op, ops.Convolution):
        return X, W, Y
    return (Y, W, X) if isinstance(op, ops.ConvolutionInputGradient) else (X, Y, W)


def problem_of(node: Node, precision: str, deterministic: bool) -> Problem:
    op: Any = node.op
    shapes: list[tuple[int, ...]]
    if isinstance(op, ops.MatrixProduct):
        a = (op.depth, op.rows) if op.transposed_a else (op.rows, op.depth)
        b = (op.columns, op.depth) if op.transposed_b else (op.depth, op.columns)
        shapes, window = [a, b, (op.rows, op.columns)], [(), (), ()]
    else:
        shapes, window = (
            [value.shape for value in (*node.inputs[:2], node.output)],
            [op.windows.pad, op.windows.stride, op.windows.dilation],
        )
    missing = max(0, 4 - len(shapes[0]))  # cuDNN is at its best with two spatial axes or three
    by_role = {role: shape + (1,) * missing for role, shape in zip(roles(op), shapes, strict=True)}
    pad, stride, dilation = (sizes + (neutral,) * missing for sizes, neutral in zip(window, (0, 1, 1), strict=True))
    problem = Problem(roles(op)[2], by_role[X], by_role[W], by_role[Y], pad, stride, dilation, precision, deterministic)
    return replace(problem, addend=True, bias=True, inseparable=True) if type(op) is CorrectedConvolution else problem


@tuned(CorrectedConvolution, epilogue=False)
@tuned(
    *PRODUCTS,
    NormalizedConvolution,
    applies=lambda node: not (isinstance(node.op, ops.ConvolutionInputGradient) and any(node.inputs[2:])),
    orders=lambda node: (all_plain if type(node.op) is ops.MatrixProduct else all_channels_last)(node),
)
def convolution(op: Any, binder: CudaBinder) -> Calls:
    planner, output, (first, second, bias, *_) = binder.planner, binder.output, [*binder.inputs, None]
    whole = problem_of(binder.node, planner.precision, planner.deterministic)
    bare = whole.bare
    if isinstance(op, CorrectedConvolution):
        output = output._replace(addend=binder.inputs[3])
    accumulates = output.addend == output.y  # cuDNN cannot add to what is there
    if bare.result != W and not accumulates:
        y, addend, relu, gate, _ = output
        whole = replace(whole, addend=bool(addend), bias=bool(bias), relu=relu, gate=bool(gate), gap=y.gap)
    plan = planner.plan(whole)
    finished = plan.problem != bare or (output.bare and not bias and not output.y.gap)
    result = output.y
    if not finished and (accumulates or output.y.gap):
        result = binder.temporary(bare.size, output.y.dtype)
    pointers = dict(zip(roles(op), (first, second, result), strict=True))
    pointers |= {ADDEND: output.addend, BIAS: bias, GATE: output.gate}
    pointers = {uid: pointers[uid] for uid in plan.problem.shapes}
    # cuDNN checks neither of these.
    assert all(each.dtype.itemsize == bare.itemsize and each.address % 16 == 0 for each in pointers.values())
    addresses = {uid: pointer.address for uid, pointer in pointers.items()}
    workspace = binder.temporary(plan.workspace, "uint8").address
    yield functools.partial(plan.execute, addresses, workspace, binder.device.handle)
    if not finished:
        length = bare.shapes[bare.result][1] if bias or output.y.gap else bare.size
        yield from stored(binder, result, output._replace(length=length), bias)
