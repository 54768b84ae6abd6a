"""SSD's default boxes."""

import itertools
import math

import numpy as np
from numpy.typing import NDArray

from netrun.errors import require, shape_text
from netrun.formats.schema import Message
from netrun.layer_types.base import Builder, LayerType, require_axes
from netrun.plan import ops
from netrun.plan.graph import Shape, Value
from netrun.plan.symbolic import step

MOST_PRIORS = 1 << 22  # of one layer; SSD512 has 24,564 in all


class PriorBox(LayerType):
    """Boxes around each pixel of the first bottom, as shares of the image, which is the second.

    The top is 1 x 2 x 4n: the boxes' left, top, right and bottom, and then their variances.
    """

    bottoms = (2, 2)
    options = ("prior_box_param",)
    discards = True
    in_pixels: type[float] = int  # SSD cuts the given sizes to whole pixels

    def setup(self) -> None:
        p = self.param
        require(p.min_size, "min_size is missing")
        for name in "min_size", "max_size", "aspect_ratio", "variance":
            require(all(0 < value < math.inf for value in getattr(p, name)), f"each {name} must be above 0")
        require(
            len(p.max_size) in (0, len(p.min_size)) and all(map(float.__lt__, p.min_size, p.max_size)),
            "give no max_size, or for each min_size a larger one",
        )
        require(len(p.variance) in (0, 1, 4), f"give one variance or four, not {len(p.variance)}")
        require(len(p.offset_h) == len(p.offset_w), "give as many offset_h as offset_w")
        require(not (p.offset_h and p.HasField("offset")), "give either offset or offset_h and offset_w, not both")
        self.variances = (list(p.variance or [0.1]) * 4)[:4]
        self.image, self.steps = self._pair("img_size", "img"), self._pair("step", "step")
        self.offsets = list(zip(p.offset_w, p.offset_h, strict=True)) or [(p.offset, p.offset)]
        self.sizes = self._sizes()

    def _pair(self, both: str, stem: str) -> tuple[float, float] | None:
        """A height and a width, if the definition fixes them."""
        p, names = self.param, (f"{stem}_h", f"{stem}_w")
        apart = any(map(p.HasField, names))
        require(not (apart and p.HasField(both)), f"give either {both} or {' and '.join(names)}, not both")
        if not (apart or p.HasField(both)):
            return None
        height, width = (getattr(p, name if apart else both) for name in names)
        require(height > 0 and width > 0, f"{' and '.join(names) if apart else both} must be above 0")
        return height, width

    def _sizes(self) -> list[tuple[float, float]]:
        """The width and height of each box around a centre."""
        p, ratios, sizes = self.param, [1.0], list[tuple[float, float]]()
        for ratio in p.aspect_ratio:
            if all(abs(ratio - other) >= 1e-6 for other in ratios):
                ratios += [ratio, 1 / ratio] if p.flip else [ratio]
        for small, large in itertools.zip_longest(map(self.in_pixels, p.min_size), map(self.in_pixels, p.max_size)):
            square, *others = ((small * math.sqrt(ratio), small / math.sqrt(ratio)) for ratio in ratios)
            between = [] if large is None else [(math.sqrt(small * large), math.sqrt(small * large))]
            sizes += square, *between, *others
        return sizes

    @step
    def priors(self, sides: Shape, image: Shape) -> NDArray[np.float64]:
        """The top, for the heights and widths of the two bottoms."""
        count, (height, width) = math.prod(sides) * len(self.sizes) * len(self.offsets), self.image or image
        require(0 < count <= MOST_PRIORS, f"it would make {count:,} boxes, but must make from 1 to {MOST_PRIORS:,}")
        require(height and width, f"the image is {shape_text(image)}")
        steps = self.steps or (height / sides[0], width / sides[1])
        pixels = np.indices(sides)[::-1].reshape(2, -1).T
        centres = (pixels[:, None, None] + np.array(self.offsets)) * steps[::-1]
        reach = np.array(self.sizes)[:, None] / 2
        boxes = np.concatenate([centres - reach, centres + reach], 3) / (width, height, width, height)
        boxes = boxes.clip(0, 1) if self.param.clip else boxes
        return np.stack([boxes, np.broadcast_to(self.variances, boxes.shape)]).reshape(1, 2, -1)

    def emit(self, net: Builder, x: Value, image: Value) -> Value:
        require_axes(x, 4)
        require_axes(image, 4)
        return net.apply(ops.Copy(), net.constant(self.priors(x.shape[2:], image.shape[2:])))


def count_priors(param: Message, offsets: Shape, scores: Shape, priors: Shape) -> int:
    """The number of priors, if the shapes of these bottoms agree with it and with the options."""
    require(
        len(priors) >= 3 and priors[1] == 2 and priors[2] % 4 == 0 and math.prod(priors[3:]) == 1 <= priors[0],
        f"the third bottom must come from PriorBox layers, but it is {shape_text(priors)}",
    )
    count, classes = priors[2] // 4, param.num_classes
    require(offsets and offsets[:1] == scores[:1], "the first two bottoms must have equally many samples")
    for what, shape, each in (
        ("offsets", offsets, 4 if param.share_location else 4 * classes),
        ("scores", scores, classes),
    ):
        given = math.prod(shape[1:])
        hint = "; the PriorBox of some forks, such as TextBoxes and FaceBoxes, makes more boxes than SSD's"
        need = f"{count} priors need {count * each} {what}, {each} each, but got {given}"
        require(given == count * each, need + hint * (given > count * each))
    return count
