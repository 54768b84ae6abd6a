"""Runs two models, Caffe or ONNX, on the same inputs and measures how each blob differs, for `netrun compare`."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from netrun.convert import file_kinds
from netrun.convert.check import TOLERANCE, Difference, difference, sample_inputs
from netrun.convert.model import Arrays, Shapes
from netrun.errors import DataError, require
from netrun.formats import schema
from netrun.formats.definitions.prototxt import NetDefinition
from netrun.formats.files import PathLike
from netrun.layer_types import Role
from netrun.net.definition.deploy import deploy_net
from netrun.net.definition.input_shapes import by_name, input_layer, unknown_shape
from netrun.net.definition.model_card import ModelCard
from netrun.workflows.convert.job import ConversionJob, Options
from netrun.workflows.convert.running import OnnxFile, filled, photo_samples
from netrun.workflows.image_files import Overrides, image_files, recipe_for
from netrun.workflows.presentation.text import printable, table


@dataclass(frozen=True)
class Comparison:
    """The worst differences of each blob that both models have, in the order in which they are computed."""

    blobs: dict[str, Difference]
    own: dict[str, Difference]  # where a Caffe model's layers were given the other's values; empty for two ONNX files
    tolerance: float

    @property
    def first(self) -> str | None:
        """The first blob that departs."""
        return next((name for name, found in self.blobs.items() if not found.within(self.tolerance)), None)

    def __str__(self) -> str:
        rows = [["blob", "difference", "share", *["own share"] * bool(self.own)]]
        for name, found in self.blobs.items():
            figures = *found, *self.own.get(name, ())[1:]
            rows.append([printable(name), *(f"{figure:.2g}" for figure in figures)])
        if self.first is None:
            return f"{table(rows, left=1)}\nEvery shared blob agrees to within {self.tolerance:g} of its largest value"
        return f"{table(rows, left=1)}\n{self.first!r} is the first that departs"


class _Onnx(OnnxFile):
    def __call__(self, inputs: Arrays) -> dict[str, Any]:
        """Each blob. One that ONNX Runtime's quantiser has been at is taken as later nodes read it."""
        values = super().__call__(inputs)
        blobs = (name for name in values if name not in self.steps and isinstance(values[name], np.ndarray))
        return {name: values.get(f"{name}_DequantizeLinear_Output", values[name]) for name in blobs}


class _Caffe:
    def __init__(self, files: Sequence[Path], options: Options) -> None:
        job = ConversionJob(file_kinds.by_kind(files), Path("unused.prototxt"), options)
        self.model, self.card = job.model(job.deployment.definition), job.final_card
        self.inputs = self.model.inputs
        layers = [(i, wired) for i, wired in enumerate(self.model.layers) if wired.layer.role is not Role.INPUT]
        self._names = {top: (i, slot) for i, wired in layers for slot, top in enumerate(wired.tops)}  # the last value

    def __call__(self, inputs: Arrays, others: Arrays | None = None) -> dict[str, Any]:
        """Each blob. Layers read the `others` instead, where those have the same shape."""
        names, replacing, blobs = {top: name for name, top in self._names.items()}, dict[Any, Any](), {}
        for top, values in self.model.run(inputs, replacing):
            if name := names.get(top):
                blobs[name] = values
                if others and name in others and others[name].shape == values.shape:
                    replacing[top] = others[name].astype(values.dtype)
        return blobs


def compare(
    files: Sequence[PathLike],
    images: Sequence[PathLike] = (),
    options: Options | None = None,
    tolerance: float = TOLERANCE,
) -> Comparison:
    """Compare the two models in these files, on images or else on random inputs. Two Caffe models may share a file."""
    o = options or Options()
    for_caffe = replace(o, overrides=Overrides())
    a, b = (_Onnx(g, inner=True) if isinstance(g, Path) else _Caffe(g, for_caffe) for g in _grouped(files))
    caffe = next((each for each in (a, b) if isinstance(each, _Caffe)), None)
    require(len(a.inputs) == len(b.inputs), f"the models have {len(a.inputs)} and {len(b.inputs)} inputs")
    order = list(a.inputs if a.inputs.keys() == b.inputs.keys() else b.inputs)  # b's names for a's inputs
    shapes = _shapes(a, b, order, o)
    if images:
        pairs = _photo_pairs(image_files(images), (a.card, b.card), shapes, o.overrides)
    else:
        named = shapes if caffe is not b else dict(zip(order, shapes.values(), strict=True))
        pairs = iter([(sample_inputs(caffe.model if caffe else None, named),) * 2])
    result = Comparison({}, {}, tolerance)
    for mine, theirs in pairs:
        given = {a: dict(zip(a.inputs, mine.values(), strict=True)), b: dict(zip(order, theirs.values(), strict=True))}
        got = {each: each(inputs) for each, inputs in given.items()}
        _note(result.blobs, got[a], got[b])
        if caffe:
            other = got[b if caffe is a else a]
            _note(result.own, caffe(given[caffe], other), other)
    require(result.blobs, "the models have no blob of the same name")
    return result


def _note(worst: dict[str, Difference], want: Arrays, got: Arrays) -> None:
    for name in filter(got.__contains__, want):
        found = difference(want[name].astype("f"), got[name].astype("f"))
        worst[name] = max(found, worst.get(name, found), key=lambda each: each.share)


def _grouped(files: Sequence[PathLike]) -> list[Path | list[Path]]:
    """For each model, its ONNX file or its Caffe files."""
    kinds = [(path, file_kinds.kind_of(path)) for path in map(Path, files)]
    exported, nets = ([path for path, kind in kinds if kind == wanted] for wanted in ("onnx", "prototxt"))
    weights = [path for path, kind in kinds if kind not in ("onnx", "prototxt")]
    count = max(len(nets), len(weights))
    require(
        len(exported) + count == 2,
        f"give two models, not {len(exported) + count}: each is an ONNX file, or a prototxt and its weights",
    )
    caffe = [[each[i % len(each)] for each in (nets, weights) if each] for i in range(count)]
    return [*exported, *caffe] if kinds[0][1] == "onnx" else [*caffe, *exported]


def _shapes(a: _Onnx | _Caffe, b: _Onnx | _Caffe, order: Sequence[str], options: Options) -> Shapes:
    """By a's names: those that are given, else the sizes that an ONNX file fixes, else Caffe's, else the crop."""
    shapes = by_name(options.input_shapes, [schema.LayerParameter(type="Input", top=a.inputs)])
    recorded = [
        t.crop_sides or ((t.crop,) * 2 if t.crop else t.size) for t in (a.card.transform, b.card.transform) if t
    ]
    for name, other in zip(a.inputs, order, strict=True):
        stated = [a.inputs[name], b.inputs[other]][:: 1 if isinstance(a, _Onnx) else -1]
        stated += [(1, 0, *sides) for sides in recorded if sides and len(sides) == 2] + [(1,)]
        sizes = [next(filter(None, axis), 0) for axis in itertools.zip_longest(*stated)][: len(stated[0])]
        require(all(shapes.setdefault(name, tuple(sizes))), unknown_shape(name))
    return {name: shapes[name] for name in a.inputs}


def _photo_pairs(
    paths: Sequence[str], cards: tuple[ModelCard, ModelCard], shapes: Shapes, overrides: Overrides
) -> Iterator[tuple[Arrays, Arrays]]:
    """Each image as each model records that it takes it. One that records nothing follows the flags, or the other."""
    deployment = deploy_net(NetDefinition(schema.NetParameter(layer=[input_layer("input", shapes)]), Path(), {}))
    recorded = [card for card in cards if card.transform]
    if len(recorded) == 1 and overrides != Overrides():
        recipes = [recipe_for(deployment, Overrides() if card.transform else overrides, card) for card in cards]
    else:
        recipes = [
            recipe_for(deployment, overrides, card if card.transform else [*recorded, card][0]) for card in cards
        ]
    for path, (mine, place), (theirs, _) in zip(paths, *(photo_samples(paths, each) for each in recipes), strict=True):
        if isinstance(place, DataError):
            raise DataError(f"{path}: {place}")
        yield filled(mine, shapes), filled(theirs, shapes)
