"""The one caffemodel writer, and the one mean reader."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from netrun.errors import FileError
from netrun.formats import schema
from netrun.formats.weights import blobs, caffemodel, wire


@pytest.mark.parametrize("seed", range(10))
def test_protobuf_reads_back_what_was_streamed(seed):
    random = np.random.default_rng(seed)
    arrays = [random.standard_normal(random.integers(0, 9, random.integers(0, 5))).T for _ in range(4)]
    spec = schema.LayerParameter(name="é", type="Scale", top=["y"], blobs=[{"data": [1]}], scale_param={"axis": 2})
    caffemodel.write_weights("w", "net", [(spec, [(x, -x) for x in arrays]), (spec, [])])
    first, second = schema.NetParameter.FromString(Path("w").read_bytes()).layer
    assert (second.name, second.top, second.scale_param.axis, len(second.blobs)) == ("é", ["y"], 2, 0)
    for blob, x in zip(first.blobs, arrays, strict=True):
        assert blob.HasField("shape") and tuple(blob.shape.dim) == x.shape
        np.testing.assert_equal(np.float32([blob.data, blob.diff]), np.float32([x.ravel(), -x.ravel()]))


def test_weights_are_not_copied_on_their_way_to_the_file():
    values = np.ones(2**20, np.float32)
    tracemalloc.start()
    caffemodel.write_weights("w", "", [(schema.LayerParameter(name="y"), [(values, None)])] * 3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.nbytes / 4 and Path("w").stat().st_size > 3 * values.nbytes


def test_weights_that_are_too_large_leave_the_earlier_file(monkeypatch):
    Path("w").write_text("earlier")
    monkeypatch.setattr(wire, "MOST_WEIGHT_BYTES", 100)
    with pytest.raises(FileError, match="w would take .* holds at most 2"):
        caffemodel.write_weights("w", "", [(schema.LayerParameter(), [(np.ones(30), None)])])
    assert [path.read_text() for path in Path().iterdir()] == ["earlier"]


@pytest.mark.parametrize(
    ("given", "read"), [((3,), (3, 1, 1)), ((5, 4), (1, 5, 4)), ((3, 5, 4), (3, 5, 4)), ((1, 3, 5, 4), (3, 5, 4))]
)
def test_a_mean_is_one_image_in_either_format(given, read):
    values = np.arange(np.prod(given)).reshape(given)
    np.save("mean.npy", values)
    Path("mean.binaryproto").write_bytes(blobs.mean_bytes(blobs.read_mean("mean.npy")))
    for name in "mean.npy", "mean.binaryproto":
        np.testing.assert_array_equal(blobs.read_mean(name), np.float32(values).reshape(read), strict=True)


@pytest.mark.parametrize("values", [np.ones((2, 3, 5, 4)), np.ones((8, 8, 3)), np.ones(0), ["1"], [1j]])
def test_other_arrays_are_no_mean(values):
    np.save("mean.npy", values)
    with pytest.raises(FileError, match="mean.npy is"):
        blobs.read_mean("mean.npy")
