"""Decoders write their crops into the batch, which a GPU takes from where it is."""

import threading
from pathlib import Path

import numpy as np
import pytest

from netrun.backends.cuda.backend import CudaBackend
from netrun.backends.cuda.transfers import Transfers
from netrun.data import threads
from netrun.data.batches import Place
from netrun.data.database import write_database
from netrun.data.images import ImageBatcher, Images
from netrun.formats.datasets import datum, images
from tests.helpers import assert_close, build, data, exact


class Held(Images):
    one_by_one = True

    def __init__(self, pictures, together=1):
        self.pictures, self.meeting = pictures, threading.Barrier(together)

    def find(self, start, count, seed):
        return range(count), b""

    def load(self, record):
        if record:
            self.meeting.wait(60)
        return self.pictures[record], record


@pytest.mark.parametrize("seed", range(12))
def test_each_crop_is_where_its_view_says(seed):
    random = np.random.default_rng(seed)
    least, count = random.choice([4, 60]), random.integers(1, 9)
    pictures = [random.integers(0, 256, (*random.integers(least, least + 9, 2), 3), np.uint8).T for _ in range(count)]
    if seed % 3 == 0:
        pictures[-1] = pictures[-1] / np.float32(7)
    crops, views, labels = ImageBatcher(Held(pictures), least, seed % 2, True).make(Place(0, b""), count, seed).arrays
    assert crops.flags.c_contiguous and labels.tolist() == list(range(count))
    for crop, picture, (top, left, _) in zip(crops, pictures, views, strict=True):
        np.testing.assert_array_equal(crop, picture[:, top : top + least, left : left + least])


def test_there_is_a_decoder_for_each_core(monkeypatch):
    monkeypatch.setattr(threads, "CORES", 12)
    held = Held([np.zeros((3, 60, 60), np.uint8)] * 13, together=12)
    assert len(ImageBatcher(held).make(Place(0, b""), 13, 0).arrays[0]) == 13


@pytest.mark.parametrize("options", [[], ["overlap"]])
@pytest.mark.parametrize("encoded", [False, True])
def test_batches_go_to_a_gpu_with_no_copy_on_the_host(encoded, options, gpu, monkeypatch):
    pictures = np.random.default_rng(0).integers(0, 256, (23, 3, 90, 90), np.uint8)
    records = [datum.encode_file(images.encode(x, "png"), 0) if encoded else datum.encode(x, 0) for x in pictures]
    write_database(Path("db"), records)
    staged, stage = [], Transfers._stage
    monkeypatch.setattr(Transfers, "_stage", lambda *given: staged.append(given[-1].nbytes) or stage(*given))
    text = data("db", 5, "crop_size: 80 mirror: true")
    net, reference = build(text, backend=CudaBackend(0, "float32", options)), build(text, backend=exact())
    for _ in range(12):
        assert_close(net.forward(), reference.forward(), 0, 0)
    assert max(staged) < 100
