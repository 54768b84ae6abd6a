"""An error is netrun's, and also of the built-in class that pycaffe raises."""

import pickle

import numpy as np
import pytest
from google.protobuf.message import DecodeError

from netrun import NetrunError, NetSpec, coord_map, draw, io
from netrun import layers as L
from netrun.errors import also, located, require
from tests.helpers import build, layer, source

IMAGE = L.Input()
TRANSFORMER = io.Transformer({"x": (1, 3, 4, 4)})


@pytest.mark.parametrize(
    ("builtin", "mistake"),
    [
        (ValueError, lambda: io.blobproto_to_array(io.caffe_pb2.BlobProto(data=[1, 2, 3]))),
        (ValueError, lambda: io.array_to_datum(np.ones((2, 2)))),
        (TypeError, lambda: io.array_to_datum(np.ones((1, 1, 1)), "cat")),
        (ValueError, lambda: io.datum_to_array(io.caffe_pb2.Datum(channels=1, height=2, width=2, data=b"a"))),
        (DecodeError, lambda: io.blobprotovector_str_to_arraylist(b"\xff")),
        (FileNotFoundError, lambda: io.load_image("absent.png")),
        (ValueError, lambda: io.oversample([np.ones((2, 2, 3))], (3, 3))),
        (ValueError, lambda: TRANSFORMER.set_mean("x", np.ones(2))),
        (TypeError, lambda: L.ReLU("data")),
        (TypeError, lambda: L.Tile(IMAGE, tiles="2").to_proto()),
        (ValueError, lambda: L.Pooling(IMAGE, stride=-1).to_proto()),
        (AttributeError, lambda: L.Tile(IMAGE, tile=2).to_proto()),
        (KeyError, lambda: NetSpec().absent),
        (AttributeError, lambda: NetSpec().absent),
        (KeyError, lambda: NetSpec()["absent"]),
        (RuntimeError, lambda: coord_map.coord_map_from_to(L.InnerProduct(IMAGE, forks_field=1), IMAGE)),
        (AssertionError, lambda: coord_map.crop(L.Pooling(IMAGE, kernel_size=2, stride=2), IMAGE)),
        (ValueError, lambda: draw.get_layer_lr_mult(io.caffe_pb2.LayerParameter(type="ReLU"))),
    ],
)
def test_scripts_catch_what_pycaffe_raises(builtin, mistake):
    with pytest.raises(builtin) as caught:
        mistake()
    assert isinstance(caught.value, NetrunError)


def test_such_an_error_keeps_its_words_and_classes_between_processes():
    with pytest.raises(KeyError) as caught, located("here"), also(KeyError), also(OSError):
        require(False, "it is wrong")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy)) == (caught.type, "here: it is wrong")
    assert isinstance(copy, OSError)


def test_arrays_that_pycaffe_takes_are_taken():
    assert io.resize_image(np.ones((4, 4, 3)), (2, 2, 3)).shape == (2, 2, 3)
    assert io.array_to_datum(np.ones((1, 1, 1)), np.True_).label == 1
    grey = io.Transformer({"x": (1, 3, 4, 4)})
    grey.set_transpose("x", (2, 0, 1))
    grey.set_mean("x", np.full((4, 4), 2))
    assert (grey.preprocess("x", np.ones((4, 4, 3))) == -1).all()
    grey.set_raw_scale("x", None)
    assert (grey.deprocess("x", grey.preprocess("x", np.ones((4, 4, 3)))[None, None]) == 1).all()
    assert [
        io.resize_image(np.ones(shape), size).shape for shape, size in (((4, 4), (2, 3)), ((4, 4, 1), (2, 2, 3)))
    ] == [(2, 3), (2, 2, 3)]
    assert L.ReLU(bottom="x", top="x", in_place=True).to_proto().layer[0].top == ["x"]
    net = build(source("x", 2, 3) + layer("ReLU", "x", "y"))
    assert net.forward_all(x=np.ones((0, 3)))["y"].shape == (0, 3)
