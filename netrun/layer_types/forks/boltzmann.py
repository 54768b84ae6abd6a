"""The restricted Boltzmann machine."""

from netrun.errors import require, shape_text
from netrun.layer_types.base import Builder, Drawing, Role, reshaped
from netrun.plan import ops
from netrun.plan.graph import Value
from netrun.plan.ops.objectives.boltzmann import Bernoulli, ContrastiveDivergence


class RBM(Drawing):
    """Learns by one-step contrastive divergence. The bottoms are v, from 0 to 1, and the visible bias, from a Parameter
    layer. The tops are the squared error of a sample's reconstruction, and p = sigmoid(v W' + b). The blobs, W and b,
    are those of an InnerProduct.
    """

    bottoms, tops = (2, 2), (1, 2)
    options = ("rbm_param",)
    role, learns_by_gradient = Role.LOSS, False

    def emit(self, net: Builder, x: Value, visible_bias: Value) -> list[Value]:
        hidden = self.param.num_output
        require(hidden, "num_output is missing or zero")
        require(x.shape and x.size, f"the first bottom must have samples, but its shape is {shape_text(x.shape)}")
        rows, visible = x.shape[0], x.size // x.shape[0]
        require(
            visible_bias.size == visible,
            f"a sample has {visible} values, but the visible bias is {shape_text(visible_bias.shape)}",
        )
        weights = net.parameter((hidden, visible), self.param.weight_filler)
        bias = net.parameter((hidden,), self.param.bias_filler)
        visible_bias = reshaped(net, visible_bias, (visible,))

        def up(v: Value) -> Value:
            return net.apply(ops.Sigmoid(), net.apply(ops.Linear(1), v, weights, bias))

        v = reshaped(net, x, (rows, visible))
        p = up(v)
        sample = net.apply(Bernoulli(), p, self.keys(net, p))
        new_v = net.apply(ops.Sigmoid(), net.apply(ops.Linear(1, transposed=True), sample, weights, visible_bias))
        missed = net.apply(ops.Sum((1.0, -1.0)), new_v, v)
        error = net.apply(ops.Reduce((0, 1)), missed, missed)
        return [net.apply(ContrastiveDivergence(), error, v, p, new_v, up(new_v), weights, bias, visible_bias), p]
