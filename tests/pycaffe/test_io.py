"""The pinned numbers are those of Caffe 1.0, with scikit-image 0.15."""

import io
import sys
from pathlib import Path

import numpy as np
import pytest
from netrun.io import caffe_pb2

import netrun
from netrun import NetrunError
from tests.pictures import encoded

Image = pytest.importorskip("PIL.Image")
pytest.importorskip("skimage")

RGB = np.uint8([[[255, 0, 0], [0, 255, 0], [0, 0, 255]], [[10, 20, 30], [51, 51, 51], [255, 255, 255]]])


def pattern(*shape):
    return np.float32(np.arange(np.prod(shape)).reshape(shape) ** 2 % 23)


@pytest.mark.parametrize(
    ("shape", "size", "order", "first_channel"),
    [
        ((7, 9, 3), (2, 3), 1, [[8.8965, 7.9755, 6.2526], [7.5967, 8.1764, 7.8279]]),
        ((2, 2, 1), (3, 3), 1, [[0.9444, 1.5, 2.0556], [2.5, 3.5, 4.5], [4.0556, 5.5, 6.9444]]),
        ((7, 2, 3), (2, 3), 3, [[7.1925, 9.4817, 11.7709], [3.8647, 6.2315, 8.5983]]),
        ((3, 9, 1), (3, 3), 0, [[1.9968, 9.9828, 9.0979], [8.3674, 8.8949, 9.6254], [10.1695, 1.9968, 4.2409]]),
        ((4, 6, 2), (2, 3), 1, [[0.0, 14.5, 8.0], [8.0, 14.5, 0.0]]),
    ],
)
def test_resizing_gives_caffes_numbers(shape, size, order, first_channel):
    resized = netrun.io.resize_image(pattern(*shape), size, order)
    assert resized.dtype == np.float32 and resized.shape == (*size, shape[2])
    np.testing.assert_allclose(resized[..., 0], first_channel, atol=1e-4)


@pytest.mark.parametrize("shape", [(15, 26, 2), (15, 26, 3)])
def test_a_flat_image_stays_flat_to_its_edges(shape):
    np.testing.assert_array_equal(netrun.io.resize_image(np.full(shape, 200, np.uint8), (15, 23)), 200)


@pytest.mark.parametrize(("mode", "name"), [("RGB", "a.png"), ("RGBA", "a.png"), ("P", "a.gif"), ("RGB", "a.bmp")])
def test_colour_images_load_as_rgb_or_grey(mode, name):
    image = Image.fromarray(RGB).convert(mode, palette=Image.Palette.ADAPTIVE)
    if mode == "RGBA":
        image.putalpha(7)
    image.save(name)
    for source in name, Path(name), io.BytesIO(Path(name).read_bytes()):
        loaded = netrun.io.load_image(source)
        assert loaded.dtype == np.float32
        np.testing.assert_allclose(loaded, RGB / 255, atol=1e-7)
    np.testing.assert_allclose(netrun.io.load_image(name, False)[0], [[0.2125], [0.7154], [0.0721]], atol=1e-7)


@pytest.mark.parametrize("mode", ["L", "LA"])
def test_grey_images_load_with_three_channels_or_one(mode):
    Image.fromarray(RGB[..., 0]).convert(mode).save("grey.png")
    np.testing.assert_allclose(netrun.io.load_image("grey.png"), RGB[..., [0, 0, 0]] / 255, atol=1e-7)
    np.testing.assert_allclose(netrun.io.load_image("grey.png", color=False), RGB[..., :1] / 255, atol=1e-7)


def test_a_cmyk_photo_loads_as_rgb():
    Image.new("RGB", (8, 8), (255, 51, 0)).convert("CMYK").save("print.jpg")
    for source in "print.jpg", io.BytesIO(Path("print.jpg").read_bytes()):
        np.testing.assert_allclose(netrun.io.load_image(source)[0, 0], [1, 0.2, 0], atol=0.01)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("length", "reason"), [(None, "No such file"), (0, "not an image"), (50, "cut short")])
def test_an_unreadable_image_is_also_an_oserror(length, reason):
    if length is not None:
        Path("bad.png").write_bytes(encoded(RGB)[:length])
    with pytest.raises(NetrunError, match=f"cannot read bad.png: .*{reason}") as caught:
        netrun.io.load_image("bad.png")
    assert isinstance(caught.value, OSError)


def test_oversampling_takes_corners_and_centre_then_mirrors():
    image = np.arange(30).reshape(5, 6, 1)
    crops = netrun.io.oversample([image, image + 100], (2, 3))
    assert crops.shape == (20, 2, 3, 1) and crops.dtype == np.float32
    corners = [0, 3, 18, 21, 7, 2, 5, 20, 23, 9]
    assert crops[:, 0, 0, 0].tolist() == corners + [100 + corner for corner in corners]


def transformer(shape=(1, 3, 2, 3)):
    result = netrun.io.Transformer({"data": shape})
    result.set_transpose("data", (2, 0, 1))
    return result


def test_a_transformer_applies_its_steps_in_order_and_undoes_them():
    steps, image = transformer(), np.float32(RGB / 255)
    steps.set_input_scale("data", 0.5)
    steps.set_mean("data", np.array([1.0, 2, 3]))
    steps.set_raw_scale("data", 255)
    steps.set_channel_swap("data", (1, 2, 0))
    blob = steps.preprocess("data", image)
    assert blob.dtype == np.float32 and blob.shape == (3, 2, 3)
    np.testing.assert_allclose(blob[:, 1, 0], [9.5, 14, 3.5], rtol=1e-6)
    np.testing.assert_allclose(steps.deprocess("data", blob[None]), image, atol=1e-6)


def test_a_transformer_leaves_its_argument_alone_and_restores_grey_images():
    steps, image = transformer((1, 1, 2, 3)), pattern(2, 3, 1)
    steps.set_raw_scale("data", 2)
    steps.set_mean("data", np.ones((2, 3)))
    blob = steps.preprocess("data", image)
    np.testing.assert_array_equal(image, pattern(2, 3, 1))
    np.testing.assert_array_equal(steps.deprocess("data", blob), image)


def test_a_transformer_resizes_the_image_and_the_mean():
    steps, image = transformer(), pattern(5, 7, 3)
    steps.set_mean("data", image.transpose(2, 0, 1))
    np.testing.assert_allclose(steps.preprocess("data", image + 1), np.ones((3, 2, 3)), atol=1e-5)


def test_blobs_survive_the_round_trip():
    array = pattern(2, 3, 4).T
    blob = netrun.io.array_to_blobproto(array, -array)
    assert list(blob.shape.dim) == [4, 3, 2] and list(blob.data) == list(array.flat)
    data = netrun.io.blobproto_to_array(blob)
    assert data.dtype == np.float64 and data.flags.writeable
    np.testing.assert_array_equal(data, array)
    np.testing.assert_array_equal(netrun.io.blobproto_to_array(blob, return_diff=True), -array)
    content = netrun.io.arraylist_to_blobprotovector_str([np.ones((1, 2)), np.array(3)])
    assert [each.tolist() for each in netrun.io.blobprotovector_str_to_arraylist(content)] == [[[1, 1]], 3]


def test_old_blobs_have_four_axes():
    blob = caffe_pb2.BlobProto(num=1, channels=1, height=2, width=1, double_data=[0.1, 2], double_diff=[3, 4])
    assert netrun.io.blobproto_to_array(blob).tolist() == [[[[0.1], [2]]]]
    assert netrun.io.blobproto_to_array(blob, True).tolist() == [[[[3], [4]]]]


@pytest.mark.parametrize(("dtype", "read_as", "label"), [("uint8", "uint8", np.int64(7)), ("int32", "float64", None)])
def test_datums_survive_the_round_trip(dtype, read_as, label):
    datum = netrun.io.array_to_datum(RGB.T.astype(dtype), label)
    assert (bool(datum.data), datum.HasField("label"), datum.label) == (dtype == "uint8", bool(label), label or 0)
    array = netrun.io.datum_to_array(datum)
    assert array.dtype == read_as and array.flags.writeable
    np.testing.assert_array_equal(array, RGB.T)


def test_an_encoded_datum_is_decoded():
    datum = caffe_pb2.Datum(encoded=True, data=encoded(RGB))
    np.testing.assert_array_equal(netrun.io.datum_to_array(datum), RGB.transpose(2, 0, 1))


def untransposed():
    steps = netrun.io.Transformer({"data": (1, 3, 4, 4)})
    steps.set_mean("data", np.ones(3))
    steps.preprocess("data", RGB)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: netrun.io.resize_image(RGB[0, 0], (2, 2)), "height x width x channels.* 3$"),
        (lambda: netrun.io.resize_image(RGB, (0, 2)), "a height and a width"),
        (lambda: netrun.io.resize_image(RGB, (2, 2), 6), "interp_order"),
        (lambda: netrun.io.oversample([RGB], (3, 3)), "cannot crop 3 x 3 from an image of 2 x 3"),
        (lambda: transformer().set_raw_scale("dta", 1), "no input 'dta'; did you mean 'data'"),
        (lambda: transformer().set_transpose("data", (0, 1)), "the 3 axes"),
        (lambda: transformer().set_channel_swap("data", (0, 1)), "the 3 channels"),
        (lambda: transformer().set_mean("data", np.ones(2)), "the mean is 2, but a sample of 'data' is 3 x 2 x 3"),
        (lambda: transformer().deprocess("data", np.ones((2, 3, 2, 3))), "expected one sample"),
        (untransposed, "is set_transpose missing"),
        (lambda: netrun.io.array_to_datum(RGB[0]), "the array is 3 x 3"),
        (lambda: netrun.io.array_to_datum(RGB, 1.5), "integer, not 1.5"),
        (lambda: netrun.io.datum_to_array(caffe_pb2.Datum(channels=2, height=1, width=1, data=b"x")), "holds 1 value"),
        (lambda: netrun.io.array_to_blobproto(RGB, RGB[0]), "the diff 3 x 3"),
        (lambda: netrun.io.blobproto_to_array(netrun.io.array_to_blobproto(RGB), True), "holds 0 values"),
        (lambda: netrun.io.blobprotovector_str_to_arraylist(b"\x0a\x05"), "not a BlobProtoVector"),
    ],
)
def test_bad_arguments_are_named(action, message):
    with pytest.raises(NetrunError, match=message):
        action()


def test_a_missing_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "skimage.io", None)
    with pytest.raises(NetrunError, match=r"^scikit-image is missing; run `pip install '\.\[pycaffe\]'` in netrun's"):
        netrun.io.load_image("any.png")


@pytest.mark.parametrize("size", [(1, 1), (4, 50), (9, 3)])
def test_a_wide_blur_gives_the_same_image_by_either_method(size, monkeypatch):
    image = np.random.default_rng(0).random((150, 97, 3))
    quick = netrun.io.resize_image(image, size)
    monkeypatch.setattr("netrun.pycaffe.io.images.DIRECT_REACH", 10**6)
    np.testing.assert_allclose(quick, netrun.io.resize_image(image, size), rtol=1e-6)
