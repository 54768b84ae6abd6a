"""What is allowed in a training net, but is seldom meant. `train` warns of it, and `summary` lists it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from netrun.errors import NetrunError
from netrun.layer_types import LayerType, make_layer
from netrun.layer_types.data.source import Source
from netrun.net import Net
from netrun.net.definition.data_shapes import IMAGE_LAYERS
from netrun.net.definition.outline import Outline
from netrun.net.definition.wiring import Wired

AnyNet = Net | Outline


def likely_mistakes(train: AnyNet, tests: Sequence[AnyNet], test_iters: Sequence[int]) -> Iterator[str]:
    """Without `test_iters`, how much of their data the test nets cover is not looked at."""
    yield from _in_training(train)
    for net in tests:
        yield from _in_testing(net, train)
    for index, (net, batches) in enumerate(zip(tests, test_iters, strict=False)):
        for layer in filter(None, (_opened(wired.layer) for wired in net.wiring.layers)):
            covered, records = batches * layer.loader.batch_size, layer.records
            if covered != records:
                yield f"Test net #{index} covers {covered} records (test_iter x batch_size), but has {records}"


def _in_training(net: AnyNet) -> Iterator[str]:
    for p in net.parameters.owned:
        zeros = p.filler is not None and p.filler.type == "constant" and not p.filler.value
        if zeros and p.lr_mult and len(p.value.shape) > 1 and not p.filled:
            yield f"{p.owner.place}: its weights start as zeros, which may never learn; give it a weight_filler"
    if not any(any(wired.loss_weights) for wired in net.wiring.layers):
        yield f"{net.path}: the training net has no loss, so it will learn nothing"
    makers: dict[str, str] = {}
    for wired in net.wiring.layers:
        kind, scores = wired.layer.type, makers.get(wired.bottoms[0]) if wired.bottoms else None
        if (scores, kind) in (("Softmax", "SoftmaxWithLoss"), ("Sigmoid", "SigmoidCrossEntropyLoss")):
            yield f"{wired.place}: its scores have been through a {scores} layer, and it applies that again"
        makers.update(dict.fromkeys(wired.tops, kind))


def _in_testing(net: AnyNet, train: AnyNet) -> Iterator[str]:
    trained = {wired.tops[0]: wired.layer.definition.transform_param for wired in _image_layers(train)}
    for wired in _image_layers(net):
        transform = wired.layer.definition.transform_param
        if transform.mirror and wired.layer.type != "WindowData":
            yield f"{wired.place}: it mirrors test images at random, so the scores will vary"
        other = trained.get(wired.tops[0], transform)
        for name in "scale", "mean_value":
            if getattr(transform, name) != getattr(other, name):
                yield f"{wired.place}: its {name} is not the one that the net is trained with"
        if transform.mean_value == other.mean_value and bool(transform.mean_file) != bool(other.mean_file):
            yield f"{wired.place}: only one of training and testing has a mean_file"


def _image_layers(net: AnyNet) -> list[Wired]:
    return [wired for wired in net.wiring.layers if wired.layer.type in IMAGE_LAYERS and wired.tops]


def _opened(layer: LayerType) -> Source | None:
    """An outline's data layers are stand-ins, and their data may be missing."""
    if layer.type in ("Data", "ImageData", "HDF5Data") and not isinstance(layer, Source):
        with suppress(NetrunError):
            layer = make_layer(layer.definition, layer.context)
    return layer if isinstance(layer, Source) else None
