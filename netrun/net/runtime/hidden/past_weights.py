"""The weights as a forward pass found them, whatever has been done to them since."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netrun.net.runtime.parameters import StoredParameter, StoredParameters
from netrun.net.runtime.synced_array import Tensor, latest_disturbance
from netrun.plan import ops
from netrun.plan.graph import Array, Node, Order, Value


class PastWeights:
    """Volatile weights are copied before each pass. The others are copied only when they are about to change."""

    def __init__(self, parameters: StoredParameters, used: Iterable[StoredParameter]) -> None:
        self._backend = backend = parameters.backend
        self._arrays: dict[Value, Array] = {}
        self._fixed: dict[Value, Tensor] = {}
        self._saved: dict[Tensor, NDArray[Any]] = {}
        self._calm: object = None  # the latest disturbance when none had to be saved
        nodes, flat = [], dict[Value, Array]()
        for p in used:
            if p.values.volatile:
                self._arrays[p.value] = copy = parameters.new_array(p.value, p.order)
                x, y = Value((p.value.size,)), Value((p.value.size,))
                flat[x], flat[y] = (_flat(array, p.order) for array in (p.values.array, copy))
                nodes.append(Node(ops.Copy(), (x,), (y,)))
            else:
                self._arrays[p.value], self._fixed[p.value] = p.values.array, p.values
                p.values.watch(self)
        self._copy = backend.bind(nodes, flat)

    def note(self) -> None:
        """Remember the weights that are in storage now, in place of the earlier ones."""
        self._copy()
        if (latest := latest_disturbance()) is not self._calm or self._saved:
            self._saved = {t: t.as_entered() for t in self._fixed.values() if t.mirror is not None or t.volatile}
            self._calm = None if self._saved else latest

    def before_change(self, tensor: Tensor) -> None:
        if tensor not in self._saved:
            self._saved[tensor] = np.array(tensor.read())

    def read(self) -> dict[Value, NDArray[Any]]:
        """The remembered weights, to look at now."""
        saved = {value: self._saved[tensor] for value, tensor in self._fixed.items() if tensor in self._saved}
        return {value: saved[value] if value in saved else self._backend.read(a) for value, a in self._arrays.items()}


def _flat(array: Array, order: Order) -> Array:
    return array.transpose(order).reshape(-1)
