"""`netrun predict` for segmenters, and its pictures."""

import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from netrun import NetrunError
from netrun.cli.group import netrun as command
from netrun.workflows.predict import predict
from netrun.workflows.predict.pictures import BRIGHT
from tests.drawn_models import COLOURS, colour_segmenter, fixed_detector, painted
from tests.helpers import build, conv, layer, source, write

SOFTMAX = layer("Softmax", "scores", "prob")
MASK = np.random.default_rng(0).integers(0, 3, (6, 8))


def run(*arguments):
    return CliRunner().invoke(command, ["predict", "net.prototxt", "weights", *arguments], catch_exceptions=False)


def mask_of(path, **options):
    [result] = predict("net.prototxt", "weights", [path], **options)
    return result.mask


@pytest.mark.parametrize("head", [SOFTMAX, layer("ArgMax", "scores", "best", "argmax_param { axis: 1 }")])
def test_a_mask_has_the_size_of_the_file(head):
    colour_segmenter(source("data", 1, 3, 6, 8), head)
    np.testing.assert_array_equal(mask_of(painted("a.png", MASK)), MASK)
    large = mask_of(painted("b.png", MASK.repeat(3, 0).repeat(5, 1)))
    assert large.shape == (18, 40) and (large[1::3, 2::5] == MASK).all()


def test_plain_scores_are_a_mask_only_when_something_says_so():
    colour_segmenter(source("data", 1, 3, 6, 8), "")
    with pytest.raises(NetrunError, match="--draw or --labels takes them"):
        mask_of(painted("a.png", MASK))
    np.testing.assert_array_equal(mask_of("a.png", labels=write("names", "r\ng\nb")), MASK)


def test_one_map_of_probabilities_has_two_classes():
    net = build(source("data", 1, 3, 6, 8) + conv("data", "red", 1, "kernel_size: 1") + layer("Sigmoid", "red", "p"))
    net.params["red"][0].data.flat, net.params["red"][1].data[...] = (0, 0, 1), -100
    net.save("weights")
    np.testing.assert_array_equal(mask_of(painted("a.png", MASK)), MASK == 0)


@pytest.mark.parametrize("size", [(6, 8), (3, 2), (41, 70)])
def test_a_net_that_was_trained_on_crops_takes_whole_images_at_their_own_scale(size):
    write("list.txt", f"{painted('a.png', MASK)} 0")
    options = 'image_data_param { source: "list.txt" batch_size: 1 } transform_param { crop_size: 4 mean_value: 9 }'
    colour_segmenter(layer("ImageData", "", "data", options), SOFTMAX)
    mask = np.random.default_rng(1).integers(0, 3, size)
    np.testing.assert_array_equal(mask_of(painted("b.png", mask)), mask)


def test_masks_are_printed_and_drawn():
    colour_segmenter(source("data", 1, 3, 60, 80), SOFTMAX)
    mask = np.zeros((60, 80), int)
    mask[:, 20:] = 2
    for name in "in/a/1.png", "in/b/1.png", "in/b/1.bmp":
        painted(name, mask)
    write("names", "road\nsky\ncar")
    assert run("in/a", "--labels", "names").stdout == f"{Path('in/a/1.png')}\n   75.00%  car\n   25.00%  road\n"
    assert json.loads(run("in/a", "--json").stdout)[0]["mask"][0] == {"class": 2, "label": None, "share": 0.75}
    for _ in range(2):  # the second run leaves out the pictures of the first
        run("in", "--draw", "in/out")
    written = {path.relative_to("in/out").as_posix() for path in Path("in/out").rglob("*.*")}
    assert written == {"a/1.png", "b/1.png", "b/1.bmp.png", "masks/a/1.png", "masks/b/1.png.png", "masks/b/1.bmp.png"}
    with Image.open("in/out/masks/a/1.png") as saved, Image.open("in/out/a/1.png") as drawn:
        assert saved.mode == "P" and saved.getpalette()[:9] == [0, 0, 0, 128, 0, 0, 0, 128, 0]
        np.testing.assert_array_equal(saved, mask)
        np.testing.assert_array_equal(np.asarray(drawn)[-1], COLOURS[mask[-1]] // 2 + BRIGHT[mask[-1]] // 2)


def test_boxes_are_drawn_and_no_input_is_written_over():
    fixed_detector([0, 0, 0.9])
    before = Path(painted("in/a.png", np.full((80, 160), 2))).read_bytes()
    run("in", "--draw", "out")
    with Image.open("out/a.png") as drawn:
        edges = (np.asarray(drawn) == BRIGHT[2]).all(2)
    assert np.flatnonzero(edges[40]).tolist() == [40, 120] and edges[60, 40:121].all() and not edges[61:].any()
    with pytest.raises(NetrunError, match="draw them into another folder"):
        run("in", "--draw", "in")
    assert Path("in/a.png").read_bytes() == before


def test_the_threshold_goes_before_the_nets_own():
    fixed_detector([0, 0.1, 0.9], "confidence_threshold: 0.25")
    [result] = predict("net.prototxt", "weights", [painted("a.png", MASK)], threshold=0.05)
    assert [found.number for found in result.boxes] == [2, 1]
