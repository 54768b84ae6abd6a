"""Loads, resizes and crops images, which here are height x width x channels."""

from collections.abc import Iterable
from io import BytesIO
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from netrun.errors import FileError, also, require, shape_text
from netrun.extras import extra
from netrun.formats.files import PathLike

Image = NDArray[np.float32]
Size = Iterable[int]  # height and width


def load_image(filename: PathLike | IO[bytes], color: bool = True) -> Image:
    """RGB, or one grey channel, from 0 to 1. Transparency is dropped, and so are an animation's later frames."""
    imread, imageio = extra("skimage.io").imread, extra("imageio.v3")
    try:
        source = filename.read() if hasattr(filename, "read") else filename  # the readers close a file object
        pixels = imread(BytesIO(source) if isinstance(source, bytes) else source)
        if pixels.shape[2:] == (4,) and imageio.immeta(source).get("mode") == "CMYK":
            pixels = imageio.imread(source, mode="RGB")
    except (OSError, SyntaxError, ValueError) as error:  # Pillow raises SyntaxError for a broken PNG
        reason = getattr(error, "strerror", None) or "it is not an image, or is cut short"
        with also(OSError), also(FileNotFoundError if isinstance(error, FileNotFoundError) else ValueError):
            raise FileError(f"cannot read {filename}: {reason}") from None
    image = np.atleast_3d(extra("skimage.util").img_as_float(pixels[0] if pixels.ndim == 4 else pixels))
    if image.shape[2] < 3:
        image = image[..., :1].repeat(3 if color else 1, axis=2)
    else:
        image = image[..., :3] if color else extra("skimage.color").rgb2gray(image[..., :3])[..., None]
    return image.astype(np.float32)


@also(ValueError)
def resize_image(im: NDArray[Any], new_dims: Size, interp_order: int = 1) -> Image:
    """The image at another height and width, by interpolation of the given order. Its values keep their scale.

    As in pycaffe, one or three channels are smoothed before they shrink, and their pixels are areas. Any other number
    of channels is sampled at points, from corner to corner.
    """
    sides, size = _sides(im), tuple(new_dims)
    size = _size(size[:2] if size[2:] == im.shape[2:] else size)  # it may be a whole shape
    require(interp_order in range(6), f"interp_order must be from 0 to 5, not {interp_order!r}")
    warp, ndimage = extra("skimage.transform").warp, extra("scipy.ndimage")
    if im.shape[2] not in (1, 3):
        return ndimage.zoom(im, (*np.divide(size, sides), 1), order=interp_order, mode="mirror").astype(np.float32)
    # scikit-image's `resize` took these steps in Caffe's day; its cubic has changed since.
    down, across = steps = np.divide(sides, size)
    smooth = ndimage.gaussian_filter(im.astype(np.float64), (*((steps - 1) / 2).clip(0), 0), mode="mirror")
    to_source = np.array([[across, 0, (across - 1) / 2], [0, down, (down - 1) / 2], [0, 0, 1]])
    return warp(smooth, to_source, output_shape=size, order=interp_order, mode="reflect").astype(np.float32)


@also(ValueError)
def oversample(images: Iterable[NDArray[Any]], crop_dims: Size) -> Image:
    """Ten crops of each image: the four corners in reading order and the centre, then the mirror image of each."""
    crops, size = [], _size(crop_dims)
    for image in images:
        five = [crop_at(image, size, *place) for place in ((0, 0), (0, 1), (1, 0), (1, 1), (0.5, 0.5))]
        crops += five + [crop[:, ::-1] for crop in five]
    return np.array(crops, np.float32)


@also(ValueError)
def crop_at(image: NDArray[Any], size: Size, down: float, across: float) -> NDArray[Any]:
    """The crop that lies these fractions of the way from the top left corner to the bottom right one."""
    sides, (height, width) = _sides(image), _size(size)
    require(
        height <= sides[0] and width <= sides[1],
        f"cannot crop {height} x {width} from an image of {shape_text(sides)}",
    )
    top, left = int(down * (sides[0] - height)), int(across * (sides[1] - width))
    return image[top : top + height, left : left + width]


def _sides(image: NDArray[Any]) -> tuple[int, ...]:
    require(
        image.ndim == 3 and image.size,
        f"an image is height x width x channels, each at least 1, but this is {shape_text(image.shape)}",
    )
    return image.shape[:2]


def _size(sides: Size) -> tuple[int, ...]:
    size = tuple(map(round, sides))
    require(len(size) == 2 and min(size) > 0, f"expected a height and a width, each at least 1, but got {size}")
    return size
