"""What a forward pass tells the host: its loss, and any label that is no class."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from netrun.errors import DataError
from netrun.layer_types import LayerType
from netrun.net.trace import Trace
from netrun.net.wiring import Wired
from netrun.plan import ops
from netrun.plan.graph import Node


class LabelCheck(NamedTuple):
    node: Node
    wired: Wired
    classes: int
    source: LayerType | None  # the layer that reads the labels, if they come straight from one


def label_checks(trace: Trace) -> list[LabelCheck]:
    layers = trace.wiring.layers
    sources = {value: layers[index].layer for index, values in trace.feeds.items() for value in values}
    return [
        LabelCheck(node, layers[node.layer], node.inputs[0].shape[node.op.axis], sources.get(node.inputs[-1]))
        for node in trace.nodes
        if isinstance(node.op, ops.Labelled)
    ]


class Report:
    """It can be kept while later passes run, so that the host need not wait for a device."""

    def __init__(self, checks: Sequence[LabelCheck], collect: Callable[[], list[NDArray[Any]]]) -> None:
        self._checks = [(check, check.source.name_sample if check.source else None) for check in checks]
        self._collect = collect

    def wait(self) -> float:
        """Call this once. Returns the loss, or raises the error of a bad label."""
        loss, *faults = self._collect()
        for (check, name_sample), fault in zip(self._checks, faults, strict=True):
            place, label = fault.tolist()
            if place:
                index = int(place) - 1
                origin = name_sample(index) if name_sample else f"item {index} of {check.wired.bottoms[1]!r}"
                classes = f"0 to {check.classes - 1}" + "; labels count from 0" * (label == check.classes)
                raise DataError(f"{check.wired.place}: {origin} has the label {label:g}, but the classes are {classes}")
        return float(loss)
