"""Reads and writes protobuf messages a field at a time, so that a large one is never whole in memory."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from netrun.errors import FileError
from netrun.formats.limits import MOST_WEIGHT_BYTES

Pieces = Sequence[Any]  # each is bytes, or an array of them

_NUMBER, _SIZED, _FOUR_BYTES = 0, 2, 5  # protobuf's wire types


def find_fields(file: BinaryIO) -> Iterator[tuple[int | None, int, int]]:
    """Yields the number, start and size of each field of the file's message. One that is only a value has no number.

    A field that runs past the end of the file is still yielded, and then raises DecodeError.
    """
    end = file.seek(0, os.SEEK_END)
    file.seek(0)
    while file.tell() < end:
        number, wire_type = divmod(_read_varint(file), 8)
        if not number or wire_type not in (_NUMBER, _SIZED, _FOUR_BYTES):
            raise DecodeError
        size = 4 if wire_type == _FOUR_BYTES else _read_varint(file) * (wire_type == _SIZED)
        start = file.tell()
        yield number if wire_type == _SIZED else None, start, size
        if start + size > end:
            raise DecodeError
        file.seek(start + size)


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return value
    raise DecodeError


def raw(array: NDArray[Any]) -> NDArray[np.uint8]:
    """Returns the array's bytes, without a copy if it is contiguous."""
    return array.ravel().view(np.uint8)


def field(message: Any, name: str, pieces: Pieces) -> list[Any]:
    """Returns one entry of the message's field, which may follow the bytes of its other fields."""
    header = bytearray()
    for number in message.DESCRIPTOR.fields_by_name[name].number << 3 | _SIZED, sum(map(len, pieces)):  # tag and length
        while number > 127:
            header.append(number & 127 | 128)
            number >>= 7
        header.append(number)
    return [header, *pieces]


def write_pieces(path: Path, pieces: Iterable[Any]) -> None:
    """Writes a message's pieces as they come. Raises an error if they are more than protobuf can read."""
    size = 0
    with path.open("wb") as file:
        for piece in pieces:
            if (size := size + len(piece)) <= MOST_WEIGHT_BYTES:
                file.write(piece)
    if size > MOST_WEIGHT_BYTES:
        raise FileError(f"{path.name} would take {size / 2**30:.1f} GiB, but its format holds at most 2")
