"""`netrun convert`"""

import functools
import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from google.protobuf import text_format

from netrun.convert import file_kinds, loading, minerva, rules  # noqa: F401 (the rules register themselves)
from netrun.convert.blob_layout import Layout
from netrun.convert.check import Expected, MismatchError, sample_inputs, worst
from netrun.convert.embedded_net import read_embedded, require_unambiguous
from netrun.convert.export import export, objection
from netrun.convert.fold import fold
from netrun.convert.free_axes import Axes
from netrun.convert.from_onnx import Importer
from netrun.convert.model import Model
from netrun.convert.targets.to_onnx import OnnxTarget
from netrun.convert.targets.to_torch import TorchTarget
from netrun.convert.targets.vocabulary import Target
from netrun.errors import FileError, NetrunError, require, shape_text
from netrun.formats import schema
from netrun.formats.definitions.prototxt import NetDefinition, read_net
from netrun.formats.files import PathLike, accessing
from netrun.formats.outputs import writing_together
from netrun.formats.schema import Message
from netrun.formats.weights import (
    blobs,
    caffemodel,
    named_arrays,
)
from netrun.formats.weights.named_arrays import Weights
from netrun.formats.weights.solverstate import SolverState, read_state
from netrun.logs import log
from netrun.net.definition.data_shapes import InputShapes
from netrun.net.definition.deploy import Deployment, deploy_net
from netrun.workflows.datasets import mean

_READERS: dict[str, Callable[[Path], Weights]] = {
    "caffemodel": caffemodel.read_weights,
    "npz": named_arrays.read_npz,
    "safetensors": named_arrays.read_safetensors,
}


@dataclass(frozen=True)
class Options:
    """The command's flags."""

    to: str | None = None
    input_shapes: InputShapes | None = None
    level: int = 0
    stages: Sequence[str] = ()
    fold: bool = False
    fixed_shape: bool = False
    allow_unfilled: bool = False
    random_weights: bool = False
    iteration: int | None = None


@dataclass
class Conversion:
    files: list[Path] = field(default_factory=list)
    check: str = ""  # what the check found
    notes: list[str] = field(default_factory=list)  # what whoever uses the files needs to know


def convert(files: Sequence[PathLike], output: PathLike, options: Options | None = None) -> Conversion:
    """Convert a net, its weights, both, an ONNX model or a mean file. The result is checked before it appears."""
    job = _Job(file_kinds.by_kind(files), Path(output), options or Options())
    job.run()
    return job.result


class _Job:
    def __init__(self, files: dict[str, Path], output: Path, options: Options) -> None:
        self.files, self.output, self.options, self.result = files, output, options, Conversion()
        self.to = options.to or file_kinds.SUFFIXES.get(output.suffix.lower(), "")
        require(
            self.to, f"the suffix of {output} names no format; use --to, or one of {', '.join(file_kinds.SUFFIXES)}"
        )
        require(output.name not in ("", ".."), f"give the output a name of its own, not {output}")

    def run(self) -> None:
        files, to, o = self.files, self.to, self.options
        require(files, "give the files to convert")
        given = " and ".join(map(str, files.values()))
        require(not o.fold or (to == "caffemodel" and "onnx" not in files), "--fold goes from Caffe to a .caffemodel")
        require(o.iteration is None or to == "solverstate", "--iteration is for writing a .solverstate")
        require(not (o.random_weights and files.keys() - {"prototxt"}), "--random-weights takes a prototxt alone")
        if files.keys() & {"npy", "binaryproto"} or to in ("npy", "binaryproto"):
            require(
                {*files, to} == {"npy", "binaryproto"}, f"{given} cannot become {to}; a mean file and .npy go together"
            )
            self.convert_mean()
        elif "onnx" in files:
            require(to in ("prototxt", "caffemodel"), f"{given} can become only a .prototxt and a .caffemodel")
            self.import_onnx()
        elif to in ("onnx", "pytorch"):
            self.export(*((OnnxTarget, ()) if to == "onnx" else (TorchTarget, (".safetensors",))))
        elif to == "prototxt":
            self.write_deploy()
        elif to == "solverstate":
            require("minerva" in files, f"{given} cannot become a solverstate; a Minerva snapshot can")
            self.import_momentum()
        elif o.fold:
            self.write_folded()
        else:
            self.move_weights()

    def staged(self, *suffixes: str) -> AbstractContextManager[list[Path]]:
        """Gives places for the output and the files beside it, which appear once they are all written and checked."""
        self.result.files = [self.output, *map(self.output.with_suffix, suffixes)]
        if len(set(self.result.files)) < len(self.result.files):
            beside = f"a {self.output.suffix} file beside {self.output}"
            raise FileError(f"this conversion writes {beside}; choose another suffix")
        inputs = [*self.files.values(), *([self.state.weights] if self.state else [])]
        if "minerva" in self.files:
            inputs += self.files["minerva"].iterdir()
        with accessing(self.output, "write"):
            self.output.parent.mkdir(parents=True, exist_ok=True)
        return writing_together(self.result.files, inputs)

    @functools.cached_property
    def state(self) -> SolverState | None:
        return read_state(self.files["solverstate"]) if "solverstate" in self.files else None

    @functools.cached_property
    def weights_kind(self) -> str | None:
        if self.state and not self.files.keys() & set(file_kinds.WEIGHTS):
            self.files["caffemodel"] = self.state.weights
        return next((kind for kind in file_kinds.WEIGHTS if kind in self.files), None)

    @property
    def weights_name(self) -> str:
        return str(self.files[self.weights_kind]) if self.weights_kind else ""

    @functools.cached_property
    def definition(self) -> NetDefinition:
        if "prototxt" in self.files:
            return read_net(self.files["prototxt"])
        require(self.weights_kind == "caffemodel", f"{self.weights_name} holds only weights; give the prototxt too")
        return read_embedded(self.files["caffemodel"])

    @functools.cached_property
    def layout(self) -> Layout:
        return Layout(self.definition, self.options.input_shapes, self.options.level, self.options.stages)

    def deployment(self) -> Deployment:
        deployment = deploy_net(self.definition, self.options.input_shapes, self.options.level, self.options.stages)
        if "prototxt" not in self.files:
            require_unambiguous(deployment.definition)
        self.result.notes += (f"For {name!r}, {steps}" for name, steps in deployment.preprocessing.items())
        return deployment

    def read_weights(self) -> Weights:
        if self.weights_kind == "minerva":
            folder = self.files["minerva"]
            return minerva.read_snapshot(folder, self.layout, minerva.shapes_of(self.layout, folder))
        return _READERS[self.weights_kind](self.files[self.weights_kind]) if self.weights_kind else {}

    def model(self, definition: NetDefinition, objection: loading.Objection = lambda layer: None) -> Model:
        fill = loading.filling(self.read_weights, self.weights_name, self.options.allow_unfilled)
        return loading.load_model(
            definition, loading.fill_at_random if self.options.random_weights else fill, objection
        )

    def export(self, new_target: Callable[[], Target], beside: Sequence[str]) -> None:
        load = functools.partial(self.model, self.deployment().definition, objection)
        with self.staged(*beside) as (path, *_):
            target, trials = self.write_target(load(), new_target, path)  # which frees the source's weights
            with target.opened(path) as run:
                results = [run(trial.inputs) for trial in trials]
            self.result.check = str(
                worst(map(Expected.compare, trials, results, itertools.repeat(functools.cache(load))))
            )

    def write_target(self, model: Model, new_target: Callable[[], Target], path: Path) -> tuple[Target, list[Expected]]:
        axes = Axes(model)
        target, free = export(model, axes, new_target, self.options.fixed_shape)
        target.write(path)
        shapes = {name: " x ".join(map(str, sizes)) or "a scalar" for name, sizes in axes.declared(free).items()}
        self.result.notes[:0] = (f"The input {name!r} is {text}" for name, text in shapes.items())
        return target, [Expected(model, sample_inputs(model, shapes)) for shapes in axes.trials(free)]

    def write_deploy(self) -> None:
        net = self.deployment().definition.message
        with self.staged() as (path,):
            _write_net(path, net)
        self.result.check = "the net reads back the same"

    def write_folded(self) -> None:
        load = functools.partial(self.model, self.deployment().definition)
        with self.staged(".prototxt") as (weights_path, net_path):
            model = load()
            net, arrays, origins = fold(model)
            _write_pair(net_path, weights_path, net, arrays)
            self.result.notes.append(f"{len(model.layers)} layers became {len(net.layer)}")
            expected = Expected(model, sample_inputs(model, model.inputs))
            del model, arrays
            seen = {origins[top]: values for top, values in _load_pair(net_path, weights_path).run(expected.inputs)}
            self.result.check = str(expected.compare(seen, load))

    def import_onnx(self) -> None:
        with self.staged(".prototxt" if self.to == "caffemodel" else ".caffemodel") as paths:
            net_path, weights_path = paths if self.to == "prototxt" else paths[::-1]
            importer = Importer(self.files["onnx"], self.options.input_shapes)
            _write_pair(net_path, weights_path, importer.net, importer.weights)
            check = importer.checker()
            del importer
            self.result.check = str(check(_load_pair(net_path, weights_path)))

    def fitted_weights(self) -> Weights:
        if self.options.random_weights:
            model = self.model(self.deployment().definition)
            pairs = zip(model.layers, model.weights, strict=True)
            return {wired.layer.name: [blobs.StoredArray(w.values, False) for w in own] for wired, own in pairs if own}
        require(self.weights_kind, "give the net's weights too, or --random-weights")
        arrays = self.read_weights()
        if not arrays:
            raise FileError(f"{self.weights_name} holds no weights for this net")
        if "prototxt" not in self.files and self.to != "minerva":
            return arrays
        fitted = self.layout.fitted(arrays, self.weights_name, self.options.allow_unfilled)
        if left := [repr(name) for name in arrays if name not in fitted]:
            log.warning("Left out the weights of layers that the net does not have: %s", ", ".join(left))
        return fitted

    def move_weights(self) -> None:
        """No arithmetic is done, so the check is that every array reads back the same."""
        with self.staged() as (path,):
            defined = "prototxt" in self.files or (self.weights_kind == self.to == "caffemodel")
            net = self.definition.message if defined and self.to == "caffemodel" else None
            arrays = self.fitted_weights()
            expected = named_arrays.fingerprints(arrays)
            if self.to == "minerva":
                read = self.write_minerva(path, arrays)
            else:
                read = _READERS[self.to]
                if net:
                    named_arrays.write_caffemodel(path, arrays, net.name, net.layer)
                else:
                    getattr(named_arrays, f"write_{self.to}")(path, arrays)
            del arrays
            self.same(expected, read(path))

    def write_minerva(self, folder: Path, arrays: Weights) -> Callable[[Path], Weights]:
        layout, state = self.layout, self.state
        history = minerva.history_by_layer(layout, arrays, state, self.files["solverstate"]) if state else {}
        minerva.write_snapshot(folder, layout, arrays, history)
        shapes = {name: [blob.values.shape for blob in own if blob] for name, own in arrays.items()}
        self.same(named_arrays.fingerprints(history), minerva.read_snapshot(folder, layout, shapes, momentum=True))
        return functools.partial(minerva.read_snapshot, layout=layout, shapes=shapes)

    def import_momentum(self) -> None:
        folder, iteration = self.files["minerva"], self.options.iteration
        if iteration is None:
            raise NetrunError("give --iteration: for Minerva's snapshotK, it is K times the solver's snapshot interval")
        with self.staged(".caffemodel") as (state_path, weights_path):
            arrays, net = self.fitted_weights(), self.definition.message
            by_layer = minerva.read_snapshot(folder, self.layout, minerva.shapes_of(self.layout, folder), momentum=True)
            history = minerva.history_in_order(self.layout, by_layer, folder)
            named_arrays.write_caffemodel(weights_path, arrays, net.name, net.layer)
            state = schema.StoredState(iter=iteration, learned_net=str(self.result.files[1]))
            for blob in history:
                blobs.store(state.history.add(), blob.values)
            state_path.write_bytes(state.SerializeToString())
            self.same(named_arrays.fingerprints({"history": history}), {"history": read_state(state_path).history})
            self.same(named_arrays.fingerprints(arrays), caffemodel.read_weights(weights_path))

    def convert_mean(self) -> None:
        [(kind, source)] = self.files.items()
        image = _read_mean(source, kind)
        with self.staged() as (path,):
            path.write_bytes(mean.as_npy(image) if self.to == "npy" else mean.as_blob(image))
            self.same(
                named_arrays.fingerprints({"mean": [named_arrays.stored(image)]}),
                {"mean": [named_arrays.stored(_read_mean(path, self.to))]},
            )
        self.result.notes.append(f"The mean is {shape_text(image.shape)}")

    def same(self, expected: dict[str, tuple[tuple[int, ...], int]], arrays: Weights) -> None:
        got = named_arrays.fingerprints(arrays)
        for name in expected | got:
            if expected.get(name) != got.get(name):
                raise MismatchError(f"the array {name!r} does not read back as it was; nothing was written")
        self.result.check = "the largest difference is 0: every array reads back the same"


def _write_net(path: Path, net: Message) -> None:
    path.write_bytes(text_format.MessageToBytes(net, as_utf8=True))
    if read_net(path).message != net:
        raise MismatchError("the prototxt does not read back as it was; nothing was written")


def _write_pair(net_path: Path, weights_path: Path, net: Message, arrays: Weights) -> None:
    _write_net(net_path, net)
    named_arrays.write_caffemodel(weights_path, arrays, net.name, net.layer)


def _load_pair(net_path: Path, weights_path: Path) -> Model:
    read = functools.partial(caffemodel.read_weights, weights_path)
    return loading.load_model(read_net(net_path), loading.filling(read, weights_path.name))


def _read_mean(path: Path, kind: str) -> blobs.Floats:
    image = (
        blobs.read_mean(path)
        if kind == "binaryproto"
        else named_arrays.numbers(named_arrays.load_numpy(path), str(path))
    )
    shape = (
        image.shape[1:]
        if image.ndim == 4 and len(image) == 1
        else (1, *image.shape)
        if image.ndim == 2
        else image.shape
    )
    if kind == "npy" and (len(shape) != 3 or not image.size or (shape[2] == 3 and shape[0] > 4)):
        raise FileError(f"{path} is {shape_text(image.shape)}, but a mean image is channels x height x width")
    return image.astype(np.float32).reshape(shape)
