"""Imports ONNX's matrix products."""

import math
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from netrun.convert.from_onnx.node import ALL, OnnxNode, imports
from netrun.convert.from_onnx.symbols import SymbolicBlob
from netrun.errors import require


def _contracted(operands: Sequence[Any], terms: Sequence[str], result: str) -> SymbolicBlob:
    """Returns Einstein's sum, with a 1 for each summed axis. Caffe 1.0 has to hold all its products at once."""
    letters = [*result, *sorted(set("".join(terms)) - set(result))]
    product: Any = 1
    for x, term in zip(operands, terms, strict=True):
        require(len(set(term)) == len(term), "Caffe cannot take a diagonal")
        shape = [x.shape[term.index(letter)] if letter in term else 1 for letter in letters]
        product = product * x.transpose([term.index(letter) for letter in letters if letter in term]).reshape(shape)
    summed: SymbolicBlob = product.reduce("SUM", range(len(result), len(letters)))
    return summed


def _leading(count: int) -> str:
    """Returns names for this many of the axes that broadcast."""
    return string.digits[:count][::-1]


def _matrix_product(n: OnnxNode, x: Any, y: Any) -> SymbolicBlob:
    if not isinstance(y, SymbolicBlob) and y.ndim <= 2:
        return n.writer.symbol(x).mix(np.atleast_2d(y.T), x.ndim - 1, frozen=False)
    if not isinstance(x, SymbolicBlob) and x.ndim <= 2:
        return n.writer.symbol(y).mix(np.atleast_2d(x), max(y.ndim - 2, 0), frozen=False)
    terms = [_leading(max(z.ndim - 2, 0)) + term if z.ndim > 1 else "k" for z, term in ((x, "ik"), (y, "kj"))]
    return _contracted([x, y], terms, max(terms, key=len)[:-2] + "i" * (x.ndim > 1) + "j" * (y.ndim > 1))


@imports("MatMul", varying=2)
def _mat_mul(n: OnnxNode) -> SymbolicBlob:
    return _matrix_product(n, *n.operands).reshape(n.result)


@imports("Gemm", varying=3)
def _gemm(n: OnnxNode) -> Any:
    x, y = (n.operand(slot).transpose([1, 0] if n.get(f"trans{name}") else [0, 1]) for slot, name in enumerate("AB"))
    y = y if n.get("alpha", 1) == 1 else y * np.float32(n.get("alpha"))
    bias = n.operand(2, 0) * np.float32(n.get("beta", 1))
    if (
        n.given(2)
        and not isinstance(y, SymbolicBlob)
        and not isinstance(bias, SymbolicBlob)
        and math.prod(bias.shape[:-1]) == 1
    ):
        return n.writer.symbol(x).mix(y.T, 1, np.broadcast_to(bias.ravel(), n.result[1:]), frozen=False)
    return _matrix_product(n, x, y).reshape(n.result) + bias


@imports("Einsum", varying=ALL)
def _einsum(n: OnnxNode) -> SymbolicBlob:
    left, arrow, right = n.get("equation").replace(" ", "").partition("->")
    if not arrow:
        right = "..." * ("..." in left) + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    ranks = [*(x.ndim for x in n.operands), len(n.result)]
    pairs = zip([*left.split(","), right], ranks, strict=True)
    *terms, result = (term.replace("...", _leading(rank - len(term) + 3)) for term, rank in pairs)
    return _contracted(n.operands, terms, result).reshape(n.result)
