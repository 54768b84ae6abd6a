"""Finds the ops of a layer whose bottoms' shapes are unknown, by trying it on made-up ones."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from netrun.errors import DefinitionError, NetrunError, require
from netrun.formats import schema
from netrun.formats.definitions.prototxt import NetDefinition
from netrun.formats.schema import Message
from netrun.layer_types import describe_layer, type_of
from netrun.net.definition.graph import GraphLayer, NetGraph
from netrun.net.definition.receptive_field import sliding_op
from netrun.net.definition.wiring import NetChoice, Wiring
from netrun.plan import ops
from netrun.plan.graph import Shape

SIDES = 53, 499, 7  # for most layers, for wide windows, and for tops that would be too large
GROWTH = 16  # of every side, to see whether the windows depend on it
CHANNELS = 24  # many numbers of groups divide it; else the numbers in the layer's options are tried
MOST_NUMBERS = 8  # of those


class Probed(NamedTuple):
    """A layer on made-up bottoms. It is `steady` unless its windows depend on their size, as global pooling's do."""

    layer: GraphLayer
    steady: bool

    def window_sizes(self) -> dict[str, Shape]:
        """The window's kernel_size, stride, pad and dilation, or nothing. If all axes are alike, one stands for all."""
        if not (self.steady and (op := sliding_op(self.layer))):
            return {}
        sizes = _sizes(op)
        alike = all(len(set(values)) == 1 for values in sizes.values())
        return {name: values[:1] if alike else values for name, values in sizes.items()}


def probe(spec: Message) -> Probed:
    """The layer, on the first made-up bottoms that it takes. If it takes none, the error is that of the likeliest."""
    require(spec.bottom, "it has no bottom")
    wiring, faults = _alone(spec), []
    wired = wiring.layers[1]
    if wired.layer.problem:
        raise wired.layer.problem

    def attempt(shapes: list[Shape]) -> GraphLayer | None:
        try:
            return NetGraph(wiring, dict(zip(wired.bottoms, shapes, strict=True)), span=range(1, 2)).check().layers[0]
        except Exception as error:  # a user's layer may assume shapes that it has never had to check
            faults.append(str(error).removeprefix(f"{wired.place}: "))
            return None

    for shapes in _bottoms(wired.layer.param, len(wired.bottoms)):
        if layer := attempt(shapes):
            larger = attempt([(*shape[:2], *(side + GROWTH for side in shape[2:])) for shape in shapes])
            return Probed(layer, not larger or _sizes(sliding_op(layer)) == _sizes(sliding_op(larger)))
    raise DefinitionError(faults[0])


def with_ops(layer: GraphLayer) -> GraphLayer:
    """The layer itself if its ops are known, and else, where possible, the same on made-up bottoms."""
    if layer.blobs is None:
        with suppress(NetrunError):
            return probe(layer.spec).layer
    return layer


def filtering_op(layer: GraphLayer) -> Any:
    """The convolution, deconvolution or dense product that the layer's weights go into first, or None."""
    layer, kinds = with_ops(layer), ops.Convolution | ops.ConvolutionInputGradient | ops.Linear
    return next((node.op for node in layer.nodes if layer.blobs and isinstance(node.op, kinds)), None)


def _alone(spec: Message) -> Wiring:
    """The layer behind an Input, without whatever ties it to its net."""
    net, bottoms = schema.NetParameter(), [f"bottom {slot}" for slot in range(len(spec.bottom))]
    net.layer.add(type="Input", top=bottoms)
    layer = net.layer.add(type=spec.type, bottom=bottoms, top=[f"top {slot}" for slot in range(len(spec.top))])
    for field, options in spec.ListFields():
        if field.name.endswith("_param"):
            getattr(layer, field.name).CopyFrom(options)
    for options in (getattr(layer, name) for name in type_of(spec).options if name.endswith("_param")):
        if getattr(options, "num_output", None) == 0:  # it has no bearing on places, so a script may leave it out
            options.num_output = getattr(options, "group", 1)
    return Wiring(NetChoice(NetDefinition(net, Path())), make=describe_layer)


def _bottoms(options: Message | None, count: int) -> Iterator[list[Shape]]:
    """Shapes to try. The first bottom is an image; the others are a smaller one, the same, or an operand."""
    stated = [value for _, value in (options.ListFields() if options else ())]
    numbers = [n for value in stated for n in (value if hasattr(value, "append") else [value]) if type(n) is int]
    counts = dict.fromkeys([CHANNELS, *(times * n for n in numbers[:MOST_NUMBERS] for times in (1, 2) if n > 0)])
    images = (
        (1, channels, *range(side, side + 2 * axes, 2))
        for axes, side, channels in itertools.product((2, 3, 1, 4), SIDES, counts)
    )
    # A pooling whose stride exceeds its kernel refuses most sizes, but never that of one window.
    for image in itertools.chain(images, ((1, CHANNELS, *sides) for sides in itertools.product(counts, repeat=2))):
        smaller = *image[:2], *[3] * len(image[2:])
        for other in [smaller, image, (), image[:2]][: 4 if count > 1 else 1]:
            yield [image, *[other] * (count - 1)]


def _sizes(op: Any) -> dict[str, Shape]:
    w = op and op.windows
    return {"kernel_size": w.kernel, "stride": w.stride, "pad": w.pad, "dilation": w.dilation} if w else {}
