"""Layers that bring data into the net."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netrun import randomness
from netrun.data.batches import Batcher
from netrun.data.database import open_database
from netrun.data.loader import Loader
from netrun.errors import located, require
from netrun.formats import datum
from netrun.formats.blobs import Floats, read_mean
from netrun.formats.files import resolve
from netrun.formats.upgrade import TRANSFORM_FIELDS
from netrun.layer_types.base import ANY, Builder, LayerType
from netrun.layer_types.source import Source
from netrun.plan import ops
from netrun.plan.graph import REAL, Value

MOST_PREFETCHED = 64  # batches


class Input(LayerType):
    """Tops that the user fills. One shape serves all of them, or each has its own."""

    bottoms, tops = (0, 0), (1, ANY)
    options = ("input_param",)

    def emit(self, net: Builder) -> list[Value]:
        shapes, count = [tuple(shape.dim) for shape in self.param.shape], len(self.definition.top)
        require(len(shapes) in (1, count), f"give one shape, or one for each of the {count} tops, not {len(shapes)}")
        return [net.input(top, shapes[top % len(shapes)]) for top in range(count)]


class Data(Source):
    """Images and labels from an LMDB, in the order of its keys: cropped, less the mean, scaled and mirrored."""

    bottoms, tops = (0, 0), (1, 2)
    options = ("data_param", "transform_param")

    def setup(self) -> None:
        p, transform = self.param, self.definition.transform_param
        require(p.source, "data_param has no source")
        require(p.batch_size, "batch_size is missing or zero")
        for name in filter(p.HasField, TRANSFORM_FIELDS):
            require(
                getattr(p, name) == getattr(transform, name),
                f"Caffe ignores {name} in a `layer`'s data_param; move it to transform_param, or delete it",
            )
        require(not (transform.force_color and transform.force_gray), "give either force_color or force_gray, not both")
        color = True if transform.force_color or p.force_encoded_color else False if transform.force_gray else None
        self.mean = self._read_mean()
        database = open_database(resolve(p.source, self.context.path))
        shape = self.mean.shape if self.mean is not None and transform.mean_file else None
        batcher = Batcher(database, transform.crop_size, self.training, transform.mirror, color, shape)
        [(key, first)], _ = database.read(b"", 1)
        with located(batcher.name(key)):
            encoded = datum.is_encoded(first)
        self.loader = Loader(batcher, p.batch_size, min(p.prefetch, MOST_PREFETCHED), encoded, self.context.seed)
        if p.rand_skip:
            self.skip_to(randomness.derive(self.context.seed, "skip") % p.rand_skip)

    def _read_mean(self) -> Floats | None:
        transform = self.definition.transform_param
        require(not (transform.mean_file and transform.mean_value), "give either mean_file or mean_value, not both")
        if transform.mean_file:
            return read_mean(resolve(transform.mean_file, self.context.path))
        return np.array(transform.mean_value).reshape(-1, 1, 1) if transform.mean_value else None

    def upcoming(self) -> Hashable:
        images = self.loader.peek().images
        return images.shape, images.dtype

    def emit(self, net: Builder) -> list[Value]:
        batch, mean = self.loader.peek(), None
        samples, channels = batch.images.shape[:2]
        if self.mean is not None:
            count = len(self.mean)
            require(
                count in (1, channels), f"give one mean_value, or one for each of the {channels} channels, not {count}"
            )
            mean = net.constant(np.broadcast_to(self.mean, (channels, *self.mean.shape[1:])))
        images = net.feed(batch.images.shape, "uint8" if batch.images.dtype == np.uint8 else REAL)
        views, labels = net.feed(batch.views.shape, "int32"), net.feed((samples,))
        return [net.apply(ops.PrepareImages(self.definition.transform_param.scale), images, views, mean), labels]

    def feed(self, values: Sequence[Value], moment: tuple[int, ...]) -> Sequence[NDArray[Any]]:
        batch = self.loader.take()
        name, keys = self.loader.batcher.name, batch.keys
        self.name_sample = lambda sample: name(keys[sample])
        return batch.images, batch.views, batch.labels
