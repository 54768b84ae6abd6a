"""Models whose answers are known, which are written as net.prototxt and weights, and pictures for them."""

from pathlib import Path

import numpy as np
from PIL import Image

import netrun
from tests.helpers import build, conv, dense, layer, source

COLOURS = np.eye(3, dtype=np.uint8) * 200  # of the classes, as RGB


def painted(path, mask):
    """Writes an image in which each pixel has its class's colour."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(COLOURS[mask]).save(path)
    return path


def colour_segmenter(reader, head):
    """Its `scores` for the three classes are a pixel's red, green and blue."""
    net = build(reader + conv("data", "scores", 3, "kernel_size: 1") + head, netrun.TEST)
    net.params["scores"][0].data.flat, net.params["scores"][1].data[...] = np.eye(3)[::-1] / 50, 0
    net.save("weights")


def fixed_detector(scores, options="", reader=None, judge=""):
    """It finds the middle half of each side of any image, with these scores for the classes."""
    text = (reader or source("data", 1, 3, 8, 8)) + conv("data", "one", 1, "kernel_size: 8")
    text += dense("one", "loc", 4) + dense("one", "conf", len(scores))
    text += layer("PriorBox", "one data", "priors", "prior_box_param { min_size: 4 }")
    options = f"detection_output_param {{ num_classes: {len(scores)} {options} }}"
    net = build(text + layer("DetectionOutput", "loc conf priors", "found", options) + judge, netrun.TEST)
    for name, bias in ("loc", 0), ("conf", scores):
        net.params[name][0].data[...], net.params[name][1].data[...] = 0, bias
    net.save("weights")
