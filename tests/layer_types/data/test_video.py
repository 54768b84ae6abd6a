"""VideoData, on frames whose pixels tell which frame and which column they are."""

from pathlib import Path

import numpy as np
import pytest

import netrun
from netrun import NetrunError
from netrun.formats.datasets import images
from tests.helpers import build, layer, write


@pytest.fixture(autouse=True)
def frames():
    Path("a clip").mkdir()
    for n in range(1, 13):
        columns = np.tile(np.arange(20, dtype=np.uint8), (1, 16, 1))
        planes = {"rgb": np.concatenate([columns * 0 + n, columns * 0 + 100 + n, columns]), "x": columns, "y": columns}
        for kind, image in planes.items():
            Path(f"a clip/{kind}{n:02}.png").write_bytes(images.encode(image, "png"))
    write("list", "a clip 12 7\n")


def videos(options, transform="", phase=netrun.TEST):
    options = f'video_data_param {{ source: "list" {options} }} transform_param {{ {transform} }}'
    return build(layer("VideoData", "", "x label", options, "videos"), phase).forward()


RGB = 'modality: RGB name_pattern: "rgb%02d.png" num_segments: 2 new_length: 2 '


def test_testing_takes_the_middle_of_each_segment():
    got = videos(RGB + "batch_size: 1", "crop_size: 8 mean_value: [0, 100, 1]")
    assert got["x"][0, :, 0, 0].tolist() == [3, 3, 5, 4, 4, 5, 9, 9, 5, 10, 10, 5]
    assert got["label"].tolist() == [7]
    by_colour = videos(RGB + "batch_size: 1 length_first: true")["x"]
    assert by_colour[0, :, 0, 0].tolist() == [3, 4, 103, 104, 0, 0, 9, 10, 109, 110, 0, 0]


def test_training_draws_frames_and_crops():
    crops = "crop_size: 8 multi_scale: true scale_ratios: [1, 0.5] max_distort: 0 fix_crop: true"
    x = videos(RGB + "batch_size: 60", crops, netrun.TRAIN)["x"]
    assert set(x[:, 0, 0, 0]) == {1, 2, 3, 4, 5} and set(x[:, 6, 0, 0]) == {7, 8, 9, 10, 11}
    columns = {(row[0], row[-1]) for row in x[:, 2, 0].tolist()}
    assert columns == {(0, 7), (6, 13), (12, 19), (1, 15), (3, 17), (5, 19)}


def test_mirrored_flow_points_the_other_way():
    x = videos('modality: FLOW name_pattern: "%c%02d.png" batch_size: 12', "mirror: true is_flow: true")["x"]
    assert set(map(tuple, x[:, :, 0, 0].tolist())) == {(0, 0), (255 - 19, 19)}


@pytest.mark.parametrize(
    ("line", "options", "message"),
    [
        ("a clip 7", RGB, "list:1: expected a folder, its frames and a label"),
        ("a clip 40 7", RGB, r"'a clip' \(list:1\): 'rgb30.png'"),
        ("a clip 12 7", 'modality: FLOW name_pattern: "%s"', "name_pattern needs %c"),
        ("a clip 1 7", "new_length: 2", "video-caffe's and C3D's forks mean another layer"),
    ],
)
def test_faults(line, options, message):
    write("list", line)
    with pytest.raises(NetrunError, match=message):
        videos(options + " batch_size: 1")


def test_other_layers_refuse_its_crops():
    with pytest.raises(NetrunError, match="only VideoData reads multi_scale"):
        build(layer("Data", "", "x", "transform_param { multi_scale: true }"))
