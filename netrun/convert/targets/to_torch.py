"""Spells a net as the source of a torch.nn.Module, with its weights in a safetensors file beside it."""

import inspect
import keyword
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netrun.convert.model import Affine, Arrays, Top, Weight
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
from netrun.formats.weights.blobs import Floats
from netrun.formats.weights.named_arrays import save_arrays
from netrun.plan import ops
from netrun.plan.graph import Shape

_CALLS = {
    "Abs": "torch.abs({})",
    "Clip": "torch.clamp({}, {}, {})",
    "Elu": "F.elu({}, {alpha})",
    "Exp": "torch.exp({})",
    "Floor": "torch.floor({})",
    "LRN": "F.local_response_norm({}, {size}, alpha={alpha}, beta={beta}, k={bias})",
    "LeakyRelu": "F.leaky_relu({}, {alpha})",
    "Log": "torch.log({})",
    "Max": "torch.maximum({}, {})",
    "Min": "torch.minimum({}, {})",
    "Relu": "F.relu({})",
    "Sigmoid": "torch.sigmoid({})",
    "Softmax": "F.softmax({}, dim={axis})",
    "Softplus": "F.softplus({})",
    "Sqrt": "torch.sqrt({})",
    "Tanh": "torch.tanh({})",
    "Transpose": "torch.permute({}, {perm})",
}
_BINDINGS = {"+": 1, "-": 1, "*": 2, "/": 2, "//": 2, "@": 2, "**": 4}
_ATOM = 9
_FUNCTIONS = ("largest", "roi_pool", "suppress")  # in torch_functions.py
_RESERVED = (*keyword.kwlist, "self", "torch", "nn", "F", "zip", *_FUNCTIONS)

_MODULE = '''\
"""A Caffe net as a PyTorch module. `load()` gives it its weights, ready to predict; `.train()` readies it to learn."""

from pathlib import Path

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn


{functions}class Net(nn.Module):
    def __init__(self):
        super().__init__()
{members}
    def forward({arguments}):
{body}

def load(weights=None):
    """By default the weights are read from beside this file."""
    net = Net()
    safetensors.torch.load_model(net, weights or Path(__file__).with_suffix(".safetensors"))
    return net.eval()
'''


def _identifier(name: str) -> str:
    text = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")
    return text if text[:1].isalpha() else f"x{text}"


def _code(value: Any) -> str:
    if isinstance(value, Term):
        return value.text
    if isinstance(value, float):
        if not math.isfinite(value):
            return f"{'-' * (value < 0)}torch.{abs(value)}"
        return repr(float(str(np.float32(value)))).removesuffix(".0")
    if isinstance(value, list | tuple | range):
        return f"({', '.join(map(_code, value))}{',' * (len(value) == 1)})"
    return repr(value)


def _sides(sizes: Sequence[int]) -> Any:
    return sizes[0] if len(set(sizes)) == 1 else sizes


def _call(function: str, *arguments: Any, **options: Any) -> str:
    """Options that are None are left out."""
    named = (f"{name}={_code(value)}" for name, value in options.items() if value is not None)
    return f"{function}({', '.join([*map(_code, arguments), *named])})"


def _unless(default: int, sizes: Sequence[int]) -> Any:
    return None if set(sizes) == {default} else _sides(sizes)


def _held(x: Operand, binding: int) -> str:
    """In brackets, unless it binds at least this tightly."""
    own = x.binding if isinstance(x, Term) else 3 if x < 0 else _ATOM
    text = _code(x + 0)  # which makes a number of a flag
    return text if own >= binding else f"({text})"


class TorchTarget(Target):
    def begin(self, name: str, inputs: Mapping[str, Sequence[int | str]], outputs: Iterable[str]) -> dict[str, Term]:
        self._torch = extra("torch")
        self._variables = Names(_RESERVED)
        self._attributes = Names([*keyword.kwlist, *dir(self._torch.nn.Module())])
        self._blobs = {blob: self._variables.new(_identifier(blob)) for blob in inputs}
        self._arguments = dict(self._blobs)
        self._members: list[str] = []
        self._lines = [f"# {self._blobs[blob]}: {' x '.join(map(_size_text, shape))}" for blob, shape in inputs.items()]
        self._indent = ""
        self._arrays: dict[str, NDArray[Any]] = {}
        self._homes: dict[Weight, str] = {}
        self._modules: dict[Any, str] = {}
        self._functions: set[str] = set()
        self._tops: dict[int, dict[Top, str]] = {}  # by the number of lines after which the variables hold them
        return {blob: Term(self, variable) for blob, variable in self._blobs.items()}

    def assign(self, tops: Mapping[Top, tuple[str, Term]]) -> list[Term]:
        for blob, _ in tops.values():
            if blob not in self._blobs:
                self._blobs[blob] = self._variables.new(_identifier(blob))
        variables = [Term(self, self._blobs[blob]) for blob, _ in tops.values()]
        self._set(variables, [term for _, term in tops.values()])
        self._tops.setdefault(len(self._lines), {}).update(zip(tops, (x.text for x in variables), strict=True))
        return variables

    def _set(self, variables: Sequence[Term], terms: Sequence[Term]) -> None:
        """All at once: one at a time, unless a later term reads an earlier variable."""
        pairs = [(x.text, term.text) for x, term in zip(variables, terms, strict=True) if x.text != term.text]
        if any(re.search(rf"\b{name}\b", text) for i, (name, _) in enumerate(pairs) for _, text in pairs[i + 1 :]):
            pairs = [(", ".join(name for name, _ in pairs), ", ".join(text for _, text in pairs))]
        self._lines += (f"{self._indent}{name} = {text}" for name, text in pairs)

    def finish(self, outputs: Mapping[str, tuple[Top, Term, Sequence[int | str | None]]]) -> None:
        self._outputs = {blob: top for blob, (top, _, _) in outputs.items()}
        results = {blob: term.text for blob, (_, term, _) in outputs.items()}
        entries = ", ".join(f"{blob!a}: {text}" for blob, text in results.items())
        self._lines.append(f"return {next(iter(results.values())) if len(results) == 1 else f'{{{entries}}}'}")

    def _source(self, lines: Sequence[str]) -> str:
        from netrun.convert.targets import torch_functions

        def block(statements: Sequence[str]) -> str:
            return "".join(f"        {statement}\n" for statement in statements)

        sources = (inspect.getsource(getattr(torch_functions, name)) for name in sorted(self._functions))
        return _MODULE.format(
            functions="".join(f"{source}\n\n" for source in sources),
            members=block(self._members),
            arguments=", ".join(["self", *self._arguments.values()]),
            body=block(lines),
        )

    def beside(self, path: Path) -> list[Path]:
        return [path.with_suffix(".safetensors")]

    def write(self, path: Path) -> None:
        path.write_text(self._source(self._lines), "utf-8")
        save_arrays(path.with_suffix(".safetensors"), self._arrays)
        self._arrays, self._homes, self._modules = {}, {}, {}

    @contextmanager
    def opened(self, path: Path) -> Iterator[Runner]:
        """The module as written, but with a line after each layer that notes its tops."""
        torch, lines = self._torch, list(self._lines)
        for place, tops in sorted(self._tops.items(), reverse=True):
            lines.insert(place, f"_seen.update({{{', '.join(f'{top}: {name}' for top, name in tops.items())}}})")
        seen: dict[Top, Any] = {}
        scope: dict[str, Any] = {"__file__": str(path), "__name__": "converted", "_seen": seen}
        exec(compile(self._source(lines), path.name, "exec"), scope)
        net = scope["load"]()

        def run(inputs: Arrays) -> dict[Top, Floats]:
            with torch.no_grad():
                results = net(*(torch.from_numpy(inputs[blob]) for blob in self._arguments))
            seen.update(
                (top, results[blob] if len(self._outputs) > 1 else results) for blob, top in self._outputs.items()
            )
            return {top: seen.pop(top).detach().numpy() for top in list(seen)}

        try:
            yield run
        finally:
            net = None

    def _term(self, function: str, *arguments: Any, **options: Any) -> Term:
        self._functions.update({function}.intersection(_FUNCTIONS))
        return Term(self, _call(function, *arguments, **options))

    def _method(self, x: Term, method: str, *arguments: Any, **options: Any) -> Term:
        return self._term(f"{_held(x, _ATOM)}.{method}", *arguments, **options)

    def _module(self, constructor: str, **weights: Weight | None) -> str:
        key = self.layer, constructor, *weights.values()
        if key not in self._modules:
            name = self._modules[key] = self._attributes.new(_identifier(self.layer))
            self._members.append(f"self.{name} = {constructor}")
            for role, weight in weights.items():
                if weight in self._homes:
                    self._members.append(f"self.{name}.{role} = self.{self._homes[weight]}")
                elif weight:
                    self._keep(weight, f"{name}.{role}")
                    if not weight.trained and role in ("weight", "bias"):
                        self._members.append(f"self.{name}.{role}.requires_grad_(False)")
        return f"self.{self._modules[key]}"

    def _keep(self, weight: Weight, home: str) -> None:
        self._homes[weight], self._arrays[home] = home, weight.values

    def let(self, name: str, x: Term) -> Term:
        if x.text.isidentifier():
            return x
        variable = Term(self, self._variables.new(name))
        self._set([variable], [x])
        return variable

    def _weight(self, weight: Weight, role: str) -> Term:
        if weight not in self._homes:
            name, empty = (
                self._attributes.new(_identifier(f"{self.layer}_{role}")),
                _call("torch.zeros", weight.values.shape),
            )
            member = f"nn.Parameter({empty})" if weight.trained else f"nn.Buffer({empty})"
            self._members.append(f"self.{name} = {member}")
            self._keep(weight, name)
        return Term(self, f"self.{self._homes[weight]}")

    def size(self, x: Term, axis: int) -> Term:
        return Term(self, f"{_held(x, _ATOM)}.shape[{axis}]")

    def real(self, x: Size) -> Operand:
        return x

    def arithmetic(self, symbol: str, a: Operand, b: Operand) -> Term:
        if symbol == "+" and not isinstance(b, Term) and b < 0:
            symbol, b = "-", -b
        binding = _BINDINGS[symbol]
        return Term(
            self, f"{_held(a, binding + (symbol == '**'))} {symbol} {_held(b, min(binding + 1, 3))}", binding=binding
        )

    def call(self, function: str, *arguments: Operand, **attributes: Any) -> Term:
        return Term(
            self, _CALLS[function].format(*map(_code, arguments), **{k: _code(v) for k, v in attributes.items()})
        )

    def exceeds(self, x: Term, threshold: float) -> Term:
        return Term(self, f"({x.text} > {_code(threshold)}).to({x.text}.dtype)")

    def reduce(self, function: str, x: Term, axes: Sequence[int], keep: bool = True) -> Term:
        return self._method(x, "amax" if function == "max" else function, _sides(axes), keepdim=keep or None)

    def largest(self, x: Term, axis: int, k: int) -> tuple[Term, Term]:
        pair = self.let("ranked", self._term("largest", x, k, dim=axis))
        return Term(self, f"{pair.text}[0]"), Term(self, f"{pair.text}[1]")

    def zeros(self, shape: Sequence[Size], like: Term) -> Term:
        return self._method(like, "new_zeros", shape)

    def table(self, values: Sequence[Any], like: Term) -> Term:
        return self._method(like, "new_tensor", values)

    def count(self, stop: Size, like: Term) -> Term:
        return self._method(self._term("torch.arange", stop), "to", like)

    def reshape(self, x: Term, shape: Sequence[Size]) -> Term:
        return self._method(x, "reshape", *shape) if shape else self._method(x, "reshape", ())

    def flatten(self, x: Term, first: int, last: int) -> Term:
        return x if first == last else self._method(x, "flatten", first, *[last] * (last < x.rank - 1))

    def unsqueeze(self, x: Term, count: int) -> Term:
        return Term(self, f"{_held(x, _ATOM)}[...{', None' * count}]") if count else x

    def concat(self, parts: Sequence[Term], axis: int) -> Term:
        return self._term("torch.cat", parts, dim=axis) if len(parts) > 1 else parts[0]

    def slice(self, x: Term, spans: Mapping[int, tuple[Size, Size | None]]) -> Term:
        ranges = (spans.get(axis, (0, None)) for axis in range(max(spans) + 1))
        index = ", ".join(
            f"{_code(start) if start else ''}:{'' if stop is None else _code(stop)}" for start, stop in ranges
        )
        return Term(self, f"{_held(x, _ATOM)}[{index}]")

    def reverse(self, x: Term, axis: int) -> Term:
        return self._method(x, "flip", axis)

    def tile(self, x: Term, repeats: Sequence[Size]) -> Term:
        return self._method(x, "repeat", *repeats)

    def gather(self, table: Term, rows: Term) -> Term:
        return Term(self, f"{_held(table, _ATOM)}[{self._method(rows, 'long').text}]")

    def scatter(self, base: Term, places: Term, x: Term, axis: int) -> Term:
        return self._method(base, "scatter", axis, self._method(places, "long"), x)

    def convolve(
        self,
        x: Term,
        weight: Learned,
        bias: Learned | None,
        windows: ops.Windows,
        groups: int,
        transposed: bool = False,
    ) -> Term:
        w = windows
        require(len(w.kernel) <= 3, "PyTorch convolves along at most 3 axes")
        options = {
            "stride": _unless(1, w.stride),
            "padding": _unless(0, w.pad),
            "dilation": _unless(1, w.dilation),
            "groups": _unless(1, [groups]),
        }
        if isinstance(weight, Term) or isinstance(bias, Term):
            function = f"F.conv{'_transpose' * transposed}{len(w.kernel)}d"
            return self._term(function, x, self.weight(weight), bias=bias and self.weight(bias, "bias"), **options)
        first, second, *_ = weight.values.shape
        constructor = _call(
            f"nn.Conv{'Transpose' * transposed}{len(w.kernel)}d",
            *((first, second * groups) if transposed else (second * groups, first)),
            _sides(w.kernel),
            **options,
            bias=None if bias else False,
        )
        return self._term(self._module(constructor, weight=weight, bias=bias), x)

    def linear(self, x: Term, rank: int, weight: Learned, bias: Learned | None) -> Term:
        if isinstance(weight, Term) or isinstance(bias, Term):
            return self._term("F.linear", x, self.weight(weight), bias=bias and self.weight(bias, "bias"))
        constructor = _call("nn.Linear", *weight.values.shape[::-1], bias=None if bias else False)
        return self._term(self._module(constructor, weight=weight, bias=bias), x)

    def batch_norm(self, x: Term, affine: Affine, decay: float) -> Term:
        mean, variance, scale, bias, eps = affine
        assert mean
        if scale or bias:
            scale, bias = scale or Weight(np.ones_like(mean.values)), bias or Weight(np.zeros_like(mean.values))
        kind, momentum = f"nn.BatchNorm{max(x.rank - 2, 1)}d", round(1 - decay, 6)
        constructor = _call(kind, mean.values.size, eps=eps, momentum=momentum, affine=None if scale else False)
        counter: Any = np.zeros((), np.int64)
        statistics = {"running_mean": mean, "running_var": variance, "num_batches_tracked": Weight(counter)}
        return self._term(self._module(constructor, weight=scale, bias=bias, **statistics), x)

    def prelu(self, x: Term, slope: Learned) -> Term:
        if isinstance(slope, Term) or not slope.values.ndim:
            return self._term("F.prelu", x, self.weight(slope))
        return self._term(self._module(_call("nn.PReLU", slope.values.size), weight=slope), x)

    def dropout(self, x: Term, ratio: float) -> Term:
        return self._term("F.dropout", x, ratio, Term(self, "self.training"))

    def _pool(self, function: str, x: Term, pool: PoolWindows, **options: Any) -> Term:
        """PyTorch's ceil_mode is Caffe's rule."""
        padding, ceil_mode = _unless(0, pool.pad), any(pool.overhang) or None
        return self._term(
            function,
            x,
            _sides(pool.kernel),
            stride=_sides(pool.stride),
            padding=padding,
            ceil_mode=ceil_mode,
            **options,
        )

    def _padded(self, x: Term, before: Shape, after: Sequence[int], value: float) -> Term:
        return self._term("F.pad", x, (before[1], after[1], before[0], after[0]), value=value or None)

    def max_pool(self, x: Term, pool: PoolWindows, places: bool) -> list[Term]:
        if _too_padded(pool):
            require(not places, "PyTorch cannot give the places of the maxima with a pad of over half the kernel")
            x = self._padded(x, pool.pad, np.add(pool.pad, pool.overhang).tolist(), -math.inf)
            pool = pool._replace(pad=(0, 0), overhang=(0, 0))
        if not places:
            return [self._pool("F.max_pool2d", x, pool)]
        pair = self.let("pooled", self._pool("F.max_pool2d", x, pool, return_indices=True))
        return [Term(self, f"{pair.text}[0]"), Term(self, f"{pair.text}[1].float()")]

    def average_pool(self, x: Term, pool: PoolWindows) -> Term:
        if not _too_padded(pool):
            return self._pool("F.avg_pool2d", x, pool)
        x, bare = self.let("padded", self._padded(x, pool.pad, pool.pad, 0)), pool._replace(pad=(0, 0), overhang=(0, 0))
        total, area = (
            self._pool("F.avg_pool2d", self._padded(each, (0, 0), pool.overhang, 0), bare)
            for each in (x, self._term("torch.ones_like", x))
        )
        return total / area

    def repeat_pixels(self, x: Term, factors: Sequence[int]) -> Term:
        return self._term("F.interpolate", x, scale_factor=_sides(factors))

    def interpolate(self, x: Term, sides: Sequence[Size]) -> Term:
        return self._term("F.interpolate", x, sides, mode="bilinear", align_corners=True)

    def roi_pool(self, x: Term, regions: Term, sides: Shape, scale: float) -> Term:
        return self._term("roi_pool", x, regions, sides, scale)

    def suppress(self, boxes: Term, scores: Term, settings: Suppression) -> Term:
        return self._term("suppress", boxes, scores, **settings._asdict())

    def scan(self, body: Body, state: Sequence[Term], sequences: Sequence[Term]) -> tuple[Term, Sequence[Term]]:
        held, items = (
            [Term(self, self._variables.new(name)) for _ in terms]
            for name, terms in (("state", state), ("item", sequences))
        )
        self._set(held, state)
        steps = self.let("steps", Term(self, "[]"))
        self._lines.append(f"for [{', '.join(item.text for item in items)}] in {_call('zip', *sequences)}:")
        self._indent = "    "
        self._set(held, body(held, items))
        self._lines.append(f"    {steps.text}.append({held[0].text})")
        self._indent = ""
        return self._term("torch.stack", steps), held


def _too_padded(pool: PoolWindows) -> bool:
    return any(2 * pad > kernel for pad, kernel in zip(pool.pad, pool.kernel, strict=True))


def _size_text(size: int | str) -> str:
    return _identifier(size) if isinstance(size, str) else str(size)
