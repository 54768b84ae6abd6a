"""The ready SSD and segmenter learn shapes that the test draws, from folders as users have them."""

import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from netrun.solver import Listener, Solver
from netrun.workflows.datasets.dataset import build_dataset
from netrun.workflows.evaluate import evaluate
from netrun.workflows.models import copy_model

SMALLER = {"256 width: 256": "64 width: 64", "240 crop_w: 320": "64 crop_w: 64", "max_iter: \\d+": "max_iter: 60"}
SMALLER |= {
    "base_lr: 0.003": "base_lr: 0.01",
    "test_iter: 9": "test_iter: 2",
    "test_iter: 233": "test_iter: 16",
    "rampup_interval: 50": "rampup_interval: 5",
    "test_interval: \\d+": "test_interval: 60",
}


@pytest.fixture
def shapes(kind):
    """A square in each of three colours, somewhere in each image, with YOLO's boxes or with masks."""
    random = np.random.default_rng(0)
    for folder in "images", "masks" if kind == "masks" else "labels":
        Path("shapes", folder).mkdir(parents=True)
    for index in range(16):
        mask, lines = np.zeros((64, 64), np.uint8), ""
        for label, corner in enumerate(random.permutation(4)[:3]):
            top, left = 32 * np.array(divmod(corner, 2)) + random.integers(0, 12, 2)
            mask[top : top + 20, left : left + 20] = label + 1
            lines += f"{label} {(left + 10) / 64} {(top + 10) / 64} {20 / 64} {20 / 64}\n"
        Image.fromarray(np.uint8(200 * np.eye(4)[mask, 1:])).save(f"shapes/images/{index}.png")
        if kind == "masks":
            Image.fromarray(mask).save(f"shapes/masks/{index}.png")
        else:
            Path(f"shapes/labels/{index}.txt").write_text(lines, encoding="utf-8")


@pytest.mark.parametrize(("name", "kind"), [("small_ssd", "boxes"), ("small_segmenter", "masks")])
def test_it_learns_and_the_solver_scores_it_as_netrun_test_does(shapes, name, kind):
    for part in "train", "test":
        build_dataset("shapes", f"{kind}_{part}_lmdb")
    for file in copy_model(name, "model"):
        text = file.read_text(encoding="utf-8")
        for pattern, new in SMALLER.items():
            text = re.sub(pattern, new, text)
        file.write_text(text + "random_seed: 1" * (file.stem == "solver"), encoding="utf-8")
    solver, listener, logged = Solver("model/solver.prototxt", keep=()), Listener(), []
    listener.tested = lambda iteration, index, scores: logged.append(scores[-1].value)
    solver.listeners.append(listener)
    solver.solve()
    quality = evaluate(f"model/{name}_train_val.prototxt", [f"snapshots/{name}_iter_60.caffemodel"]).quality
    assert logged[-1] == pytest.approx(quality.value) and quality.value > 0.7
