"""What a forward pass tells the host: its loss, and any label that is no class."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from netrun.backends import Backend
from netrun.errors import DataError
from netrun.layer_types import LayerType
from netrun.net.definition.graph import NetGraph
from netrun.net.definition.wiring import Wired
from netrun.plan import ops
from netrun.plan.graph import Array, Shape, Value


class Check(NamedTuple):
    """The check that one op's labels are classes."""

    layer: int
    wired: Wired
    op: ops.Labelled
    classes: int
    labels: Shape
    fault: Array
    source: LayerType | None  # the layer that reads the labels, if they come straight from one


def label_checks(graph: NetGraph, arrays: Mapping[Value, Array]) -> list[Check]:
    layers = graph.wiring.layers
    sources = {value: layers[index].layer for index, values in graph.feeds.items() for value in values}
    return [
        Check(
            n.layer,
            layers[n.layer],
            n.op,
            n.inputs[0].shape[n.op.axis],
            n.inputs[-1].shape,
            arrays[n.outputs[1]],
            sources.get(n.inputs[-1]),
        )
        for n in graph.nodes
        if isinstance(n.op, ops.Labelled)
    ]


class GivenBatch(NamedTuple):
    """What a data layer gave one pass."""

    name_sample: Callable[[int], str]
    samples: int


class Report:
    """A pass's loss and checks. It can be kept while later passes run, so that the host need not wait for a device."""

    def __init__(
        self, backend: Backend, loss: Array, checks: Sequence[Check], batches: Sequence[GivenBatch] = ()
    ) -> None:
        self._batches = batches
        self._checks = [(check, check.source.name_sample if check.source else None) for check in checks]
        self._collect = backend.download([loss, *[check.fault for check in checks]])

    def records(self) -> list[list[str]]:
        """For each data layer that knows, where each sample of the pass came from, in the words of a message."""
        return [list(map(name_sample, range(samples))) for name_sample, samples in self._batches]

    def wait(self) -> float:
        """Call this once. Returns the loss, or raises the error of a bad label."""
        loss, *faults = self._collect()
        for (check, name_sample), fault in zip(self._checks, faults, strict=True):
            place, label = fault.tolist()
            if place:
                index = int(place) - 1
                origin = (
                    name_sample(index // math.prod(check.labels[1:]))
                    if name_sample
                    else f"item {index} of {check.wired.bottoms[: check.op.label_bottom + 1][-1]!r}"
                )
                raise DataError(f"{check.wired.place}: {origin} has {check.op.complaint(label, check.classes)}")
        return float(loss)
