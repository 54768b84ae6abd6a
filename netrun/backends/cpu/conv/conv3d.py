"""Three-dimensional convolution, as a sum of two-dimensional ones: one for each slice of the kernel."""

import math
from collections.abc import Callable
from dataclasses import replace

from netrun.backends.cpu.binding import Binder, Launches
from netrun.backends.cpu.conv.geometry import Geometry
from netrun.backends.cpu.jit.simd import Output
from netrun.backends.cpu.kernels.broadcasts import launch_broadcast
from netrun.backends.cpu.matmul.gemm import launch_total
from netrun.plan import ops

X, W, Y = range(3)
Planar = Callable[..., Launches]  # of the binder, the geometry, two inputs, the output and maybe a bias


def in_slices(binder: Binder, g: Geometry, planar: Planar, roles: tuple[int, int, int], bias: int) -> Launches:
    """`roles` tells which of x, the weights and y are the node's two inputs and its output."""
    w, size = g.windows, binder.node.output.size
    flat = ops.Windows(*(sizes[1:] for sizes in (w.inputs, w.outputs, w.kernel, w.stride, w.pad, w.dilation)))
    steps = (
        math.prod(flat.inputs) * g.inputs,
        flat.taps * g.group_inputs * g.outputs,
        math.prod(flat.outputs) * g.outputs,
    )
    total = binder.temporary(size)
    channels = g.outputs if bias else 1
    yield launch_broadcast(binder, (size // channels, channels, 1), bias, Output(total))
    bases = dict(zip(roles, [*binder.inputs[:2], total], strict=True))
    for tap in range(w.kernel[0]):
        reach = tap * w.dilation[0] - w.pad[0]
        outputs = [out for out in range(w.outputs[0]) if 0 <= out * w.stride[0] + reach < w.inputs[0]]
        # With a stride of 1 the slices that a tap sees follow one another, and are one batch.
        batches = [(outputs[0], len(outputs))] if outputs and w.stride[0] == 1 else [(out, 1) for out in outputs]
        for image in range(g.images):
            for out, count in batches:
                places = image * w.inputs[0] + out * w.stride[0] + reach, tap, image * w.outputs[0] + out
                first, second, result = (bases[role] + places[role] * steps[role] for role in roles)
                with binder.reusing():
                    yield from planar(
                        binder, replace(g, windows=flat, images=count), first, second, Output(result, result)
                    )
    yield launch_total(binder, total, 1, size, binder.output)
