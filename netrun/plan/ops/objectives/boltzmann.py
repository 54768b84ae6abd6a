"""The ops that sample and train a restricted Boltzmann machine. Every value has a row for each sample."""

from typing import Any

from netrun import randomness
from netrun.plan.graph import Array, Node, Op, Tape, Value
from netrun.plan.ops.elementwise import Sum
from netrun.plan.ops.linear import BroadcastScale, MatrixProduct, ProductSum


class Bernoulli(Op):
    """1 where p > uniform(0, 1), else 0. `keys` has one uint32 for each row."""

    def compute(self, xp: Any, p: Array, keys: Array) -> Array:
        bits = randomness.draw(keys[:, None], xp.arange(p.shape[1], dtype="uint32"))
        return p * 2**24 > (bits >> 8).astype(p.dtype)  # a float32 holds 24 bits exactly


class ContrastiveDivergence(Op):
    """The output is the squared error over the number of rows. What flows back is not its gradient, but the estimate
    of the log-likelihood's that the data (v, p) and their reconstruction (v', p') give, and only to the parameters.
    """

    def compute(self, xp: Any, error: Array, v: Array, *_: Array) -> Array:
        return error / len(v)

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        _, v, p, new_v, new_p, weights, hidden_bias, visible_bias = node.inputs
        (rows, visible), hidden = v.shape, p.shape[1]

        def apply(op: Op, *inputs: Any) -> Value:
            tape.emit(op, inputs, output := inputs[0].like())
            return output

        def scaled(x: Value, factor: Value) -> Value:
            return apply(BroadcastScale((x.size, 1, 1)), x, factor, None)

        up, down = apply(Sum((1 / rows,)), dy), apply(Sum((-1 / rows,)), dy)
        for v_side, p_side, factor in (new_v, new_p, up), (v, p, down):
            share = scaled(p_side, factor)
            tape.send(weights, MatrixProduct(hidden, rows, visible, transposed_a=True), share, v_side, None)
            tape.send(hidden_bias, ProductSum((rows, hidden, 1)), share, None)
        tape.send(visible_bias, ProductSum((rows, visible, 1)), scaled(apply(Sum((1.0, -1.0)), new_v, v), up), None)
