"""The op that subtracts the mean from a batch of cropped images, scales them and mirrors them."""

from dataclasses import dataclass
from typing import Any

from netrun.plan.graph import Array, Op


@dataclass(frozen=True)
class PrepareImages(Op):
    """y = (images - mean) * scale, then mirrored.

    `views` has each image's (top, left, mirrored): where it was cropped, and whether to flip it. The mean is absent,
    one value per channel (channels x 1 x 1), or an uncropped image.
    """

    scale: float

    def compute(self, xp: Any, images: Array, views: Array, mean: Array | None) -> Array:
        y = images.astype("float32")
        if mean is not None and mean.size > len(mean):
            rows = views[:, 0, None, None] + xp.arange(y.shape[2])[:, None]
            columns = views[:, 1, None, None] + xp.arange(y.shape[3])
            y = y - mean[:, rows, columns].swapaxes(0, 1)
        elif mean is not None:
            y = y - mean
        return xp.where(views[:, 2, None, None, None] != 0, y[..., ::-1], y) * self.scale
