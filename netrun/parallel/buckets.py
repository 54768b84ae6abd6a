"""Sums a net's gradients over the ranks in buckets, each as soon as the backward pass has finished it."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from netrun.backends.reference import Arrays, Call, in_turn
from netrun.net import Net
from netrun.net.runtime.parameters import StoredParameter
from netrun.parallel.sums import HostSums
from netrun.plan.graph import Array, Node

BUCKET_BYTES = 1 << 23  # a bucket is closed once it has this many


class _Bucket(NamedTuple):
    parameters: list[StoredParameter]
    array: Array  # their stretch of the flat gradient
    layer: int  # the first that uses any of them


class Buckets:
    """The groups in which gradients are summed.

    They depend on the parameters alone, and start in one order, so ranks agree whatever their plans are.

    Unless `everything` is wanted, frozen parameters are left out where that costs no further bucket.
    """

    def __init__(self, net: Net, sums: HostSums, everything: bool) -> None:
        self._sums, self._backend, self._started = sums, net.parameters.backend, 0
        self.overlaps = sums.overlaps
        groups: list[list[StoredParameter]] = []
        for parameter in reversed(net.parameters.owned):
            if parameter.lr_mult or everything:
                if not groups or self._end(groups[-1][0]) - groups[-1][-1].offset >= BUCKET_BYTES:
                    groups.append([])
                groups[-1].append(parameter)
        layers, memory = (
            {id(wired): index for index, wired in enumerate(net.wiring.layers)},
            net.parameters.gradient_memory,
        )
        self._buckets = [
            _Bucket(
                group,
                memory[group[-1].offset : self._end(group[0])].view(self._backend.real),
                layers[id(group[-1].owner)],
            )
            for group in groups
        ]

    def bind(self, nodes: Sequence[Node], arrays: Arrays) -> Call:
        """Like the backend's `bind`, for a stretch of an iteration's last backward pass."""
        written = {value: stop for stop, node in enumerate(nodes, 1) for value in node.writes()}
        earliest, done = min((node.layer for node in nodes), default=0), 0
        calls: list[Call] = []
        for count, bucket in enumerate(self._buckets if nodes else (), 1):
            if bucket.layer < earliest:  # a later stretch may add to it
                break
            stop = max(written.get(parameter.gradient_value, 0) for parameter in bucket.parameters)
            if stop > done:
                calls.append(self._backend.bind(nodes[done:stop], arrays))
                done = stop
            calls.append(functools.partial(self._start_early, count))
        return in_turn([*calls, self._backend.bind(nodes[done:], arrays)])

    def finish(self) -> None:
        """After the backward pass: sum the rest. Later calls then see all the sums."""
        self._start(len(self._buckets))
        self._sums.finish()
        self._started = 0

    def _start_early(self, count: int) -> None:
        """A gradient that Python has a copy of is stored only when the pass ends, so its bucket must wait for that."""
        for bucket in self._buckets[self._started : count]:
            if any(parameter.gradient.mirror is not None for parameter in bucket.parameters):
                return
            self._start(self._started + 1)

    def _start(self, count: int) -> None:
        while self._started < count:
            self._sums.start(self._buckets[self._started].array)
            self._started += 1

    def _end(self, parameter: StoredParameter) -> int:
        return parameter.offset + self._backend.size_of(parameter.value)
