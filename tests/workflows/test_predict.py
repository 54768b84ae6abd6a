import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import netrun
from netrun import NetrunError
from netrun.cli.group import netrun as command
from netrun.formats import schema
from netrun.formats.weights import blobs
from netrun.workflows.datasets.dataset import RecordFormat, build_dataset
from netrun.workflows.image_files import Overrides
from netrun.workflows.predict import predict
from tests.drawn_models import fixed_detector
from tests.helpers import build, conv, data, dense, in_place, layer, source, write
from tests.pictures import read_image, resized, write_image

HEAD = conv("data", "c", 3) + dense("c", "scores", 4)
TRAINING = HEAD + layer("SoftmaxWithLoss", "scores label", "loss")
DEPLOY = source("data", 10, 3, 6, 6) + HEAD + layer("Softmax", "scores", "prob")


@pytest.fixture(autouse=True)
def photos():
    Path("photos/z").mkdir(parents=True)
    random, paths = np.random.default_rng(0), [*(f"photos/{name}.png" for name in "abcd"), "photos/z/é 1.png"]
    for path in paths:
        write_image(path, random.integers(0, 256, (*random.integers(9, 20, 2), 3), np.uint8))
    write("photos/notes.txt", "")
    write("list.txt", "".join(f"{path} 0\n" for path in paths))
    mean = schema.StoredBlob()
    blobs.store(mean, random.uniform(0, 255, (3, 9, 8)))
    Path("mean.binaryproto").write_bytes(mean.SerializeToString())
    return paths


def trained(text):
    net = build(text, netrun.TEST)
    net.save("weights")
    return net


def run(*arguments):
    return CliRunner().invoke(command, ["predict", "net.prototxt", "weights", *arguments])


def raw(overrides=None, **options):
    results = predict("net.prototxt", "weights", ["photos"], overrides, raw=True, **options)
    return np.array([next(iter(result.outputs.values())) for result in results])


def listed(options, transform):
    options = f'image_data_param {{ source: "list.txt" batch_size: 5 {options} }} transform_param {{ {transform} }}'
    return layer("ImageData", "", "data label", options, name="data")


@pytest.mark.parametrize(
    "reader",
    [
        data("db", 5, 'crop_size: 6 mean_file: "mean.binaryproto" scale: 0.01'),
        data("db", 5, "crop_size: 6 mean_value: [10, 90, 200] scale: 0.01"),
        data("db", 5, "scale: 0.004"),
        listed("", "crop_size: 7 mean_value: 128 scale: 0.01"),
        listed("new_height: 8 new_width: 11 is_color: false", "crop_size: 5 scale: 0.01"),
    ],
)
def test_a_training_net_preprocesses_as_its_test_phase_does(reader):
    build_dataset("list.txt", "db", RecordFormat(resize_height=9, resize_width=8))
    net = trained(reader + TRAINING)
    scores = net.forward(["scores"])["scores"]
    np.testing.assert_array_equal(raw(blob="data", batch_size=2), net.blobs["data"].data)
    np.testing.assert_allclose(raw(), np.exp(scores) / np.exp(scores).sum(1, keepdims=True), rtol=1e-4)


def test_the_size_of_missing_records_is_asked_for(photos):
    trained(DEPLOY)
    write("net.prototxt", data("gone", 5, "crop_size: 6") + TRAINING)
    with pytest.raises(NetrunError, match="--resize 256,256"):
        raw()
    image = read_image(photos[0])
    height, width = (round(side * 8 / min(image.shape[:2])) for side in image.shape[:2])
    want = resized(image, height, width)[(height - 6) // 2 :, (width - 6) // 2 :][:6, :6]
    np.testing.assert_array_equal(raw(Overrides(resize=(8,)), blob="data")[0], want.transpose(2, 0, 1))


def test_flags_preprocess_for_a_deploy_net(photos):
    net = trained(DEPLOY)
    pixels = (resized(read_image(photos[0]), 6, 6)[..., ::-1] - [1, 20, 300]) / 255
    want = net.forward(data=np.tile(pixels.transpose(2, 0, 1), (10, 1, 1, 1)))["prob"][0]
    np.save("mean.npy", [1, 20, 300])
    Path("names").write_bytes("\ufeffcat\r\n\r\nbig dog\r\n\x1b[2J\r\nü\r\n".encode())
    flags = "--scale", "1/255", "--rgb", "--top", "2", "--labels", "names"
    found = json.loads(run("photos", "--mean", "1,20,300", "--json", *flags).stdout)
    assert [Path(each["image"]).as_posix() for each in found] == photos
    best = np.argsort(-want)[:2].tolist()
    assert found[0]["classes"] == [
        {"class": at, "label": ["cat", "big dog", "\x1b[2J", "ü"][at], "score": pytest.approx(want[at], 1e-4)}
        for at in best
    ]
    shown = run(photos[0], "--mean", "mean.npy", *flags, "--top", "4").stdout
    assert (
        shown.startswith(f"{Path('photos/a.png')}\n   {want[best[0]]:.4f}  ")
        and r"\x1b[2J" in shown
        and "\x1b" not in shown
    )


def test_a_bad_image_is_reported_and_spoils_no_other():
    trained(DEPLOY)
    good = json.loads(run("photos", "--json").stdout)
    write("photos/b.png", "not a picture")
    done = run("photos", "--json")
    good[1] = {"image": str(Path("photos/b.png")), "error": "its image cannot be decoded"}
    assert json.loads(done.stdout) == good
    assert str(done.exception) == "1 of 5 images could not be used" and "b.png" in done.stderr


def test_a_net_that_assumes_one_sample_gets_one_at_a_time():
    trained(source("data", 1, 3, 6, 6) + HEAD)
    want = raw()
    write(
        "net.prototxt",
        source("data", 1, 3, 6, 6) + HEAD + in_place("Reshape", "scores", "reshape_param { shape { dim: [1, -1] } }"),
    )
    np.testing.assert_allclose(raw(), want, rtol=1e-5, atol=1e-3)


def test_boxes_are_in_the_pixels_of_the_file():
    write_image("wide.png", np.zeros((40, 80, 3), np.uint8))
    fixed_detector([1, 0.6, 0.9])
    write("map", 'item { name: "n1" label: 1 display_name: "cat" }\nitem { name: "dog" label: 2 }')
    lines = "wide.png\n   0.9000  dog  at 20,10 to 60,30\n   0.6000  cat  at 20,10 to 60,30\n"
    for names in "map", write("names", "cat\ndog\n"):
        assert run("wide.png", "wide.png", "--labels", names).stdout == 2 * lines
    [cropped] = json.loads(run("wide.png", "--resize", "10", "--threshold", "0.7", "--json").stdout)
    assert cropped["boxes"] == [{"class": 2, "label": None, "score": 0.9, "box": [32, 12, 48, 28]}]
    assert run("wide.png", "--threshold", "0.95").stdout == "wide.png\n  nothing found\n"


@pytest.mark.parametrize(
    ("text", "arguments", "words"),
    [
        (DEPLOY, "gone.png", "cannot read gone.png"),
        (DEPLOY, "photos --labels list.txt", "names 5 classes, but the net has 4"),
        (DEPLOY, "photos --blob prb", "did you mean 'prob'"),
        (DEPLOY, "photos --blob c", "neither classes nor boxes"),
        (DEPLOY, "photos --mean 1,2", "each of the 3 channels"),
        (DEPLOY, "photos --mean pickled.npy", "not a .npy file of numbers"),
        (DEPLOY, "photos --mean mean.binaryproto --resize 7,7", "the mean is 3 x 9 x 8"),
        (DEPLOY, "photos --resize 5,9", "cropped from 5 x 9"),
        (DEPLOY + dense("prob", "more", 2), "photos", "no weights for 'more'"),
        (DEPLOY + layer("Softmax", "scores", "other"), "photos", "choose one with --blob"),
        (DEPLOY + source("info", 3), "photos", "must have one input"),
        (source("data", 1, 5), "photos", "not a batch of images"),
    ],
)
def test_what_cannot_work_is_named(text, arguments, words):
    trained(DEPLOY)
    write("net.prototxt", text)
    np.save("pickled.npy", np.array([{}]))
    error = run(*arguments.split()).exception
    assert isinstance(error, NetrunError) and words in str(error)
