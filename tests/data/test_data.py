import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lmdb
import numpy as np
import pytest

import netrun
from netrun import NetrunError
from netrun.data.batches import Place
from netrun.data.database import open_database, write_database
from netrun.formats import schema
from netrun.formats.datasets import datum
from netrun.formats.weights import blobs
from tests.helpers import Poisoned, build, data, database, dense, exact, layer, write
from tests.pictures import encoded

IMAGES = np.random.default_rng(0).integers(0, 256, (7, 3, 9, 11)).astype(np.uint8)


def raw(*records):
    write_database(Path("db"), records, sum(map(len, records)))
    return "db"


def mean_file(mean):
    blob = schema.StoredBlob()
    blobs.store(blob, mean[None])
    Path("mean.binaryproto").write_bytes(blob.SerializeToString())
    return 'mean_file: "mean.binaryproto"'


def records(net, passes):
    return np.concatenate([net.forward()["data"].copy() for _ in range(passes)])


@pytest.mark.parametrize("mean", ["", "mean_value: 9", "mean_value: [1, 2, 3]", "file"])
def test_the_tuned_transform_matches_the_reference(mean):
    mean = mean_file(IMAGES.mean(0)) if mean == "file" else mean
    text, backend = (
        data(database("db", IMAGES, range(7)), 5, f"scale: 0.5 mirror: true crop_size: 6 {mean}"),
        Poisoned(),
    )
    np.testing.assert_allclose(
        records(build(text, backend=backend), 3), records(build(text, backend=exact()), 3), atol=1e-4
    )
    assert not backend.untuned


@pytest.mark.parametrize("seed", range(24))
def test_records_of_any_size_are_cropped_and_mirrored(seed):
    random = np.random.default_rng(seed)
    shape = random.choice([1, 2, 3, 3]), *random.integers(1, 12 if seed % 2 else 120, 2)
    images = random.integers(0, 256, (5, *shape)).astype(np.uint8 if seed % 3 else np.float32)
    crop, mean = random.integers(0, min(shape[1:]) + 1), random.random(shape) * 99 if seed % 4 else np.full(shape, 7)
    transform = f"scale: 0.5 mirror: true crop_size: {crop} {mean_file(mean) if seed % 4 else 'mean_value: 7'}"
    net = build(data(raw(*map(datum.encode, images)), 12, transform), backend=Poisoned())
    views, (height, width) = net.wiring.layers[0].layer.loader.peek().arrays[1], (crop, crop) if crop else shape[1:]
    for sample, (got, (top, left, mirrored)) in enumerate(zip(net.forward()["data"], views, strict=True)):
        want = (images[sample % 5] - mean)[:, top : top + height, left : left + width] / 2
        np.testing.assert_allclose(got, want[..., ::-1] if mirrored else want, atol=1e-4)


def test_float_records_take_the_tuned_path():
    floats, backend = IMAGES / np.float32(7), Poisoned()
    net = build(data(raw(*map(datum.encode, floats)), 7, "scale: 2 mean_value: 1"), backend=backend)
    np.testing.assert_allclose(records(net, 1), (floats - 1) * 2, atol=1e-5)
    assert not backend.untuned


def test_a_database_grows_as_it_is_written(monkeypatch):
    monkeypatch.setattr("netrun.data.database.COMMIT_BYTES", 2**14)
    values = [bytes([number]) * 5000 for number in range(100)]
    write_database(Path("db"), iter(values))
    assert [value for _, value in open_database(Path("db")).items()] == values


def test_the_sequence_does_not_depend_on_the_batch_size():
    database("db", IMAGES, range(7))
    first, second = (records(build(data("db", size, "mirror: true crop_size: 4")), 30 // size) for size in (3, 10))
    np.testing.assert_array_equal(first, second)
    assert not np.array_equal(first[:7], first[7:14])  # each epoch has its own crops


def test_the_place_is_what_was_consumed():
    net = build(data(database("db", IMAGES, range(7)), 3))
    records(net, 3)
    assert net.wiring.layers[0].layer.loader.place == Place(9, b"00000002")


def test_rand_skip_moves_the_start():
    text = data(database("db", IMAGES, range(7)), 1).replace("batch_size", "rand_skip: 5 batch_size")
    assert {int(build(text, seed=seed).forward()["label"][0]) for seed in range(40)} == set(range(5))


def test_paths_are_found_beside_the_file_that_names_them():
    Path("a project").mkdir()
    database("a project/db", IMAGES, range(7))
    assert netrun.Net(write("a project/net.prototxt", data("db", 2)), netrun.TEST).forward()["label"].tolist() == [0, 1]


@pytest.mark.posix
def test_a_database_made_again_is_read_anew():
    old = build(data(database("db", IMAGES, range(7)), 1))
    shutil.rmtree("db")
    assert build(data(database("db", IMAGES[:1], [9]), 1)).forward()["label"] == 9
    assert old.forward()["label"] == 0


GOOD = datum.encode(IMAGES[0], 0)
DEEP = schema.Datum(encoded=True, data=encoded(np.ones((2, 2), np.uint16))).SerializeToString()


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (GOOD[:-20], "it is damaged"),
        (
            schema.Datum(channels=3, height=9, width=11, data=b"abc").SerializeToString(),
            "its shape is 3 x 9 x 11, but it holds 3",
        ),
        (schema.Datum(encoded=True, data=b"no image").SerializeToString(), "its image cannot be decoded"),
        (DEEP, "more than 8 bits"),
        (datum.encode(IMAGES[0, :1], 0), "is 1 x 9 x 11, but others in its batch are 3 x 9 x 11"),
    ],
)
def test_a_bad_record_is_named_when_its_turn_comes(record, message):
    net = build(data(raw(*[GOOD] * 5, record), 2))
    records(net, 2)
    with pytest.raises(NetrunError, match=f"record '00000005' of db.*{message}"):
        net.forward()


def test_a_bad_label_names_its_record():
    net = build(
        data(database("db", IMAGES, range(1, 8)), 7)
        + dense("data", "s", 7)
        + layer("SoftmaxWithLoss", "s label", "loss")
    )
    with pytest.raises(
        NetrunError, match="record '00000006' of db has the label 7, but .* 0 to 6; labels count from 0"
    ):
        net.forward()


def test_unusable_sources():
    with pytest.raises(NetrunError, match="net.prototxt:1: layer 'data': the LMDB db is empty"):
        build(data(raw(), 1))
    with pytest.raises(NetrunError, match="has no data.mdb"):
        build(data(".", 1))
    with pytest.raises(NetrunError, match="cannot open the LMDB"):
        build(data(write("text", "x" * 9000), 1))
    database("long", np.zeros((50, 3, 40, 40)), range(50))
    with pytest.raises(NetrunError, match="it is 3 x 40 x 40, but the mean file is 3 x 9 x 11"):
        build(data("long", 1, mean_file(IMAGES.mean(0))))
    with pytest.raises(NetrunError, match="Caffe ignores scale"):
        build(data("long", 1).replace("batch_size", "scale: 0.5 batch_size"))
    os.truncate(Path(shutil.copytree("long", "short"), "data.mdb"), 100_000)
    with pytest.raises(NetrunError, match="the LMDB short is cut short"):
        build(data("short", 1))


def stored(image, **fields):
    values = {"data": image.tobytes()} if image.dtype == np.uint8 else {"float_data": image.ravel().tolist()}
    return schema.Datum(**dict(zip(("channels", "height", "width"), image.shape, strict=True)) | values | fields)


@pytest.mark.parametrize("flag", [{}, {"encoded": False}])
@pytest.mark.parametrize("images", [IMAGES, IMAGES / np.float32(3)])
def test_records_of_one_layout_are_read_without_parsing(images, flag):
    labels = [0, 1, 127, 128, 70000, -1, 3]
    written = [stored(x, label=label, **flag).SerializeToString() for x, label in zip(images, labels, strict=True)]
    layout = datum.RecordLayout(written[0])
    np.testing.assert_equal(layout.decode(written), (images, labels))
    np.testing.assert_equal(layout.decode_one(written[4]), (images[4], labels[4]))
    turned = stored(images[0].transpose(0, 2, 1), **flag).SerializeToString()
    for other in turned, written[1][:-20], written[1] + written[2], b"":
        assert layout.decode([written[0], other]) is None
        assert layout.decode_one(other) is None


def test_records_of_other_layouts_are_read_all_the_same():
    label_first = schema.Datum(label=5).SerializeToString() + datum.encode(IMAGES[1])
    outputs = build(data(raw(GOOD, label_first, datum.encode(np.float32(IMAGES[2]), 6)), 3)).forward()
    np.testing.assert_equal(outputs, {"data": IMAGES[:3], "label": [0, 5, 6]})


def test_an_open_database_makes_no_claim_on_its_lock_file():
    """A deleted lock file's inode goes to the next new file, as it does here by renaming."""
    write_database(Path("old"), [b"a"])
    old = open_database(Path("old"))
    write_database(Path("new"), [b"b"])
    Path("old/lock.mdb").replace("new/lock.mdb")
    assert [value for each in (old, open_database(Path("new"))) for _, value in each.items()] == [b"a", b"b"]


def test_a_refused_database_is_refused_for_the_same_cause_again():
    write_database(Path("db"), [])
    kept = []  # the traceback holds the open file
    for _ in range(2):
        with pytest.raises(NetrunError, match="the LMDB db is empty") as caught:
            open_database(Path("db"))
        kept.append(caught)


def test_threads_open_and_drop_one_database_at_once():
    write_database(Path("db"), [b"a"])
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: open_database(Path("db")).key_after(b"", 0), range(2000))) == {b"00000000"}
    lmdb.open("db").close()  # none of them holds it now
