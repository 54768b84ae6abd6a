"""Protobuf messages as pieces to write one after another, so that large arrays are never copied into a message."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netrun.errors import FileError
from netrun.formats.weights.caffemodel import SIZE_LIMIT

Pieces = Sequence[Any]  # each is bytes, or an array of them


def raw(array: NDArray[Any]) -> NDArray[np.uint8]:
    return array.ravel().view(np.uint8)


def field(message: Any, name: str, pieces: Pieces) -> list[Any]:
    """One entry of the message's field, which may follow the bytes of its other fields."""
    header = bytearray()
    for number in message.DESCRIPTOR.fields_by_name[name].number << 3 | 2, sum(map(len, pieces)):  # the tag and length
        while number > 127:
            header.append(number & 127 | 128)
            number >>= 7
        header.append(number)
    return [header, *pieces]


def write_pieces(path: Path, pieces: Pieces) -> None:
    if (size := sum(map(len, pieces))) > SIZE_LIMIT:
        raise FileError(f"{path.name} would take {size / 2**30:.1f} GiB, but its format holds at most 2")
    with path.open("wb") as file:
        file.writelines(pieces)
