"""Spells a net as an ONNX graph."""

import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from netrun.convert.model import Affine, Top, Weight
from netrun.convert.onnx_files import more_outputs, open_session, running
from netrun.convert.targets.onnx_writer import beside, write_model
from netrun.convert.targets.vocabulary import (
    Body,
    Learned,
    Names,
    Operand,
    PoolWindows,
    Runner,
    Size,
    Suppression,
    Target,
    Term,
)
from netrun.errors import require
from netrun.extras import extra
from netrun.plan import ops
from netrun.plan.graph import Shape

OLDEST_OPSET = 11  # which expresses every net
FLOAT, INT64 = 1, 7  # TensorProto's types
END = 2**63 - 1  # of any axis

_ARITHMETIC = {"+": "Add", "-": "Sub", "*": "Mul", "/": "Div", "//": "Div", "**": "Pow", "@": "MatMul"}
_AXES_AS_INPUT = {"ReduceMax": 18, "ReduceMean": 18, "ReduceSum": 13, "Unsqueeze": 13}  # from these opsets on


class _Node(NamedTuple):
    kind: str
    inputs: list[str]
    outputs: list[str]
    name: str
    attributes: dict[str, Any]


class _Graph(NamedTuple):
    nodes: list[_Node]
    inputs: list[str]
    outputs: list[str]


class OnnxTarget(Target):
    """A size is a vector of one integer."""

    def __init__(self, opset: int = OLDEST_OPSET, metadata: Mapping[str, str] | None = None) -> None:
        self._onnx, self._opset, self._metadata = extra("onnx"), opset, metadata or {}
        newest = self._onnx.defs.onnx_opset_version()
        require(OLDEST_OPSET <= opset <= newest, f"the opset must be from {OLDEST_OPSET} to {newest}, not {opset}")

    def begin(self, name: str, inputs: Mapping[str, Sequence[int | str]], outputs: Iterable[str]) -> dict[str, Term]:
        self._name, self._inputs = name, inputs
        self._names, self._node_names = Names(["", *inputs, *outputs]), Names([""])
        self._nodes: list[_Node] = []
        self._arrays: dict[str, NDArray[Any]] = {}
        self._known: dict[Any, Term] = {}  # weights and constants
        self._sizes: dict[str, tuple[str, int]] = {}  # the value and the axis that each was read from
        self._unnamed: set[str] = set()
        self._blobs: dict[str, str] = {}  # the last value of each, which gets its name
        self._tops: dict[Top, str] = {}
        return {name: Term(self, name) for name in inputs}

    def assign(self, tops: Mapping[Top, tuple[str, Term]]) -> list[Term]:
        for top, (blob, term) in tops.items():
            if term.text in self._unnamed:
                self._unnamed.remove(term.text)
                self._blobs[blob] = term.text
            self._tops[top] = term.text
        self._unnamed.clear()
        return [term for _, term in tops.values()]

    def finish(self, outputs: Mapping[str, tuple[Top, Term, Sequence[int | str | None]]]) -> None:
        self._outputs: dict[str, Sequence[int | str | None]] = {}
        self._renamed = {text: self._names.new(blob) for blob, text in self._blobs.items() if blob not in outputs}
        varying = set(self._inputs)
        for node in self._nodes:
            varying.update(node.outputs if varying.intersection(node.inputs) else ())
        for blob, (top, term, shape) in outputs.items():
            if term.text not in varying and any(
                self._inputs.values()
            ):  # OpenCV 4 cannot give a constant, as priors are
                term = term + self._zero_from_input(len(shape))
            elif term.text not in self._blobs.values() or self._final(term.text) in self._outputs:
                term = self._node("Identity", term)
            name = self._names.new(blob) if blob in self._inputs or not blob else blob
            self._renamed[term.text], self._tops[top], self._outputs[name] = name, term.text, shape
        self._nodes = self._needed()

    def _zero_from_input(self, rank: int) -> Term:
        name, shape = next((name, shape) for name, shape in self._inputs.items() if shape)
        first = self.slice(Term(self, name), dict.fromkeys(range(len(shape)), (0, 1)))
        return self.reshape(first, [1] * rank) * 0

    def _final(self, name: str) -> str:
        return self._renamed.get(name, name)

    def _graph(self, name: str, graph: _Graph, shapes: Mapping[str, Any]) -> Any:
        helper = self._onnx.helper
        nodes = [
            helper.make_node(
                node.kind,
                map(self._final, node.inputs),
                map(self._final, node.outputs),
                node.name,
                **{
                    k: self._graph(node.name, v, {}) if isinstance(v, _Graph) else v for k, v in node.attributes.items()
                },
            )
            for node in graph.nodes
        ]
        ends = ([helper.make_tensor_value_info(n, FLOAT, shapes.get(n)) for n in names] for names in graph[1:])
        return helper.make_graph(nodes, name, *ends)

    def _needed(self) -> list[_Node]:
        """The nodes that some top depends on."""
        wanted, nodes = set(self._tops.values()), []
        for node in reversed(self._nodes):
            if wanted.intersection(node.outputs):
                nodes.append(node)
                inner = node.attributes["body"].nodes if "body" in node.attributes else []
                wanted.update(name for each in (node, *inner) for name in each.inputs)
        self._arrays = {name: array for name, array in self._arrays.items() if name in wanted}
        return nodes[::-1]

    def beside(self, path: Path) -> list[Path]:
        return beside(path, self._arrays)

    def write(self, path: Path) -> None:
        helper, whole = self._onnx.helper, _Graph(self._nodes, list(self._inputs), list(self._outputs))
        graph = self._graph(self._name or "net", whole, {**self._inputs, **self._outputs})
        opsets = [helper.make_opsetid("", self._opset)]
        model = helper.make_model_gen_version(graph, opset_imports=opsets, producer_name="netrun")
        helper.set_model_props(model, self._metadata)
        write_model(path, model, self._arrays, *self.beside(path))
        self._arrays, self._known = {}, {}

    @contextmanager
    def opened(self, path: Path) -> Iterator[Runner]:
        tops, size = {top: self._final(name) for top, name in self._tops.items()}, path.stat().st_size
        with path.open("ab") as file:
            file.write(more_outputs(set(tops.values()) - self._outputs.keys()))
        try:
            with running(path):
                session = open_session(path)
                yield lambda inputs: dict(zip(tops, session.run(list(tops.values()), inputs), strict=True))
        finally:
            session = None
            os.truncate(path, size)

    def _stored(self, key: Any, wish: str, array: NDArray[Any]) -> Term:
        if key not in self._known:
            self._known[key] = Term(self, self._names.new(wish), array.dtype.kind == "i")
            self._arrays[self._known[key].text] = array
        return self._known[key]

    def _constant(self, values: Any, dtype: Any = np.float32) -> Term:
        array = np.array(values, dtype)
        return self._stored((array.dtype, array.shape, array.tobytes()), "constant", array)

    def _integers(self, sizes: Iterable[Size]) -> Term:
        sizes = list(sizes)
        if not any(isinstance(size, Term) for size in sizes):
            return self._constant(sizes, np.int64)
        return self.concat([size if isinstance(size, Term) else self._integers([size]) for size in sizes], 0)

    def _results(self, kind: str, count: int, *inputs: Operand | None, **attributes: Any) -> list[Term]:
        name = self._node_names.new(self.layer)
        terms = [x if isinstance(x, Term) or x is None else self._constant(x) for x in inputs]
        outputs = [self._names.new(f"{name}/{kind}") for _ in range(count)]
        while terms and terms[-1] is None:
            terms.pop()
        self._nodes.append(_Node(kind, [x.text if x else "" for x in terms], outputs, name, attributes))
        self._unnamed.update(outputs)
        return [Term(self, output) for output in outputs]

    def _node(self, kind: str, *inputs: Operand | None, whole: bool = False, **attributes: Any) -> Term:
        return Term(self, self._results(kind, 1, *inputs, **attributes)[0].text, whole)

    def _along(self, kind: str, x: Term, axes: Iterable[int], **attributes: Any) -> Term:
        if self._opset < _AXES_AS_INPUT[kind]:
            return self._node(kind, x, axes=list(axes), **attributes)
        return self._node(kind, x, self._integers(axes), **attributes)

    def _whole(self, x: Term) -> Term:
        return x if x.whole else self._node("Cast", x, to=INT64, whole=True)

    def let(self, name: str, x: Term) -> Term:
        return x

    def _weight(self, weight: Weight, role: str) -> Term:
        return self._stored(weight, f"{self.layer}.{role}", weight.values)

    def size(self, x: Term, axis: int) -> Term:
        size = self._node("Gather", self._node("Shape", x), self._integers([axis]), axis=0, whole=True)
        self._sizes[size.text] = x.text, axis
        return size

    def real(self, x: Size) -> Any:
        return self._node("Cast", x, to=FLOAT) if isinstance(x, Term) else x

    def arithmetic(self, symbol: str, a: Operand, b: Operand) -> Term:
        whole = any(isinstance(x, Term) and x.whole for x in (a, b))
        terms = (x if isinstance(x, Term) else self._constant(x, np.int64 if whole else np.float32) for x in (a, b))
        return self._node(_ARITHMETIC[symbol], *terms, whole=whole)

    def call(self, function: str, *arguments: Operand, **attributes: Any) -> Term:
        return self._node(function, *arguments, **attributes)

    def softmax(self, x: Term, axis: int) -> Term:
        """Before opset 13, the operator joins the axis with all those after it."""
        last = x.rank - 1
        if self._opset >= 13 or not (any(x.depends[axis + 1 :]) or set(x.shape[axis + 1 :]) - {1}):
            return self._node("Softmax", x, axis=axis)
        order = [*range(axis), *range(axis + 1, x.rank), axis]
        y = self._node("Softmax", self._node("Transpose", x, perm=order), axis=last)
        return self._node("Transpose", y, perm=np.argsort(order).tolist())

    def exceeds(self, x: Term, threshold: float) -> Term:
        return self.real(self._node("Greater", x, threshold))

    def reduce(self, function: str, x: Term, axes: Sequence[int], keep: bool = True) -> Term:
        return self._along(f"Reduce{function.title()}", x, axes, keepdims=int(keep))

    def largest(self, x: Term, axis: int, k: int) -> tuple[Term, Term]:
        if k > 1:
            values, places = self._results("TopK", 2, self.reverse(x, axis), self._integers([k]), axis=axis)
        elif self._opset < 12:
            values, places = self.reduce("max", x, [axis]), self._node("ArgMax", self.reverse(x, axis), axis=axis)
        else:
            return self.real(self._node("ArgMax", x, axis=axis, select_last_index=1)), self.reduce("max", x, [axis])
        return self.real(self.size(x, axis) - 1 - places), values

    def zeros(self, shape: Sequence[Size], like: Term) -> Term:
        return self._node("ConstantOfShape", self._integers(shape))

    def table(self, values: Sequence[Any], like: Term) -> Term:
        return self._constant(values)

    def count(self, stop: Size, like: Term) -> Term:
        return self._node("Range", 0, self.reshape(self.real(stop), []) if isinstance(stop, Term) else stop, 1)

    def reshape(self, x: Term, shape: Sequence[Size]) -> Term:
        # A size that stays in its place is written as 0, so that most shapes are constants, as compilers like them.
        sizes = [
            0 if isinstance(n, Term) and self._sizes.get(n.text) == (x.text, i) else n for i, n in enumerate(shape)
        ]
        return self._node("Reshape", x, self._integers(sizes), whole=x.whole)

    def flatten(self, x: Term, first: int, last: int) -> Term:
        if (first, last) == (1, x.rank - 1) and last > 1:
            return self._node("Flatten", x)
        return super().flatten(x, first, last)

    def unsqueeze(self, x: Term, count: int) -> Term:
        if count and (array := self._arrays.get(x.text)) is not None:
            return self._stored((x.text, count), x.text, array.reshape(array.shape + (1,) * count))
        for _ in range(count):  # OpenCV 4 takes one axis at a time
            x = self._along("Unsqueeze", x, [-1])
        return x

    def concat(self, parts: Sequence[Term], axis: int) -> Term:
        return self._node("Concat", *parts, axis=axis, whole=parts[0].whole) if len(parts) > 1 else parts[0]

    def slice(self, x: Term, spans: Mapping[int, tuple[Size, Size | None]]) -> Term:
        starts, stops = zip(*((start, END if stop is None else stop) for start, stop in spans.values()), strict=True)
        return self._node("Slice", x, *map(self._integers, (starts, stops, spans)), whole=x.whole)

    def reverse(self, x: Term, axis: int) -> Term:
        return self._node("Slice", x, *(self._integers([n]) for n in (-1, -END, axis, -1)))

    def tile(self, x: Term, repeats: Sequence[Size]) -> Term:
        return self._node("Tile", x, self._integers(repeats))

    def gather(self, table: Term, rows: Term) -> Term:
        return self._node("Gather", table, self._whole(rows))

    def scatter(self, base: Term, places: Term, x: Term, axis: int) -> Term:
        return self._node("ScatterElements", base, self._whole(places), x, axis=axis)

    def _operands(self, weight: Learned, bias: Learned | None) -> tuple[Term, Term | None]:
        return self.weight(weight), self.weight(bias, "bias") if bias else None

    def convolve(
        self,
        x: Term,
        weight: Learned,
        bias: Learned | None,
        windows: ops.Windows,
        groups: int,
        transposed: bool = False,
    ) -> Term:
        w, kind = windows, "ConvTranspose" if transposed else "Conv"
        geometry: Any = {"kernel_shape": w.kernel, "strides": w.stride, "pads": w.pad * 2, "dilations": w.dilation}
        return self._node(kind, x, *self._operands(weight, bias), group=groups, **geometry)

    def linear(self, x: Term, rank: int, weight: Learned, bias: Learned | None) -> Term:
        matrix, shift = self._operands(weight, bias)
        if rank == 2:
            return self._node("Gemm", x, matrix, shift, transB=1)
        if isinstance(weight, Weight):
            return x @ self._stored((weight, "T"), f"{self.layer}.matrix", weight.values.T) + (shift or 0)
        return x @ self._node("Transpose", matrix) + (shift or 0)

    def batch_norm(self, x: Term, affine: Affine, decay: float) -> Term:
        mean, variance, scale, bias, eps = affine
        assert mean and variance
        scale, bias = scale or Weight(np.ones_like(mean.values)), bias or Weight(np.zeros_like(mean.values))
        operands = *self._operands(scale, bias), self.weight(mean, "mean"), self.weight(variance, "variance")
        return self._node("BatchNormalization", x, *operands, epsilon=eps, momentum=decay)

    def prelu(self, x: Term, slope: Learned) -> Term:
        if isinstance(slope, Term):
            return self._node("PRelu", x, self.unsqueeze(slope, x.rank - 2))
        return self._node("PRelu", x, self.weight(Weight(slope.values.reshape(-1, *[1] * (x.rank - 2))), "slope"))

    def dropout(self, x: Term, ratio: float) -> Term:
        return x

    def _windows(self, pool: PoolWindows) -> Any:
        """Rounding up is spelt as padding, which every runtime reads alike; they differ on ceil_mode."""
        after = [pad + more for pad, more in zip(pool.pad, pool.overhang, strict=True)]
        return {"kernel_shape": pool.kernel, "strides": pool.stride, "pads": [*pool.pad, *after]}

    def max_pool(self, x: Term, pool: PoolWindows, places: bool) -> list[Term]:
        y, *where = self._results("MaxPool", 1 + places, x, **self._windows(pool))
        return [y, *(self.real(self._node("Mod", each, self.size(x, 2) * self.size(x, 3))) for each in where)]

    def average_pool(self, x: Term, pool: PoolWindows) -> Term:
        """Padding that counts as area is a node of its own, as OpenCV 4 ignores count_include_pad."""
        if any(pool.pad):
            x, pool = self._node("Pad", x, self._integers([0, 0, *pool.pad] * 2)), pool._replace(pad=(0, 0))
        return self._node("AveragePool", x, **self._windows(pool))

    def global_pool(self, function: str, x: Term) -> Term:
        return self._node("GlobalMaxPool" if function == "max" else "GlobalAveragePool", x)

    def repeat_pixels(self, x: Term, factors: Sequence[int]) -> Term:
        how: Any = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return self._node("Resize", x, self._omitted(), self._constant([1, 1, *factors]), **how)

    def _omitted(self) -> Term | None:
        """An input that Resize does not use, which must be there before opset 13."""
        return self._constant([]) if self._opset < 13 else None

    def interpolate(self, x: Term, sides: Sequence[Size]) -> Term:
        inputs = x, self._omitted(), self._omitted(), self._integers([*x.sizes(0, 2), *sides])
        return self._node("Resize", *inputs, mode="linear", coordinate_transformation_mode="align_corners")

    def roi_pool(self, x: Term, regions: Term, sides: Shape, scale: float) -> Term:
        return self._node("MaxRoiPool", x, regions, pooled_shape=sides, spatial_scale=scale)

    def _lowest(self, like: Term) -> Term:
        return self._node("Expand", -np.inf, self._node("Shape", like))

    def _best(self, scores: Term, count: int, axis: int) -> Term:
        """Minus infinity for all but the `count` largest along the axis."""
        k = self._whole(self._node("Min", count, self.real(self.size(scores, axis))))  # opset 11 has none for integers
        values, places = self._results("TopK", 2, scores, k, axis=axis)
        return self._node("ScatterElements", self._lowest(scores), places, values, axis=axis)

    def suppress(self, boxes: Term, scores: Term, settings: Suppression) -> Term:
        s, node, swapped = settings, self._node, functools.partial(self._node, "Transpose", perm=(0, 2, 1))
        is_background = node("Equal", self.count(self.size(scores, 2), scores), s.background)
        table = swapped(node("Where", is_background, -np.inf, scores))
        table = table if s.top_k is None else self._best(table, s.top_k, 2)
        if s.across_classes:  # a box's best class would suppress its others
            classes, table = node("ArgMax", table, axis=1, whole=True), self.reduce("max", table, [1])
        # SSD takes a box whose corners are the wrong way round as empty, where ONNX would turn it.
        first, last = (self.slice(boxes, {2: span}) for span in ((0, 2), (2, 4)))
        proper, limit = self.concat([first, node("Max", first, last)], 2), self.size(scores, 1)
        found = node("NonMaxSuppression", proper, table, limit, min(s.overlap, 1), s.threshold, whole=True)
        values = node("GatherND", table, found)
        if s.keep_top_k is not None:
            survivors = node("Flatten", swapped(node("ScatterND", self._lowest(table), found, values)))
            best = swapped(node("Reshape", self._best(survivors, s.keep_top_k, 1), node("Shape", scores)))
            kept = node("Greater", node("GatherND", best, found), -np.inf)
            found, values = (node("Compress", each, kept, axis=0) for each in (found, values))
        corners = node("GatherND", boxes, node("Gather", found, self._integers([0, 2]), axis=1))
        if s.across_classes:
            best = self.unsqueeze(node("GatherND", classes, found, whole=True), 1)
            found = node("Concat", self.slice(found, {1: (0, 1)}), best, axis=1, whole=True)
        rows = self.concat([self.real(self.slice(found, {1: (0, 2)})), self.unsqueeze(values, 1), corners], 1)
        # If nothing is found, each image has a row of its index and then -1.
        images = self.size(scores, 0) * (1 - node("Sign", self.size(rows, 0), whole=True))
        blanks = node("Pad", self.unsqueeze(self.count(images, scores), 1), self._integers([0, 0, 0, 6]), -1)
        return self._along("Unsqueeze", self.concat([rows, blanks], 0), [0, 1])

    def scan(self, body: Body, state: Sequence[Term], sequences: Sequence[Term]) -> tuple[Term, Sequence[Term]]:
        outer, self._nodes = self._nodes, []
        given = [Term(self, self._names.new(f"{self.layer}/step")) for _ in (*state, *sequences)]
        after = body(given[: len(state)], given[len(state) :])
        results = [*after, self._node("Identity", after[0])]
        inner, self._nodes = _Graph(self._nodes, [x.text for x in given], [y.text for y in results]), outer
        *last, steps = self._results(
            "Scan", len(results), *state, *sequences, body=inner, num_scan_inputs=len(sequences)
        )
        return steps, last
