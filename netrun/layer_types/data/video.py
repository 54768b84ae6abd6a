"""The layer that reads videos as folders of frames."""

import functools
from dataclasses import replace

import numpy as np

from netrun.data.batches import Batcher
from netrun.data.image_transform import ImageTransform
from netrun.data.images import ImageBatcher
from netrun.data.video_frames import Videos
from netrun.errors import require, shape_text
from netrun.formats.weights.blobs import Floats
from netrun.layer_types.data.base import Guess
from netrun.layer_types.data.images import ImageFiles
from netrun.layer_types.data.source import PREFETCHED, Source
from netrun.plan.graph import Shape


class VideoData(ImageFiles):
    """TSN's videos: new_length frames from each of num_segments equal parts, stacked as channels.

    Each line of `source` has a folder of frames, their number and a label. Training draws where the frames start and,
    with multi_scale or fix_crop, the crop's size and corner. The mean_values repeat over the frames.
    """

    options = ("video_data_param", "transform_param")

    def setup(self) -> None:
        super().setup()
        p, t = self.param, self.definition.transform_param
        require(
            p.HasField("modality"),
            "netrun's VideoData is TSN's, and needs a modality. video-caffe's and C3D's forks mean another layer, "
            "whose list has a first frame where TSN's has the number of frames",
        )
        require(p.new_length and p.num_segments, "new_length and num_segments must be at least 1")
        require(all(0 < ratio <= 1 for ratio in t.scale_ratios), "scale_ratios must be above 0 and at most 1")
        require(t.max_distort >= 0, "max_distort cannot be negative")
        require(not self.augmentation.active, "of the augmentations, it takes only its own fork's")

    @property
    def transform(self) -> ImageTransform:
        given, p = ImageTransform.of(self.definition.transform_param, self.context.path), self.param
        size = (p.new_height, p.new_width) if p.new_height else ()
        return replace(given, size=size, sizing=f"resize to {shape_text(size)}" if size else "")

    @functools.cached_property
    def images(self) -> Videos:
        return Videos(self.source, self.param, self.definition.transform_param, self.training)

    def mean_of(self, channels: int) -> Floats | None:
        repeats = self.mean is not None and self.transform.mean_value and channels % len(self.mean) == 0
        return np.resize(self.transform.mean_value, (channels, 1, 1)) if repeats else super().mean_of(channels)

    def batcher(self) -> tuple[Batcher, int]:
        videos, t, mean = self.images, self.transform, self.mean
        shape = mean.shape if mean is not None and t.mean_file and not videos.crops else None
        return ImageBatcher(videos, t.crop, self.training, t.mirror and not videos.mirrors, shape), PREFETCHED

    def top_shapes(self) -> list[Shape | Guess | None]:
        p, batch, t = self.param, self.param.batch_size, self.transform
        channels = p.num_segments * p.new_length * (2 if p.modality == p.FLOW else 1 if p.grayscale else 3)
        if sides := (t.crop, t.crop) if t.crop else t.size:
            return [(batch, channels, *sides), (batch,)]
        return [next(iter(Source.top_shapes(self)), None), (batch,)]
