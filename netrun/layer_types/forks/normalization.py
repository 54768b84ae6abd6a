"""The normalising layers of SegNet, PSPNet, TSN, SSD and the forks for faces."""

from netrun.errors import require
from netrun.formats import schema
from netrun.layer_types.base import Builder, LayerType, axis_of, reshaped
from netrun.layer_types.normalization import ONES, moments_of
from netrun.plan import ops
from netrun.plan.graph import Value


class BN(LayerType):
    """Batch normalisation with a scale and a bias, each blob 1 x channels x 1 x 1.

    PSPNet's and TSN's has a scale, a bias, and moving averages of the mean and variance, all fixed if `frozen`.
    SegNet's, known by bn_mode, scale_filler or shift_filler, has only the first two: it normalises by the batch
    or, in INFERENCE, not at all.
    """

    options = ("bn_param",)

    def setup(self) -> None:
        p, given = self.param, {field.name for field, _ in self.param.ListFields()} - {"engine"}
        segnets = given & {"bn_mode", "scale_filler", "shift_filler"}
        require(segnets in (given, set()), f"{', '.join(sorted(given))} are fields of two forks' BN layers")
        self.averages = not segnets
        self.eps = p.eps if self.averages else 1e-9
        self.own_moments = self.training and not p.frozen if self.averages else p.bn_mode == p.LEARN

    def emit(self, net: Builder, x: Value) -> Value:
        p, channels = self.param, (x.shape[axis_of(x, 1)],)
        shape, fillers = (1, *channels, 1, 1), (p.slope_filler, p.bias_filler)
        scale, bias = (
            reshaped(net, net.parameter(shape, filler, learned=not p.frozen), channels)
            for filler in (fillers if self.averages else (p.scale_filler, p.shift_filler))
        )
        mean = variance = None
        if self.averages:
            stored = [net.parameter(shape, filler, learned=False) for filler in (None, ONES if p.frozen else None)]
            average = ops.AverageMoments(p.momentum, False) if self.own_moments else None
            mean, variance = moments_of(net, x, stored, average)
        elif self.own_moments:
            net.emit(ops.Moments(), [x], mean := Value(channels), variance := Value(channels))
        return net.apply(ops.ChannelAffine(self.eps, self.own_moments, p.momentum), x, mean, variance, scale, bias)


class Normalize(LayerType):
    """y = scale * x / sqrt(eps + the sum of x**2), summed over a pixel's channels or, with across_spatial, a sample.

    The scale is learned for each channel or, with channel_shared, for all. With a normalize_param there is no
    scale: each pixel's channels get an L2 or L1 length of 1, and a second top has the lengths that they had.
    """

    tops = (1, 2)
    options = ("norm_param", "normalize_param")

    def setup(self) -> None:
        self.scaled = not self.definition.HasField("normalize_param")
        require(
            self.scaled or not self.definition.HasField("norm_param"), "give norm_param or normalize_param, not both"
        )
        require(not self.scaled or len(self.definition.top) == 1, "a second top needs a normalize_param")

    def unscaled(self, net: Builder, x: Value) -> list[Value]:
        p, x = self.definition.normalize_param, reshaped(net, x, x.shape + (1,) * (4 - len(x.shape)))
        require(p.normalize_type in ("L1", "L2"), f'normalize_type must be "L1" or "L2", not {p.normalize_type!r}')
        terms, root = ((x, x), 0.5) if p.normalize_type == "L2" else ((net.apply(ops.Abs(), x),), 1)
        total = net.apply(ops.Reduce((1,), keep=True), *terms)
        lengths = net.apply(ops.Power(1, 1e-6, root), total if p.bp_norm else net.apply(ops.StopGradient(), total))
        return [net.apply(ops.Scale(0), x, net.apply(ops.Power(1, 1e-6, -root), total)), lengths]

    def emit(self, net: Builder, x: Value) -> Value | list[Value]:
        if not self.scaled:
            return self.unscaled(net, x)
        p, channels = self.param, x.shape[axis_of(x, 1)]
        scale = net.parameter(() if p.channel_shared else (channels,), schema.optional(p, "scale_filler") or ONES)
        squares = net.apply(ops.Reduce(tuple(range(1, len(x.shape) if p.across_spatial else 2)), keep=True), x, x)
        unit = net.apply(ops.Scale(0), x, net.apply(ops.Power(1, p.eps, -0.5), squares))
        return net.apply(ops.Scale(1), unit, scale)
