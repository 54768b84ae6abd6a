"""Builds a Caffe net from a graph's nodes."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from netrun.convert.check import STRAINS, USUAL, Agreement, Expected, Strain
from netrun.convert.from_onnx.graph import Graph, unsuitable
from netrun.convert.from_onnx.node import OPERATORS, OnnxNode, not_constant
from netrun.convert.from_onnx.reading import STANDARD
from netrun.convert.from_onnx.symbols import NetWriter, SymbolicBlob
from netrun.convert.model import Model, Shapes, require_convertible
from netrun.errors import DefinitionError, FileError, NetrunError, require, shape_text
from netrun.net.definition.input_shapes import InputShapes, input_layer

_IN_PLACE = ("BatchNorm", "ReLU", "Scale")
_REUSABLE = ("Convolution", "Deconvolution", "InnerProduct", "BatchNorm", "Scale")  # backward passes spare their tops


class Importer:
    """An ONNX model as a `net` and its `weights`. `outputs` names other values of the graph to end at."""

    def __init__(
        self, path: Path, input_shapes: InputShapes | None, forks: bool = False, outputs: Sequence[str] = ()
    ) -> None:
        self._graph = graph = Graph(path, input_shapes, outputs)
        self._writer = writer = NetWriter(graph.name, ["", "input", *graph.inputs, *graph.outputs], forks)
        self.net, self.weights = writer.net, writer.weights
        self.net.layer.append(input_layer("input", graph.inputs))
        self._symbols = {name: SymbolicBlob(writer, name, shape) for name, shape in graph.inputs.items()}
        self._add_nodes()
        self._name_outputs()
        self._drop_unused()
        values = {symbol.name: name for name, symbol in self._symbols.items()} | {name: name for name in graph.outputs}
        self._values = {  # the graph's name for each top that it has too
            (index, slot): values[top]
            for index, layer in enumerate(self.net.layer)
            for slot, top in enumerate(layer.top)
            if index and top in values
        }
        self._work_in_place()
        graph.values = {}

    def _add_nodes(self) -> None:
        """Adds each node's layers, or raises one error for all the nodes that have none."""
        graph, problems = self._graph, {}
        for index, node in enumerate(graph.nodes):
            if problem := self._objection(node):
                problems[index] = f"{graph.place(node)}: {problem}"
        try:
            graph.values = graph.run(graph.sample(graph.inputs))
        except FileError:
            require_convertible(problems.values())
            raise
        for index, node in enumerate(graph.nodes):
            before = len(self._writer.missed)
            try:
                if index not in problems:
                    self._add(node)
            except DefinitionError as error:
                advice = "".join(f"; --forks would allow a {kind} layer" for kind in self._writer.missed[before:][-1:])
                problems[index] = f"{graph.place(node)}: {error}{advice}"
            for name in filter(None, node.output):  # so that the nodes after a problem are judged too
                self._symbols.setdefault(name, SymbolicBlob(self._writer, "", getattr(graph.values[name], "shape", ())))
        require_convertible(problems[index] for index in sorted(problems))

    def _objection(self, node: Any) -> str:
        """Returns what rules a node out before anything has run: random values would make nonsense of its settings."""
        if node.domain not in STANDARD:
            return f"Caffe has no equivalent of this operator from {node.domain!r}"
        if node.op_type not in OPERATORS:
            return "Caffe has no equivalent"
        if node.op_type == "Cast" and (problem := unsuitable(next(a.i for a in node.attribute if a.name == "to"))):
            return f"its result {problem}"
        settings = node.input[OPERATORS[node.op_type].varying :]
        return next((not_constant(name) for name in settings if name in self._graph.variables), "")

    def _add(self, node: Any) -> None:
        graph, operator = self._graph, OPERATORS[node.op_type]
        value = graph.result(node)
        require(isinstance(value, np.ndarray), "its result is not a tensor")
        require(operator.integers or value.dtype.kind in "fb", f"it computes in {value.dtype}, and Caffe in float32")
        require(value.size, f"its result is {shape_text(value.shape)}, and Caffe has no empty blobs")
        weights = [name.removesuffix(".weight") for name in node.input[1:2] if name.endswith(".weight")]
        self._writer.start(
            next(filter(None, [*weights, node.name.strip("/"), node.op_type.lower()])), graph.place(node)
        )
        with np.errstate(all="ignore"):
            result = operator.rule(OnnxNode(node, graph, self._writer, self._symbols))
        symbols = [result] if isinstance(result, SymbolicBlob) else result
        for name in filter(None, node.output[len(symbols) :]):
            read = name in graph.outputs or any(name in each.input for each in graph.nodes)
            require(not read, f"Caffe has nothing like its further output {name!r}")
        self._symbols.update((name, symbol) for name, symbol in zip(node.output, symbols, strict=False) if name)

    def _name_outputs(self) -> None:
        """Names the outputs as the graph does. In Caffe nothing reads an output, so one that is read gets a copy."""
        graph, writer = self._graph, self._writer
        taken = {name for layer in self.net.layer for name in layer.bottom} | set(graph.inputs)
        uses = Counter(self._symbols[name].name for name in graph.outputs if name in self._symbols)
        for name in graph.outputs:
            require(name in self._symbols, f"{graph.path}: the output {name!r} does not depend on the inputs' values")
            x = self._symbols[name]
            if x.name != name and (x.name in taken or uses[x.name] > 1):
                writer.start(f"{name}_copy", f"{graph.path}: the output {name!r}")
                x = x.apply("Split")
            for layer in self.net.layer:
                layer.top[:] = [name if top == x.name else top for top in layer.top]

    def _drop_unused(self) -> None:
        """Deletes the layers that no output needs, and silences the other tops that nothing reads."""
        wanted = set(self._graph.outputs)
        for index in range(len(self.net.layer) - 1, 0, -1):
            if wanted.intersection((layer := self.net.layer[index]).top):
                wanted.update(layer.bottom)
            else:
                self.weights.pop(layer.name, None)
                del self.net.layer[index]
        if spare := [top for layer in self.net.layer for top in layer.top if top not in wanted]:
            self.net.layer.add(name=self._writer.names.new("unused"), type="Silence", bottom=spare)

    def _work_in_place(self) -> None:
        """Lets layers overwrite their bottoms where they can, as Caffe's nets do, to save memory."""
        readers = Counter(name for layer in self.net.layer for name in layer.bottom)
        reusable, homes = set[str](), dict[str, str]()
        for layer in self.net.layer:
            bottoms, tops = list(layer.bottom), list(layer.top)
            layer.bottom[:] = [homes.get(name, name) for name in bottoms]
            alone = len(bottoms) == 1 and readers[bottoms[0]] == 1 and bottoms[0] in reusable
            if layer.type in _IN_PLACE and alone and tops[0] not in self._graph.outputs:
                layer.top[0] = homes[tops[0]] = layer.bottom[0]
            if layer.type in _REUSABLE:
                reusable.update(tops)

    def check(self, model: Model) -> Agreement:
        """Compares the net, as it was written, with ONNX Runtime. Raises a MismatchError that names the node."""
        places = [self._writer.places.get(layer.name, str(self._graph.path)) for layer in self.net.layer]
        model.layers = [dataclasses.replace(wired, place=at) for wired, at in zip(model.layers, places, strict=True)]
        usual, *_ = (self._compare(model, self._graph.inputs, strain) for strain in (USUAL, *STRAINS))
        return usual

    def notes(self, model: Model) -> list[str]:
        """Returns what the user should know of a checked net: which free sizes it has lost, and if --forks helps."""
        notes = []
        for what, batch in ("batch size", True), ("image size", False):
            if (shapes := self._graph.doubled(batch)) != self._graph.inputs:
                try:
                    self._compare(model, shapes, USUAL)
                except FileError:  # the ONNX model cannot take that size either
                    pass
                except NetrunError as error:
                    cause = str(error).split(";")[0].rpartition(": layer ")[2]  # less the net's temporary path
                    notes.append(f"The net is right only for this {what}. Twice that fails at {cause}")
        if kinds := sorted(set(self._writer.missed)):
            notes.append(f"--forks would make the net simpler with these layers: {', '.join(kinds)}")
        return notes

    def _compare(self, model: Model, shapes: Shapes, strain: Strain) -> Agreement:
        inputs = self._graph.sample(shapes, strain.gain)
        values = self._graph.run(inputs)
        seen = {top: values[name].astype(np.float32, copy=False) for top, name in self._values.items()}
        floats = {name: array.astype(np.float32) for name, array in inputs.items()}
        return Expected(model, floats, strain, imported=True).compare(seen, lambda: model)
