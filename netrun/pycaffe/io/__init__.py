"""Images and arrays, on their way into nets and messages."""

from netrun.pycaffe.exports import on_request
from netrun.pycaffe.io.images import load_image, oversample, resize_image
from netrun.pycaffe.io.messages import (
    array_to_blobproto,
    array_to_datum,
    arraylist_to_blobprotovector_str,
    blobproto_to_array,
    blobprotovector_str_to_arraylist,
    datum_to_array,
)
from netrun.pycaffe.io.transformer import Transformer
from netrun.pycaffe.proto import caffe_pb2

__all__ = [
    "Transformer",
    "array_to_blobproto",
    "array_to_datum",
    "arraylist_to_blobprotovector_str",
    "blobproto_to_array",
    "blobprotovector_str_to_arraylist",
    "caffe_pb2",
    "datum_to_array",
    "load_image",
    "oversample",
    "resize_image",
]


__getattr__ = on_request(__name__, "np resize skimage zoom")
