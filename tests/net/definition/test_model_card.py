"""Saved weights carry their preprocessing and their classes' names."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import netrun
from netrun import NetrunError
from netrun.formats import schema
from netrun.formats.weights import blobs
from netrun.net.definition.model_card import ModelCard, read_card
from netrun.workflows.convert import Options, convert
from netrun.workflows.datasets.dataset import RecordFormat, build_dataset
from netrun.workflows.image_files import Overrides
from netrun.workflows.predict import predict
from tests.helpers import build, conv, dense, layer, source, write

BODY = conv("data", "c", 3) + dense("c", "scores", 2)
LOSS = layer("SoftmaxWithLoss", "scores label", "loss")
EVERY_STEP = 'crop_size: 6 mean_file: "mean" rgb: true channel_scale: [2, 3, 4]'
DEPLOY = source("data", 1, 3, 6, 6) + BODY


@pytest.fixture(autouse=True)
def pixels():
    random = np.random.default_rng(0)
    drawn = random.integers(0, 256, (2, 9, 8, 3), np.uint8)
    for name, image in zip(["cat", "écureuil"], drawn, strict=True):
        Path("photos", name).mkdir(parents=True)
        Image.fromarray(image).save(f"photos/{name}/0.png")
    build_dataset("photos", "db", RecordFormat(), shuffle=False)
    Path("mean").write_bytes(blobs.mean_bytes(random.uniform(0, 255, (3, 9, 8))))
    return drawn.transpose(0, 3, 1, 2)


def reader(transform, more="", tops="data label"):
    options = f'data_param {{ source: "db" batch_size: 2 }} transform_param {{ {transform} }} {more}'
    return layer("Data", "", tops, options, name=tops)


def inputs(overrides=None):
    results = predict("net.prototxt", "weights", ["photos"], overrides, raw=True, blob="data")
    return np.array([result.outputs["data"] for result in results])


def test_a_data_layer_gives_rgb_with_a_scale_for_each_channel(pixels):
    net = build(reader("rgb: true mean_value: [1, 20, 300] scale: 0.5 channel_scale: [2, 3, 4]"), netrun.TEST)
    want = (pixels - np.reshape([1, 20, 300], (3, 1, 1))) * np.reshape([1, 1.5, 2], (3, 1, 1))
    np.testing.assert_allclose(net.forward()["data"], want, rtol=1e-6)
    with pytest.raises(NetrunError, match="one for each of the 3 channels"):
        build(reader("channel_scale: [2, 3]"), netrun.TEST)


@pytest.mark.parametrize("save", ["save", "save_hdf5"])
@pytest.mark.parametrize("mean", ['mean_file: "mean"', "mean_value: [9, 8, 7]"])
def test_the_test_phase_is_carried_and_needs_none_of_its_files(save, mean):
    tested = reader(f"crop_size: 6 {mean} rgb: true channel_scale: [2, 3, 4]", "include { phase: TEST }")
    text = reader("crop_size: 6 mirror: true", "include { phase: TRAIN }") + tested + BODY + LOSS
    want = build(text, netrun.TEST).forward(["data"])["data"].copy()
    getattr(build(text, netrun.TRAIN), save)("weights")
    Path("db").rename("elsewhere")
    Path("mean").unlink()
    assert read_card("weights").classes == ("cat", "écureuil")
    for net in text, DEPLOY:
        write("net.prototxt", net)
        np.testing.assert_array_equal(inputs(), want)


def test_flags_go_before_the_card(pixels):
    build(reader(EVERY_STEP) + BODY + LOSS).save("weights")
    write("net.prototxt", DEPLOY)
    np.testing.assert_array_equal(inputs(Overrides([0], 2, rgb=False)), 2.0 * pixels[:, ::-1, 1:7, 1:7])


@pytest.mark.parametrize("fold", [False, True])
def test_convert_tells_the_card_and_keeps_it(fold):
    build(reader(EVERY_STEP) + BODY + LOSS).save("w.caffemodel")
    files = [write("net.prototxt", DEPLOY), "w.caffemodel"]
    notes = convert(files, "new.caffemodel", Options(fold=fold)).notes
    assert read_card("new.caffemodel").packed() == read_card("w.caffemodel").packed() != b""
    if fold:
        assert "(RGB if in colour)" in notes[0] and notes[0].endswith("in the caffemodel, then multiply by 2, 3, 4")
        assert notes[1] == "The 2 classes are 'cat', 'écureuil'"


def test_the_images_are_told_from_masks_that_come_first():
    text = reader("scale: 7", tops="mask") + reader("scale: 3", 'class_file: "names"') + BODY + LOSS
    write("names", 'item { name: "b" label: 1 }')
    build(text).save("weights")
    assert (read_card("weights").transform.scale, read_card("weights").classes) == (3, ("", "b"))


def test_a_net_without_data_saves_no_card_and_a_damaged_card_is_named():
    build(DEPLOY).save("weights")
    assert read_card("weights") == ModelCard()
    with Path("weights").open("ab") as file:
        file.write(schema.StoredNet(card=b"\xff").SerializeToString())
    with pytest.raises(NetrunError, match="weights is damaged"):
        read_card("weights")
