"""Keeps data layers in step where one gives the targets for another's images.

At a layer that scores, what has passed through weights is a prediction, and what has not is a target. Data layers
that each feed a prediction, as a Siamese net's do, draw their crops and mirrors independently.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from netrun.errors import DefinitionError, require
from netrun.layer_types import LayerType
from netrun.layer_types.convolution import Convolution
from netrun.layer_types.data.images import ImageData, ImageSource
from netrun.layer_types.data.source import Source
from netrun.layer_types.linear import Broadcasting, Embed, InnerProduct
from netrun.layer_types.on_host.host import HostLayer
from netrun.layer_types.recurrent import Recurrent
from netrun.logs import log

UNWEIGHTED, FROZEN, TRAINED = range(3)  # the furthest that a value has come

Origins = dict[tuple[int, int], set[int]]  # for a data layer's (index, top): how far its values have come


class Connected(Protocol):
    """A layer in its net."""

    @property
    def layer(self) -> LayerType: ...
    @property
    def place(self) -> str: ...
    @property
    def loss_weights(self) -> list[float]: ...


class Pair(NamedTuple):
    """Two data layers, by index."""

    images: int
    targets: int
    only_targets: bool  # the second feeds no prediction
    pixels: bool  # the targets are its images


def put_in_step(layers: Sequence[Connected]) -> dict[int, int]:
    """Give paired layers one order of records. Returns, for each layer that must share a seed, whose it takes."""
    sources = {index: wired.layer for index, wired in enumerate(layers) if isinstance(wired.layer, Source)}
    pairs = sorted(set(_pairs(layers))) if len(sources) > 1 else []
    same_seed, same_order = [], []
    for pair in pairs:
        images, targets = sources[pair.images], sources[pair.targets]
        if pair.pixels and isinstance(images, ImageSource) and isinstance(targets, ImageSource):
            _check_views(images, targets, layers[pair.targets].place)
            same_seed.append(pair[:2])
        if (pair.only_targets or _parallel_lists(images, targets)) and _may_drift(images, targets):
            same_order.append(pair[:2])
    for group in _groups(same_order):
        # A list of images can take any order. The other layers have only their own, which their seed decides.
        fixed = [index for index in group if not isinstance(sources[index], ImageData)]
        leader = next((index for index in fixed or group if sources[index].shuffles), (fixed or group)[0])
        for index in group:
            if index != leader:
                _follow(sources[index], sources[leader], layers[index].place)
        same_seed += [(leader, index) for index in fixed if sources[index].shuffles]
    return {index: group[0] for group in _groups(same_seed) for index in group[1:]}


def _pairs(layers: Sequence[Connected]) -> Iterator[Pair]:
    made: dict[str, Origins] = {}
    read = {name for wired in layers for name in wired.layer.definition.bottom}
    for index, wired in enumerate(layers):
        layer, tops = wired.layer, wired.layer.definition.top
        bottoms, joined = [made[name] for name in layer.definition.bottom], Origins()
        for origins in bottoms:
            for top, stages in origins.items():
                joined.setdefault(top, set()).update(max(stage, _weights(layer)) for stage in stages)
        for slot, name in enumerate(tops):
            made[name] = {(index, slot): {UNWEIGHTED}} if isinstance(layer, Source) else joined
        watching = isinstance(layer, HostLayer) and tops and read.isdisjoint(tops)
        if joined and (layer.role.judges or any(wired.loss_weights) or watching):
            yield from _compared(joined, bottoms)


def _compared(joined: Origins, bottoms: list[Origins]) -> Iterator[Pair]:
    """The pairs at one layer that scores. Without any weights, the first of two bottoms is the prediction."""
    furthest = max(map(max, joined.values()))
    predicting = {top for top, stages in joined.items() if furthest in stages}
    if furthest == UNWEIGHTED and len(bottoms) == 2:
        predicting = set(bottoms[0])
    images, targets = {index for index, _ in predicting}, joined.keys() - predicting
    unlabelled = images - {index for index, _ in targets}
    for other, slot in targets:
        if other in images:
            yield from (Pair(index, other, only_targets=False, pixels=False) for index in unlabelled)
        else:
            yield from (Pair(index, other, only_targets=True, pixels=slot == 0) for index in images)


def _weights(layer: LayerType) -> int:
    scaling = isinstance(layer, Broadcasting) and len(layer.definition.bottom) == 1
    if not (scaling or isinstance(layer, Convolution | InnerProduct | Embed | Recurrent)):
        return UNWEIGHTED
    return FROZEN if layer.definition.param and not layer.definition.param[0].lr_mult else TRAINED


def _parallel_lists(first: Source, second: Source) -> bool:
    """Whether two inputs that have one label are different lists, line for line. One list is read twice to differ."""
    return (first.type, first.shuffles) == (second.type, second.shuffles) and first.param.source != second.param.source


def _may_drift(first: Source, second: Source) -> bool:
    """Whether the two match record for record, and a draw can part them. Counting a LevelDB is slow, so it is last."""
    drawn = any(layer.shuffles or getattr(layer.param, "rand_skip", 0) for layer in (first, second))
    return drawn and first.loader.batch_size == second.loader.batch_size and first.records == second.records


def _groups(pairs: Sequence[tuple[int, int]]) -> list[list[int]]:
    groups: list[set[int]] = []
    for pair in map(set, pairs):
        groups = [group for group in groups if not group & pair] + [pair.union(*(g for g in groups if g & pair))]
    return list(map(sorted, groups))


def _follow(layer: Source, leader: Source, place: str) -> None:
    layer.skip_to(leader.loader.place.position)
    if isinstance(layer, ImageData) and leader.shuffles:
        layer.follow(leader)
    elif (layer.shuffles or leader.shuffles) and (
        layer.shuffles != leader.shuffles or not np.array_equal(layer.order(0, 0), leader.order(0, 0))
    ):
        raise DefinitionError(
            f"{place}: it and the layer {leader.name!r} give images and their targets, but cannot be shuffled alike; "
            "turn `shuffle` off, and shuffle the data beforehand"
        )


def _check_views(images: ImageSource, targets: ImageSource, place: str) -> None:
    """Raise an error, or warn, if one seed would crop or mirror pictures and their targets differently."""
    layers, transforms = (images, targets), (images.transform, targets.transform)
    first, second = images.augmentation.moves, targets.augmentation.moves
    for name in sorted(first.keys() | second.keys()):
        require(
            first.get(name) == second.get(name),
            f"{place}: its targets would not line up with the images of {images.name!r}, whose {name} differs",
        )
    crops, mirrors = [each.crop for each in transforms], {each.mirror for each in transforms}
    if crops[0] == crops[1] and len(mirrors) == 1:
        return
    sides = [next(layer.record_shapes(), ())[1:] for layer in layers]
    if not all(sides):  # what is wrong with the data is reported when it is read
        return
    moving = images.training and any(0 < crop < max(size) for crop, size in zip(crops, sides, strict=True))
    name = "crop_size" if moving and crops[0] != crops[1] else "mirror"
    if min(sides[1]) == 1 or (name == "mirror" and len(mirrors) == 1):
        return
    fault = f"{place}: its targets would not line up with the images of {images.name!r}, whose {name} differs"
    if sides[0] == sides[1] or all(crops):
        raise DefinitionError(f"{fault}; give both the same, or none")
    log.warning("%s", fault)
