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

DIRECT_REACH = 24  # pixels; a wider blur is quicker by Fourier transforms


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
    wanted = tuple(new_dims)
    if im.ndim == 2:
        return resize_image(im[..., None], wanted, interp_order)[..., 0]
    if len(wanted) == 3 and im.shape[2:] in ((1,), wanted[2:]):  # a whole shape, to which grey is repeated
        return resize_image(np.broadcast_to(im, im.shape[:2] + wanted[2:]), wanted[:2], interp_order)
    sides, size = _sides(im), _size(wanted)
    require(interp_order in range(6), f"interp_order must be from 0 to 5, not {interp_order!r}")
    warp, ndimage = extra("skimage.transform").warp, extra("scipy.ndimage")
    if im.shape[2] not in (1, 3):
        return ndimage.zoom(im, (*np.divide(size, sides), 1), order=interp_order, mode="mirror").astype(np.float32)
    # scikit-image's `resize` took these steps in Caffe's day; its cubic has changed since.
    down, across = steps = np.divide(sides, size)
    smooth = im.astype(np.float64)
    for axis in np.flatnonzero(steps > 1).tolist():
        smooth = _blurred(smooth, axis, (steps[axis] - 1) / 2)
    to_source = np.array([[across, 0, (across - 1) / 2], [0, down, (down - 1) / 2], [0, 0, 1]])
    return warp(smooth, to_source, output_shape=size, order=interp_order, mode="reflect").astype(np.float32)


def _blurred(image: NDArray[np.float64], axis: int, sigma: float) -> NDArray[np.float64]:
    """The values blurred by a Gaussian along one axis, mirrored at the ends. The time does not grow with sigma."""
    reach, fft = int(4 * sigma + 0.5), extra("scipy.fft")
    if reach <= DIRECT_REACH:
        return extra("scipy.ndimage").gaussian_filter1d(image, sigma, axis, mode="mirror")
    weights = np.exp(-0.5 * (np.arange(-reach, reach + 1) / sigma) ** 2)
    padded = np.pad(np.moveaxis(image, axis, -1), [(0, 0), (0, 0), (reach, reach)], "reflect")
    length = fft.next_fast_len(padded.shape[-1], real=True)
    whole = fft.irfft(fft.rfft(padded, length) * fft.rfft(weights / weights.sum(), length), length)
    return np.moveaxis(whole[..., 2 * reach : padded.shape[-1]], -1, axis).clip(image.min(), image.max())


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
