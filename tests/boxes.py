"""Boxes for the detectors' tests."""

import numpy as np


def overlap(first, second):
    width, height = (min(first[i + 2], second[i + 2]) - max(first[i], second[i]) for i in (0, 1))
    if width <= 0 or height <= 0:
        return 0
    one, other = ((box[2] - box[0]) * (box[3] - box[1]) for box in (first, second))
    return width * height / (one + other - width * height)


def random_boxes(random, count):
    corners = random.uniform(0, 0.6, (count, 2))
    return np.hstack([corners, corners + random.uniform(0.1, 0.4, (count, 2))]).astype("f")


def random_truths(random, counts, classes):
    """AnnotatedData's rows for images with so many boxes, and then two of padding."""
    images = np.repeat(np.arange(len(counts)), counts)
    labels, difficult = random.integers(1, classes, len(images)), random.random(len(images)) < 0.3
    rows = np.column_stack([images, labels, 0 * images, random_boxes(random, len(images)), difficult])
    return np.vstack([rows, -np.ones((2, 8))]).astype("f")
