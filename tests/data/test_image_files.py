"""Image files of every kind, through a list and through a database of encoded records. Caffe gives these values."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from netrun import NetrunError
from netrun.data.database import write_database
from netrun.formats.datasets import datum, images
from tests.helpers import build, data, exact, layer, write
from tests.pictures import resized, write_image

RGB = resized(np.random.default_rng(0).integers(0, 256, (2, 3, 3), np.uint8), 32, 48)
BGR, GREY, ALPHA = RGB.transpose(2, 0, 1)[::-1], RGB[..., 1], RGB[::-1, :, 0]


def listed(name, color=True):
    options = f'source: "{write("list.txt", name + " 0")}" batch_size: 1 is_color: {color}'
    return read(layer("ImageData", "", "data label", f"image_data_param {{ {options} }}"))


def encoded(name, transform=""):
    folder = f"db{len(list(Path().glob('db*')))}"
    write_database(Path(folder), [datum.encode_file(Path(name).read_bytes(), 0)])
    return read(data(folder, 1, transform))


def read(text):
    return build(text, backend=exact()).forward()["data"][0]


def test_grey_fills_three_channels_unless_nothing_asks_for_colour():
    Image.fromarray(GREY).save("a.png")
    np.testing.assert_equal([listed("a.png"), encoded("a.png", "force_color: true")], [[GREY] * 3] * 2)
    np.testing.assert_equal([listed("a.png", color=False), encoded("a.png")], [[GREY]] * 2)


@pytest.mark.parametrize("name", ["a.png", "a.bmp", "a.tif", "a.ppm"])
def test_colour_is_bgr_and_its_grey_is_the_luma(name):
    Image.fromarray(RGB).save(name)
    np.testing.assert_equal(listed(name), BGR)
    np.testing.assert_allclose(listed(name, color=False), [RGB @ [0.299, 0.587, 0.114]], atol=1.01)


def test_alpha_is_dropped_without_blending_unless_nothing_asks_for_colour():
    Image.fromarray(np.dstack([RGB, ALPHA])).save("a.png")
    np.testing.assert_equal([listed("a.png"), encoded("a.png", "force_color: true")], [BGR] * 2)
    np.testing.assert_equal(encoded("a.png"), [*BGR, ALPHA])


def test_sixteen_bits_keep_their_high_byte():
    write_image("a.png", RGB[..., ::-1].astype(np.uint16) * 256 + 200)
    np.testing.assert_equal([listed("a.png"), encoded("a.png", "force_color: true")], [BGR] * 2)


@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, -1), (8, 1)])
def test_a_photo_is_turned_upright_unless_nothing_asks_for_colour_or_grey(orientation, turns):
    exif = Image.Exif()
    exif[0x112] = orientation
    Image.fromarray(RGB).save("a.jpg", exif=exif, quality=100, subsampling=0)
    stored = encoded("a.jpg")
    np.testing.assert_allclose(stored, BGR, atol=4)
    np.testing.assert_equal(
        [listed("a.jpg"), encoded("a.jpg", "force_color: true")], [np.rot90(stored, turns, (1, 2))] * 2
    )


def test_a_jpeg_may_lack_its_end_marker_but_no_pixels():
    Image.fromarray(RGB).save("a.jpg", quality=100)
    content, whole = Path("a.jpg").read_bytes(), listed("a.jpg")
    Path("a.jpg").write_bytes(content[:-2])
    np.testing.assert_equal(listed("a.jpg"), whole)
    for missing in range(4, 120):
        with pytest.raises(NetrunError, match="its image is cut short"):
            images.decode(content[:-missing], color=True)


@pytest.mark.parametrize("picture", [RGB, GREY])
def test_a_progressive_jpeg_is_whole_or_refused_wherever_it_is_cut(picture):
    Image.fromarray(picture[::2, ::2]).save("thumbnail.jpg")
    Image.fromarray(picture).save("a.jpg", quality=100, progressive=True, comment=Path("thumbnail.jpg").read_bytes())
    content = Path("a.jpg").read_bytes()
    whole = images.decode(content)
    np.testing.assert_equal(images.decode(content[:-2]), whole)
    for end in range(len(content)):
        with suppress(NetrunError):
            np.testing.assert_equal(images.decode(content[:end]), whole)


def test_files_of_mixed_sizes_are_named_by_their_line():
    Image.fromarray(RGB).save("a.png")
    Image.fromarray(RGB[1:]).save("b.png")
    write("list.txt", "a.png 0\n\nb.png 1\n")
    with pytest.raises(NetrunError, match=r"'b.png' \(list.txt:3\) is 3 x 31 x 48, but others .* 3 x 32 x 48"):
        read(layer("ImageData", "", "data label", 'image_data_param { source: "list.txt" batch_size: 2 }'))


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"optimize": True, "subsampling": 0}])
@pytest.mark.parametrize("restarts", [0, 1])
def test_a_grey_last_pixel_does_not_make_a_jpeg_cut_short(options, restarts):
    picture = RGB.copy()
    picture[16:, 32:] = 128
    Image.fromarray(picture).save("a.jpg", quality=90, restart_marker_blocks=restarts, **options)
    content = Path("a.jpg").read_bytes()
    whole = images.decode(content)
    assert (whole[:, -1, -1] == 128).all()
    np.testing.assert_equal(images.decode(content[:-2]), whole)
    for end in range(len(content)):
        with suppress(NetrunError):
            np.testing.assert_equal(images.decode(content[:end]), whole)
