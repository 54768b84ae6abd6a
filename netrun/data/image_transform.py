"""The steps from an image's pixels to a net's input, which training, `predict` and `convert` share."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from netrun.data.resizing import with_shorter_side
from netrun.errors import shape_text
from netrun.formats import schema
from netrun.formats.files import resolve
from netrun.formats.schema import Message
from netrun.formats.weights.blobs import Floats, read_mean
from netrun.plan.graph import Shape


@dataclass(frozen=True)
class ImageTransform:
    """Decode, resize, crop, subtract the mean, and multiply by the scales. As text, it is those steps in testing.

    The mean and `channel_scale` have the channels in the order that the net takes.
    """

    color: bool | None = None  # colour or grey; None leaves that to the records
    size: Shape | None = None  # height and width, or the shorter side, or () for no resizing; None if it is not known
    sizing: str = ""  # the resizing in words
    warps: bool = False  # the resizing leaves only the crop, so only the centre of a mean image is used
    resize_param: Message | None = field(default=None, compare=False)  # SSD's details of the resizing
    crop: int = 0  # 0 for none
    crop_sides: Shape = ()  # the height and width of a crop that is stated by those
    mirror: bool = False
    mean_file: str = ""
    mean_value: tuple[float, ...] = ()
    mean_image: Floats | None = field(default=None, compare=False)  # the values of a mean file that weights carry
    scale: float = 1
    channel_scale: tuple[float, ...] = ()
    rgb: bool = False  # else BGR
    net_path: Path = Path()  # of the file that names the mean file

    @classmethod
    def of(cls, given: Message, net_path: Path) -> "ImageTransform":
        """The transform that a layer's transform_param states."""
        return cls(
            resize_param=schema.optional(given, "resize_param"),
            crop=given.crop_size,
            crop_sides=(given.crop_h, given.crop_w) if given.crop_h and not given.crop_size else (),
            mirror=given.mirror,
            mean_file=given.mean_file,
            mean_value=tuple(given.mean_value),
            scale=given.scale,
            channel_scale=tuple(given.channel_scale),
            rgb=given.rgb,
            net_path=net_path,
        )

    def as_message(self) -> Message:
        """The transform_param that states it, but for the colour, the resizing, `crop_sides` and `mean_image`."""
        return type(schema.LayerParameter().transform_param)(
            crop_size=self.crop or None,
            mirror=self.mirror or None,
            mean_file=self.mean_file or None,
            mean_value=self.mean_value,
            scale=None if self.scale == 1 else self.scale,
            channel_scale=self.channel_scale,
            rgb=self.rgb or None,
        )

    def read_mean(self) -> Floats | None:
        """An uncropped image, or channels x 1 x 1."""
        if self.mean_file:
            return read_mean(resolve(self.mean_file, self.net_path))
        return np.array(self.mean_value, np.float32).reshape(-1, 1, 1) if self.mean_value else self.mean_image

    def resized(self, height: int, width: int) -> Shape:
        """The size that an image has before it is cropped."""
        if self.size and len(self.size) == 1:
            return with_shorter_side((height, width), self.size[0])
        return self.size or (height, width)

    def __str__(self) -> str:
        image = self.mean_file or "the mean image in the caffemodel" * (self.mean_image is not None)
        mean, order = image or _listed(self.mean_value), "RGB" if self.rgb else "BGR"
        color = {True: order, False: "grey", None: f"{order} if in colour"}[self.color]
        scales = tuple(self.scale * each for each in self.channel_scale or (1,))
        crop = (self.crop, self.crop) if self.crop else self.crop_sides
        steps = {
            self.sizing or "size them as the training images were": self.sizing or crop,
            f"crop the central {shape_text(crop)}": crop and not self.warps,
            f"subtract {'the centre of ' * bool(image and crop)}{mean}": mean,
            f"multiply by {_listed(scales)}": scales != (1,),
        }
        return ", then ".join([f"take pixels from 0 to 255 ({color})", *filter(steps.get, steps)])


def _listed(values: tuple[float, ...]) -> str:
    return ", ".join(f"{value:g}" for value in values)
