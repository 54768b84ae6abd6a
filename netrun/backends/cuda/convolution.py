"""Convolutions and matrix products on cuDNN. A matrix product is a 1 x 1 convolution, which a CUDA graph can hold."""

import functools
import math
from dataclasses import replace
from typing import Any

from netrun.backends.cuda import cudnn_plans
from netrun.backends.cuda.binding import Binder, Calls, Output, lanes, tuned
from netrun.backends.cuda.cudnn_plans import BIAS, FORWARD, Plan, Problem, W, X, Y
from netrun.backends.cuda.device import Device
from netrun.backends.tuning import all_channels_last, all_plain
from netrun.errors import shape_text
from netrun.logs import log
from netrun.plan import ops
from netrun.plan.graph import Node

KINDS = ops.Convolution, ops.ConvolutionInputGradient, ops.ConvolutionWeightGradient, ops.MatrixProduct
CANDIDATES = 12  # how many plans the autotuner times


def roles(op: Any) -> tuple[int, int, int]:
    """Which tensors a node's first input, second input and output are."""
    if isinstance(op, ops.MatrixProduct):
        return (Y, X, W) if op.transposed_a else (X, W, Y) if op.transposed_b else (Y, W, X)
    return {ops.Convolution: (X, W, Y), ops.ConvolutionInputGradient: (Y, W, X)}.get(type(op), (X, Y, W))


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
    return Problem(roles(op)[2], by_role[X], by_role[W], by_role[Y], pad, stride, dilation, precision, deterministic)


@functools.lru_cache(maxsize=4096)
def first_plan(device: Device, problem: Problem) -> Plan | None:
    with device.active():
        found = cudnn_plans.plans(device.cudnn, problem, 1, handle=device.handle) if len(problem.pad) <= 3 else []
    if not found:
        log.warning(
            "cuDNN has no plan for filters of %s on %s; that will be slow", *map(shape_text, (problem.w, problem.x))
        )
    return found[0] if found else None


@functools.lru_cache(maxsize=4096)
def _fastest_plan(device: Device, problem: Problem, may_fuse: bool) -> Plan:
    problems = [problem, replace(problem, fused=True)][: 1 + may_fuse]
    candidates = {
        f"{plan.name} {each.fused}": plan
        for each in problems
        for plan in cudnn_plans.plans(device.cudnn, each, CANDIDATES, handle=device.handle)
    }
    if (remembered := device.notes.read(problems)) in candidates:
        return candidates[remembered]
    buffers = {uid: device.allocate(problem.itemsize * math.prod(shape)) for uid, shape in problems[-1].shapes.items()}
    workspace = device.allocate(max(plan.workspace for plan in candidates.values()))
    # Without fusion, the bias and the ReLU take another pass over the result.
    finishing = device.milliseconds(lambda: _touch(device, buffers[Y])) if may_fuse else 0

    def cost(name: str) -> float:
        plan = candidates[name]
        addresses = {uid: buffers[uid].data.ptr for uid in plan.problem.shapes}
        call = functools.partial(plan.execute, addresses, workspace.data.ptr, device.handle)
        return device.milliseconds(call) + (0 if plan.problem.fused else finishing)

    best = min(candidates, key=cost)
    device.notes.write(problems, best)
    return candidates[best]


def _touch(device: Device, buffer: Any) -> None:
    """Reads and writes the buffer's worth of bytes, at the speed of a copy."""
    half = buffer.size // 2
    for target, origin in (buffer[:half], buffer[half:]), (buffer[half:], buffer[:half]):
        target.data.copy_from_device_async(origin.data, half, device.stream)


@tuned(*KINDS, orders=lambda node: (all_plain if isinstance(node.op, ops.MatrixProduct) else all_channels_last)(node))
def convolution(op: Any, binder: Binder) -> Calls:
    backend, output, (first, second, bias, *_) = binder.backend, binder.output, [*binder.inputs, None]
    device, problem, size = backend.device, backend.problem(binder.node), binder.node.output.size
    may_fuse = problem.result == FORWARD and bias is not None and output == Output(output.y, relu=True)
    plan = _fastest_plan(device, problem, may_fuse) if "autotune" in backend.options else first_plan(device, problem)
    assert plan
    # cuDNN cannot add to what is there.
    result = binder.temporary(size, output.y.dtype) if output.addend == output.y else output.y
    pointers = dict(zip(roles(op), (first, second, result), strict=True))
    if plan.problem.fused:  # cuDNN's fused plans take the bias in the data's type
        pointers[BIAS] = binder.temporary(problem.y[1], result.dtype)
        yield binder.launch("movement.copy_rows", problem.y[1], bias, 0, 0, problem.y[1], Output(pointers[BIAS]))
    # cuDNN checks neither of these.
    assert all(each.dtype.itemsize == problem.itemsize and each.address % 16 == 0 for each in pointers.values())
    addresses = {uid: pointer.address for uid, pointer in pointers.items()}
    yield functools.partial(plan.execute, addresses, binder.temporary(plan.workspace, "uint8").address, device.handle)
    if not plan.problem.fused and (bias or output != Output(result)):
        channels = binder.node.inputs[2].size if bias else size
        width = lanes(result, channels)
        yield binder.launch("elementwise.add_bias", size // width, result, bias, channels // width, output, width=width)
