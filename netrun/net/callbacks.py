"""The calls that a script asks for around each layer, Caffe's Split layers among them."""

import functools
from collections.abc import Callable

from netrun.net.runtime.executor import Executor

Hook = Callable[[int], None]


class Callbacks:
    """A script's callbacks. Each is given a layer's index in `net.layers`."""

    def __init__(self, executor: Executor) -> None:
        self._hooks = {False: executor.forward_hooks, True: executor.backward_hooks}
        self.added: dict[tuple[bool, bool], list[Hook]] = {}  # by (backward, after)
        starts = [index for index, listed in enumerate(executor.listed) if listed.layers]
        self._listed = list(map(range, starts, [*starts[1:], len(executor.listed)]))  # each layer, then its splits
        self.running: range | None = None  # the layers of a script's pass; a solver's has them all

    def add(self, callback: Hook, backward: bool, after: bool) -> None:
        if (backward, after) not in self.added:
            self.added |= {(backward, False): [], (backward, True): []}
            self._hooks[backward].before.append(functools.partial(self._around, backward, False))
            self._hooks[backward].after.append(functools.partial(self._around, backward, True))
        self.added[backward, after].append(callback)

    def _around(self, backward: bool, after: bool, layer: int) -> None:
        own, *splits = self._listed[layer]
        calls = [(after, own)]
        if backward != after:  # the splits come after the layer, and so before it on the way back
            steps = [(late, index) for index in splits[:: -1 if backward else 1] for late in (False, True)]
            calls = steps + calls if backward else calls + steps
        for late, index in calls:
            for callback in self.added[backward, late] if self.running is None or index in self.running else ():
                callback(index)
