"""The preprocessing that is printed for a deploy net has every step."""

from pathlib import Path

import numpy as np
import pytest

from netrun.formats.definitions.prototxt import read_net
from netrun.layer_types import Context, describe_layer
from tests.helpers import database, layer, write


@pytest.mark.parametrize(
    ("kind", "options", "recipe"),
    [
        (
            "ImageData",
            "image_data_param { new_height: 7 new_width: 6 is_color: false }",
            "(grey), then resize to 7 x 6 (bilinear), then crop the central 4 x 4",
        ),
        (
            "Data",
            'data_param { source: "db" }',
            "then resize to 5 x 8, as the records are, then crop the central 4 x 4",
        ),
        ("Data", 'data_param { source: "gone" }', "size them as the training images were, then crop the central 4 x 4"),
        (
            "WindowData",
            "window_data_param { context_pad: 1 }",
            "to 4 x 4, of which 1 pixels on each side are its surroundings",
        ),
    ],
)
def test_the_resize_is_named(kind, options, recipe):
    database("db", np.zeros((2, 3, 5, 8)), [0, 1])
    net = read_net(write("net.prototxt", layer(kind, "", "x", options + " transform_param { crop_size: 4 }")))
    assert str(describe_layer(net.message.layer[0], Context(Path("net.prototxt"))).whole_transform()).endswith(recipe)
