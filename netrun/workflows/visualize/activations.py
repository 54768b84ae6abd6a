"""Runs images through a net as far as one layer."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from numpy.typing import NDArray

from netrun.errors import DataError, located, require, shape_text, suggestion
from netrun.formats import schema
from netrun.formats.definitions.prototxt import NetDefinition, read_net
from netrun.formats.files import PathLike
from netrun.formats.schema import Message
from netrun.layer_types.data.images import ImageSource
from netrun.layer_types.data.source import Source, stop_after_one_pass
from netrun.net import Net
from netrun.net.definition.deploy import deploy_net
from netrun.net.definition.graph import NetGraph
from netrun.net.definition.input_shapes import InputShapes
from netrun.net.definition.model_card import read_card
from netrun.net.definition.probe import filtering_op
from netrun.net.definition.receptive_field import receptive_fields
from netrun.net.definition.wiring import NetChoice
from netrun.plan import ops
from netrun.workflows.image_files import Overrides, Photos, image_files, photo_net, recipe_for, require_no_preprocessing


@dataclass(frozen=True)
class Subject:
    """A layer of a trained net, and what it is shown: image files and folders, or else the TEST phase's own data."""

    model: PathLike
    weights: PathLike
    images: Sequence[PathLike] = ()
    layer: str | None = None  # by default, the last convolution that makes a map
    overrides: Overrides = field(default_factory=Overrides)
    input_shapes: InputShapes | None = None
    level: int = 0
    stages: Sequence[str] = ()


class Sample(NamedTuple):
    name: str
    image: NDArray[Any]  # as the net sees it, but before the mean is taken off
    maps: NDArray[Any]  # one for each channel; the next sample may overwrite them


def named_layer(layers: Sequence[Message], name: str, model: PathLike) -> int:
    names = [spec.name for spec in layers]
    require(name in names, f"{model} has no layer {name!r}{suggestion(name, names)}")
    return names.index(name)


class Activations:
    """The values of a layer's top for each image, after the layers that work on it in place, such as its ReLU."""

    def __init__(self, subject: Subject) -> None:
        model = subject.model
        definition, self.paths = read_net(model), image_files(subject.images) if subject.images else []
        self._photos, self.rgb = None, bool(subject.overrides.rgb and not self.paths)  # whether the samples are
        if self.paths:
            deployment = deploy_net(definition, subject.input_shapes, subject.level, subject.stages)
            with located(str(model)):
                self._photos = Photos(self.paths, recipe_for(deployment, subject.overrides, read_card(subject.weights)))
            net = photo_net(
                self._shortened(deployment.definition, subject), self._photos, 1, [subject.weights], [self._blob]
            )
        else:
            require_no_preprocessing((), replace(subject.overrides, rgb=None), subject.input_shapes)
            shortened = self._shortened(definition, subject)
            net = Net(shortened, schema.TEST, subject.weights, subject.level, subject.stages, keep=[self._blob], seed=0)
        net.require_filled()
        self._net, self._sources = net, net.wiring.of_type(Source)
        require(self._sources, f"{model} reads no data of its own; give image files, or a folder of them")
        self.count = self._sources[0].records
        shapes = {name: blob.shape for name, blob in net.blobs.items()}
        image = self._sources[0].definition.top[0]
        fields = receptive_fields(NetGraph(net.wiring, shapes, dry=True), image) if len(shapes[image]) == 4 else {}
        require(
            self._blob in fields and len(shapes[self._blob]) == 4,
            f"{model}: the layer {self.layer!r} makes {shape_text(shapes[self._blob])}, which is no map of an image",
        )
        self.field = fields[self._blob]

    def __iter__(self) -> Iterator[Sample]:
        """One pass through the images."""
        net, source, numbers = self._net, self._sources[0], itertools.count()
        for _ in range(stop_after_one_pass(self._sources)):
            batch = source.loader.peek()
            net.run_batch()
            for row, (image, maps) in enumerate(zip(batch.arrays[0], net.blobs[self._blob].values.read(), strict=True)):
                if self._photos and isinstance(problem := self._photos.loaded.pop(next(numbers)), DataError):
                    raise DataError(f"{batch.name(row)}: {problem}")
                mirrored = isinstance(source, ImageSource) and batch.arrays[1][row, 2]
                yield Sample(batch.name(row), image[..., ::-1] if mirrored else image, maps)

    def _shortened(self, definition: NetDefinition, subject: Subject) -> NetDefinition:
        """Chooses the layer, and leaves out those after it."""
        choice = NetChoice(definition, schema.TEST, subject.level, subject.stages)
        layers, indices = NetGraph.of(choice).layers, choice.indices()
        if subject.layer is None:
            convolutions = (each for each in layers if isinstance(filtering_op(each), ops.Convolution))
            mapping = [each.spec for each in convolutions if not each.tops[0] or math.prod(each.tops[0][2:]) > 1]
            require(mapping, f"{subject.model} has no convolution; name a layer with --layer")
            spec = mapping[-1]
        else:
            spec = layers[named_layer([each.spec for each in layers], subject.layer, subject.model)].spec
        require(spec.top, f"the layer {spec.name!r} has no top")
        self.layer, self._blob = spec.name, spec.top[0]
        last = max(index for index, each in zip(indices, layers, strict=True) if self._blob in each.spec.top)
        net = schema.NetParameter(state=definition.message.state, layer=definition.message.layer[: last + 1])
        return replace(definition, message=net)
