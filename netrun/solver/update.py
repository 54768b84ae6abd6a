"""Applies the gradients to a net's parameters."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from netrun.formats.schema import Message
from netrun.formats.weights.blobs import Floats
from netrun.net.runtime.parameters import StoredParameters
from netrun.net.runtime.short_weights import ShortWeights
from netrun.plan import ops
from netrun.plan.graph import Array, Node, Value
from netrun.plan.layout import plain
from netrun.plan.memory import ALIGNMENT, aligned


class MovingAverage:
    """An exponential moving average of a net's learned weights, which the update keeps in `memory` if `wanted`."""

    def __init__(self, parameters: StoredParameters, wanted: bool) -> None:
        self._parameters, self.learned = parameters, [p for p in parameters.owned if p.learned]
        self.memory = parameters.backend.allocate(parameters.size) if wanted else None
        self.begun = False  # until then, the average is the weights themselves

    def begin(self, values: Sequence[Floats] = ()) -> None:
        """Starts the average at these values, or else at the present weights."""
        if self.memory is not None:
            for p, array in zip(self.learned, values or [p.values.read() for p in self.learned], strict=True):
                self._parameters.backend.write(self._parameters.view(self.memory, p), array)
            self.begun = True

    def read(self) -> list[Floats]:
        """Returns the average of each learned blob, or nothing if it has not begun."""
        read, view = self._parameters.backend.read, self._parameters.view
        return [read(view(self.memory, p)) if p.lr_mult else p.values.read() for p in self.learned if self.begun]

    def set_weights(self, values: Sequence[Floats]) -> None:
        """Writes the net's learned blobs, or none of them."""
        for parameter, array in zip(self.learned, values, strict=False):
            parameter.values.write(array.reshape(parameter.value.shape))

    @contextmanager
    def applied(self) -> Iterator[list[Floats]]:
        """Meanwhile, the net has the average for its weights. Gives the weights that it has taken the place of."""
        weights = [np.array(p.values.read()) for p in self.learned if self.begun]
        try:
            self.set_weights(self.read())
            yield weights
        finally:
            self.set_weights(weights)


class Updater:
    """The op that updates all of a net's parameters, with its histories. `average` is a MovingAverage's memory."""

    def __init__(
        self, param: Message, rule: ops.Rule, parameters: StoredParameters, leave_update: bool, average: Array | None
    ) -> None:
        self._backend = backend = parameters.backend
        self._param, self._rule, self._borrowed = param, rule, parameters.borrowed
        histories = [backend.allocate(parameters.size) for _ in range(rule.histories)]
        self.history = [parameters.view(memory, parameter) for memory in histories for parameter in parameters.owned]
        self._arrays = {parameters.loss: parameters.loss_array}
        buffers = [
            self._value(Value((parameters.size // backend.real.itemsize,)), memory)
            for memory in (parameters.value_memory, parameters.gradient_memory, *histories)
        ]
        table = np.array([(p.lr_mult, param.weight_decay * p.decay_mult) for p in parameters.owned]).reshape(-1, 2)
        table = table.repeat([aligned(backend.size_of(p.value)) // ALIGNMENT for p in parameters.owned], 0)
        self._rates, multipliers = self._value(Value((3,))), self._value(Value(table.shape))
        backend.write(self._arrays[multipliers], table)

        squares = self._value(Value(())) if param.clip_gradients >= 0 else None
        self._nodes = [Node(ops.SumOfSquares(), (buffers[1],), (squares,))] if squares else []
        l1 = param.regularization_type == "L1"
        momentum = param.rms_decay if rule == ops.Rule.RMSProp else param.momentum
        decays = momentum, param.momentum2, param.delta
        op = ops.Update(rule, 1 / param.iter_size, param.clip_gradients, l1, *decays, leave_update, 1 - param.ema_decay)
        absent = [None] * (2 - rule.histories)
        averaged = None if average is None else self._value(buffers[0].like(), average)
        node = Node(op, (self._rates, parameters.loss, squares, multipliers, *buffers, *absent, averaged), ())
        if dtype := backend.short_type(node):
            parameters.short = ShortWeights(parameters, dtype)
            node = replace(node, outputs=(buffers[0].like(),))
            self._arrays[node.output] = parameters.short.array
        self._nodes.append(node)

    def apply(self, rate: float, iteration: int) -> None:
        p, rates = self._param, [rate, rate, 1.0]
        if self._rule in (ops.Rule.Adam, ops.Rule.AdamW):
            root = math.sqrt(1 - p.momentum2 ** (iteration + 1))
            rates[0] *= root / (1 - p.momentum ** (iteration + 1))
            if self._rule == ops.Rule.AdamW:  # PyTorch adds delta to the corrected moment's root, and Caffe before
                rates[2] = root
        self._backend.upload(self._arrays[self._rates], rates)
        for parameter, own in self._borrowed.items():
            self._backend.write(own, self._backend.read(parameter.values.array))
        self._call()
        for parameter, own in self._borrowed.items():
            self._backend.write(parameter.values.array, self._backend.read(own))
            parameter.values.count_write()  # for its owner, to whom this is no update

    @functools.cached_property
    def _call(self) -> Callable[[], None]:
        return self._backend.bind(self._nodes, self._arrays)

    def _value(self, value: Value, memory: Array | None = None) -> Value:
        memory = self._backend.allocate(self._backend.size_of(value)) if memory is None else memory
        self._arrays[value] = self._backend.view(memory, 0, value, plain(value.shape))
        return value
