"""What the layers that read a data set in order have in common."""

from netrun.data.batches import Place
from netrun.data.loader import Loader
from netrun.layer_types.base import LayerType


class Source(LayerType, abstract=True):
    """Snapshots store its loader's place, and `netrun test` stops its loader after one pass."""

    loader: Loader

    @property
    def records(self) -> int:
        """How many one pass has."""
        return self.loader.batcher.database.size

    def skip_to(self, position: int) -> None:
        self.loader.seek(Place(position, self.loader.batcher.database.key_at(position)), self.context.seed)

    def reseed(self, seed: int) -> None:
        super().reseed(seed)
        self.loader.seek(self.loader.place, seed)
