"""The layer that reads sentences."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from netrun.data.batches import Batcher
from netrun.data.text import RESERVED, TextBatcher, read_vocabulary
from netrun.errors import require
from netrun.formats.files import resolve
from netrun.formats.schema import Message
from netrun.layer_types.base import Builder
from netrun.layer_types.data.source import Source
from netrun.plan.graph import Shape, Value

MOST_WORDS = 2**24  # that a float32 can number
MOST_STEPS = 2**16


def vocabulary_of(param: Message, named_in: Path) -> list[str]:
    """The words that a text_data_param numbers, in order."""
    # Were it to default to the source, a test text would silently be numbered differently from the training text.
    require(param.vocabulary, "text_data_param has no vocabulary; name the training text there, in every phase")
    require(
        len(RESERVED) < param.vocabulary_size <= MOST_WORDS,
        f"vocabulary_size must be from {len(RESERVED) + 1} to {MOST_WORDS:,}",
    )
    return read_vocabulary(resolve(param.vocabulary, named_in), param.vocabulary_size)


class TextData(Source):
    """A text's lines as sentences, packed into streams. The tops, each steps x batch_size, are the words' numbers,
    cont, which is 0 where a sentence starts, and the next words' numbers, which are -1 where a stream is padded.
    """

    tops = (3, 3)
    options = ("text_data_param",)
    batch_axis = 1

    def top_shapes(self) -> list[Shape]:
        return [(self.param.steps, self.param.batch_size)] * 3

    @functools.cached_property
    def words(self) -> list[str]:
        return vocabulary_of(self.param, self.context.path)

    def batcher(self) -> tuple[Batcher, int]:
        p = self.param
        require(0 < p.steps <= MOST_STEPS, f"steps must be from 1 to {MOST_STEPS:,}")
        return TextBatcher(self.source, self.words, p.steps, p.shuffle), 0

    def emit(self, net: Builder) -> list[Value]:
        return [net.feed(array.T.shape) for array in self.loader.peek().arrays]

    def feed(self, values: Sequence[Value], moment: tuple[int, ...]) -> Sequence[NDArray[Any]]:
        return [array.T.copy() for array in super().feed(values, moment)]
