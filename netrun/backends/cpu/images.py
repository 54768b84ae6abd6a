"""Turns a batch of 8-bit or float records into a net's input."""

from typing import NamedTuple

import numpy as np

from netrun.backends.cpu.binding import Binder, Launches, tuned
from netrun.backends.cpu.compiler import Kernel, unpack
from netrun.backends.cpu.pool import Launch
from netrun.backends.cpu.simd import get, get_byte, get_word, put
from netrun.backends.tuning import (
    image_orders,
    mean_steps,
)
from netrun.plan import ops
from netrun.plan.graph import REAL


class _Arguments(NamedTuple):
    images: int
    floats: int
    views: int
    mean: int
    mean_channel: int
    mean_row: int
    mean_column: int
    y: int
    scale: float
    channels: int
    height: int
    width: int
    rows: int
    each: int


@tuned(ops.PrepareImages, orders=image_orders, epilogue=False)
def prepare_images(op: ops.PrepareImages, binder: Binder) -> Launches:
    images, views, mean = binder.inputs
    samples, channels, height, width = binder.node.output.shape
    each, tasks = binder.share(samples * height, 4 * channels * width)
    sizes = channels, height, width, samples * height, each
    floats = int(binder.node.inputs[0].dtype == REAL)
    yield Launch(
        _prepare,
        _Arguments(images, floats, views, mean, *mean_steps(binder.node), binder.output.address, op.scale, *sizes),
        tasks,
    )


@Kernel
def _prepare(arguments: int, task: int, _: int) -> None:
    p = unpack(_Arguments, arguments)
    scale = np.float32(p.scale)
    for line in range(task * p.each, min((task + 1) * p.each, p.rows)):
        sample, row = divmod(line, p.height)
        view = p.views + 3 * sample
        corner = p.mean + (get_word(view) + row) * p.mean_row + get_word(view + 1) * p.mean_column
        start, step = (p.width - 1, -p.channels) if get_word(view + 2) else (0, p.channels)
        for c in range(p.channels):
            source = p.images + ((sample * p.channels + c) * p.height + row) * p.width
            y, mean = p.y + (line * p.width + start) * p.channels + c, corner + c * p.mean_channel
            for column in range(p.width):
                value = get(source + column) if p.floats else np.float32(get_byte(source + column))
                put(y + column * step, (value - get(mean + column * p.mean_column) if p.mean else value) * scale)
