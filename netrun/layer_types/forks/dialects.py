"""Fits stored weights to layers whose forks differ in their numbers of blobs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from netrun.errors import FileError
from netrun.formats.weights.blobs import StoredArray
from netrun.layer_types.base import LayerType
from netrun.layer_types.forks.normalization import BN
from netrun.layer_types.normalization import BatchNorm
from netrun.logs import log

Weights = Mapping[str, Sequence[StoredArray | None]]

# By type, and by the numbers of blobs in the layer and in the file.
_ADVICE = {
    (BatchNorm, 3, 5): "the five blobs of NVIDIA's fork and DIGITS, not BVLC Caffe's three; give it scale_bias: true",
    (BN, 4, 2): "the two blobs of SegNet's BN, not the four of PSPNet's and TSN's; give it a bn_mode",
    (BN, 2, 4): "the four blobs of PSPNet's and TSN's BN, not the two of SegNet's; delete its bn_mode and its fillers",
}


def adapted(weights: Weights, layers: Mapping[str, tuple[LayerType, int]], source: str) -> Weights:
    """The weights, fitted to `layers`, which has each layer with its number of blobs. An error names both dialects."""
    changed = {}
    for name, (layer, count) in layers.items():
        case = type(layer), count, len(weights.get(name, ()))
        if case in _ADVICE:
            raise FileError(f"{source}: layer {name!r} has {_ADVICE[case]} in {layer.context.path}")
        if case == (BatchNorm, 5, 3) and all(weights[name]):
            changed[name] = _with_scale_and_bias(*weights[name])
    if changed:
        log.warning(
            "%s has BVLC Caffe's three blobs for %d BatchNorm layers, such as %r, that have NVIDIA's five; "
            "their scales are set to 1 and their biases to 0",
            *(source, len(changed), next(iter(changed))),
        )
    return {**weights, **changed}


def _with_scale_and_bias(means: Any, variances: Any, weight: Any) -> list[StoredArray]:
    total = weight.values.sum()
    mean, variance = (sums.values.ravel() * (1 / total if total else 0) for sums in (means, variances))
    arrays = mean, variance, np.ones(1), np.ones_like(mean), np.zeros_like(mean)
    return [StoredArray(array, four_axes=False) for array in arrays]
