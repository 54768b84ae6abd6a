"""The data layers other than Data."""

from pathlib import Path

import h5py
import numpy as np
import pytest

import netrun
from netrun import NetrunError
from netrun.formats import schema
from netrun.formats.weights import blobs
from netrun.workflows.evaluate import evaluate
from tests.helpers import build, dense, layer, weights, write
from tests.pictures import resized, write_image

PIXELS = np.random.default_rng(0).integers(0, 256, (7, 12, 12, 3)).astype(np.uint8)
IMAGES = PIXELS.transpose(0, 3, 1, 2)
LIST = "".join(f"my images/{number}.png {number}\n" for number in range(7))
WINDOWS = "# 0\nmy images/0.png\n3\n12\n12\n4\n2 0.9 0 0 5 5\n3 0.7 6 6 11 11\n4 0.1 3 3 8 8\n5 0.4 0 0 11 11\n"
HEAD = dense("data", "scores", 7) + layer("SoftmaxWithLoss", "scores label", "loss")


@pytest.fixture(autouse=True)
def files(fresh_start):
    Path("my images").mkdir()
    for number, pixels in enumerate(PIXELS):
        write_image(f"my images/{number}.png", pixels)
    for name, rows in {"a.h5": slice(0, 3), "b b.h5": slice(3, 7)}.items():
        hdf5_file(name, data=IMAGES[rows] / 255, label=np.arange(7)[rows])


def hdf5_file(name, **arrays):
    with h5py.File(name, "w") as file:
        file.update(arrays)
    return name


def reader(kind, field, text, options, transform):
    Path("list.txt").write_bytes(text.encode())
    transform = transform and f"transform_param {{ {transform} }}"
    return layer(kind, "", "data label", f'{transform} {field} {{ source: "list.txt" {options} }}', name="data")


def image_data(options="batch_size: 3", text=LIST, transform=""):
    return reader("ImageData", "image_data_param", text, options, transform)


def hdf5_data(options="batch_size: 3", text="a.h5\nb b.h5\n", transform=""):
    return reader("HDF5Data", "hdf5_data_param", text, options, transform)


def window_data(options="batch_size: 4", text=WINDOWS, transform="crop_size: 6"):
    return reader("WindowData", "window_data_param", text, f"bg_threshold: 0.3 {options}", transform)


def batches(net, passes):
    outputs = [{name: array.copy() for name, array in net.forward().items()} for _ in range(passes)]
    return [np.concatenate([output[name] for output in outputs]) for name in net.outputs]


@pytest.mark.parametrize(("source", "scale"), [(image_data, 1), (hdf5_data, 255)])
def test_records_come_in_order_and_wrap(source, scale):
    data, labels = batches(build(source()), 5)
    np.testing.assert_array_equal(labels, np.arange(15) % 7)
    np.testing.assert_allclose(data * scale, IMAGES[np.arange(15) % 7], atol=1e-4)


@pytest.mark.parametrize(("source", "scale"), [(image_data, 1), (hdf5_data, 255)])
def test_each_epoch_has_its_own_shuffle_whatever_the_batch_size(source, scale):
    data, labels = batches(build(source("batch_size: 3 shuffle: true")), 14)
    epochs = labels.reshape(6, 7)
    np.testing.assert_array_equal(np.sort(epochs), np.tile(np.arange(7), (6, 1)))
    np.testing.assert_allclose(data * scale, IMAGES[labels.astype(int)], atol=1e-4)
    assert len(np.unique(epochs, axis=0)) > 4
    np.testing.assert_array_equal(batches(build(source("batch_size: 21 shuffle: true")), 2)[1], labels)
    assert not np.array_equal(batches(build(source("batch_size: 21 shuffle: true"), seed=2), 2)[1], labels)


def dummy_data():
    fillers = 'data_filler { type: "gaussian" } data_filler { value: 2 }'
    return layer(
        "DummyData", "", "data label", f"dummy_data_param {{ shape {{ dim: [3, 5] }} shape {{ dim: 3 }} {fillers} }}"
    )


@pytest.mark.parametrize(
    "source",
    [
        lambda: image_data(
            "batch_size: 3 shuffle: true rand_skip: 5", transform="crop_size: 4 mirror: true scale: 0.01"
        ),
        lambda: hdf5_data("batch_size: 3 shuffle: true"),
        lambda: window_data("batch_size: 4 scale: 0.01", transform="crop_size: 6 mirror: true"),
        dummy_data,
    ],
)
def test_a_resumed_run_is_the_same_run(source):
    write("net.prototxt", source() + HEAD)
    path = write("solver.prototxt", 'net: "net.prototxt" base_lr: 0.01 lr_policy: "fixed" snapshot_prefix: "run"')
    whole, resumed = netrun.get_solver(path), netrun.get_solver(path)
    whole.step(4)
    whole.snapshot()
    whole.step(5)
    resumed.restore("run_iter_4.solverstate")
    resumed.step(5)
    np.testing.assert_equal(weights(resumed.net), weights(whole.net))


@pytest.mark.parametrize("source", [image_data, hdf5_data])
def test_scoring_makes_one_pass(source):
    net = build(source("batch_size: 7") + HEAD)
    net.save("net.caffemodel")
    result = evaluate(write("test.prototxt", source("batch_size: 3") + HEAD), ["net.caffemodel"])
    assert (result.scored, result.loss) == ("7 records of 7", pytest.approx(net.forward()["loss"], rel=1e-5))


@pytest.mark.parametrize(
    ("source", "name"), [(image_data, r"'my images/6.png' \(list.txt:7\)"), (hdf5_data, "row 3 of b b.h5")]
)
def test_a_bad_label_names_its_record(source, name):
    with pytest.raises(NetrunError, match=f"{name} has the label 6"):
        build(source("batch_size: 7") + HEAD.replace("num_output: 7", "num_output: 6")).forward()


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", " \n\n"),
        lambda text: text.replace("png ", "png\t").rstrip(),
    ],
)
@pytest.mark.parametrize(
    ("source", "text"), [(image_data, LIST), (hdf5_data, "a.h5\nb b.h5\n"), (window_data, WINDOWS)]
)
def test_lists_as_people_save_them(source, text, saved):
    np.testing.assert_equal(batches(build(source(text=saved(text))), 3), batches(build(source(text=text)), 3))


def test_images_are_found_from_beside_the_file_that_names_them(monkeypatch):
    plain = write("plain.prototxt", image_data())
    monkeypatch.chdir("my images")
    np.testing.assert_array_equal(netrun.Net(f"../{plain}", netrun.TEST).forward()["data"], IMAGES[:3])


def test_images_are_resized_and_greyed():
    [data, _] = batches(build(image_data("is_color: false new_height: 6 new_width: 4")), 1)
    np.testing.assert_allclose(
        data[0, 0], resized(np.uint8(np.rint(PIXELS[0] @ [0.114, 0.587, 0.299])), 6, 4), atol=1.5
    )


def test_windows_are_background_and_then_foreground():
    data, labels = batches(build(window_data(transform="crop_size: 6 mirror: true")), 20)
    assert not labels.reshape(20, 4)[:, :3].any()
    seen = set()
    for image, label in zip(data, labels, strict=True):
        corner = {0: 3, 2: 0, 3: 6}[label]
        box = IMAGES[0, :, corner : corner + 6, corner : corner + 6]
        mirrored = np.array_equal(image, box[..., ::-1])
        assert mirrored or np.array_equal(image, box)
        seen.add((label, mirrored))
    assert len(seen) == 6


def test_context_beyond_the_image_is_zero_after_the_mean():
    blobs.store(mean := schema.StoredBlob(), IMAGES[1:2] / 3)
    Path("mean").write_bytes(mean.SerializeToString())
    options, text = (
        "batch_size: 1 fg_fraction: 1 context_pad: 2 scale: 2",
        "# 0\nmy images/0.png\n3 12 12 1\n1 1 0 0 3 3",
    )
    [[image], _] = batches(build(window_data(options, text, 'crop_size: 8 mean_file: "mean"')), 1)
    assert not image[:, :2].any() and not image[:, :, :2].any()
    warped = resized(PIXELS[0, :7, :7], 6, 6).transpose(2, 0, 1)
    np.testing.assert_allclose(image[:, 2:, 2:], 2 * (warped - IMAGES[1, :, 4:10, 4:10] / 3), atol=1e-3)


def test_the_scale_that_windows_ignore_is_reported(logged):
    assert build(window_data(transform="crop_size: 6 scale: 0.001")).forward()["data"].max() > 100
    assert "0.001 is ignored" in logged.text


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            lambda: image_data(text=LIST + "\nmy images/0.png cat") + HEAD,
            "list.txt:9: expected .* but got 'my images/0.png cat'",
        ),
        (lambda: image_data(text="0.png 1.9") + HEAD, "list.txt:1: expected"),
        (lambda: image_data(text="0.png\n1.png 1") + HEAD, "list.txt:1: expected"),
        (lambda: image_data(text="\n"), "list.txt is empty"),
        (lambda: image_data(text="gone.png 1"), r"'gone.png' \(list.txt:1\): cannot read its image: No such file"),
        (lambda: image_data(text="a.h5 1"), r"'a.h5' \(list.txt:1\): its image cannot be decoded"),
        (lambda: image_data("new_height: 4"), "both new_height and new_width"),
        (lambda: image_data("mirror: true"), "Caffe ignores mirror in a `layer`'s image_data_param"),
        (lambda: hdf5_data(text="a.h5\ngone.h5"), "list.txt:2: 'gone.h5' does not exist"),
        (lambda: hdf5_data(text="my images/0.png"), "list.txt:1: cannot read my images.0.png"),
        (lambda: hdf5_data(text=hdf5_file("c.h5", data=[1], labels=[1])), "no data set 'label'; did you mean 'labels'"),
        (lambda: hdf5_data(text=hdf5_file("c.h5", data=[1], label=[1, 2])), "1 rows of 'data' but 2 of 'label'"),
        (lambda: hdf5_data(text=hdf5_file("c.h5", data=[1], label=[b"cat"])), "'label' in c.h5 is not an array of"),
        (lambda: hdf5_data(text="a.h5\n" + hdf5_file("c.h5", data=[[1]], label=[1])), "1 in c.h5, but 3 x 12 x 12 in"),
        (lambda: hdf5_data(transform="scale: 2"), "takes no transform_param"),
        (lambda: window_data(transform=""), "no crop_size"),
        (lambda: window_data("batch_size: 4 fg_threshold: 0.95"), "no window in list.txt reaches fg_threshold"),
        (lambda: window_data(text=WINDOWS.replace("2 0.9", "0 0.9")), "list.txt:7: .* needs a label above 0"),
        (lambda: window_data(text=WINDOWS.replace("3 3 8 8", "3 3 8")), "list.txt:9: expected a window"),
        (lambda: window_data(text=WINDOWS.replace("3 3 8 8", "20 3 28 8")), r"list.txt:9\): it lies outside its image"),
        (lambda: window_data(text=WINDOWS.replace("\n4\n", "\n5\n")), "list.txt ends before"),
        (lambda: dummy_data().replace("shape", "num: 1 shape", 1), "either shape or the old num"),
        (lambda: dummy_data().replace("gaussian", "gausian"), "did you mean 'gaussian'"),
    ],
)
def test_bad_input_is_named(source, message):
    with pytest.raises(NetrunError, match=message):
        build(source())


def test_dummy_data_draws_anew_and_repeatably():
    data, labels = batches(build(dummy_data()), 2)
    assert len(np.unique(data)) == 30 and (labels == 2).all()
    np.testing.assert_array_equal(batches(build(dummy_data()), 2)[0], data)


def test_a_large_dummy_blob_is_drawn_in_pieces_that_differ():
    [data, _] = batches(build(dummy_data().replace("[3, 5]", "[3, 65536]")), 1)
    np.testing.assert_allclose(np.cov(data), np.eye(3), atol=0.03)


def memory_data():
    options = "memory_data_param { batch_size: 2 channels: 3 height: 12 width: 12 }"
    return build(layer("MemoryData", "", "data label", options))


def test_memory_data_wraps_and_sees_later_writes():
    net, labels = memory_data(), np.arange(4.0)
    with pytest.raises(NetrunError, match="call set_input_arrays first"):
        net.forward()
    net.set_input_arrays(IMAGES[:4], labels)
    labels += 10
    data, seen = batches(net, 3)
    np.testing.assert_array_equal(data, IMAGES[[0, 1, 2, 3, 0, 1]])
    assert seen.ravel().tolist() == [10, 11, 12, 13, 10, 11]


@pytest.mark.parametrize(
    ("data", "labels", "message"),
    [
        (PIXELS[:4], range(4), "must be N x 3 x 12 x 12, not 4 x 12 x 12 x 3"),
        (IMAGES[:4], range(3), "one label for each of 4 samples"),
        (IMAGES[:3], range(3), "3 samples do not make whole batches of 2"),
        (IMAGES[:2], ["cat", "dog"], "must hold numbers"),
    ],
)
def test_memory_data_checks_its_arrays(data, labels, message):
    with pytest.raises(NetrunError, match=message):
        memory_data().set_input_arrays(data, labels)
