"""The elementwise part of an LSTM's step."""

from typing import NamedTuple

from netrun.backends.cpu.binding import Binder, Launches, tuned
from netrun.backends.cpu.jit.compiler import Kernel, unpack
from netrun.backends.cpu.jit.machine import LANES
from netrun.backends.cpu.jit.simd import get, load, store
from netrun.backends.cpu.jit.vector_math import sigmoid, tanh
from netrun.backends.cpu.thread_pool import Launch
from netrun.plan import ops


class _Step(NamedTuple):
    previous: int
    gates: int
    cont: int
    dh: int
    dc: int
    first: int  # h, or the gates' gradient
    second: int  # c, or the previous c's gradient
    streams: int
    units: int
    each: int


@tuned(ops.LSTMStep, ops.LSTMStepGradient, epilogue=False)
def lstm_step(op: ops.LSTMStep | ops.LSTMStepGradient, binder: Binder) -> Launches:
    streams, units = binder.node.inputs[0].shape
    each, tasks = binder.share(streams, 16 * units)
    addresses = [*binder.inputs, 0, 0][:5] + [binder.at(value) for value in binder.node.outputs]
    yield Launch(_step, _Step._make([*addresses, streams, units, each]), tasks)


@Kernel
def _step(arguments: int, task: int, _: int) -> None:
    p = unpack(_Step, arguments)
    for stream in range(task * p.each, min((task + 1) * p.each, p.streams)):
        for unit in range(0, p.units, LANES):
            at, gate, count = stream * p.units + unit, 4 * stream * p.units + unit, p.units - unit
            i, f = sigmoid(load(p.gates + gate, count)), sigmoid(load(p.gates + gate + p.units, count))
            o, g = sigmoid(load(p.gates + gate + 2 * p.units, count)), tanh(load(p.gates + gate + 3 * p.units, count))
            previous, kept = load(p.previous + at, count), f * get(p.cont + stream)
            second = kept * previous + i * g
            squashed = tanh(second)
            if p.dh:
                dh = load(p.dh + at, count)
                dc = load(p.dc + at, count) + dh * o * (1 - squashed * squashed)
                store(p.first + gate, dc * g * i * (1 - i), count)
                store(p.first + gate + p.units, dc * previous * kept * (1 - f), count)
                store(p.first + gate + 2 * p.units, dh * squashed * o * (1 - o), count)
                store(p.first + gate + 3 * p.units, dc * i * (1 - g * g), count)
                second = dc * kept
            else:
                store(p.first + at, o * squashed, count)
            if p.second:
                store(p.second + at, second, count)
