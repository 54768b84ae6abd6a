"""What is allowed in a training net, but is seldom meant. `train` warns of it, and `summary` lists it."""

from collections.abc import Iterator, Sequence

from netrun.data.image_transform import ImageTransform
from netrun.layer_types import LayerType
from netrun.layer_types.data.images import ImageSource
from netrun.layer_types.data.source import Source
from netrun.layer_types.losses import judge_of
from netrun.net import Net
from netrun.net.definition.graph import NetGraph

AnyNet = Net | NetGraph


def likely_mistakes(train: AnyNet, tests: Sequence[AnyNet], test_iters: Sequence[int]) -> Iterator[str]:
    """Yields a warning for each likely mistake. `test_iters`, if given, should cover each test net's data once."""
    yield from _in_training(train)
    for net in tests:
        yield from _in_testing(net, train)
    for index, (net, batches) in enumerate(zip(tests, test_iters, strict=False)):
        for covered, records in filter(None, (source.coverage(batches) for source in net.wiring.of_type(Source))):
            if covered != records:
                yield f"Test net #{index} covers {covered} records (test_iter x batch_size), but has {records}"


def _in_training(net: AnyNet) -> Iterator[str]:
    for p in net.parameters.owned:
        zeros = p.filler is not None and p.filler.type == "constant" and not p.filler.value
        if zeros and p.lr_mult and len(p.value.shape) > 1 and not p.filled:
            yield f"{p.owner.place}: its weights start as zeros, which may never learn; give it a weight_filler"
    if not any(any(wired.loss_weights) for wired in net.wiring.layers):
        yield f"{net.path}: the training net has no loss, so it will learn nothing"
    makers: dict[str, LayerType] = {}
    for wired in net.wiring.layers:
        head = judge_of(wired.layer.definition).head()
        if head and wired.bottoms and head.type == makers[wired.bottoms[0]].type:
            yield f"{wired.place}: its scores have been through a {head.type} layer, and it applies that again"
        makers.update(dict.fromkeys(wired.tops, wired.layer))


def _in_testing(net: AnyNet, train: AnyNet) -> Iterator[str]:
    trained = {top: transform for _, top, transform in _transforms(train)}
    for place, top, transform in _transforms(net):
        if transform.mirror and not transform.warps:  # windows are drawn at random anyway
            yield f"{place}: it mirrors test images at random, so the scores will vary"
        other = trained.get(top, transform)
        for name in "scale", "mean_value":
            if getattr(transform, name) != getattr(other, name):
                yield f"{place}: its {name} is not the one that the net is trained with"
        if transform.mean_value == other.mean_value and bool(transform.mean_file) != bool(other.mean_file):
            yield f"{place}: only one of training and testing has a mean_file"


def _transforms(net: AnyNet) -> Iterator[tuple[str, str, ImageTransform]]:
    """Yields the place, the first top and the transform of each image layer."""
    for wired in net.wiring.layers:
        if isinstance(wired.layer, ImageSource) and wired.tops:
            yield wired.place, wired.tops[0], wired.layer.transform
