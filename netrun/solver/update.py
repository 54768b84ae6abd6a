"""Applies the gradients to a net's parameters."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from netrun.formats.schema import Message
from netrun.net.runtime.parameters import StoredParameters
from netrun.net.runtime.short_weights import ShortWeights
from netrun.plan import ops
from netrun.plan.graph import Array, Node, Value
from netrun.plan.layout import plain
from netrun.plan.memory import ALIGNMENT, aligned


class Updater:
    def __init__(self, param: Message, rule: ops.Rule, parameters: StoredParameters, leave_update: bool) -> None:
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
        self._rate, multipliers = self._value(Value(())), self._value(Value(table.shape))
        backend.write(self._arrays[multipliers], table)

        squares = self._value(Value(())) if param.clip_gradients >= 0 else None
        self._nodes = [Node(ops.SumOfSquares(), (buffers[1],), (squares,))] if squares else []
        l1 = param.regularization_type == "L1"
        momentum = param.rms_decay if rule == ops.Rule.RMSProp else param.momentum
        op = ops.Update(
            rule, 1 / param.iter_size, param.clip_gradients, l1, momentum, param.momentum2, param.delta, leave_update
        )
        absent = [None] * (2 - rule.histories)
        node = Node(op, (self._rate, parameters.loss, squares, multipliers, *buffers, *absent), ())
        if dtype := backend.short_type(node):
            parameters.short = ShortWeights(parameters, dtype)
            node = replace(node, outputs=(buffers[0].like(),))
            self._arrays[node.output] = parameters.short.array
        self._nodes.append(node)

    def apply(self, rate: float, iteration: int) -> None:
        if self._rule == ops.Rule.Adam:
            p, steps = self._param, iteration + 1
            rate *= math.sqrt(1 - p.momentum2**steps) / (1 - p.momentum**steps)
        self._backend.upload(self._arrays[self._rate], rate)
        for parameter, own in self._borrowed.items():
            self._backend.write(own, self._backend.read(parameter.values.array))
        self._call()
        for parameter, own in self._borrowed.items():
            self._backend.write(parameter.values.array, self._backend.read(own))
            parameter.values.writes += 1  # for its owner, to whom this is no update

    @functools.cached_property
    def _call(self) -> Callable[[], None]:
        return self._backend.bind(self._nodes, self._arrays)

    def _value(self, value: Value, memory: Array | None = None) -> Value:
        memory = self._backend.allocate(self._backend.size_of(value)) if memory is None else memory
        self._arrays[value] = self._backend.view(memory, 0, value, plain(value.shape))
        return value
