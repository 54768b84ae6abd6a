"""Data layers draw alike where one gives the other's targets, and otherwise apart."""

from pathlib import Path

import h5py
import numpy as np
import pytest

import netrun
from tests.helpers import build, database, dense, layer, write

MOVED = "mirror: true crop_size: 8"


@pytest.fixture(autouse=True)
def pictures():
    """Eight different images, each labelled with its number, in two lists, a database and an HDF5 file."""
    images = np.random.default_rng(0).integers(256, size=(8, 1, 12, 12), dtype="u1")
    for index, image in enumerate(images):
        Path(f"{index}.pgm").write_bytes(b"P5 12 12 255\n" + image.tobytes())
    for name in "list.txt", "other.txt":
        write(name, "".join(f"{index}.pgm {index}\n" for index in range(8)))
    database("db", images, range(8))
    database("vectors", np.arange(8).reshape(8, 1, 1, 1), range(8))
    for name, rows in ("a.h5", range(3)), ("b.h5", range(3, 8)):
        with h5py.File(name, "w") as file:
            file["t"] = np.array(rows, "f")[:, None]
    write("h5.txt", "a.h5\nb.h5\n")


def listed(top, transform=MOVED, options="shuffle: true", source="list.txt"):
    options = f'image_data_param {{ source: "{source}" is_color: false batch_size: 4 {options} }}'
    return layer("ImageData", "", f"{top} {top}_label", f"transform_param {{ {transform} }} {options}", top)


def stored(top, transform=MOVED, source="db", options=""):
    options = f'transform_param {{ {transform} }} data_param {{ source: "{source}" batch_size: 4 {options} }}'
    return layer("Data", "", f"{top} {top}_label", options, top)


HDF5 = layer("HDF5Data", "", "t", 'hdf5_data_param { source: "h5.txt" batch_size: 4 shuffle: true }')
SCALED = layer("Scale", "x", "y")
LOSS = layer("EuclideanLoss", "y t", "loss")
TOWERS = dense("x", "y", 2) + dense("t", "u", 2)


def seen(net, *names):
    passes = [{name: array.copy() for name, array in net.forward(names).items()} for _ in range(5)]
    return [np.concatenate([each[name] for each in passes]).squeeze() for name in names]


@pytest.mark.parametrize(
    "text",
    [
        listed("x") + listed("t") + SCALED + LOSS,
        listed("t", options="") + listed("x") + SCALED + layer("EuclideanLoss", "t y", "loss"),
        listed("x", options="rand_skip: 7") + stored("t", options="rand_skip: 5") + SCALED + LOSS,
        stored("x") + stored("t") + layer("EuclideanLoss", "x t", "loss"),
        stored("x")
        + stored("t")
        + SCALED
        + layer("Eltwise", "y t", "d")
        + layer("Reduction", "d", "r", "loss_weight: 1"),
        stored("x")
        + stored("t")
        + dense("x", "y", 2)
        + dense("t", "u", 2, extra="param { lr_mult: 0 }")
        + layer("EuclideanLoss", "y u", "loss"),
    ],
)
def test_images_and_their_targets_are_drawn_alike(text):
    net = build(text)
    for _ in range(2):
        images, targets = seen(net, "x", "t")
        assert (images == targets).all()
        assert len(np.unique(images, axis=0)) > 8
        net.wiring.reseed(5)


def test_a_list_is_shuffled_as_its_targets_in_hdf5_are():
    numbers, targets = seen(build(listed("x") + HDF5 + dense("x", "y", 1) + LOSS), "x_label", "t")
    assert numbers.tolist() == targets.tolist() != sorted(targets)


@pytest.mark.parametrize(
    "loss", [layer("EuclideanLoss", "y u", "loss"), layer("ContrastiveLoss", "y u x_label", "loss")]
)
def test_a_siamese_nets_sources_stay_independent(loss):
    first, second = seen(build(listed("x") + listed("t") + TOWERS + loss), "x_label", "t_label")
    assert (first != second).any()


def test_lists_of_pairs_keep_their_lines_together_but_not_their_crops():
    text = listed("x") + listed("t", source="other.txt") + TOWERS + layer("ContrastiveLoss", "y u x_label", "loss")
    first, second, *images = seen(build(text), "x_label", "t_label", "x", "t")
    assert (first == second).all()
    assert (images[0] != images[1]).any()


def test_a_target_that_is_no_picture_needs_no_crop():
    text = stored("x") + stored("t", "", "vectors") + dense("x", "y", 1) + LOSS
    assert np.equal(*seen(build(text), "x_label", "t")).all()


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        (listed("x") + stored("t"), "cannot be shuffled alike"),
        (stored("x") + stored("t", "crop_size: 8"), "layer 't': its targets would not line up .* 'x', whose mirror"),
        (stored("x") + stored("t", "crop_size: 4 mirror: true"), "whose crop_size differs"),
    ],
)
def test_sources_that_cannot_agree_are_refused(sources, message):
    with pytest.raises(netrun.NetrunError, match=message):
        build(sources + SCALED + LOSS)
