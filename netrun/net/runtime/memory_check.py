"""Refuses a net that cannot fit in memory, before a batch is read or a weight is drawn."""

import math

import numpy as np

from netrun.backends import Backend
from netrun.backends.host_memory import require_memory
from netrun.errors import located, shape_text
from netrun.layer_types.data.source import Source
from netrun.net.definition.graph import NetGraph
from netrun.net.definition.wiring import Wiring


def require_capacity(wiring: Wiring, backend: Backend, training: bool, lean: bool) -> None:
    """Raise an error if what the net is sure to need does not fit.

    `lean` is for a net with `keep`, which a solver or a command runs.
    Any other net's inputs may be given smaller shapes before its first pass, so its blobs do not count.
    A GPU refuses at once what it cannot give, so it needs no check.
    """
    if backend.xp is not np or not (training or lean or wiring.of_type(Source)):
        return
    graph = NetGraph(wiring, {}, dry=True).check()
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
