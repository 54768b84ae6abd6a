"""Builds a Caffe net from a graph's nodes."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from netrun.convert.check import Agreement, Expected
from netrun.convert.from_onnx.graph import Graph
from netrun.convert.model import Model, require_convertible
from netrun.convert.targets.vocabulary import Names
from netrun.errors import DefinitionError, FileError, require
from netrun.extras import extra
from netrun.formats import schema
from netrun.formats.weights.blobs import StoredArray
from netrun.net.definition.input_shapes import InputShapes, input_layer
from netrun.plan.graph import Shape

Operator = Callable[..., str | Sequence[str]]  # from the OnnxNode, the blob of each output
Function = TypeVar("Function", bound=Operator)
OPERATORS: dict[str, Operator] = {}

_IN_PLACE = ("BatchNorm", "ReLU", "Scale")
_REUSABLE = ("Convolution", "Deconvolution", "InnerProduct", "BatchNorm", "Scale")  # backward passes spare their tops


def imports(*kinds: str) -> Callable[[Function], Function]:
    def register(operator: Function) -> Function:
        OPERATORS.update(dict.fromkeys(kinds, operator))
        return operator

    return register


class Importer:
    def __init__(self, path: Path, input_shapes: InputShapes | None) -> None:
        self.graph = graph = Graph(path, input_shapes)
        self.net = schema.NetParameter(name=graph.name or None)
        self.net.layer.append(input_layer("input", {name: x.shape for name, x in graph.inputs.items()}))
        self.weights: dict[str, list[StoredArray]] = {}
        self.blobs = {name: name for name in graph.inputs}  # by the graph's names for values
        self.names = Names(["", "input", *graph.inputs, *graph.outputs])  # of layers, and of their tops
        self._places = [f"{path}: the input"]
        self._values_of: dict[tuple[int, int], str] = {}  # by layer and top

        nodes = self._needed()
        self.readers = Counter([*(name for node in nodes for name in node.input), *graph.outputs])
        self.consumers = {name: node for node in nodes for name in node.input}
        self.margins: dict[str, list[int]] = {}  # of values that still lack a Pad, which their Conv will add
        problems = {
            id(node): f"{self._place(node)}: Caffe has no equivalent"
            for node in nodes
            if node.domain not in ("", "ai.onnx") or node.op_type not in OPERATORS
        }
        try:
            self.values = graph.run()
        except FileError:
            require_convertible(problems.values())
            raise
        for node in nodes:
            try:
                if id(node) not in problems:
                    self._add(node)
            except DefinitionError as error:
                problems[id(node)] = f"{self._place(node)}: {error}"
        require_convertible(problems[id(node)] for node in nodes if id(node) in problems)
        self._name_outputs()
        self._work_in_place()

    def _needed(self) -> list[Any]:
        wanted, nodes = set(self.graph.outputs), []
        for node in reversed(self.graph.nodes):
            if wanted.intersection(node.output):
                nodes.append(node)
                wanted.update(node.input)
        return nodes[::-1]

    def _place(self, node: Any) -> str:
        return f"{self.graph.path}: {node.op_type} node {node.name or node.output[0]!r}"

    def _add(self, node: Any) -> None:
        require(self.values[node.output[0]].dtype == np.float32, "its result is not float32, as blobs are")
        first, result = len(self.net.layer), OPERATORS[node.op_type](OnnxNode(self, node))
        blobs = [result] if isinstance(result, str) else result
        require(not any(self.readers[name] for name in node.output[len(blobs) :]), "Caffe has only its first output")
        self.blobs.update(zip(node.output, blobs, strict=False))
        made = dict(zip(blobs, node.output, strict=False))
        for index in range(first, len(self.net.layer)):
            self._places.append(self._place(node))
            tops = enumerate(self.net.layer[index].top)
            self._values_of.update(((index, slot), made[top]) for slot, top in tops if top in made)

    def _rename(self, old: str, new: str) -> None:
        for layer in self.net.layer:
            for names in layer.bottom, layer.top:
                if old in names:
                    names[:] = [new if name == old else name for name in names]

    def _name_outputs(self) -> None:
        """Names the outputs as the graph does. In Caffe nothing reads an output, so one that is read gets a copy."""
        taken = {name for layer in self.net.layer for name in layer.bottom} | set(self.graph.inputs)
        uses = Counter(self.blobs.get(name) for name in self.graph.outputs)
        for name in self.graph.outputs:
            require(name in self.blobs, f"{self.graph.path}: the output {name!r} does not depend on the inputs' values")
            blob = self.blobs[name]
            if blob not in taken and uses[blob] == 1:
                self._rename(blob, name)
            elif blob != name:
                self._values_of[len(self.net.layer), 0] = name
                self.net.layer.add(name=name, type="Split", bottom=[blob], top=[name])
                self._places.append(f"{self.graph.path}: the output {name!r}")
        read = {name for layer in self.net.layer for name in layer.bottom}
        if spare := [top for layer in self.net.layer for top in layer.top if top not in {*read, *self.graph.outputs}]:
            self.net.layer.add(name=self.names.new("unused"), type="Silence", bottom=spare)
            self._places.append(str(self.graph.path))

    def _work_in_place(self) -> None:
        """Lets layers overwrite their bottoms where they can, as Caffe's nets do, to save memory."""
        readers = Counter(name for layer in self.net.layer for name in layer.bottom)
        reusable, homes = set[str](), dict[str, str]()
        for layer in self.net.layer:
            bottoms, tops = list(layer.bottom), list(layer.top)
            layer.bottom[:] = [homes.get(name, name) for name in bottoms]
            alone = len(bottoms) == 1 and readers[bottoms[0]] == 1 and bottoms[0] in reusable
            if layer.type in _IN_PLACE and alone and tops[0] not in self.graph.outputs:
                layer.top[0] = homes[tops[0]] = layer.bottom[0]
            if layer.type in _REUSABLE:
                reusable.update(tops)

    def checker(self) -> Callable[[Model], Agreement]:
        """Compares the net, as it was written, with what ONNX Runtime gave. It holds no weights."""
        inputs, places = self.graph.inputs, self._places
        seen = {top: self.values[name] for top, name in self._values_of.items()}

        def check(model: Model) -> Agreement:
            pairs = zip(model.layers, places, strict=True)
            model.layers = [dataclasses.replace(wired, place=place) for wired, place in pairs]
            return Expected(model, inputs).compare(seen, lambda: model)

        return check


class OnnxNode:
    """What an operator's rule works with."""

    def __init__(self, importer: Importer, node: Any) -> None:
        self.importer, self.kind, self.opset = importer, node.op_type, importer.graph.opset
        self.inputs, self.outputs = list(node.input), list(node.output)
        value = extra("onnx").helper.get_attribute_value
        self._attributes = {attribute.name: value(attribute) for attribute in node.attribute}
        self.result: Shape = importer.values[self.outputs[0]].shape
        self._layers = 0
        weights = [name.removesuffix(".weight") for name in self.inputs[1:2] if name.endswith(".weight")]
        self._name = next(filter(None, [*weights, node.name.strip("/"), self.kind.lower()]))

    def get(self, attribute: str, default: Any = None) -> Any:
        value = self._attributes.get(attribute, default)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def given(self, slot: int) -> bool:
        return any(self.inputs[slot : slot + 1])

    def varies(self, slot: int) -> bool:
        return self.inputs[slot] in self.importer.graph.variables

    def shape(self, slot: int = 0) -> Shape:
        return self.importer.values[self.inputs[slot]].shape

    def constant(self, slot: int, default: Any = None) -> Any:
        if not self.given(slot):
            return default
        require(not self.varies(slot), f"Caffe needs its input {self.inputs[slot]!r} to be a constant")
        return self.importer.values[self.inputs[slot]]

    def setting(self, slot: int, attribute: str, default: Any = None) -> Any:
        """What later opsets take as an input, and earlier ones as an attribute."""
        return self.constant(slot).tolist() if self.given(slot) else self.get(attribute, default)

    def blob(self, slot: int = 0) -> str:
        if self.varies(slot):
            return self.importer.blobs.get(self.inputs[slot], "")  # none if its node cannot be converted
        values = self.constant(slot)
        return self.add("Parameter", [], [values], frozen=True, parameter_param={"shape": {"dim": values.shape}})

    def add(self, kind: str, bottoms: Iterable[str], blobs: Sequence[NDArray[Any]] = (), **options: Any) -> str:
        return self.add_many(kind, bottoms, 1, blobs, **options)[0]

    def add_many(
        self,
        kind: str,
        bottoms: Iterable[str],
        tops: int,
        blobs: Sequence[NDArray[Any]] = (),
        frozen: bool = False,
        **options: Any,
    ) -> list[str]:
        """Add a layer, and return its tops. The node's first layer gets the node's name."""
        names = self.importer.names
        name = names.new(f"{self._name}_{kind.lower()}" if self._layers else self._name)
        self._layers += 1
        made = [name, *(names.new(name) for _ in range(tops - 1))]
        rates = [{"lr_mult": 0, "decay_mult": 0}] * len(blobs) * frozen
        self.importer.net.layer.add(name=name, type=kind, bottom=bottoms, top=made, param=rates, **options)
        if blobs:
            self.importer.weights[name] = [StoredArray(np.asarray(blob, np.float32), False) for blob in blobs]
        return made

    def reshaped(self, blob: str, before: Shape, after: Shape) -> str:
        """Returns the blob in another shape. The batch size stays free."""
        if before == after:
            return blob
        if len(after) == 2 and before[:1] == after[:1] and len(before) > 2:
            return self.add("Flatten", [blob])
        dims = [0 if before[:1] == after[:1] else -1, *after[1:]] if after else []
        return self.add("Reshape", [blob], reshape_param={"shape": {"dim": dims}})
