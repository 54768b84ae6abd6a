"""Feeds a deploy net with image files, through the code of the data layers."""

import functools
import math
import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np

from netrun.data import samples
from netrun.data.augmentation import Augmentation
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
from netrun.layer_types import Context, LayerType, describe_layer, make_layer
from netrun.layer_types.data.images import ImageSource
from netrun.layer_types.data.source import PREFETCHED
from netrun.net import Net
from netrun.net.definition.deploy import Deployment
from netrun.net.definition.input_shapes import InputShapes, brings_data, input_layer
from netrun.net.definition.model_card import ModelCard
from netrun.plan.graph import Shape
from netrun.workflows.datasets.listing import images_under

# As in Faster R-CNN's and R-FCN's scripts, a shorter side of 600 goes with a longer one of 1000 at most.
FASTER_RCNN, FASTER_RCNN_ASPECT = ImageTransform(size=(600,), mean_value=(102.9801, 115.9465, 122.7717)), 1000 / 600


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


class Placement(NamedTuple):
    """An image's heights and widths: in its file, once resized, and in the input, whose centre it shares."""

    own: Shape
    resized: Shape
    seen: Shape


@dataclass(frozen=True)
class PhotoRecipe:
    """How image files become a deploy net's input."""

    blob: str
    shape: Shape  # of a sample
    transform: ImageTransform
    size_blob: str = ""  # an input that is told each image's size; the net then takes any
    size_step: int = 0  # if not 0, images are padded to `shape` and some such steps more, and never cropped
    longest: float = math.inf  # the limit of a resized image's longer side

    @property
    def crops(self) -> bool:
        return self.transform.size != self.shape[1:] and not (self.size_blob or self.size_step)

    def prepare(self, image: Image) -> tuple[Image, Placement]:
        """The image as it is to be fed, but for its mean, its scale and the order of its channels."""
        own, seen = image.shape[1:], self.shape[1:]
        resizer = self._resizer
        size = resizer.size(own[0], own[1], Random(0)) if resizer else self.transform.resized(*own)
        if max(size) > self.longest:
            size, resizer = tuple(max(round(side * self.longest / max(own)), 1) for side in own), None
        image = resizer.apply((image, 0), Random(0), [0])[0] if resizer else resize(image, size[0], size[1])
        sides = image.shape[1:]
        if step := self.size_step:
            seen = tuple(max(side + (least - side) % step, least) for side, least in zip(sides, seen, strict=True))
            image = self._padded(image, seen)
        elif self.size_blob:
            seen = sides
        elif any(map(operator.lt, sides, seen)):
            raise DataError(f"it is {shape_text(sides)}, too small for a crop of {shape_text(seen)}")
        return centre(image, seen), Placement(own, size, seen)

    @functools.cached_property
    def _resizer(self) -> Augmentation | None:
        """The data layer's own code for a resize_param, with the first of its interpolations."""
        if self.transform.resize_param is None:
            return None
        options = schema.LayerParameter(transform_param={"resize_param": self.transform.resize_param}).transform_param
        resizing, size = options.resize_param, self.transform.size or ()
        del resizing.interp_mode[1:]
        if len(size) == 2:
            resizing.height, resizing.width = size
            if resizing.resize_mode == resizing.FIT_SMALL_SIZE:  # which would not give that size
                resizing.resize_mode = resizing.WARP
        elif size != (min(resizing.height, resizing.width),) or resizing.resize_mode != resizing.FIT_SMALL_SIZE:
            return None  # the user has given another shorter side
        return Augmentation(options)

    def _padded(self, image: Image, sides: Shape) -> Image:
        """The image amid the colour that the mean cancels."""
        fill = np.rint(self.transform.mean_value or [0]).clip(0, 255).tolist()[:: -1 if self.transform.rgb else 1]
        top, left = (-((side - own) // 2) for own, side in zip(image.shape[1:], sides, strict=True))
        return samples.cut((image, 0), samples.Window(top, left, *sides), fill)[0]


def recipe_for(deployment: Deployment, given: Overrides, card: ModelCard | None = None) -> PhotoRecipe:
    """How to prepare image files for the net: as the user says, or else its data layer, or else its weights' card.

    An error says what is missing or does not fit.
    """
    specs, inputs = deployment.definition.message.layer, dict(deployment.inputs)
    size_blob = next((spec.bottom[-1] for spec in specs if _is_told_size(spec, deployment)), "")
    inputs.pop(size_blob, None)
    require(len(inputs) == 1, f"the net must have one input, the image, but it has {', '.join(map(repr, inputs))}")
    [(blob, shape)] = inputs.items()
    require(
        len(shape) == 4 and shape[1] in (1, 3),
        f"the input {blob!r} is {shape_text(shape)}, not a batch of images with 1 or 3 channels",
    )
    channels, sides = shape[1], shape[2:]
    trained = (card or ModelCard()).completed(deployment.preprocessing.get(blob))
    trained = given.applied(trained or (FASTER_RCNN if size_blob else ImageTransform()))
    mean = trained.read_mean()
    if mean is not None and mean.size == len(mean):
        trained, mean = replace(trained, mean_file="", mean_value=tuple(mean.ravel().tolist())), None
    elif mean is not None and trained.warps:
        mean = centre(mean, (trained.crop, trained.crop))
        trained = replace(trained, mean_file="", mean_image=mean)
    size = trained.size if trained.crop or trained.crop_sides or size_blob else sides
    size = given.resize or (size if mean is None else mean.shape[1:])
    if size is None:
        raise DefinitionError(
            f"without the data of {blob!r}, nothing tells the size of the images that it is cropped from; "
            "give it, as in --resize 256,256"
        )
    if mean is not None:
        require(not size_blob, "the net takes images of any size; give --mean a value for each channel")
        require(
            mean.shape == (channels, *size),
            f"the mean is {shape_text(mean.shape)}, but the images are to be {shape_text((channels, *size))}",
        )
    if not size_blob and any(map(operator.lt, size * 2, sides)):  # one number is the shorter side
        require(
            mean is None and not given.resize,
            f"the input's {shape_text(sides)} cannot be cropped from {shape_text(size)}"
            + ", the size of the mean; give --mean a value for each channel" * (mean is not None),
        )
        size = sides
    crop = sides[0] if size != sides and sides[0] == sides[1] and not size_blob else 0
    transform = replace(trained, color=channels == 3, size=tuple(size), warps=False, crop=crop, mirror=False)
    longest = size[0] * FASTER_RCNN_ASPECT if size_blob and len(size) == 1 else math.inf
    return PhotoRecipe(blob, shape[1:], transform, size_blob, longest=longest)


def _is_told_size(spec: Message, deployment: Deployment) -> bool:
    layer = describe_layer(spec, Context(deployment.definition.path))
    return layer.proposes_regions and not layer.problem and spec.bottom[-1] in deployment.inputs


def centre(image: Image, sides: Shape) -> Image:
    """A view of the central part of that height and width."""
    top, left = ((own - side) // 2 for own, side in zip(image.shape[1:], sides, strict=True))
    return image[:, top : top + sides[0], left : left + sides[1]]


def require_no_preprocessing(images: object, overrides: Overrides | None, input_shapes: InputShapes | None) -> None:
    """Raise an error if the user says how to prepare image files, but gives none."""
    require(
        images or (overrides in (None, Overrides()) and not input_shapes),
        "--mean, --scale, --resize, --rgb and --input-shape are for image files; give some",
    )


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
        self.loaded: dict[int, Placement | DataError] = {}  # where each file's pixels went, or what is wrong with it

    @property
    def size(self) -> int:
        return len(self.paths)

    def find(self, start: Place, count: int, seed: int) -> tuple[range, bytes]:
        return range(start.position, start.position + count), b""

    def load(self, record: int) -> tuple[Image, int]:
        if record < self.size:  # the loader reads ahead
            try:
                image = images.decode(images.read(self.paths[record]), color=self.recipe.shape[0] == 3)
                image, self.loaded[record] = self.recipe.prepare(image)
                return image, 0
            except DataError as error:
                self.loaded[record] = error
        return np.zeros(self.recipe.shape, np.uint8), 0

    def name(self, record: int) -> str:
        return self.paths[record]


class PhotoLayer(ImageSource, abstract=True):
    """The image layer that reads the user's files, which come cropped, in place of a deploy net's Input."""

    options = ("image_data_param",)

    def __init__(self, definition: Message, context: Context, photos: Photos) -> None:
        super().__init__(definition, context)
        transform, sides = photos.recipe.transform, photos.recipe.shape[1:]
        mean = transform.read_mean()
        self.images, self._transform = photos, replace(transform, size=sides, crop=0, mean_file="")
        self.mean = mean if mean is None or transform.mean_value else centre(mean, sides).copy()

    @property
    def transform(self) -> ImageTransform:
        return self._transform

    def batcher(self) -> tuple[Batcher, int]:
        return super().batcher()[0], PREFETCHED // 2


def photo_net(
    definition: NetDefinition, photos: Photos, batch_size: int, weights: Sequence[PathLike], keep: Collection[str]
) -> Net:
    """The deploy net, with a PhotoLayer in place of its image's Input."""
    recipe, specs = photos.recipe, definition.message.layer
    name = next(spec.name for spec in specs if recipe.blob in spec.top)
    reader = schema.LayerParameter(name=name, type=PhotoLayer.__name__, top=[recipe.blob])
    reader.image_data_param.batch_size = batch_size
    first = [reader, input_layer(recipe.size_blob, {recipe.size_blob: (1, 3)})] if recipe.size_blob else [reader]
    kept = [index for index, spec in enumerate(specs) if not brings_data(spec)]
    net = schema.NetParameter(name=definition.message.name, layer=[*first, *(specs[index] for index in kept)])
    lines = {at: definition.lines[index] for at, index in enumerate(kept, len(first)) if index in definition.lines}

    def make(spec: Message, context: Context) -> LayerType:
        return PhotoLayer(spec, context, photos) if spec == reader else make_layer(spec, context)

    made = Net(NetDefinition(net, definition.path, lines), schema.TEST, keep=keep, seed=0, make=make)
    made.copy_from(*weights)
    return made
