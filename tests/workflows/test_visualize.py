from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import netrun
from netrun.cli import netrun as command
from netrun.errors import NetrunError
from netrun.net.definition.graph import NetGraph
from netrun.net.definition.receptive_field import Field, receptive_fields
from netrun.workflows.image_files import Overrides
from netrun.workflows.visualize.activations import Activations, Subject
from netrun.workflows.visualize.filters import filter_picture
from netrun.workflows.visualize.heat_maps import heat, over_pixels
from netrun.workflows.visualize.patches import strongest_patches
from tests.helpers import build, conv, data, database, dense, exact, in_place, layer, pool, source
from tests.pictures import write_image

IMAGES = np.random.default_rng(0).integers(0, 256, (11, 3, 12, 12)).astype(np.uint8)
BODY = conv("data", "a", 4) + in_place("ReLU", "a") + pool("a", "b") + conv("b", "c", 2, "kernel_size: 2")
HEAD = dense("c", "scores", 11) + layer("SoftmaxWithLoss", "scores label", "loss")


@pytest.fixture
def net():
    net = build(data(database("db", IMAGES, range(11)), 4, "scale: 0.01 mirror: true") + BODY + HEAD, netrun.TEST)
    net.save("weights")
    return net


def call(*arguments):
    name, *rest = arguments
    return CliRunner().invoke(command, ["visualize", name, "net.prototxt", "weights", *rest], catch_exceptions=False)


@pytest.mark.parametrize("seed", range(12))
def test_a_receptive_field_is_where_the_gradient_reaches(seed):
    random, text = np.random.default_rng(seed), "force_backward: true\n" + source("0", 1, 1, 200, 200)
    for depth in range(3):
        height, width, stride, dilation = random.integers([2, 2, 1, 1], [5, 5, 3, 3])
        sizes = f"kernel_h: {height} kernel_w: {width} stride: {stride} pad: {random.integers(2)}"
        if random.integers(3):
            text += conv(str(depth), f"{depth}c", 1, f"{sizes} dilation: {dilation}")
        else:
            text += pool(str(depth), f"{depth}c", f"pool: AVE {sizes}")
        text += conv(f"{depth}c", f"{depth}b", 1, "kernel_size: 3 pad: 1")
        text += layer("Eltwise", f"{depth}c {depth}b", str(depth + 1))
    net = build(text, backend=exact())
    net.forward()
    net.blobs["3"].diff[0, 0, 9, 11] = 1
    reached = np.argwhere(net.backward()["0"][0, 0])
    first, step, size, *_ = receptive_fields(NetGraph(net.wiring, {}), "0")["3"]
    np.testing.assert_equal((reached.min(0) + reached.max(0)) / 2, first + step * [9, 11])
    np.testing.assert_equal(np.ptp(reached, 0) + 1, size)


def test_a_patch_on_its_own_excites_its_filter_as_much(net):
    found = strongest_patches(Activations(Subject("net.prototxt", "weights")), 64, 100)
    strengths = np.array([sample.maps.max((1, 2)) for sample in Activations(Subject("net.prototxt", "weights"))])
    alone = build(source("data", 1, 3, 6, 6) + BODY, weights="weights")
    assert len(found) == 2
    for number, patches in enumerate(found):
        assert [patch.strength for patch in patches] == sorted(strengths[:, number], reverse=True)[:9]
        for strength, pixels in patches:
            output = alone.forward(data=pixels.transpose(2, 0, 1)[None, ::-1] * 2.55)["c"]
            assert output.ravel()[number] == pytest.approx(strength, abs=1e-4)


def test_one_file_gives_several_patches_and_shows_in_its_own_colours(net):
    write_image("a.png", IMAGES[0].transpose(1, 2, 0))
    for rgb in False, True:
        subject = Subject("net.prototxt", "weights", ["a.png"], "a", Overrides(rgb=rgb))
        [patches] = strongest_patches(Activations(subject), 1, 100)
        windows = np.lib.stride_tricks.sliding_window_view(IMAGES[0, ::-1], (3, 3), (1, 2)).transpose(1, 2, 3, 4, 0)
        places = {tuple(*np.argwhere((windows == np.round(255 * x)).all((2, 3, 4)))) for _, x in patches}
        assert len(places - {()}) == 9


def test_heat_weights_a_channel_by_its_peak():
    maps = np.array([[[0, 4]], [[3, 3]], [[2, 0]]])
    assert heat(maps).tolist() == [[2, 16]]
    field = Field(np.array([0, 1.0]), np.array([1, 2.0]), np.ones(2))
    assert over_pixels(heat(maps), field, 2, 5).tolist() == [[2, 2, 9, 16, 16]] * 2


def test_a_filter_shows_in_its_colour():
    blue = np.array([2.0, 0, -2]).reshape(3, 1, 1)
    np.testing.assert_allclose(filter_picture(blue, rgb=False), [[[0, 0.5, 1]]], atol=0.01)
    np.testing.assert_allclose(filter_picture(blue, rgb=True), [[[1, 0.5, 0]]], atol=0.01)
    assert filter_picture(np.zeros((4, 2, 2)), rgb=False).shape == (5, 5, 3)


@pytest.mark.parametrize(
    ("arguments", "title"),
    [
        (["filters"], "a: 4 filters of 3 x 3 x 3"),
        (["filters", "--layer", "scores", "--count", "3"], "scores: 3 of 11 filters of 2 x 4 x 4"),
        (["patches", "--limit", "2"], "c: each filter's strongest patches in 2 images"),
        (["heatmap", "--count", "2", "--layer", "b"], "record '00000001' of db"),
    ],
)
def test_the_commands(net, arguments, title):
    assert call(*arguments, "-o", "out.svg").stdout == "Wrote out.svg\n"
    assert f"<!-- {title} -->" in Path("out.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["filters", "--layer", "b"], "a Pooling layer has no filters"),
        (["heatmap", "--layer", "score"], "did you mean 'scores'"),
        (["heatmap", "--layer", "scores"], "makes 4 x 11, which is no map of an image"),
        (["heatmap", "--scale", "2"], "are for image files"),
        (["heatmap", "weights"], "weights: its image cannot be decoded"),
        (["heatmap", "a.png", "-o", "a.png"], "a.png is also an input"),
        (["patches", "-o", "gone/a.png"], "cannot write gone.a.png"),
    ],
)
def test_mistakes_leave_no_picture(net, arguments, message):
    write_image("a.png", IMAGES[0, 0])
    with pytest.raises(NetrunError, match=message):
        call(*arguments)
    assert [path.name for path in Path().glob("*png*")] == ["a.png"]
