"""Non-maximum suppression against comparing every pair of boxes."""

import numpy as np
import pytest

from netrun.backends.cpu.kernels.nms import suppress


@pytest.mark.parametrize("threshold", [0, 0.1, 0.45, 0.9, 1])
@pytest.mark.parametrize("seed", range(3))
def test_the_grid_misses_no_overlap(seed, threshold):
    random, count = np.random.default_rng(seed), 1500
    corners, sizes = random.uniform(-0.2, 1.1, (count, 2)), 0.05 * np.exp(random.standard_normal((count, 2)))
    boxes, classes = np.float32(np.hstack([corners, corners + sizes])), random.integers(1 + seed, size=count)
    boxes.flat[random.integers(boxes.size, size=40)] = random.choice([np.nan, np.inf, -np.inf, 1e30, 0], 40)
    kept = []
    with np.errstate(all="ignore"):
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
        for index, box in enumerate(boxes):
            sides = np.minimum(box[2:], boxes[kept, 2:]) - np.maximum(box[:2], boxes[kept, :2])
            overlaps = sides.prod(1) / (areas[index] + areas[kept] - sides.prod(1))
            if not ((sides > 0).all(1) & (overlaps > threshold) & (classes[kept] == classes[index])).any():
                kept.append(index)
    assert suppress(boxes, classes, threshold).tolist() == kept
