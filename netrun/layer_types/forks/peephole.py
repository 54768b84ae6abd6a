"""The LSTM whose gates see its cell."""

from netrun.layer_types.base import Builder
from netrun.layer_types.recurrent import ADD, Recurrent, Step, times, where_continued
from netrun.plan import ops
from netrun.plan.graph import Value


class PeepholeLSTM(Recurrent):
    """As LSTM, but C (cont * c) of the previous cell is added to i and f, and Co c of the new cell to o.
    After LSTM's blobs come C, which is Ci above Cf, and Co. Ci, Cf and Co are full square matrices.
    """

    states, gates = 2, 4

    def stepper(self, net: Builder, streams: int, units: int) -> Step:
        of_old, of_new = (net.parameter((gates * units, units), self.param.weight_filler) for gates in (2, 1))
        zeros = net.apply(ops.Fill(0.0, streams * 2 * units), shape=(streams, 2 * units))

        def step(gates: Value, cont: Value, state: list[Value]) -> list[Value]:
            seen = times(net, where_continued(net, state[1], cont), of_old)
            peeped = net.apply(ADD, gates, net.apply(ops.Concat(1), seen, zeros))
            blind_h, c = (value.like() for value in state)
            net.emit(ops.LSTMStep(), [state[1], peeped, cont], blind_h, c)
            o = net.apply(ADD, net.apply(ops.Slice(1, 2 * units, 3 * units), gates), times(net, c, of_new))
            return [net.apply(ops.Product(), net.apply(ops.Sigmoid(), o), net.apply(ops.TanH(), c)), c]

        return step
