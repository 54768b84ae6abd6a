"""Encodes and decodes the Datum and AnnotatedDatum messages that are a database's records."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from netrun.errors import DataError, shape_text
from netrun.formats import schema
from netrun.formats.datasets import images
from netrun.formats.datasets.images import Image
from netrun.formats.datasets.targets import Boxes, Mask, Sample, Target, mask_of
from netrun.formats.schema import Message

# float_data is stored as a tag before each value. NumPy handles that form many times faster than protobuf does.
_TAGGED_FLOAT, _FLOAT_TAG = np.dtype([("tag", "u1"), ("value", "<f4")]), 6 << 3 | 5
_ANNOTATED = b"\x0a"  # an AnnotatedDatum starts with a message as field 1, where a Datum has a number
LONGEST_FRAME = 64  # bytes of a record that are not its values
MOST_FRAMES = 2**15  # that a RecordLayout remembers: one for each label


def encode(image: Image, target: Target | None = None) -> bytes:
    """A record that holds an image's pixels."""
    channels, height, width = image.shape
    datum = schema.Datum(channels=channels, height=height, width=width)
    if image.dtype == np.uint8:
        datum.data = image.tobytes()
        return _with_target(datum, target)
    floats = np.empty(image.shape, _TAGGED_FLOAT)
    floats["tag"], floats["value"] = _FLOAT_TAG, image
    return _with_target(datum, target) + floats.tobytes()


def encode_file(content: bytes, target: Target, shape: tuple[int, ...] = ()) -> bytes:
    """A record that holds an image file. SSD's fork needs the image's shape with its boxes."""
    sides = dict(zip(("channels", "height", "width"), shape, strict=True)) if isinstance(target, Boxes) else {}
    return _with_target(schema.Datum(data=content, encoded=True, **sides), target)


def _with_target(datum: Message, target: Target | None) -> bytes:
    if isinstance(target, Boxes):
        datum.label = -1
        annotated = schema.AnnotatedDatum(datum=datum, type="BBOX")
        for label, rows in itertools.groupby(target.rows.tolist(), lambda row: row[0]):
            group = annotated.annotation_group.add(group_label=int(label))
            for _, instance, xmin, ymin, xmax, ymax, difficult in rows:
                box = {"xmin": xmin, "ymin": ymin, "xmax": xmax, "ymax": ymax, "difficult": bool(difficult)}
                group.annotation.add(instance_id=int(instance), bbox=box)
        return annotated.SerializeToString()
    if isinstance(target, Mask):
        datum.mask = images.encode(target.values, "png")
    elif isinstance(target, np.ndarray):
        datum.labels.extend(target.tolist())
    elif target is not None:
        datum.label = target
    return datum.SerializeToString()


def _parse(record: bytes, kind: Any = schema.Datum) -> Message:
    try:
        return kind.FromString(record)
    except DecodeError:
        raise DataError("it is damaged, or is not a Datum") from None


def is_plain(record: bytes) -> bool:
    """Whether the record holds just pixels and a label."""
    return not record.startswith(_ANNOTATED) and _is_plain(_parse(record))


def _is_plain(datum: Message) -> bool:
    return not (datum.encoded or datum.labels or datum.HasField("mask"))


def decode(record: bytes, color: bool | None = None) -> Sample:
    """The record's image and target. `color` forces an encoded image to BGR (True) or grey (False)."""
    if record.startswith(_ANNOTATED):
        annotated = _parse(record, schema.AnnotatedDatum)
        datum = annotated.datum
        return _image(datum, color), _boxes(annotated) if annotated.HasField("type") or datum.label < 0 else datum.label
    datum = _parse(record)
    image = _image(datum, color)
    if datum.HasField("mask"):
        return image, mask_of(image, images.decode_indices(datum.mask))
    return image, np.array(datum.labels, np.float32) if datum.labels else datum.label


def _image(datum: Message, color: bool | None) -> Image:
    content = datum.data
    if datum.encoded:
        return images.decode(content, color)
    shape = channels, height, width = datum.channels, datum.height, datum.width
    values: Image = np.frombuffer(content, np.uint8) if content else np.array(datum.float_data, np.float32)
    if min(shape) < 1 or values.size != channels * height * width:
        raise DataError(f"its shape is {shape_text(shape)}, but it holds {values.size} values")
    return values.reshape(shape)


def _boxes(annotated: Message) -> Boxes:
    rows = [
        (group.group_label, each.instance_id, (box := each.bbox).xmin, box.ymin, box.xmax, box.ymax, box.difficult)
        for group in annotated.annotation_group
        for each in group.annotation
    ]
    boxes = np.array(rows, np.float32).reshape(-1, 7)
    if not np.isfinite(boxes).all():
        raise DataError("a corner of one of its boxes is not a finite number")
    return Boxes(boxes)


class RecordLayout:
    """Where a record that is not encoded has its values. Records like it are then read without parsing those."""

    def __init__(self, record: bytes) -> None:
        image, _ = decode(record)
        self.shape, self._floats = image.shape, image.dtype != np.uint8
        if self._floats:  # they follow the label, whose length varies, and precede only a flag
            flag = 2 * _parse(record).HasField("encoded")
            self._bytes, self._opening = image.size * _TAGGED_FLOAT.itemsize, b""
            self._start, self._stop = -flag - self._bytes, -flag or 2**62
        else:
            self._bytes = image.size
            self._opening = schema.Datum(data=bytes(image.size)).SerializeToString()[: -image.size]  # tag and length
            self._start = record.find(self._opening) + len(self._opening)
            self._stop = self._start + image.size
        self._label = functools.lru_cache(MOST_FRAMES)(functools.partial(_framed_label, self.shape, self._opening))

    def decode(self, records: Sequence[bytes]) -> tuple[NDArray[Any], list[int]] | None:
        """The images and labels, or None if any record is laid out otherwise."""
        start, stop, label = self._start, self._stop, self._label
        if max(map(len, records)) > self._bytes + LONGEST_FRAME:
            return None
        labels: list[Any] = [label(record[:start], record[stop:]) for record in records]
        images = None if None in labels else self._images(b"".join([r[start:stop] for r in records]), len(records))
        return None if images is None else (images, labels)

    def decode_one(self, record: bytes) -> tuple[Image, int] | None:
        """Returns a view of the record's image, and its label, or None if it is laid out otherwise."""
        view = memoryview(record)
        if len(view) > self._bytes + LONGEST_FRAME:
            return None
        label = self._label(bytes(view[: self._start]), bytes(view[self._stop :]))
        images = self._images(view[self._start : self._stop], 1)
        return None if label is None or images is None else (images[0], label)

    def _images(self, content: bytes | memoryview, count: int) -> NDArray[Any] | None:
        if len(content) != count * self._bytes:
            return None
        if not self._floats:
            return np.frombuffer(content, np.uint8).reshape(count, *self.shape)
        values = np.frombuffer(content, _TAGGED_FLOAT).reshape(count, *self.shape)
        return values["value"] if (values["tag"] == _FLOAT_TAG).all() else None


def _framed_label(shape: tuple[int, ...], opening: bytes, before: bytes, after: bytes) -> int | None:
    """The label, if these are what surrounds the values of an image of this shape."""
    try:
        frame = schema.Datum.FromString(before.removesuffix(opening))
        frame.MergeFromString(after)
    except DecodeError:
        return None
    alike = before.endswith(opening) and (frame.channels, frame.height, frame.width) == shape
    return frame.label if alike and _is_plain(frame) and not (frame.HasField("data") or frame.float_data) else None
