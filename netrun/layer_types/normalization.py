"""Layers that normalise over a batch, a sample or a neighbourhood."""

from netrun.errors import require
from netrun.formats import schema
from netrun.layer_types.base import Builder, LayerType, require_axes, reshaped
from netrun.plan import ops
from netrun.plan.graph import Value

ONES = schema.FillerParameter(value=1)


def moments_of(net: Builder, x: Value, stored: list[Value], average: ops.AverageMoments | None) -> list[Value]:
    """The stored mean and variance or, with an op that averages them into those, the batch's."""
    channels = (stored[0].size,)
    if average is None:
        return [reshaped(net, value, channels) for value in stored]
    moments = [Value(channels), Value(channels)]
    net.emit(ops.Moments(), [x], *moments)
    net.emit(average, [*stored, *moments])
    return moments


class BatchNorm(LayerType):
    """y = (x - mean) / sqrt(variance + eps) for each channel, from the batch or, with use_global_stats, as stored.

    The three blobs are decayed sums of the batches' means and unbiased variances, and the sums' total weight.
    With NVIDIA's scale_bias, the first two are moving averages, the third is unused, and a scale and a bias follow.
    """

    options = ("batch_norm_param",)

    def setup(self) -> None:
        p = self.param
        self.scale_bias = p.scale_bias or p.HasField("scale_filler") or p.HasField("bias_filler")
        self.eps = max(p.eps, 1e-5) if self.scale_bias else p.eps
        if self.scale_bias or not p.HasField("use_global_stats"):
            self.own_moments = self.training and not p.use_global_stats
        else:
            self.own_moments = not p.use_global_stats

    def emit(self, net: Builder, x: Value) -> Value:
        require(x.shape, "the bottom must have at least one axis")
        p, channels = self.param, x.shape[1:2] or (1,)
        normalize = ops.ChannelAffine(self.eps, self.own_moments, p.moving_average_fraction)
        stored = [net.parameter(channels, learned=False) for _ in range(2)]
        stored.append(net.parameter((1,), ONES if self.scale_bias else None, learned=False))
        if self.scale_bias:
            scale = net.parameter(channels, schema.optional(p, "scale_filler") or ONES)
            bias, average = net.parameter(channels, p.bias_filler), ops.AverageMoments(p.moving_average_fraction, True)
            mean, variance = moments_of(net, x, stored[:2], average if self.own_moments else None)
            return net.apply(normalize, x, mean, variance, scale, bias)
        mean, variance = Value(channels), Value(channels)
        if self.own_moments:
            count = x.size // max(mean.size, 1)
            net.emit(ops.Moments(), [x], mean, variance)
            correction = count / (count - 1) if count > 1 else 1
            net.emit(ops.UpdateMoments(p.moving_average_fraction, correction), [*stored, mean, variance])
        else:
            net.emit(ops.StoredMoments(), stored, mean, variance)
        return net.apply(normalize, x, mean, variance, None, None)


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
        p, x = self.param, reshaped(net, x, (*x.shape, 1, 1, 1, 1)[:4])
        axes = (1, 2, 3) if p.across_channels else (2, 3)
        y = net.apply(ops.Scale(0), x, None, net.apply(ops.Reduce(axes, mean=True, keep=True, coefficient=-1), x))
        if p.normalize_variance:
            variance = net.apply(ops.Reduce(axes, mean=True, keep=True), y, y)
            y = net.apply(ops.Scale(0), y, net.apply(ops.InverseDeviation(p.eps), variance))
        return y
