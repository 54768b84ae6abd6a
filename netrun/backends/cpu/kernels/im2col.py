"""The Im2col layer, a plane at a time, through a table of where each result comes from."""

import math
from typing import NamedTuple

import numpy as np

from netrun.backends.cpu.binding import Binder, Launches, tuned
from netrun.backends.cpu.jit.compiler import Kernel, unpack
from netrun.backends.cpu.jit.simd import entry, get, put
from netrun.backends.cpu.thread_pool import Launch
from netrun.backends.tuning import all_plain
from netrun.plan import ops


class _Planes(NamedTuple):
    backward: int
    image: int
    unfolded: int
    sources: int  # -1 for padding
    pixels: int
    places: int
    planes: int
    each: int


@tuned(ops.Unfold, ops.UnfoldGradient, orders=all_plain, epilogue=False)
def unfold(op: ops.Unfold, binder: Binder) -> Launches:
    backward, pixels = isinstance(op, ops.UnfoldGradient), math.prod(op.windows.inputs)
    image, unfolded = (binder.node.inputs[0], binder.node.output)[:: -1 if backward else 1]
    sources = np.array(list(op.windows.gather(np, np.arange(pixels).reshape(op.windows.inputs), -1)))
    each, tasks = binder.share(image.size // pixels, sources.size)
    sizes = pixels, sources.size, image.size // pixels, each
    yield Launch(_unfold, _Planes(backward, binder.at(image), binder.at(unfolded), binder.keep(sources), *sizes), tasks)


@Kernel
def _unfold(arguments: int, task: int, _: int) -> None:
    p = unpack(_Planes, arguments)
    for plane in range(task * p.each, min((task + 1) * p.each, p.planes)):
        image, unfolded = p.image + plane * p.pixels, p.unfolded + plane * p.places
        for pixel in range(p.pixels if p.backward else 0):
            put(image + pixel, 0)
        for place in range(p.places):
            source = entry(p.sources + place)
            if not p.backward:
                put(unfolded + place, get(image + source) if source >= 0 else np.float32(0))
            elif source >= 0:
                put(image + source, get(image + source) + get(unfolded + place))
