"""Export rules that write recurrent layers as loops.

The formats' own LSTMs cannot restart a stream in mid-sequence, as `cont` does.
"""

from collections.abc import Callable, Sequence

from netrun.convert.model import Weight
from netrun.convert.site import LayerSite, Site, exports, exports_layer
from netrun.convert.targets.vocabulary import Operand, Target, Term
from netrun.plan import ops
from netrun.plan.graph import Node


def _lstm_step(
    g: Target, cell: Term, gates: Term, cont: Operand, units: int, peepholes: Sequence[Weight] = ()
) -> list[Term]:
    """h and c. Caffe's order of gates is input, forget, output, candidate."""

    def part(x: Term, number: int) -> Term:
        return g.slice(x, {1: (number * units, (number + 1) * units)})

    (i, f, o, candidate), kept = (part(gates, number) for number in range(4)), g.let("kept", cont * cell)
    if peepholes:
        seen = g.let("seen", g.linear(kept, 2, peepholes[0], None))
        i, f = i + part(seen, 0), f + part(seen, 1)
    cell = g.let("cell", g.call("Sigmoid", f) * kept + g.call("Sigmoid", i) * g.call("Tanh", candidate))
    if peepholes:
        o += g.linear(cell, 2, peepholes[1], None)
    return [g.call("Sigmoid", o) * g.call("Tanh", cell), cell]


@exports(ops.LSTMStep)
def _lone_lstm_step(site: Site, node: Node, cell: Term, gates: Term, cont: Term) -> list[Term]:
    return _lstm_step(site.target, cell, gates, site.target.unsqueeze(cont, 1), cell.fix(1)[0])


def _loop(site: LayerSite, bottoms: Sequence[Term], states: int, step: Callable[..., list[Term]]) -> list[Term]:
    """`step` takes the gates, cont and the state."""
    g, units, (x, cont, *rest) = site.target, site.param.num_output, bottoms
    first = [rest.pop() for _ in range(states * site.param.expose_hidden)][::-1]
    weight, bias, *others = site.weights
    given = g.linear(g.flatten(x, 2, x.rank - 1) if x.rank > 2 else g.unsqueeze(x, 1), 3, weight, bias)
    for static in rest:
        given += g.linear(g.reshape(static, [static.size(0), -1]), 2, others.pop(0), None)

    def body(state: Sequence[Term], items: Sequence[Term]) -> list[Term]:
        gates, flag = items
        return step(g.let("gates", gates + g.linear(flag * state[0], 2, others[0], None)), flag, *state)

    state = [g.reshape(each, [-1, units]) for each in first] or [g.zeros([x.size(1), units], x)] * states
    hidden, last = g.scan(body, state, [g.let("projected", given), g.unsqueeze(cont, 1)])
    return [hidden, *(g.reshape(each, [1, -1, units]) for each in last[: len(first)])]


@exports_layer("LSTM", "PeepholeLSTM")
def _lstm(site: LayerSite, *bottoms: Term) -> list[Term]:
    g, units, peepholes = site.target, site.param.num_output, site.weights[-2:] if site.layer.type != "LSTM" else ()
    return _loop(site, bottoms, 2, lambda gates, cont, _, cell: _lstm_step(g, cell, gates, cont, units, peepholes))


@exports_layer("Lstm")
def _forks_lstm(site: LayerSite, x: Term, cont: Term | None = None) -> Term:
    g, units, (of_x, of_h, bias) = site.target, site.param.num_output, site.weights
    in_rows = site.layer.step_axes(x.shape) == 1
    streams = site.param.batch_size if in_rows else x.size(1)
    x = g.let("steps", g.reshape(x, [-1, streams, of_x.values.shape[1]])) if in_rows else x
    flags = [g.reshape(cont, [-1, streams, 1])] if cont else []

    def body(state: Sequence[Term], items: Sequence[Term]) -> list[Term]:
        gates, flag = items[0], items[1] if cont else 1.0
        return _lstm_step(g, state[1], g.let("gates", gates + g.linear(flag * state[0], 2, of_h, None)), flag, units)

    given = g.let("projected", g.linear(x, 3, of_x, bias))
    hidden, _ = g.scan(body, [g.zeros([streams, units], x)] * 2, [given, *flags])
    return g.reshape(hidden, [-1, units]) if in_rows else hidden


@exports_layer("RNN")
def _rnn(site: LayerSite, *bottoms: Term) -> list[Term]:
    g = site.target
    hidden, *last = _loop(site, bottoms, 1, lambda gates, *_: [g.call("Tanh", gates)])
    return [g.call("Tanh", g.linear(hidden, 3, site.weights[-2], site.weights[-1])), *last]
