"""Feeds a deploy net with image files, through the code of the data layers."""

import copy
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from netrun.data.batches import Batcher, Place
from netrun.data.image_transform import ImageTransform
from netrun.data.images import Images
from netrun.data.resizing import resize
from netrun.errors import DataError, DefinitionError, FileError, require, shape_text
from netrun.formats import schema
from netrun.formats.datasets import images
from netrun.formats.datasets.images import Image
from netrun.formats.definitions.prototxt import NetDefinition
from netrun.formats.files import PathLike, accessing
from netrun.formats.schema import Message
from netrun.layer_types import Context, LayerType, make_layer
from netrun.layer_types.data.images import ImageSource
from netrun.layer_types.data.source import PREFETCHED
from netrun.net import Net
from netrun.net.definition.deploy import Deployment
from netrun.net.definition.input_shapes import brings_data
from netrun.net.definition.model_card import ModelCard
from netrun.plan.graph import Shape
from netrun.workflows.datasets.listing import images_under


@dataclass(frozen=True)
class Overrides:
    """What the user says of the preprocessing. It goes before what a training net or the weights say."""

    mean: str | Sequence[float] | None = None  # a .binaryproto or .npy file, or values
    scale: float | Sequence[float] | None = None  # one factor, or one for each channel
    resize: Shape | None = None  # height and width, from which the input is then cropped
    rgb: bool | None = None

    def applied(self, transform: ImageTransform) -> ImageTransform:
        """The transform with the given mean, scale and order of channels."""
        if self.mean is not None:
            file, values = (self.mean, ()) if isinstance(self.mean, str) else ("", tuple(self.mean))
            transform = replace(transform, mean_file=file, mean_value=values, mean_image=None, net_path=Path())
        if isinstance(self.scale, Sequence):
            transform = replace(transform, scale=1, channel_scale=tuple(self.scale))
        elif self.scale is not None:
            transform = replace(transform, scale=self.scale, channel_scale=())
        return transform if self.rgb is None else replace(transform, rgb=self.rgb)


@dataclass(frozen=True)
class PhotoRecipe:
    """How image files become a deploy net's input."""

    shape: Shape  # of a sample
    transform: ImageTransform


def recipe_for(deployment: Deployment, given: Overrides, card: ModelCard | None = None) -> PhotoRecipe:
    """How to prepare image files for the net: as the user says, or else its data layer, or else its weights' card.

    An error says what is missing or does not fit.
    """
    inputs = deployment.inputs
    require(len(inputs) == 1, f"the net must have one input, the image, but it has {', '.join(map(repr, inputs))}")
    [(blob, shape)] = inputs.items()
    require(
        len(shape) == 4 and shape[1] in (1, 3),
        f"the input {blob!r} is {shape_text(shape)}, not a batch of images with 1 or 3 channels",
    )
    shape, trained = shape[1:], given.applied(_trained(deployment.preprocessing.get(blob), card and card.transform))
    mean = trained.read_mean()
    whole = mean.shape[1:] if mean is not None and mean.size > len(mean) else None
    if mean is not None and not whole:
        trained = replace(trained, mean_file="", mean_value=tuple(mean.ravel().tolist()))
    if whole and mean is not None and trained.warps:
        top, left = ((side - trained.crop) // 2 for side in whole)
        mean, whole = mean[:, top : top + trained.crop, left : left + trained.crop], shape[1:]
        trained = replace(trained, mean_file="", mean_image=mean)
    size = given.resize or whole or (trained.size if trained.crop else shape[1:])
    if size is None:
        raise DefinitionError(
            f"without the data of {blob!r}, nothing tells the size of the images that it is cropped from; "
            "give it, as in --resize 256,256"
        )
    if whole and mean is not None:
        require(
            mean.shape == (shape[0], *size),
            f"the mean is {shape_text(mean.shape)}, but the images are to be {shape_text((shape[0], *size))}",
        )
    require(
        size == shape[1:] or (shape[1] == shape[2] and min(size, default=shape[1]) >= shape[1]),
        f"the input's {shape_text(shape[1:])} is not a square that can be cropped from {shape_text(size)}"
        + ", the size of the mean; give --mean a value for each channel" * bool(whole),
    )
    crop = 0 if size == shape[1:] else shape[1]
    return PhotoRecipe(
        shape, replace(trained, color=shape[0] == 3, size=tuple(size), warps=False, crop=crop, mirror=False)
    )


def _trained(stated: ImageTransform | None, carried: ImageTransform | None) -> ImageTransform:
    """The data layer's transform, with what the weights carry in place of files that are gone."""
    if not (stated and carried):
        return stated or carried or ImageTransform()
    try:
        stated.read_mean()
    except FileError:
        if carried.mean_image is not None:
            stated = replace(stated, mean_file="", mean_image=carried.mean_image)
    return replace(stated, size=carried.size) if stated.size is None else stated


def image_files(given: Sequence[PathLike]) -> list[str]:
    """The files among these, and the images under the folders."""
    paths: list[str] = []
    for path in map(Path, given):
        with accessing(path):
            path.stat()
        found = [str(path / name) for name in images_under(path)] if path.is_dir() else [str(path)]
        if not found:
            raise FileError(f"{path} holds no images")
        paths += found
    require(paths, "give at least one image")
    return paths


class Photos(Images[int]):
    """The user's image files. One that cannot be used becomes a black image, so that its batch goes on."""

    one_by_one = True

    def __init__(self, paths: Sequence[str], recipe: PhotoRecipe) -> None:
        self.paths, self.recipe = paths, recipe
        self.loaded: dict[int, Shape | DataError] = {}  # each file's height and width, or what is wrong with it

    @property
    def size(self) -> int:
        return len(self.paths)

    def find(self, start: Place, count: int, seed: int) -> tuple[range, bytes]:
        return range(start.position, start.position + count), b""

    def load(self, record: int) -> tuple[Image, int]:
        recipe, transform = self.recipe, self.recipe.transform
        if record < self.size:  # the loader reads ahead
            try:
                image = images.decode(images.read(self.paths[record]), color=recipe.shape[0] == 3)
                self.loaded[record], size = image.shape[1:], transform.resized(*image.shape[1:])
                if transform.crop > min(size):
                    raise DataError(f"it is {shape_text(size)}, too small for a crop_size of {transform.crop}")
                return image if size == image.shape[1:] else resize(image, *size), 0
            except DataError as error:
                self.loaded[record] = error
        return np.zeros((recipe.shape[0], *transform.resized(*recipe.shape[1:])), np.uint8), 0

    def name(self, record: int) -> str:
        return self.paths[record]


class PhotoLayer(ImageSource, abstract=True):
    """The image layer that reads the user's files in place of a deploy net's Input."""

    options = ("image_data_param",)

    def __init__(self, definition: Message, context: Context, photos: Photos) -> None:
        super().__init__(definition, context)
        self.images, self._transform = photos, photos.recipe.transform

    @property
    def transform(self) -> ImageTransform:
        return self._transform

    def batcher(self) -> tuple[Batcher, int]:
        return super().batcher()[0], PREFETCHED // 2


def photo_net(
    definition: NetDefinition, photos: Photos, batch_size: int, weights: PathLike, keep: Collection[str] | None
) -> Net:
    """The deploy net, with a PhotoLayer in place of its Input."""
    net = copy.deepcopy(definition.message)
    [spec] = filter(brings_data, net.layer)
    spec.CopyFrom(schema.LayerParameter(name=spec.name, type=PhotoLayer.__name__, top=spec.top))
    spec.image_data_param.batch_size = batch_size

    def make(spec: Message, context: Context) -> LayerType:
        return PhotoLayer(spec, context, photos) if brings_data(spec) else make_layer(spec, context)

    return Net(replace(definition, message=net), schema.TEST, weights, keep=keep, seed=0, make=make)
