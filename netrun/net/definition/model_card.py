"""What trained weights carry so that they can be used with no flags: their preprocessing and their classes' names."""

import os
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from google.protobuf.message import DecodeError

from netrun.data.database import CLASSES
from netrun.data.image_transform import ImageTransform
from netrun.errors import FileError, NetrunError, located
from netrun.formats import schema
from netrun.formats.datasets.class_names import read_class_names
from netrun.formats.files import PathLike, resolve
from netrun.formats.schema import Message
from netrun.formats.weights import blobs
from netrun.formats.weights.caffemodel import read_extra
from netrun.layer_types import Context, LayerType, describe_layer, role_of
from netrun.layer_types.data.images import ImageSource
from netrun.layer_types.losses import judge_of
from netrun.logs import log
from netrun.net.definition.input_shapes import brings_data
from netrun.net.definition.wiring import NetChoice, Wiring


@dataclass(frozen=True)
class ModelCard:
    """How a model's images are prepared in testing, and what its classes are called, as far as those are known."""

    transform: ImageTransform | None = None  # it names no file
    classes: tuple[str, ...] = ()
    ignore_label: int | None = None  # that its loss left out

    def completed(self, stated: ImageTransform | None) -> ImageTransform | None:
        """A data layer's transform, with the card's in place of whatever needs files that are gone, or of it all."""
        if not (stated and self.transform):
            return stated or self.transform
        try:
            stated.read_mean()
        except FileError:
            if self.transform.mean_image is not None:
                stated = replace(stated, mean_file="", mean_image=self.transform.mean_image)
        return (
            replace(stated, size=self.transform.size, sizing=self.transform.sizing) if stated.size is None else stated
        )

    def packed(self) -> bytes:
        """The card as weights carry it. An empty card takes no bytes."""
        card = schema.StoredCard(classes=map(os.fsencode, self.classes), ignore_label=self.ignore_label)
        if transform := self.transform:
            size = None if transform.size is None else {"dim": transform.size}
            facts = {"color": transform.color, "size": size, "sizing": transform.sizing, "warps": transform.warps}
            card.MergeFrom(schema.StoredCard(transform=transform.as_message(), **facts))
            crop = dict(zip(("crop_h", "crop_w"), transform.crop_sides, strict=False))
            card.MergeFrom(schema.StoredCard(transform={"resize_param": transform.resize_param, **crop}))
            if transform.mean_image is not None:
                blobs.store(card.mean_image, transform.mean_image)
        return card.SerializeToString()

    @classmethod
    def unpacked(cls, content: bytes, path: PathLike) -> "ModelCard":
        """The card in these bytes, which are from the file at `path`."""
        try:
            card = schema.StoredCard.FromString(content)
        except DecodeError:
            raise FileError(f"{path} is damaged: its preprocessing and class names cannot be read") from None
        with located(str(path)):
            transform = replace(
                ImageTransform.of(card.transform, Path()),
                color=schema.optional(card, "color"),
                size=tuple(card.size.dim) if card.HasField("size") else None,
                sizing=card.sizing,
                warps=card.warps,
                mean_file="",
                mean_image=blobs.to_array(card.mean_image).values if card.HasField("mean_image") else None,
            )
        classes, ignored = tuple(map(os.fsdecode, card.classes)), schema.optional(card, "ignore_label")
        return cls(transform if card.HasField("transform") else None, classes, ignored)


def read_card(*weights: PathLike) -> ModelCard:
    """The card in the last of these caffemodels that has one, as those do that netrun saved from a net with data."""
    cards = [(content, path) for path in weights if (content := read_extra(path, "card"))]
    return ModelCard.unpacked(*cards[-1]) if cards else ModelCard()


def card_of(wiring: Wiring, choice: NetChoice) -> ModelCard:
    """The card of a net that is being saved. A file that has gone missing only leaves something out of it."""
    own, test = _main_source(wiring), choice._replace(phase=schema.TEST)
    twins = [spec for spec in test.specs() if brings_data(spec) and spec.top[:1] == own.definition.top[:1]]
    layers = [*(describe_layer(spec, Context(own.context.path)) for spec in twins), own]
    transforms = list(filter(None, map(_test_transform, layers))) if isinstance(own, ImageSource) else []
    transform = min(transforms, key=lambda each: each.size is None, default=None)
    classes = class_names(own.definition, own.context.path) or listed_classes(test)
    return ModelCard(transform, classes, ignored_label(choice))


def listed_classes(net: NetChoice) -> tuple[str, ...]:
    """The names that the first data layer to have any gives to the classes."""
    return next(filter(None, (class_names(spec, net.definition.path) for spec in net.specs())), ())


def ignored_label(net: NetChoice) -> int | None:
    """The label that the net's losses and scores leave out, if they have one."""
    judges = (judge_of(spec) for spec in net.specs() if role_of(spec).judges)
    return next((judge.ignore_label for judge in judges if judge.ignore_label is not None), None)


def class_names(spec: Message, net_path: Path) -> tuple[str, ...]:
    """The names in a data layer's class_file, or else in its label map or its database."""
    if spec.class_file:
        try:
            return tuple(read_class_names(resolve(spec.class_file, net_path)))
        except NetrunError as error:
            log.warning("%s: layer %r: its class_file is left out: %s", net_path, spec.name, error)
    in_database = spec.data_param.source and f"{spec.data_param.source}/{CLASSES}"
    for name in filter(None, (spec.annotated_data_param.label_map_file, in_database)):
        with suppress(NetrunError):
            return tuple(read_class_names(resolve(name, net_path)))
    return ()


def _main_source(wiring: Wiring) -> LayerType:
    """The layer that most others descend from by their first bottoms: that of the images, not of their masks."""
    origins, counts = dict[str, LayerType](), Counter[LayerType]()
    for wired in wiring.layers:
        origin = origins[wired.bottoms[0]] if wired.bottoms else wired.layer
        origins |= dict.fromkeys(wired.tops, origin)
        counts[origin] += 1
    return counts.most_common(1)[0][0]


def _test_transform(layer: LayerType) -> ImageTransform | None:
    with suppress(NetrunError):
        if isinstance(layer, ImageSource) and not layer.problem:
            transform = layer.whole_transform()
            mean_image = layer.mean if transform.mean_file else None
            return replace(transform, mirror=False, mean_file="", mean_image=mean_image, net_path=Path())
    return None
