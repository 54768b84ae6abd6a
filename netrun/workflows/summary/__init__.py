"""Works out a net's shapes, costs and likely mistakes, and its weights' statistics, for `netrun summary`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from netrun.errors import FileError, NetrunError, require, suggestion
from netrun.formats import schema
from netrun.formats.files import PathLike
from netrun.formats.weights import caffemodel
from netrun.formats.weights.blobs import Floats
from netrun.net.definition.declared_parameters import StoredBlobs
from netrun.net.definition.graph import GraphLayer, NetGraph
from netrun.net.definition.input_shapes import InputShapes, brings_data, unknown_shape
from netrun.net.definition.wiring import NAMELESS
from netrun.plan.cost import flops
from netrun.plan.graph import Shape
from netrun.solver.classes import require_same_classes
from netrun.workflows.presentation.text import bytes_text
from netrun.workflows.summary.choose_net import inspected
from netrun.workflows.summary.lint import likely_mistakes

FLOAT = 4  # bytes
BINS = 24
PIECE = 2**18  # values that are widened to float64 at a time


class Row(NamedTuple):
    """A layer. None stands for what is not known."""

    name: str
    type: str
    tops: list[Shape | None]
    parameters: int | None
    flops: int | None  # of a forward pass over the batch
    memory: int | None  # bytes in the tops that are not in place


class Statistics(NamedTuple):
    """The spread of one blob's values. Only the last counts the values that are not finite."""

    layer: str
    slot: int
    shape: Shape
    lowest: float
    highest: float
    mean: float
    deviation: float
    zeros: int
    histogram: list[int]  # from `lowest` to `highest`
    not_finite: int


@dataclass
class Summary:
    name: str
    phase: str = ""
    layers: list[Row] = field(default_factory=list)
    learned: int = 0  # values; a shared one counts once
    not_learned: int = 0  # such as BatchNorm's statistics
    weights: list[Statistics] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # why something is not known
    mistakes: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)  # why the net cannot be built


def summarise(
    path: PathLike,
    weights: PathLike | None = None,
    phase: int | None = None,
    level: int | None = None,
    stages: Sequence[str] = (),
    input_shapes: InputShapes | None = None,
) -> Summary:
    """The summary of a net, a solver's net or a caffemodel. No data is needed, and none of the net's code runs."""
    if Path(path).suffix in (".caffemodel", ".h5"):
        require(weights is None, f"{path} is a caffemodel; give the net first, and then its weights")
        return _with_weights(Summary(Path(path).name), caffemodel.read_weights(path))
    nets = inspected(path, phase, level, stages, input_shapes)
    graph = NetGraph.of(nets.shown, input_shapes)
    sizes = [(p.learned, p.value.size) for p in graph.parameters.owned]
    summary = Summary(
        graph.wiring.name or graph.path.name,
        "TRAIN" if nets.shown.phase == schema.TRAIN else "TEST",
        list(map(_row, graph.layers)),
        learned=sum(size for learned, size in sizes if learned),
        not_learned=sum(size for learned, size in sizes if not learned),
        notes=list(_notes(graph)),
        mistakes=list(graph.wiring.warnings),
    )
    stored = caffemodel.read_weights(weights) if weights else {}
    if weights:
        summary.mistakes += _misfits(graph, stored, str(weights))
    graphs = [graph]
    elsewhere = summary.errors if phase is None else summary.mistakes  # for faults of a phase that was not asked for
    if nets.train:
        try:
            require_same_classes(nets.train, nets.tests)
            graphs = [
                graph if net is nets.shown else NetGraph.of(net, input_shapes) for net in (nets.train, *nets.tests)
            ]
        except NetrunError as error:
            elsewhere.append(str(error))
        else:
            for parameter in graphs[0].parameters.owned:
                parameter.filled = parameter.owner.layer.name in stored
            summary.mistakes += likely_mistakes(graphs[0], graphs[1:], nets.test_iters)
    if (size := FLOAT * sum(row.parameters or 0 for row in summary.layers)) > caffemodel.SIZE_LIMIT and not nets.hdf5:
        summary.mistakes.append(
            f"{graph.path}: the weights take {bytes_text(size)}, but a caffemodel holds at most 2 GiB; "
            "train with snapshot_format: HDF5"
        )
    problems = {str(layer.problem): (each, layer.problem) for each in (*graphs, graph) for layer in each.layers}
    for text, (each, problem) in problems.items():
        if problem:
            own = summary.errors if each is graph else elsewhere
            (summary.notes if isinstance(problem, FileError) else own).append(text)
    return _with_weights(summary, stored)


def _row(layer: GraphLayer) -> Row:
    named = [(name, shape) for name, shape in zip(layer.wired.tops, layer.tops, strict=True) if name != NAMELESS]
    own = [shape for name, shape in named if name not in layer.wired.bottoms]
    return Row(
        layer.spec.name,
        layer.spec.type,
        layer.tops,
        None if layer.blobs is None else sum(map(math.prod, layer.blobs)),
        None if layer.blobs is None else sum(map(flops, layer.nodes)),
        None if None in own else FLOAT * sum(math.prod(shape or ()) for shape in own),
    )


def _notes(graph: NetGraph) -> Iterator[str]:
    """Where the unknown shapes come from."""
    read = {name for layer in graph.layers for name in layer.wired.bottoms}
    for layer in graph.layers:
        if None not in layer.bottoms and (brings_data(layer.spec) or layer.wired.layer.runs_user_code):
            for name, shape in zip(layer.wired.tops, layer.tops, strict=True):
                if shape is None and name in read:
                    yield f"{layer.wired.place}: {unknown_shape(name)}"


def _misfits(graph: NetGraph, stored: StoredBlobs, source: str) -> Iterator[str]:
    names = {layer.spec.name for layer in graph.layers}
    unused = [name for name in stored if name not in names]
    for layer in graph.layers:
        name = layer.spec.name
        if name in stored and layer.blobs is not None:
            try:
                graph.parameters.match({name: stored[name]}, source)
            except NetrunError as error:
                yield str(error)
        elif any(parameter.owner is layer.wired for parameter, _ in graph.parameters.of(layer.wired)):
            yield f"{layer.wired.place}: it is not in {source}{suggestion(name, unused[:100])}"


def _with_weights(summary: Summary, stored: StoredBlobs) -> Summary:
    for name, arrays in stored.items():
        for slot, array in enumerate(arrays):
            if array:
                summary.weights.append(found := _statistics(name, slot, array.values))
                if found.not_finite:
                    summary.mistakes.append(
                        f"blob {slot} of layer {name!r} has {found.not_finite:,} NaNs or infinities"
                    )
                elif found.zeros == array.values.size and sum(side > 1 for side in found.shape) > 1:
                    summary.mistakes.append(f"blob {slot} of layer {name!r} is all zeros")
    return summary


def _statistics(layer: str, slot: int, values: Floats) -> Statistics:
    finite = values.ravel()
    if not np.isfinite(finite).all():
        finite = finite[np.isfinite(finite)]
    if not finite.size:
        return Statistics(layer, slot, values.shape, math.nan, math.nan, math.nan, math.nan, 0, [0] * BINS, values.size)
    lowest, highest, mean = float(finite.min()), float(finite.max()), float(finite.mean(dtype=np.float64))
    squares, counts = 0.0, np.zeros(BINS + 1, int)
    for start in range(0, finite.size, PIECE):
        piece = finite[start : start + PIECE].astype(np.float64)
        squares += np.square(piece - mean).sum()
        places = (piece - lowest) * (BINS / (highest - lowest or 1))
        counts += np.bincount(places.astype(np.intp), minlength=BINS + 1)
    counts[-2] += counts[-1]  # the highest value belongs to the last bin
    zeros, deviation = finite.size - int(np.count_nonzero(finite)), math.sqrt(squares / finite.size)
    return Statistics(
        layer,
        slot,
        values.shape,
        lowest,
        highest,
        mean,
        deviation,
        zeros,
        counts[:-1].tolist(),
        values.size - finite.size,
    )
