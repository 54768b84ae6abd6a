"""Elementwise ops, and those that only move values."""

from typing import Any

import numpy as np

from netrun.backends.cuda.binding import Binder, Calls, Output, Pointer, lanes, tuned
from netrun.backends.formulas import KINDS, formula_of, has_formula
from netrun.backends.reference import Call
from netrun.backends.tuning import (
    all_plain,
    broadcast_orders,
    copy_orders,
    dropout_sizes,
    image_orders,
    mean_steps,
    stretches,
)
from netrun.plan import ops
from netrun.plan.graph import REAL
from netrun.plan.layout import same_storage, steps
from netrun.plan.ops.rectifier import PReLU


@tuned(*KINDS, applies=has_formula)
def elementwise(op: Any, binder: Binder) -> Calls:
    (formula, *constants), (x, z, *_) = formula_of(op), [*binder.inputs, None, None]
    output, size = binder.output, binder.node.output.size
    width = lanes(output.y, size)
    yield binder.launch("elementwise.map", size // width, x, z, *constants, output, width=width, variant=formula)


@tuned(ops.BroadcastScale, orders=broadcast_orders)
def broadcast_scale(op: ops.BroadcastScale, binder: Binder) -> Calls:
    yield binder.launch("elementwise.broadcast", binder.node.output.size, *binder.inputs, *op.sizes[1:], binder.output)


@tuned(PReLU)
def prelu(op: PReLU, binder: Binder) -> Calls:
    output, value = binder.output, binder.node.output
    width = lanes(output.y, value.shape[1])
    packs = value.shape[1] // width
    yield binder.launch("elementwise.prelu", value.size // width, *binder.inputs, packs, output, width=width)


@tuned(ops.Tile, ops.TileGradient, orders=all_plain)
def tile(op: ops.Tile, binder: Binder) -> Calls:
    (_, tiles, length), output = op.sizes, binder.output
    width = lanes(output.y, length)
    settings = tiles, length // width, isinstance(op, ops.TileGradient)
    yield binder.launch(
        "movement.tile", binder.node.output.size // width, *binder.inputs, *settings, output, width=width
    )


@tuned(ops.LSTMStep, ops.LSTMStepGradient, epilogue=False)
def lstm_step(op: ops.LSTMStep | ops.LSTMStepGradient, binder: Binder) -> Calls:
    cell, inputs = binder.node.inputs[0], [*binder.inputs, None, None][:5]
    yield binder.launch("recurrent.lstm_step", cell.size, *inputs, cell.shape[1], *binder.outputs)


@tuned(ops.Dropout, applies=lambda node: len(node.output.shape) >= 2)
def dropout(op: ops.Dropout, binder: Binder) -> Calls:
    (x, keys), value = binder.inputs, binder.node.output
    _, channels, pixels = dropout_sizes(binder.node, binder.arrays)
    width = lanes(x, channels)
    settings = op.threshold, 1 / (1 - op.ratio), channels // width, pixels
    yield binder.launch("elementwise.dropout", value.size // width, x, keys, *settings, binder.output, width=width)


def _copy_rows(
    binder: Binder, x: Pointer, x_step: int, y: Output, y_step: int, rows: int, length: int, start: int = 0
) -> Call:
    """`start` is the offset that x or y was moved by."""
    width = lanes(y.y, x_step, y_step, length, start)
    sizes = x_step // width, y_step // width, length // width
    return binder.launch("movement.copy_rows", rows * length // width, x, *sizes, y, width=width)


@tuned(ops.Concat, ops.Slice)
def concat_or_slice(op: ops.Concat | ops.Slice, binder: Binder) -> Calls:
    for x, (rows, step, start, length) in zip(binder.inputs, stretches(op, binder.node, binder.arrays), strict=True):
        if isinstance(op, ops.Concat):
            yield _copy_rows(binder, x, length, binder.output.moved(start), step, rows, length, start)
        else:
            yield _copy_rows(binder, x.moved(start), step, binder.output, length, rows, length, start)


@tuned(ops.Copy, ops.StopGradient, ops.Transpose, orders=copy_orders)
def copy(op: ops.Copy, binder: Binder) -> Calls:
    yield _copy_rows(binder, binder.inputs[0], 0, binder.output, 0, 1, binder.node.output.size)


@tuned(
    ops.Reorder, applies=lambda node: node.output.dtype == REAL, orders=lambda node: [node.op.source, node.op.target]
)
def reorder(op: ops.Reorder, binder: Binder) -> Calls:
    value = binder.node.output
    if same_storage(value.shape, op.source, op.target):
        yield _copy_rows(binder, binder.inputs[0], 0, binder.output, 0, 1, value.size)
        return
    source_steps = steps(value.shape, op.source)
    axes = np.array([(value.shape[axis], source_steps[axis]) for axis in reversed(op.target)], np.int32)
    yield binder.launch("movement.permute", value.size, binder.inputs[0], binder.keep(axes), len(axes), binder.output)


@tuned(ops.PrepareImages, applies=lambda node: node.inputs[0].dtype == "uint8", orders=image_orders, epilogue=False)
def prepare_images(op: ops.PrepareImages, binder: Binder) -> Calls:
    samples, channels, height, width = binder.node.output.shape
    settings = *mean_steps(binder.node), op.scale, channels, height, width
    yield binder.launch("movement.prepare_images", samples * height * width, *binder.inputs, *settings, binder.output.y)
