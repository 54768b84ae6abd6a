"""What the tuned backends share: how an implementation of an op is registered, and what implementations ask for."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeVar

from netrun.backends import formulas
from netrun.backends.reference import Arrays, Backend, Call, in_turn
from netrun.plan import fusion, ops
from netrun.plan.epilogues import ADD, GATE
from netrun.plan.graph import Node, Op, Order, Value
from netrun.plan.layout import channels_last, plain, steps
from netrun.plan.ops.rectifier import PReLU

Lowering = TypeVar("Lowering", bound=Callable[..., Iterable[Any]])

# Every implementation of these works in C order too, so data that arrives that way is left that way.
_EITHER_ORDER = (
    *formulas.KINDS,
    ops.Copy,
    ops.StopGradient,
    ops.Concat,
    ops.Slice,
    ops.Dropout,
    ops.BroadcastScale,
    ops.ProductSum,
)


def all_channels_last(node: Node) -> list[Order | None]:
    return [value and channels_last(value.shape) for value in (*node.inputs, *node.outputs)]


def all_plain(node: Node) -> list[Order | None]:
    return [value and plain(value.shape) for value in (*node.inputs, *node.outputs)]


class Finish(NamedTuple):
    """The epilogues that tuned kernels run: any of these steps, in this order."""

    addend: Value | None = None
    relu: bool = False
    slope: Value | float = 0.0  # the ReLU's, for negative values; a value has one for each channel
    ceiling: float = math.inf  # of the ReLU's results
    gate: Value | None = None  # the result is zero wherever this is not positive


def finish_of(node: Node) -> Finish | None:
    """The node's epilogue in the kernels' form, if it has that form."""
    f = Finish()
    for op, operands in node.epilogue:
        unbounded = f.ceiling == math.inf and not f.slope
        if f.gate:
            return None
        if op == GATE:
            f = f._replace(gate=operands[0])
        elif op == ADD and not (f.addend or f.relu):
            f = f._replace(addend=operands[0])
        elif isinstance(op, ops.ReLU | PReLU) and not f.relu:
            f = f._replace(relu=True, slope=op.slope if isinstance(op, ops.ReLU) else operands[0])
        elif isinstance(op, ops.Clip) and unbounded and op.high > 0 and (op.low <= 0 if f.relu else op.low == 0):
            f = f._replace(relu=True, ceiling=op.high)
        else:
            return None
    return f


@dataclass(frozen=True)
class Tuned:
    lower: Callable[[Any, Any], Iterable[Any]]
    applies: Callable[[Any], bool]
    orders: Callable[[Any], Sequence[Order | None]]
    epilogue: bool
    activations: Callable[[Any], bool]  # whether the epilogue's ReLU may have a slope or a ceiling
    parts: Callable[[Any], Sequence[int]]  # the slots that may hold some of the channels of a wider image
    short: Callable[[Any], Sequence[int]]  # those that may each be in bfloat16 or not, whatever the others are


class Registry(dict[type[Op], Tuned]):
    def __call__(
        self,
        *kinds: type[Op],
        applies: Callable[[Any], bool] = lambda node: True,
        orders: Callable[[Any], Sequence[Order | None]] = all_channels_last,
        epilogue: bool = True,
        activations: Callable[[Any], bool] = lambda node: False,
        parts: Callable[[Any], Sequence[int]] = lambda node: (),
        short: Callable[[Any], Sequence[int]] = lambda node: (),
    ) -> Callable[[Lowering], Lowering]:
        """A decorator that registers `lower(op, binder)` for the nodes of these kinds that it `applies` to."""

        def register(lower: Lowering) -> Lowering:
            self.update(dict.fromkeys(kinds, Tuned(lower, applies, orders, epilogue, activations, parts, short)))
            return lower

        return register


class TunedBackend(Backend):
    """A node that the registry does not cover runs its definition."""

    registry: ClassVar[Registry]

    def tuned(self, node: Node) -> Tuned | None:
        found = self.registry.get(type(node.op))
        if found is None:
            return None
        if node.epilogue:
            f = finish_of(node)
            if not (f and found.epilogue) or ((f.slope or f.ceiling < math.inf) and not found.activations(node)):
                return None
        return found if all(value.size for value in (*node.reads(), *node.writes())) and found.applies(node) else None

    def absorbs(self, node: Node) -> bool:
        return self.tuned(node) is not None

    def takes_as_parts(self, node: Node) -> Collection[Value]:
        """An epilogue's images are laid out as the output is, so with any of those the output is no part."""
        if not (found := self.tuned(node)) or not (slots := found.parts(node)):
            return ()
        values, output = (*node.inputs, *node.outputs), len(node.inputs)
        beside = {value for step in node.epilogue for value in step.operands if len(value.shape) > 1}
        others = {value for slot, value in enumerate(values) if slot not in slots or (slot == output and beside)}
        return {values[slot] for slot in slots if values[slot] and len(values[slot].shape) == 4} - others - beside

    def rewritten(self, forward: Sequence[Node], pinned: Collection[Value], cuts: Collection[int]) -> Sequence[Node]:
        return fusion.fuse(forward, fusion.relu_after_norm, pinned, cuts)

    def demands(self, node: Node, plain_inputs: bool) -> Sequence[Order | None]:
        found = self.tuned(node)
        if found is None:
            return super().demands(node, plain_inputs)
        return all_plain(node) if plain_inputs and isinstance(node.op, _EITHER_ORDER) else found.orders(node)

    def bind(self, nodes: Sequence[Node], arrays: Arrays) -> Call:
        calls: list[Call] = []
        for is_tuned, run in itertools.groupby(nodes, lambda node: self.tuned(node) is not None):
            if is_tuned:
                calls.append(self.bind_tuned(list(run), arrays))
            else:
                calls += (self.bind_definition(node, arrays) for node in run)
        return in_turn(calls)

    def bind_tuned(self, nodes: Sequence[Node], arrays: Arrays) -> Call:
        raise NotImplementedError

    def lower(self, nodes: Sequence[Node], binder: Any) -> list[Any]:
        launches: list[Any] = []
        for node in nodes:
            binder.start(node)
            launches += self.registry[type(node.op)].lower(node.op, binder)
        return launches


def copy_orders(node: Node) -> list[Order | None]:
    if isinstance(node.op, ops.Transpose):  # in these orders, its two sides are the same bytes
        shape, order = node.output.shape, node.op.order
        to_images = order != channels_last(shape) == node.op.inverse
        return [plain(shape), channels_last(shape)] if to_images else [order, plain(shape)]
    return all_channels_last(node) if node.inputs[0].shape == node.output.shape else all_plain(node)


def image_orders(node: Node) -> list[Order | None]:
    return [*all_plain(node)[:-1], channels_last(node.output.shape)]


def classes_last(node: Any) -> list[Order | None]:
    """Makes each prediction of a softmax or its loss a row. The labels are in C order."""
    scores = {ops.Softmax: (0, 1), ops.SoftmaxGradient: (0, 1, 2), ops.LogLoss: (0, 1), ops.LogLossGradient: (1, 4)}
    scores[ops.Accuracy] = (0,)
    orders = all_plain(node)
    for slot in scores[type(node.op)]:
        orders[slot] = (*(axis for axis in orders[slot] or () if axis != node.op.axis), node.op.axis)
    return orders


def has_channels(node: Node) -> bool:
    return len(node.inputs[0].shape) >= 2


def sums_apply(node: Node) -> bool:
    """ChannelSums takes an epilogue only where the sum of dy is its only output."""
    return has_channels(node) and (len(node.outputs) == 1 or not node.epilogue)


def broadcast_orders(node: Any) -> list[Order | None]:
    """C order; but with a single scale or sum, any order that the whole arrays share will do."""
    shapes = {value.shape for value in (*node.inputs, node.output) if value and value.size > 1}
    return all_channels_last(node) if node.op.sizes[1] == len(shapes) == 1 else all_plain(node)


def mean_steps(node: Node) -> tuple[int, int, int]:
    """How far PrepareImages' mean moves with a channel, a row and a column."""
    _, height, width = node.inputs[2].shape if node.inputs[2] else (1, 1, 1)
    return (height * width, width, 1) if height * width > 1 else (1, 0, 0)


class Stretch(NamedTuple):
    """Where a part lies in a whole: in each of `rows`, `step` apart, from `start` on."""

    rows: int
    step: int
    start: int
    length: int


def stretches(op: ops.Concat | ops.Slice, node: Node, arrays: Arrays) -> Iterator[Stretch]:
    """Of a Concat's inputs, or of a Slice's output."""
    value, parts = (node.output, node.inputs) if isinstance(op, ops.Concat) else (node.inputs[0], node.outputs)
    whole, in_c_order = value.shape, all(arrays[each].flags.c_contiguous for each in (value, *parts))
    inner = steps(whole, (plain if in_c_order else channels_last)(whole))[op.axis]
    step, start = whole[op.axis] * inner, op.start if isinstance(op, ops.Slice) else 0
    for part in parts:
        yield Stretch(math.prod(whole) // step, step, start * inner, part.shape[op.axis] * inner)
        start += part.shape[op.axis]


def dropout_sizes(node: Node, arrays: Arrays) -> tuple[int, int, int]:
    """(samples, channels, pixels) of channels-last data. In C order a sample is one pixel of many channels."""
    samples, channels, *sides = node.output.shape
    if arrays[node.output].flags.c_contiguous:
        return samples, channels * math.prod(sides), 1
    return samples, channels, math.prod(sides)
