"""Refuses a net that cannot fit in memory, before a batch is read or a weight is drawn."""

import math
from contextlib import suppress

import numpy as np

from netrun.backends import Backend
from netrun.backends.host_memory import require_memory
from netrun.errors import NetrunError, located, shape_text
from netrun.layer_types.data.source import Source
from netrun.net.definition.graph import NetGraph
from netrun.net.definition.wiring import Wiring
from netrun.plan.graph import Shape


def require_capacity(wiring: Wiring, backend: Backend, training: bool, lean: bool) -> None:
    """It counts only what is sure to be needed. `lean` is for a net with `keep`, which a solver or a command runs.

    Any other net's inputs may be given smaller shapes before its first pass, so its blobs do not count.
    A GPU refuses at once what it cannot give, so it needs no check.
    """
    sources = wiring.of_type(Source)
    if backend.xp is not np or not (training or lean or sources):
        return
    given = {top: shape for source in sources for top, shape in _batch_shapes(source).items()}
    graph = NetGraph(wiring, given, dry=True).check()
    owned = graph.parameters.owned
    copies = 1 + training * (1 + lean)  # the weights, their gradients and a solver's history
    weights = sum(p.value.size * (copies if p.lr_mult else 1) for p in owned)
    sizes = {name: math.prod(shape) for name, shape in graph.shapes.items() if shape is not None}
    if wiring.inputs and not lean:
        sizes = {}
    saved = {name for p in owned if training and p.lr_mult for name in p.owner.bottoms[:1]}  # for the backward pass
    blobs = max([sum(sizes.get(name, 0) for name in saved), *sizes.values()])
    if weights > blobs:
        largest = max(owned, key=lambda p: p.value.size)
        advice = f"the largest weights are {shape_text(largest.value.shape)}, in layer {largest.owner.layer.name!r}"
    else:
        advice = "lower batch_size" + ", and raise iter_size" * training
    with located(str(wiring.definition.path)):
        require_memory((weights + blobs) * backend.real.itemsize, advice)


def _batch_shapes(source: Source) -> dict[str, Shape]:
    """From a batch of one record. What is wrong with that is reported when the layer runs."""
    loader, tops = source.loader, source.definition.top
    if not hasattr(source, "stated_shapes"):
        with suppress(NetrunError):
            first, *rest = loader.batcher.make(loader.place, 1, loader.seed).arrays
            arrays = first, *rest[len(rest) + 1 - len(tops) :]  # an image layer has its crops between the two
            return {top: (loader.batch_size, *array.shape[1:]) for top, array in zip(tops, arrays, strict=True)}
    return {}
