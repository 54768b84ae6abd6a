"""Applies the gradients to a net's parameters."""

import functools
import itertools
import math
from collections.abc import Callable

from netrun.formats.schema import Message
from netrun.net.parameters import Parameters
from netrun.plan import ops
from netrun.plan.graph import Array, Epilogue, Node, Value


class Update:
    """Neighbours in the flat buffers that have the same multipliers are updated as one stretch."""

    def __init__(self, param: Message, parameters: Parameters, leave_update: bool) -> None:
        self._param, self._backend = param, parameters.backend
        history = self._backend.allocate(parameters.size)
        self.history = [parameters.view(history, parameter) for parameter in parameters.owned]
        self._arrays: dict[Value, Array] = {}
        self._step, self._squares = self._value(Value((2,))), self._value(Value((1,)))
        self._updates: list[Node] = []
        self._sums: list[Node] = []
        for (lr_mult, decay_mult), group in itertools.groupby(parameters.owned, lambda p: (p.lr_mult, p.decay_mult)):
            if not lr_mult:
                continue
            members = list(group)
            start, size = members[0].offset, (members[-1].offset - members[0].offset) // self._backend.real.itemsize
            weights, gradient, past = (
                self._value(Value((size + members[-1].value.size,)), memory, start)
                for memory in (parameters.value_memory, parameters.gradient_memory, history)
            )
            l1 = param.regularization_type == "L1"
            op = ops.MomentumUpdate(lr_mult, param.weight_decay * decay_mult, l1, param.momentum, leave_update)
            self._updates.append(Node(op, (self._step, weights, gradient, past), ()))
            total = Epilogue(addend=self._squares if self._sums else None)
            self._sums.append(Node(ops.SumOfSquares(), (gradient,), (self._squares,), epilogue=total))

    def apply(self, rate: float) -> None:
        factor, limit = 1 / self._param.iter_size, self._param.clip_gradients
        if limit >= 0:
            self._measure()
            norm = math.sqrt(self._backend.read(self._arrays[self._squares])[0])
            factor *= limit / norm if norm > limit else 1
        self._backend.write(self._arrays[self._step], (rate, factor))
        self._update()

    @functools.cached_property
    def _measure(self) -> Callable[[], None]:
        return self._backend.bind(self._sums, self._arrays)

    @functools.cached_property
    def _update(self) -> Callable[[], None]:
        return self._backend.bind(self._updates, self._arrays)

    def _value(self, value: Value, memory: Array | None = None, offset: int = 0) -> Value:
        memory = self._backend.allocate(self._backend.size_of(value)) if memory is None else memory
        self._arrays[value] = self._backend.view(memory, offset, value, (0,))
        return value
