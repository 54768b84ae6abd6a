"""Sentences as numbered words, packed into streams of one length."""

import bisect
import unicodedata
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from netrun.data.batches import Batch, Place, epochs, permutation
from netrun.errors import FileError
from netrun.formats.datasets import lists

RESERVED = "<eos>", "<unk>"
BOUNDARY, UNKNOWN = 0, 1  # their numbers
PADDING = -1  # the label of a step that no sentence fills


def _read_words(path: Path) -> Iterator[list[str]]:
    for number, line in lists.read_lines(path):
        try:
            line.encode()
        except UnicodeEncodeError:
            raise FileError(f"{path}:{number}: this line is not UTF-8 text; save the file as UTF-8") from None
        yield unicodedata.normalize("NFC", line).split()


def read_vocabulary(path: Path, size: int) -> list[str]:
    """The reserved words and then the text's commonest, `size` at most.

    Among equals the earlier comes first, so a list of a vocabulary's words gives that vocabulary again.
    """
    counts = Counter(word for words in _read_words(path) for word in words if word not in RESERVED)
    return [*RESERVED, *(word for word, _ in counts.most_common(size - len(RESERVED)))]


def read_sentences(path: Path, vocabulary: Sequence[str]) -> Iterator[list[int]]:
    """The numbers of each line's words, between two boundaries."""
    numbers = {word: number for number, word in enumerate(vocabulary)}
    for words in _read_words(path):
        yield [BOUNDARY, *(numbers.get(word, UNKNOWN) for word in words), BOUNDARY]


def pack(lengths: Sequence[int], room: int) -> list[list[int]]:
    """Shares out the lengths' indices among streams that hold `room` each: the longest first, where it fits best."""
    streams: list[list[int]] = []
    with_gap: dict[int, list[list[int]]] = defaultdict(list)
    gaps: list[int] = []  # the sizes that some stream has, in order
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        at = bisect.bisect_left(gaps, lengths[index])
        if at < len(gaps):
            gap = gaps[at]
            stream = with_gap[gap].pop()
            if not with_gap[gap]:
                del gaps[at]
        else:
            gap, stream = room, []
            streams.append(stream)
        stream.append(index)
        gap -= lengths[index]
        if not with_gap[gap]:
            bisect.insort(gaps, gap)
        with_gap[gap].append(stream)
    return sorted(streams)


class TextBatcher:
    """Makes batches of streams of `steps` words: their numbers, their cont flags and the next words.

    A stream holds whole sentences, and needs no state from another, so streams can be shuffled or shared among ranks.
    A sentence longer than a stream is cut into pieces, which each start from zero state.
    """

    def __init__(self, path: Path, vocabulary: Sequence[str], steps: int, shuffle: bool) -> None:
        self._path, self._shuffle = path, shuffle
        text, starts, lengths = array("i"), array("q"), array("i")
        for sentence in read_sentences(path, vocabulary):
            for start in range(0, len(sentence) - 1, steps):
                starts.append(len(text) + start)
                lengths.append(min(steps, len(sentence) - 1 - start))
            text.extend(sentence)
        streams = pack(lengths, steps)
        self.size, numbers = len(streams), np.asarray(text)
        self._tables = words, cont, labels = [
            np.full((self.size, steps), value, dtype)
            for value, dtype in ((BOUNDARY, np.int32), (0, np.int8), (PADDING, np.int32))
        ]
        for row, stream in enumerate(streams):
            at = 0
            for piece in stream:
                start, length = starts[piece], lengths[piece]
                words[row, at : at + length] = numbers[start : start + length]
                cont[row, at + 1 : at + length] = 1
                labels[row, at : at + length] = numbers[start + 1 : start + 1 + length]
                at += length

    def place_at(self, position: int) -> Place:
        return Place(position, b"")

    def make(self, start: Place, count: int, seed: int) -> Batch:
        rows = np.concatenate(
            [
                permutation(self.size, seed, epoch)[first:stop] if self._shuffle else np.arange(first, stop)
                for epoch, first, stop in epochs(start.position, count, self.size)
            ]
        )
        arrays = tuple(table[rows].astype(np.float32) for table in self._tables)
        return Batch(arrays, lambda _: f"a stream of {self._path}", self.place_at(start.position + count))
