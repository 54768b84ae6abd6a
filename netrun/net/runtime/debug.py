"""Logs the mean magnitude of every blob as a pass goes, in the words of Caffe's `debug_info`."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from netrun.logs import log
from netrun.net.definition.wiring import Wired
from netrun.net.runtime.executor import Executor
from netrun.net.runtime.synced_array import Tensor


def _log_magnitude(direction: str, wired: Wired, blob: str, tensor: Tensor) -> None:
    values = tensor.read()
    magnitude = float(np.abs(values).sum(dtype=float)) / max(values.size, 1)
    log.info("    [%s] Layer %s, %s: %g", direction, wired.layer.name, blob, magnitude)


@contextmanager
def debugging(executor: Executor) -> Iterator[None]:
    layers, parameters = executor.wiring.layers, executor.parameters

    def forward(index: int) -> None:
        wired = layers[index]
        for top in wired.layer.definition.top:
            _log_magnitude("Forward", wired, f"top blob {top} data", executor.blobs[top].values)
        for slot, (parameter, _) in enumerate(parameters.of(wired)):
            _log_magnitude("Forward", wired, f"param blob {slot} data", parameter.values)

    def backward(index: int) -> None:
        wired, flow = layers[index], executor.flow
        if flow and flow.runs[index]:
            for name, down in zip(wired.bottoms, flow.down[index], strict=True):
                if down:
                    _log_magnitude("Backward", wired, f"bottom blob {name} diff", executor.blobs[name].gradient)
            for slot, (parameter, _) in enumerate(parameters.of(wired)):
                if parameter.lr_mult:
                    _log_magnitude("Backward", wired, f"param blob {slot} diff", parameter.gradient)
        if not index:
            sides = [[p.values.read() for p in parameters.owned], [p.gradient.read() for p in parameters.owned]]
            norms = [
                sum((np.abs(x, dtype=float) ** n).sum() for x in side) ** (1 / n) for n in (1, 2) for side in sides
            ]
            log.info("    [Backward] All net params (data, diff): L1 norm = (%g, %g); L2 norm = (%g, %g)", *norms)

    executor.forward_hooks.after.append(forward)
    executor.backward_hooks.after.append(backward)
    try:
        yield
    finally:
        executor.forward_hooks.after.remove(forward)
        executor.backward_hooks.after.remove(backward)
