"""What every layer that brings data into a net states: its tops' shapes, and which of them are guesses."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from netrun.errors import NetrunError
from netrun.formats.definitions.prototxt import read_net
from netrun.layer_types.base import ANY, Builder, LayerType, Role
from netrun.plan.graph import Shape, Value


@dataclass(frozen=True)
class Guess:
    """A shape that neither a layer's definition nor its data tells, and what it was taken from."""

    shape: Shape
    origin: str


class DataLayer(LayerType, abstract=True):
    """A layer without bottoms. A subclass needs only `top_shapes` and `feed`, and `open` if it reads files."""

    bottoms, tops = (0, 0), (1, ANY)
    role = Role.DATA
    batch_axis = 0  # of each top

    def top_shapes(self) -> Sequence[Shape | Guess | None]:
        """The shape of each top, or None if nothing tells it. The layer may be unopened, and its data missing."""
        raise NotImplementedError

    def emit(self, net: Builder) -> list[Value]:
        return [net.feed(shape) for shape in self.top_shapes() if isinstance(shape, tuple)]


def deployed_shape(blob: str, batch: int, net_path: Path) -> Guess | None:
    """The blob's shape in the deploy.prototxt that by custom lies beside a training net. A batch of 0 keeps its own."""
    with suppress(NetrunError):
        for spec in read_net(path := net_path.with_name("deploy.prototxt")).message.layer:
            if shape := dict(zip(spec.top, spec.input_param.shape, strict=False)).get(blob):
                return Guess((batch, *shape.dim[1:]) if batch else tuple(shape.dim), str(path))
    return None
