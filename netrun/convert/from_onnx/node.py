"""The table of operators, and a node as their rules see it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from netrun.convert.from_onnx.graph import Graph
from netrun.convert.from_onnx.symbols import NetWriter, SymbolicBlob
from netrun.errors import require
from netrun.extras import extra
from netrun.plan.graph import Shape

ALL = 2**31
Rule = Callable[["OnnxNode"], SymbolicBlob | Sequence[SymbolicBlob]]
Function = TypeVar("Function", bound=Rule)


class Operator(NamedTuple):
    rule: Rule  # gives a symbol for each of the node's outputs
    varying: int = 1  # how many of the first inputs need not be constants
    integers: bool = False  # whether the rule is right for integer results too


OPERATORS: dict[str, Operator] = {}


def imports(*kinds: str, varying: int = 1, integers: bool = False) -> Callable[[Function], Function]:
    def register(rule: Function) -> Function:
        OPERATORS.update(dict.fromkeys(kinds, Operator(rule, varying, integers)))
        return rule

    return register


class OnnxNode:
    """A node's attributes and inputs, and the shape of its first result."""

    def __init__(self, node: Any, graph: Graph, writer: NetWriter, symbols: Mapping[str, SymbolicBlob]) -> None:
        self.graph, self.writer, self.symbols = graph, writer, symbols
        self.kind, self.opset, self.inputs, self.outputs = node.op_type, graph.opset, node.input[:], node.output[:]
        self.attributes = {each.name: extra("onnx").helper.get_attribute_value(each) for each in node.attribute}
        self.result: Shape = graph.result(node).shape

    def get(self, attribute: str, default: Any = None) -> Any:
        value = self.attributes.get(attribute, default)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def given(self, slot: int) -> bool:
        return any(self.inputs[slot : slot + 1])

    def operand(self, slot: int, default: Any = None) -> Any:
        """Returns an input: a symbol if it varies, and else an array."""
        if not self.given(slot):
            return default
        value = self.graph.values[self.inputs[slot]]
        return self.symbols.get(self.inputs[slot], value.astype(float) if value.dtype == bool else value)

    @property
    def operands(self) -> list[Any]:
        return [self.operand(slot) for slot in range(len(self.inputs))]

    @property
    def x(self) -> SymbolicBlob:
        """The first input."""
        return self.writer.symbol(self.operand(0))

    def constant(self, slot: int, default: Any = None) -> Any:
        value = self.operand(slot, default)
        require(not isinstance(value, SymbolicBlob), not_constant(self.inputs[slot] if self.given(slot) else ""))
        return value

    def setting(self, slot: int, attribute: str, default: Any = None) -> Any:
        """Returns what later opsets take as an input, and earlier ones as an attribute."""
        return self.constant(slot).tolist() if self.given(slot) else self.get(attribute, default)

    def axis(self, default: int) -> int:
        """Returns the attribute `axis`, counted from the front of the first input."""
        return int(self.get("axis", default) % self.operand(0).ndim)

    def source(self, kind: str, slot: int = 0) -> "OnnxNode | None":
        """Returns the node that makes an input, if it is of this kind. Layers that a rule so bypasses are dropped."""
        node = self.graph.makers.get(self.inputs[slot])
        if node is None or node.op_type != kind or not self.symbols[self.inputs[slot]].name:
            return None
        return OnnxNode(node, self.graph, self.writer, self.symbols)

    def probe(self, inputs: Sequence[NDArray[Any] | None], **changes: Any) -> NDArray[Any]:
        """Returns what ONNX Runtime makes of other inputs to this node, with some attributes changed or None."""
        names = ["" if value is None else f"x{slot}" for slot, value in enumerate(inputs)]
        node = extra("onnx").helper.make_node(self.kind, names, ["y"], **self.attributes | changes)
        feeds = {name: np.asarray(value) for name, value in zip(names, inputs, strict=True) if name}
        return self.graph.evaluate([node], feeds)["y"]


def not_constant(name: str) -> str:
    return f"Caffe needs its input {name!r} to be a constant, but that comes from the model's inputs"
