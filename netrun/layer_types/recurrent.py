"""Recurrent layers, unrolled over time. Inside them every value is a matrix, with a row for each step and stream."""

import math
from collections.abc import Callable

from netrun.errors import require, shape_text
from netrun.layer_types.base import Builder, LayerType, reshaped
from netrun.plan import ops
from netrun.plan.graph import Value

ADD = ops.Sum((1.0, 1.0))

Step = Callable[[Value, Value, list[Value]], list[Value]]  # from the gates, cont and the state to the next, h first


def where_continued(net: Builder, state: Value, cont: Value) -> Value:
    return net.apply(ops.Scale(0), state, cont)


def times(net: Builder, x: Value, weights: Value) -> Value:
    """x W'"""
    return net.apply(ops.Linear(1), x, weights)


class Recurrent(LayerType, abstract=True):
    """The bottoms are x (steps x streams x ...), cont (steps x streams) and maybe a static input (streams x ...).

    A stream's state carries over from its last step, in the previous pass too, wherever cont is 1. With expose_hidden
    the first state is given by further bottoms, and the last is further tops.
    """

    bottoms, tops = (2, 5), (1, 3)
    options = ("recurrent_param",)
    states: int
    gates: int

    def emit(self, net: Builder, x: Value, cont: Value, *rest: Value) -> list[Value]:
        units, exposed = self.param.num_output, self.states * self.param.expose_hidden
        require(units, "num_output is missing or zero")
        require(len(rest) - exposed in (0, 1), f"the number of bottoms must be {2 + exposed} or {3 + exposed}")
        require(len(self.definition.top) == 1 + exposed, f"the number of tops must be {1 + exposed}")
        require(
            len(x.shape) >= 2 and cont.shape == x.shape[:2] and cont.size,
            f"x is {shape_text(x.shape)}, so cont must have its first two axes, not be {shape_text(cont.shape)}",
        )
        (steps, streams), width = cont.shape, self.gates * units
        inputs = reshaped(net, self.project(net, x, 2, width, bias=True), (steps * streams, width))
        static = None
        if len(rest) > exposed:
            require(rest[0].shape[:1] == (streams,), f"the static input must have {streams} streams on its first axis")
            static = self.project(net, rest[0], 1, width, bias=False)
        weights = net.parameter((width, units), self.param.weight_filler)
        step = self.stepper(net, streams, units)

        first = rest[len(rest) - exposed :]
        require(
            all(value.shape == (1, streams, units) for value in first), f"a first state must be 1 x {streams} x {units}"
        )
        state = [reshaped(net, value, (streams, units)) for value in first]
        h, state = self.unroll(net, step, inputs, cont, weights, streams, state, static)
        y = self.read_out(net, h)
        return [
            reshaped(net, y, (steps, streams, units)),
            *(reshaped(net, value, (1, streams, units)) for value in state),
        ]

    def unroll(
        self,
        net: Builder,
        step: Step,
        inputs: Value,
        cont: Value,
        weights: Value,
        streams: int,
        first: list[Value] | None,
        static: Value | None = None,
    ) -> tuple[Value, list[Value]]:
        """Every step's h, and the last state. Without a `first` state, the previous pass's last is carried over."""
        carried = [] if first else [net.state((streams, weights.shape[1])) for _ in range(self.states)]
        state = first or [net.apply(ops.StopGradient(), value) for value in carried]
        flags, outputs = net.apply(ops.StopGradient(), cont, shape=(cont.size,)), []
        for start in range(0, cont.size, streams):
            flag, given = (net.apply(ops.Slice(0, start, start + streams), value) for value in (flags, inputs))
            given = net.apply(ADD, given, static) if static else given
            gates = net.apply(ADD, given, times(net, where_continued(net, state[0], flag), weights))
            state = step(gates, flag, state)
            outputs.append(state[0])
        for value, store in zip(state, carried, strict=False):
            net.emit(ops.StopGradient(), [value], store)
        return net.apply(ops.Concat(0), *outputs), state

    def project(self, net: Builder, x: Value, axis: int, width: int, bias: bool) -> Value:
        weights = net.parameter((width, math.prod(x.shape[axis:])), self.param.weight_filler)
        return net.apply(
            ops.Linear(axis), x, weights, net.parameter((width,), self.param.bias_filler) if bias else None
        )

    def stepper(self, net: Builder, streams: int, units: int) -> Step:
        """Declare any further blobs, and return what emits one step."""
        raise NotImplementedError

    def read_out(self, net: Builder, h: Value) -> Value:
        return h


class RNN(Recurrent):
    """h = tanh(W x + b + U (cont * h)); y = tanh(V h + c). The blobs are W, b, the static input's W, U, V and c."""

    states = gates = 1

    def stepper(self, net: Builder, streams: int, units: int) -> Step:
        return lambda gates, cont, state: [net.apply(ops.TanH(), gates)]

    def read_out(self, net: Builder, h: Value) -> Value:
        return net.apply(ops.TanH(), self.project(net, h, 1, h.shape[1], bias=True))


class LSTM(Recurrent):
    """(i, f, o, g) = W x + b + U (cont * h), then as LSTMUnit. The blobs are W, b, the static input's W, and U."""

    states, gates = 2, 4

    def stepper(self, net: Builder, streams: int, units: int) -> Step:
        def step(gates: Value, cont: Value, state: list[Value]) -> list[Value]:
            result = [value.like() for value in state]
            net.emit(ops.LSTMStep(), [state[1], gates, cont], *result)
            return result

        return step


class LSTMUnit(LayerType):
    """c = cont * sigmoid(f) * c + sigmoid(i) * tanh(g); h = sigmoid(o) * tanh(c), from c, the gates and cont."""

    bottoms, tops = (3, 3), (2, 2)

    def emit(self, net: Builder, previous: Value, gates: Value, cont: Value) -> list[Value]:
        _, streams, units, *_ = *previous.shape, 0, 0, 0
        require(
            (previous.shape, gates.shape, cont.shape) == ((1, streams, units), (1, streams, 4 * units), (1, streams)),
            "the bottoms must be 1 x N x D, 1 x N x 4D and 1 x N",
        )
        h, c = Value((streams, units)), Value((streams, units))
        net.emit(ops.LSTMStep(), [reshaped(net, x, x.shape[1:]) for x in (previous, gates, cont)], h, c)
        return [reshaped(net, value, previous.shape) for value in (c, h)]
