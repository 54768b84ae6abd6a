"""Feeds a deploy net with image files, through the code of the data layers."""

import copy
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from netrun.data.batches import Batcher, Place
from netrun.data.images import ImageBatcher, Images
from netrun.errors import DataError, FileError, require, shape_text
from netrun.formats import schema
from netrun.formats.datasets import images
from netrun.formats.datasets.images import Image
from netrun.formats.definitions.prototxt import NetDefinition
from netrun.formats.files import PathLike, accessing
from netrun.formats.schema import Message
from netrun.formats.weights.blobs import Floats, read_mean
from netrun.layer_types import Context, LayerType, make_layer
from netrun.layer_types.data.images import ImageSource
from netrun.layer_types.data.source import PREFETCHED
from netrun.net import Net
from netrun.net.definition import data_shapes
from netrun.net.definition.deploy import Deployment, Preprocessing
from netrun.plan.graph import Shape
from netrun.workflows.datasets.dataset import images_under


@dataclass(frozen=True)
class Overrides:
    """What the user says of the preprocessing. It goes before what a training net says."""

    mean: str | Sequence[float] | None = None  # a .binaryproto or .npy file, or values
    scale: float | None = None
    resize: Shape | None = None  # height and width, from which the input is then cropped
    rgb: bool = False


@dataclass(frozen=True)
class Recipe:
    shape: Shape  # of a sample
    size: Shape  # to resize to: height and width, or the shorter side, or () for no resizing
    mean: Floats | None
    scale: float
    rgb: bool

    @property
    def crop(self) -> int:
        return 0 if self.size == self.shape[1:] else self.shape[1]

    def resized(self, height: int, width: int) -> Shape:
        if len(self.size) == 1:
            return tuple(round(side * self.size[0] / min(height, width)) for side in (height, width))
        return self.size or (height, width)


def recipe_for(deployment: Deployment, given: Overrides) -> Recipe:
    inputs = deployment.inputs
    require(len(inputs) == 1, f"the net must have one input, the image, but it has {', '.join(map(repr, inputs))}")
    [(blob, shape)] = inputs.items()
    require(
        len(shape) == 4 and shape[1] in (1, 3),
        f"the input {blob!r} is {shape_text(shape)}, not a batch of images with 1 or 3 channels",
    )
    shape, trained = shape[1:], deployment.preprocessing.get(blob)
    mean = trained.mean() if trained and given.mean is None else _given_mean(given.mean)
    whole = mean.shape[1:] if mean is not None and mean.size > len(mean) else None
    if whole and mean is not None and trained and trained.layer.type == "WindowData":
        top, left = ((side - trained.crop) // 2 for side in whole)
        mean, whole = mean[:, top : top + trained.crop, left : left + trained.crop], shape[1:]
    size = given.resize or whole or (_record_size(trained) if trained and trained.crop else shape[1:])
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
    scale = given.scale if given.scale is not None else trained.scale if trained else 1
    return Recipe(shape, tuple(size), mean, scale, given.rgb)


def _record_size(trained: Preprocessing) -> Shape:
    """What was done to the images before the layer cropped them."""
    layer = trained.layer
    if layer.type == "ImageData" and not layer.image_data_param.new_height:
        return ()
    sizes = {shape[1:] for shape in data_shapes.record_shapes(layer, trained.path)}
    require(
        sizes,
        f"without the data of layer {layer.name!r}, nothing tells the size of the images that it crops; "
        "give it, as in --resize 256,256",
    )
    shorter = set(map(min, sizes))
    return sizes.pop() if len(sizes) == 1 else tuple(shorter) if len(shorter) == 1 else ()


def _given_mean(mean: str | Sequence[float] | None) -> Floats | None:
    if not isinstance(mean, str):
        return None if mean is None else np.array(mean, np.float32).reshape(-1, 1, 1)
    if Path(mean).suffix.lower() != ".npy":
        return read_mean(mean)
    try:
        with accessing(mean):
            array = np.array(np.lib.format.open_memmap(mean, "r"), np.float32)
    except (ValueError, TypeError):
        raise FileError(f"{mean} is not a .npy file of numbers") from None
    if not array.size or (array.ndim > 3 and array.size != np.prod(array.shape[-3:])):
        raise FileError(f"{mean} is not a mean: its shape is {shape_text(array.shape)}")
    return array.reshape(-1, 1, 1) if array.ndim < 2 else array.reshape(-1, *array.shape[-2:])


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
    """A file that cannot be used becomes a black image, so that the others of its batch go on."""

    encoded = True

    def __init__(self, paths: Sequence[str], recipe: Recipe) -> None:
        self.paths, self.recipe = paths, recipe
        self.loaded: dict[int, Shape | DataError] = {}  # each file's height and width, or what is wrong with it

    @property
    def size(self) -> int:
        return len(self.paths)

    def find(self, start: Place, count: int, seed: int) -> tuple[range, bytes]:
        return range(start.position, start.position + count), b""

    def load(self, record: int) -> tuple[Image, int]:
        recipe = self.recipe
        if record < self.size:  # the loader reads ahead
            try:
                image = images.decode(images.read(self.paths[record]), color=recipe.shape[0] == 3)
                self.loaded[record], size = image.shape[1:], recipe.resized(*image.shape[1:])
                if recipe.crop > min(size):
                    raise DataError(f"it is {shape_text(size)}, too small for a crop_size of {recipe.crop}")
                image = image if size == image.shape[1:] else images.resize(image, *size)
                return image[::-1] if recipe.rgb else image, 0
            except DataError as error:
                self.loaded[record] = error
        return np.zeros((recipe.shape[0], *recipe.resized(*recipe.shape[1:])), np.uint8), 0

    def name(self, record: int) -> str:
        return self.paths[record]


class PhotoLayer(ImageSource, abstract=True):
    options = ("image_data_param", "transform_param")

    def __init__(self, definition: Message, context: Context, photos: Photos) -> None:
        self._photos = photos
        super().__init__(definition, context)

    @property
    def mean(self) -> Floats | None:
        return self._photos.recipe.mean

    def batcher(self, source: Path) -> tuple[Batcher, int]:
        return ImageBatcher(self._photos, self._photos.recipe.crop), PREFETCHED // 2


def photo_net(
    definition: NetDefinition, photos: Photos, batch_size: int, weights: PathLike, keep: Collection[str] | None
) -> Net:
    """The deploy net, with a PhotoLayer in place of its Input."""
    net = copy.deepcopy(definition.message)
    [spec] = (spec for spec in net.layer if spec.type == "Input")
    spec.CopyFrom(schema.LayerParameter(name=spec.name, type=PhotoLayer.__name__, top=spec.top))
    spec.image_data_param.source, spec.image_data_param.batch_size = ".", batch_size
    spec.transform_param.scale = photos.recipe.scale

    def make(spec: Message, context: Context) -> LayerType:
        if spec.type != PhotoLayer.__name__:
            return make_layer(spec, context)
        layer = PhotoLayer(spec, context, photos)
        layer.check()
        return layer

    return Net(replace(definition, message=net), schema.TEST, weights, keep=keep, seed=0, make=make)
