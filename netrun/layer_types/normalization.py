import math

from netrun.errors import require
from netrun.formats import schema
from netrun.layer_types.base import Builder, LayerType, require_axes, reshaped
from netrun.plan import ops
from netrun.plan.graph import Value


class BatchNorm(LayerType):
    """y = (x - mean) / sqrt(variance + eps) for each channel, from the batch or, with use_global_stats, as stored.

    The three blobs are decayed sums of the batches' means and unbiased variances, and the sums' total weight.
    """

    options = ("batch_norm_param",)

    def emit(self, net: Builder, x: Value) -> Value:
        require(x.shape, "the bottom must have at least one axis")
        p, channels = self.param, x.shape[1:2] or (1,)
        stored = [net.parameter(shape, learned=False) for shape in (channels, channels, (1,))]
        mean, variance = Value(channels), Value(channels)
        own = not p.use_global_stats if p.HasField("use_global_stats") else self.training
        if own:
            count = x.size // max(mean.size, 1)
            net.emit(ops.Moments(), [x], mean, variance)
            correction = count / (count - 1) if count > 1 else 1
            net.emit(ops.UpdateMoments(p.moving_average_fraction, correction), [*stored, mean, variance])
        else:
            net.emit(ops.StoredMoments(), stored, mean, variance)
        return net.apply(ops.ChannelAffine(p.eps, own), x, mean, variance, None, None)


class LRN(LayerType):
    """y = x * (k + alpha * the mean of x**2 over a window) ** -beta, across channels or, with k = 1, within each."""

    options = ("lrn_param",)

    def emit(self, net: Builder, x: Value) -> Value:
        p, size = self.param, self.param.local_size
        require(size % 2, f"local_size must be odd, not {size}")
        require_axes(x, 4)
        if schema.enum_name(p, "norm_region") == "ACROSS_CHANNELS":
            return net.apply(ops.LRN(size, p.alpha, p.beta, p.k), x)
        windows = ops.Windows(x.shape[2:], x.shape[2:], (size, size), (1, 1), (size // 2, size // 2), (1, 1))
        energy = net.apply(ops.AveragePool(windows), net.apply(ops.Product(), x, x))
        return net.apply(ops.Product(), x, net.apply(ops.Power(p.alpha, 1, -p.beta), energy))


class MVN(LayerType):
    """y = (x - mean) / (deviation + eps) over each channel of a sample or, with across_channels, over the sample."""

    options = ("mvn_param",)

    def emit(self, net: Builder, x: Value) -> Value:
        require(len(x.shape) <= 4, "the bottom must have at most 4 axes")
        p, shape = self.param, (*x.shape, 1, 1, 1, 1)[:4]
        groups = math.prod(shape[: 1 if p.across_channels else 2])
        count = max(x.size // max(groups, 1), 1)
        total, spread = ops.ProductSum((1, groups, count)), ops.BroadcastScale((1, groups, count))
        less_mean = net.apply(ops.Sum((-1 / count,)), net.apply(total, x, None, shape=(groups,)))
        y = net.apply(spread, x, None, less_mean)
        if p.normalize_variance:
            squares = net.apply(total, y, y, shape=(groups,))
            y = net.apply(spread, y, net.apply(ops.InverseDeviation(count, p.eps), squares), None)
        return reshaped(net, y, shape)
