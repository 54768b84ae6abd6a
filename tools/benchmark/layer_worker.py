"""Runs nets in Caffe or in netrun, and stores their results or their times.

tools/compare-caffe runs it, for Caffe under Python 3.6, so it uses nothing newer:  MODULE results|times FOLDER
"""

import importlib
import json
import sys
import time
from pathlib import Path

import numpy as np

WARM_UP = 2  # passes


def prepare(module, path):
    net, random = module.Net(str(path), module.TRAIN), np.random.RandomState(0)
    for name in net.inputs:
        blob = net.blobs[name]
        whole = name in ("label", "index", "cont", "flag")
        values = random.randint(2, size=tuple(blob.shape)) if whole else random.standard_normal(tuple(blob.shape))
        blob.data[...] = abs(values) + 0.1 if name == "p" else values
    for blobs in net.params.values():
        for blob in blobs:
            blob.data[...] = abs(random.standard_normal(tuple(blob.shape))) * random.choice(
                [-0.2, 0.2], tuple(blob.shape)
            )
    last = len(net.layers) - 1
    net._forward(0, last)
    for name in net.outputs:
        if not net.blob_loss_weights[name]:
            net.blobs[name].diff[...] = random.standard_normal(tuple(net.blobs[name].shape))
    return net, last


def results(module, path):
    net, last = prepare(module, path)
    arrays = {name: np.array(net.blobs[name].data) for name in net.outputs}
    net._backward(last, 0)
    if "force_backward" in path.read_text():
        arrays.update((name + " diff", net.blobs[name].diff) for name in net.inputs if name in ("x", "z", "p"))
    arrays.update((f"{name} {i} diff", blob.diff) for name, blobs in net.params.items() for i, blob in enumerate(blobs))
    np.savez(str(path.with_suffix(f".{module.__name__}.npz")), **arrays)


def times(module, path):
    """Of whole passes, in microseconds: the median or, as a data layer has some batches ready, there the mean."""
    net, last = prepare(module, path)
    samples, stop = [], np.inf
    while len(samples) < WARM_UP + 5 or time.perf_counter() < stop:
        start = time.perf_counter()
        net._forward(0, last)
        middle = time.perf_counter()
        net._backward(last, 0)
        samples.append((middle - start, time.perf_counter() - middle))
        if len(samples) == WARM_UP:
            stop = time.perf_counter() + (0.15 if net.inputs else 1)
    result = (np.median if net.inputs else np.mean)(samples[WARM_UP:], 0) * 1e6
    path.with_suffix(f".{module.__name__}.json").write_text(json.dumps(result.tolist()))


if __name__ == "__main__":
    for each in sorted(Path(sys.argv[3]).glob("*.prototxt")):
        print(each.stem, file=sys.stderr, flush=True)
        {"results": results, "times": times}[sys.argv[2]](importlib.import_module(sys.argv[1]), each)
