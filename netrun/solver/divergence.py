"""Words the errors of a loss or weights that are no longer finite."""

import math

from netrun.errors import DivergenceError
from netrun.net import Net
from netrun.net.runtime.pass_result import Report


def finite_loss(net: Net, report: Report, iteration: int, newest: bool) -> float:
    """Returns a pass's loss. Only the `newest` pass's blobs are still there to be searched for a fault."""
    loss = report.wait()
    if math.isfinite(loss):
        return loss
    # The update has left the weights as they were.
    spans = [" to ".join(dict.fromkeys([names[0], names[-1]])) for names in report.records() if names]
    more = f". The batch was from {', and '.join(spans)}" * bool(spans)
    if place := newest and net.executor.first_not_finite():
        raise diverged(f"{place}: its output is not finite, which makes the loss {loss}", iteration, more)
    if not newest:
        more += ". Later passes had run by the time that this showed; with `display: 1` and `iter_size: 1`, "
        more += "the first layer at fault is named"
    raise diverged(f"{net.path}: the loss is {loss}", iteration, more)


def diverged(what: str, iteration: int, more: str = "") -> DivergenceError:
    return DivergenceError(f"{what} at iteration {iteration}; try a lower base_lr, or check the data's scale{more}")
