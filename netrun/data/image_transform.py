"""The steps from an image's pixels to a net's input, which training, `predict` and `convert` share."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from netrun.formats.files import resolve
from netrun.formats.weights.blobs import Floats, read_mean
from netrun.plan.graph import Shape


@dataclass(frozen=True)
class ImageTransform:
    """Decode, resize, crop, subtract the mean, and multiply by `scale`. As text, it is those steps in testing."""

    color: bool | None = None  # BGR or grey; None leaves that to the records
    size: Shape | None = None  # height and width, or the shorter side, or () for no resizing; None if it is not known
    sizing: str = ""  # the resizing in words
    warps: bool = False  # the resizing leaves only the crop, so only the centre of a mean image is used
    crop: int = 0  # 0 for none
    mirror: bool = False
    mean_file: str = ""
    mean_value: tuple[float, ...] = ()
    scale: float = 1
    net_path: Path = Path()  # of the file that names the mean file

    def read_mean(self) -> Floats | None:
        """An uncropped image, or channels x 1 x 1."""
        if self.mean_file:
            return read_mean(resolve(self.mean_file, self.net_path))
        return np.array(self.mean_value, np.float32).reshape(-1, 1, 1) if self.mean_value else None

    def resized(self, height: int, width: int) -> Shape:
        """The size that an image has before it is cropped."""
        if self.size and len(self.size) == 1:
            return tuple(round(side * self.size[0] / min(height, width)) for side in (height, width))
        return self.size or (height, width)

    def __str__(self) -> str:
        mean = self.mean_file or ", ".join(f"{value:g}" for value in self.mean_value)
        color = {True: "BGR", False: "grey", None: "BGR if in colour"}[self.color]
        steps = {
            self.sizing or "size them as the training images were": self.sizing or self.crop,
            f"crop the central {self.crop} x {self.crop}": self.crop and not self.warps,
            f"subtract {'the centre of ' * bool(self.mean_file and self.crop)}{mean}": mean,
            f"multiply by {self.scale:g}": self.scale != 1,
        }
        return ", then ".join([f"take pixels from 0 to 255 ({color})", *filter(steps.get, steps)])
