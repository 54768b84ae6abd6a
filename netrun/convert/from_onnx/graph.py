"""An ONNX model's nodes in order. Running them once tells every shape and every constant."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netrun.convert.from_onnx.reading import NEWEST_OPSET, STANDARD, branches, graphs, opset_of, read_model
from netrun.convert.onnx_files import open_session, running
from netrun.errors import FileError, located, require, shape_text
from netrun.extras import extra
from netrun.formats import schema
from netrun.net.definition.input_shapes import InputShapes, by_name, unknown_shape
from netrun.plan.graph import Shape

SMALL = 64  # values of an array that is stored in the graph, and not fed
Values = dict[str, NDArray[Any]]


class Graph:
    def __init__(self, path: Path, input_shapes: InputShapes | None, outputs: Sequence[str]) -> None:
        self.path, (self._opsets, graph, self._constants) = path, read_model(path)
        self.name, self.opset = graph.name, opset_of(self._opsets)
        self.outputs = list(dict.fromkeys(outputs or [value.name for value in graph.output]))
        self._declared = {
            value.name: value.type.tensor_type for value in graph.input if value.name not in self._constants
        }
        with located(str(path)):
            self._arrange(list(graph.node))
            self.inputs = self._input_shapes(input_shapes)
        self.values: Values = {}
        while choice := next((n for n in self.nodes if n.op_type == "If" and n.input[0] not in self.variables), None):
            self._take_branch(choice)

    def place(self, node: Any) -> str:
        return f"{self.path}: {_described(node)}"

    def result(self, node: Any) -> Any:
        """Returns the value of the first output that the node has. An LSTM may leave out its first."""
        return self.values[next(filter(None, node.output))]

    def _arrange(self, nodes: list[Any]) -> None:
        """Keeps the nodes that the outputs need, each after those that it reads, and finds the values that vary."""
        known = {*self._declared, *self._constants}
        makers = {name: node for node in nodes for name in node.output if name}
        for name in self.outputs:
            require(name in makers or name in known, f"the graph has no value called {name!r}")
        self._all = _sorted(_needed(nodes, self.outputs), known)
        self.variables = set(self._declared)  # the values that depend on more than the inputs' shapes
        self.nodes = []  # those that make such values
        for node in self._all:
            read = {"Shape": [], "Size": [], "CastLike": node.input[:1]}.get(node.op_type, _reads(node))
            if self.variables.intersection(read) or node.op_type.startswith(("Random", "Bernoulli", "Multinomial")):
                self.variables.update(filter(None, node.output))
                self.nodes.append(node)
        self.nodes = _needed(self.nodes, self.outputs)
        self.makers = {name: node for node in self.nodes for name in node.output if name}

    def _take_branch(self, choice: Any) -> None:
        """Replaces an If on a constant, as PyTorch writes for `squeeze`, by the branch that it takes."""
        onnx, condition = extra("onnx"), choice.input[0]
        taken = self.evaluate(_needed(self._all, [condition]), self._constants | self.sample(self.inputs))
        name = "then_branch" if taken[condition].item() else "else_branch"
        branch = next(attribute.g for attribute in choice.attribute if attribute.name == name)
        self._constants.update((tensor.name, onnx.numpy_helper.to_array(tensor)) for tensor in branch.initializer)
        ends = [
            onnx.helper.make_node("Identity", [a.name], [b]) for a, b in zip(branch.output, choice.output, strict=True)
        ]
        self._arrange([new for node in self._all for new in ([*branch.node, *ends] if node is choice else [node])])

    def _input_shapes(self, input_shapes: InputShapes | None) -> dict[str, Shape]:
        """Returns the shape of each input. A free batch size becomes 1."""
        require(self._declared, "the model has no input")
        given, shapes = by_name(input_shapes, [schema.LayerParameter(type="Input", top=self._declared)]), {}
        for name, tensor in self._declared.items():
            require(not (problem := unsuitable(tensor.elem_type)), f"the input {name!r} {problem}")
            sides = [
                dim.dim_value if _is_fixed(dim) else -1 if axis else 1 for axis, dim in enumerate(tensor.shape.dim)
            ]
            shapes[name] = shape = tuple(given.get(name, sides))
            require(-1 not in shape and (shape or tensor.HasField("shape")), unknown_shape(name))
            size = np.prod(shape, dtype=float)
            require(0 < size < 2**31, f"the input {name!r} is {shape_text(shape)}, which Caffe cannot hold")
        return shapes

    def doubled(self, batch: bool) -> dict[str, Shape]:
        """Returns the inputs' shapes with their free batch sizes doubled, or else their other free sizes."""
        fixed = {name: [_is_fixed(dim) for dim in tensor.shape.dim] for name, tensor in self._declared.items()}
        return {
            name: tuple(n if any(fixed[name][i : i + 1]) or batch != (i == 0) else 2 * n for i, n in enumerate(shape))
            for name, shape in self.inputs.items()
        }

    def sample(self, shapes: Mapping[str, Shape], gain: float = 1) -> Values:
        """Returns random inputs. Bytes are pixels; other integers may be indices, and so are 0 or 1."""
        random, inputs = np.random.default_rng(0), {}
        for name, shape in shapes.items():
            kind = extra("onnx").helper.tensor_dtype_to_np_dtype(self._declared[name].elem_type)
            whole = random.integers(256 if kind == np.uint8 else 2, size=shape) * bool(gain)
            inputs[name] = np.asarray(random.standard_normal(shape) * gain if kind == np.float32 else whole, kind)
        return inputs

    def run(self, inputs: Values) -> Values:
        """Returns every value in the graph."""
        return self.evaluate(self._all, self._constants | inputs)

    def evaluate(self, nodes: Sequence[Any], given: Values) -> Values:
        """Returns the given values, and all that the nodes make of them. An error names the node that cannot run."""
        try:
            return given | self._run_at_once(nodes, given)
        except FileError as error:
            if half := len(nodes) // 2:
                return self.evaluate(nodes[half:], self.evaluate(nodes[:half], given))
            return given | self._run_by_definition(nodes[0], given, str(error.__context__))

    def _run_by_definition(self, node: Any, given: Values, cause: str) -> Values:
        """Runs ONNX's own NumPy code, where ONNX Runtime only lacks a kernel or was given a random divisor of 0."""
        if "NOT_IMPLEMENTED" in cause or "division by zero" in cause:
            with suppress(LookupError, RuntimeError, TypeError, ValueError), np.errstate(all="ignore"):
                opsets = {each.domain: each.version for each in self._opsets}
                evaluator = extra("onnx.reference").ReferenceEvaluator(node, opsets=opsets)
                results = evaluator.run(None, {name: given[name] for name in _reads(node)})
                return dict(zip(node.output, results, strict=True))
        cause = " ".join(cause.split(" : ", 3)[-1].split())  # less the runtime's error codes
        limit = f" has no opset past {NEWEST_OPSET}, and" * (self.opset > NEWEST_OPSET)
        raise FileError(f"{self.place(node)}: ONNX Runtime, which checks the result,{limit} cannot run it: {cause}")

    def _run_at_once(self, nodes: Sequence[Any], given: Values) -> Values:
        """Weights are fed, as that makes no copy."""
        onnx, names = extra("onnx"), [name for node in nodes for name in node.output if name]
        exact = [each for node in nodes for each in _exactly(node)]
        graph = onnx.GraphProto(name="net", node=exact, output=[onnx.ValueInfoProto(name=name) for name in names])
        feeds = {}
        for name in sorted(set().union(*map(_reads, nodes)).intersection(given)):
            if given[name].dtype.kind in "fiub" and given[name].size > SMALL:
                feeds[name], kind = given[name], onnx.helper.np_dtype_to_tensor_dtype(given[name].dtype)
                graph.input.append(onnx.helper.make_tensor_value_info(name, kind, given[name].shape))
            else:  # settings, which ONNX Runtime checks as it loads, and four-bit weights
                graph.initializer.append(onnx.numpy_helper.from_array(given[name], name))
        model = onnx.ModelProto(ir_version=8, opset_import=self._opsets, graph=graph)
        if self.opset == NEWEST_OPSET + 1:  # which only adds operators, and lets older ones take more
            next(each for each in model.opset_import if each.domain in STANDARD).version = NEWEST_OPSET
        with running(self.path):
            results = open_session(model.SerializeToString()).run(names, feeds) if names else []
        return dict(zip(names, results, strict=True))


def _exactly(node: Any) -> list[Any]:
    """Returns a Sigmoid in doubles. ONNX Runtime's own is 1e-7 off, too much to judge a detector's low scores by."""
    if node.op_type != "Sigmoid":
        return [node]
    onnx, x, y = extra("onnx"), f"{node.output[0]} before, in doubles", f"{node.output[0]} in doubles"
    return [
        onnx.helper.make_node("Cast", node.input, [x], to=onnx.TensorProto.DOUBLE),
        onnx.helper.make_node("Sigmoid", [x], [y], node.name),
        onnx.helper.make_node("Cast", [y], node.output, to=onnx.TensorProto.FLOAT),
    ]


def unsuitable(data_type: int) -> str:
    """Returns why a blob cannot stand for values of this type, if it cannot."""
    kind = extra("onnx").TensorProto.DataType.Name(data_type).lower() if data_type else "not a tensor"
    numbers = "float", "bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
    return "" if kind in numbers else f"is {kind}, but a blob holds float32"


def _is_fixed(dim: Any) -> bool:
    return bool(dim.HasField("dim_value") and dim.dim_value >= 0)


def _described(node: Any) -> str:
    return f"{node.op_type} node {node.name or next(filter(None, node.output), '')!r}"


def _reads(node: Any) -> set[str]:
    """Returns the values that a node reads, with those that its branches take from outside."""
    inside = [graph for branch in branches(node) for graph in graphs(branch)]
    own = {value.name for graph in inside for value in (*graph.input, *graph.initializer)}
    own.update(name for graph in inside for each in graph.node for name in each.output)
    return {*node.input, *(name for graph in inside for each in graph.node for name in each.input)} - own - {""}


def _needed(nodes: Sequence[Any], outputs: Sequence[str]) -> list[Any]:
    makers, wanted = {name: node for node in nodes for name in node.output}, list(outputs)
    seen = set(wanted)
    for name in wanted:
        if name in makers:
            wanted += (more := _reads(makers[name]) - seen)
            seen |= more
    return [node for node in nodes if seen.intersection(node.output)]


def _sorted(nodes: list[Any], known: set[str]) -> list[Any]:
    ordered = []
    while nodes:
        waiting = []
        for node in nodes:
            if _reads(node) <= known:
                ordered.append(node)
                known.update(node.output)
            else:
                waiting.append(node)
        if len(waiting) == len(nodes):
            made = known.union(*(node.output for node in waiting))
            for node in waiting:
                for name in _reads(node) - made:
                    raise FileError(f"{_described(node)} reads {name!r}, which nothing in the graph makes")
            raise FileError(f"{_described(waiting[0])} depends on a node that reads its own result")
        nodes = waiting
    return ordered
