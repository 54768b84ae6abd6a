"""Decoding and resizing give the pixels that were recorded from OpenCV 4.14, with Intel's IPP turned off."""

from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from netrun import NetrunError
from netrun.data.resizing import resize
from netrun.formats.datasets import images

DECODED, RESIZED = (dict(np.load(Path(__file__).with_name(f"opencv_{name}.npz"))) for name in ("decoded", "resized"))
FILES = {name: content.tobytes() for name, content in DECODED.items() if " " not in name}
IMAGE = RESIZED.pop("image")


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_opencvs_pixels(name):
    for color in True, False, None:
        np.testing.assert_array_equal(
            images.decode_any_depth(FILES[name], color), DECODED[f"{name} {color}"], strict=True
        )


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("name", ["rgb.jpg", "orientation6.jpg", "rgb.png", "rgba.png", "palette.png", "rgb.ppm"])
def test_a_damaged_file_is_decoded_or_refused(name):
    random = np.random.default_rng(0)
    for _ in range(100):
        content = bytearray(FILES[name][: random.integers(1, 3 * len(FILES[name]))])
        content[random.integers(len(content))] ^= 1 << random.integers(8)
        try:
            assert len(images.decode(bytes(content), color=True)) == 3
        except NetrunError as error:
            assert str(error) in ("its image cannot be decoded", "its image is cut short")


@pytest.mark.parametrize("case", RESIZED)
def test_resizing_gives_opencvs_pixels_however_they_lie_in_memory(case):
    method, dtype, height, width = case.split()
    planes, rgbx = IMAGE.astype(dtype), np.zeros((*IMAGE.shape[1:], 4), dtype)
    as_decoded = rgbx.transpose(2, 0, 1)[2::-1]
    as_decoded[:] = planes
    tolerance = 1e-3 if dtype == "float32" else int(method in ("cubic", "lanczos"))  # OpenCV's own vary with the CPU
    for image in planes, as_decoded, planes[:1], np.asfortranarray(planes):
        result = resize(image, int(height), int(width), method)
        assert result.dtype == dtype
        np.testing.assert_allclose(result, RESIZED[case][: len(image)], rtol=0, atol=tolerance)


def test_a_mask_keeps_its_indices():
    mask, palette = np.uint8([[[0, 1], [2, 255]]]), np.uint8([[0, 0, 0], [128, 0, 0], [0, 128, 0]])
    content = images.encode_indices(mask, palette)
    np.testing.assert_equal(images.decode_indices(content), mask)
    assert Image.open(BytesIO(content)).convert("RGB").getpixel((1, 0)) == (128, 0, 0)
    for grey in mask, mask.repeat(3, 0), mask.astype(np.uint16) * 200:
        np.testing.assert_equal(images.decode_indices(images.encode(grey, "png")), grey[:1])
    with pytest.raises(NetrunError, match="colours but no palette"):
        images.decode_indices(FILES["rgb.png"])
