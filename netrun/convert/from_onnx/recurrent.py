"""Imports ONNX's LSTM, GRU and RNN."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netrun.convert.from_onnx.node import OnnxNode, imports
from netrun.convert.from_onnx.symbols import SymbolicBlob, concatenate, resized
from netrun.errors import require

_ACTIVATIONS = {"LSTM": [b"sigmoid", b"tanh", b"tanh"], "GRU": [b"sigmoid", b"tanh"], "RNN": [b"tanh"]}


@imports(*_ACTIVATIONS)
def _recurrent(n: OnnxNode) -> Sequence[SymbolicBlob]:
    """Returns all the states, and the last ones."""
    steps, weights = n.x.shape[0], n.constant(1)
    usual = _ACTIVATIONS[n.kind] * len(weights)
    plain = [name.lower() for name in n.get("activations", usual)] == usual
    require(plain and not any(map(n.get, ("clip", "input_forget", "layout"))), f"Caffe has only the plain {n.kind}")
    require(not any(np.any(n.constant(slot, 0)) for slot in (5, 6, 7)), "Caffe starts from zeros, with no peepholes")
    require(np.all(n.constant(4, steps) == steps), "Caffe needs sequences of one length")
    biases, states, ends = n.constant(3, np.zeros((len(weights), 2 * weights.shape[1]))), [], []
    for index, arrays in enumerate(zip(weights, n.constant(2), biases.reshape(len(weights), 2, -1), strict=True)):
        order = range(steps)[:: -1 if index or n.get("direction") == "reverse" else 1]
        x = n.x.take(order, 0)
        y = _lstm_layer(x, *arrays) if n.kind == "LSTM" else _step_by_step(n, x, *arrays)
        states.append(y.take(order, 0).reshape((steps, 1, *y.shape[1:])))
        ends.append(y.take([-1], 0))
    return concatenate(states, 1), concatenate(ends, 0)


def _lstm_layer(x: SymbolicBlob, weights: NDArray[Any], hidden: NDArray[Any], biases: NDArray[Any]) -> SymbolicBlob:
    """Caffe's gates come in another order."""
    steps, units = x.shape[0], hidden.shape[1]
    gates = np.arange(4 * units).reshape(4, -1)[[0, 2, 1, 3]].ravel()
    ones = x.take([0], 2).reshape(x.shape[:2]).filled(1)
    continues = concatenate([ones.take([0], 0).filled(0), *ones.split([1][: steps - 1], 0)[1:]], 0)
    blobs = [blob[gates] for blob in (weights, biases.sum(0), hidden)]
    return x.apply("LSTM", continues, shape=resized(x.shape, 2, units), blobs=blobs, num_output=units)


def _step_by_step(
    n: OnnxNode, x: SymbolicBlob, weights: NDArray[Any], hidden: NDArray[Any], biases: NDArray[Any]
) -> SymbolicBlob:
    """Caffe has no GRU, and its RNN has an output layer. So each step gets layers, and a frozen copy of `hidden`."""
    units, inputs = hidden.shape[1], x.mix(weights, 2, biases[0], frozen=False).split(range(1, x.shape[0]), 0)
    states, gates = [inputs[0].take(range(units), 2).filled(0)], 2 * units
    for given in inputs:
        h = states[-1]
        if n.kind == "RNN":
            states.append((given + h.mix(hidden, 2, biases[1])).apply("TanH"))
            continue
        for_gates, for_state = given.split([gates], 2)
        keep, reset = (for_gates + h.mix(hidden[:gates], 2, biases[1, :gates])).apply("Sigmoid").split([units], 2)
        rest = hidden[gates:], 2, biases[1, gates:]
        recalled = reset * h.mix(*rest) if n.get("linear_before_reset") else (reset * h).mix(*rest)
        new = (for_state + recalled).apply("TanH")
        states.append(new + keep * (h - new))
    return concatenate(states[1:], 0)
