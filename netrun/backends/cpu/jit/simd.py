"""Vector registers as values inside Numba functions, and raw memory to load them from.

Floats, doubles and uint32 words take arithmetic and comparisons, with their own kind or with scalars. Where a function
takes a `count`, it touches only that many lanes of memory, or all of them if `count` is more.
"""

import operator
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from netrun.backends.cpu.jit import codegen as c
from netrun.backends.cpu.jit import epilogue, short
from netrun.backends.cpu.jit.codegen import AS_GIVEN, INT, LITERAL, Builder, Register, primitive
from netrun.backends.cpu.jit.compiler import inline
from netrun.backends.cpu.jit.machine import AHEAD, LANES

Vector = Any


class Output(NamedTuple):
    """Where a result goes, and its epilogue. The addend and the gate are laid out as the result is."""

    address: int
    addend: int = 0
    relu: int = 0  # for a ReLU, the bits of the largest float that it lets through
    gate: int = 0
    slopes: int = 0  # the ReLU's, for each channel

    def moved(self, distance: int) -> "Output":
        addend, gate = (operand and operand + distance for operand in (self.addend, self.gate))
        return self._replace(address=self.address + distance, addend=addend, gate=gate)


class VectorType(types.Type):
    def __init__(self, name: str, lane: Any) -> None:
        super().__init__(name)
        self.lane = lane


floats, words = VectorType("floats", types.float32), VectorType("words", types.uint32)
doubles, flags = VectorType("doubles", types.float64), VectorType("flags", types.boolean)


@register_model(VectorType)
def _model(manager: Any, kind: VectorType) -> Any:
    registers = {floats: c.FLOATS, doubles: c.DOUBLES, words: c.WORDS, flags: c.FLAGS}
    return models.PrimitiveModel(manager, kind, registers[kind])


def _define(name: str, on_floats: str, on_words: str) -> None:
    """Give vectors a Python operator. The instructions are IRBuilder's methods, or else comparisons."""
    compares = not on_words.isidentifier()

    def vector_among(*kinds: Any) -> Any:
        return next((kind for kind in kinds if isinstance(kind, VectorType)), None)

    def typer(x: Any, y: Any) -> Any:
        kind = vector_among(x, y)
        return flags if kind and compares else kind

    def generate(context: Any, builder: Builder, signature: Any, operands: Any) -> Register:
        kind = vector_among(*signature.args)
        x, y = (
            operand if given == kind else c.broadcast(builder, context.cast(builder, operand, given, kind.lane))
            for operand, given in zip(operands, signature.args, strict=True)
        )
        if compares:
            return builder.fcmp_ordered(on_floats, x, y) if kind != words else builder.icmp_unsigned(on_words, x, y)
        if kind != words:
            return getattr(builder, on_floats)(x, y, flags=["contract"])
        return getattr(builder, on_words)(x, y)

    for function in [getattr(operator, name)] + ([] if compares else [getattr(operator, "i" + name.strip("_"))]):
        type_callable(function)(lambda _: typer)
        for pair in (VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType):
            lower_builtin(function, *pair)(generate)


for _operator in [
    ("add", "fadd", "add"),
    ("sub", "fsub", "sub"),
    ("mul", "fmul", "mul"),
    ("truediv", "fdiv", "udiv"),
    ("and_", "", "and_"),
    ("or_", "", "or_"),
    ("xor", "", "xor"),
    ("lshift", "", "shl"),
    ("rshift", "", "lshr"),
    ("lt", "<", "<"),
    ("le", "<=", "<="),
    ("gt", ">", ">"),
    ("eq", "==", "=="),
]:
    _define(*_operator)


@primitive(floats, INT, INT)
def load(builder: Builder, address: Register, count: Register) -> Register:
    return c.load(builder, address, count)


@primitive(floats, INT, INT)
def stream(builder: Builder, address: Register, count: Register) -> Register:
    """Like `load`, and asks for what lies further on. The processor's own prefetching does not keep memory busy."""
    c.prefetch(builder, c.offset(builder, address, AHEAD))
    return c.load(builder, address, count)


@primitive(types.void, INT, floats, INT)
def store(builder: Builder, address: Register, value: Register, count: Register) -> None:
    c.store(builder, address, value, count)


@primitive(types.void, AS_GIVEN, INT, floats, INT)
def finish(builder: Builder, output: list[Register], place: Register, value: Register, count: Register) -> None:
    """Store into an Output, through its epilogue, which has no slopes. Like `stream`, it asks ahead."""
    epilogue.prefetch_output(builder, output, [c.offset(builder, place, AHEAD)])
    epilogue.store_finished(builder, output, [(place, value, count)])


@primitive(types.void, LITERAL, AS_GIVEN, INT, floats, INT, INT)
def finish_channels(
    builder: Builder, mixed: int, y: list[Register], at: Register, value: Register, count: Register, channel: Register
) -> None:
    """Like `finish`, with the slopes from this channel's on. It does not ask ahead. For `mixed`, see short.py."""
    epilogue.store_finished(builder, y, [(at, value, count)], [channel], mixed)


@primitive(floats, LITERAL, INT, INT)
def load_blob(builder: Builder, mixed: int, address: Register, count: Register) -> Register:
    return short.load_either(builder, mixed, address, count)


@primitive(INT, LITERAL, INT)
def to_fetch(builder: Builder, mixed: int, address: Register) -> Register:
    """A place in a blob, as `prefetch` and `claim` take it."""
    return short.to_fetch(builder, mixed, address)


@inline
def repeated(operand: int, channels: int, length: int, room: int) -> int:
    """An optional value for each channel, for as many pixels as make up this length."""
    for start in range(0, length if operand else 0, channels):
        for i in range(0, channels, LANES):
            store(room + start + i, load(operand + i, channels - i), channels - i)
    return room if operand else 0


@primitive(INT)
def local_block(builder: Builder) -> Register:
    """The address of room for LANES vectors, until the kernel returns."""
    return builder.udiv(builder.ptrtoint(cgutils.alloca_once(builder, c.FLOATS, LANES), c.I64), c.I64(4))


@primitive(types.void, INT)
def prefetch(builder: Builder, address: Register) -> None:
    c.prefetch(builder, address)


@primitive(types.void, INT)
def claim(builder: Builder, address: Register) -> None:
    c.claim(builder, address)


@primitive(floats, INT, INT)
def load_bytes(builder: Builder, address: Register, count: Register) -> Register:
    """Unsigned bytes as floats. The address counts bytes."""
    return builder.uitofp(c.load(builder, address, count, c.BYTES), c.FLOATS)


@primitive(words, INT, INT)
def load_low_bytes(builder: Builder, address: Register, count: Register) -> Register:
    """Unsigned bytes as words. The address counts bytes."""
    return builder.zext(c.load(builder, address, count, c.BYTES), c.WORDS)


@primitive(types.void, INT, words, INT)
def store_low_bytes(builder: Builder, address: Register, value: Register, count: Register) -> None:
    c.store(builder, address, builder.trunc(value, c.BYTES), count)


@primitive(doubles, floats)
def widen(builder: Builder, x: Register) -> Register:
    """As doubles, in which a long sum loses nothing."""
    return builder.fpext(x, c.DOUBLES)


@primitive(floats, doubles)
def narrow(builder: Builder, x: Register) -> Register:
    return builder.fptrunc(x, c.FLOATS)


@primitive(doubles, INT)
def load_doubles(builder: Builder, address: Register) -> Register:
    """A whole vector, which takes the room of 2 * LANES floats. The address counts floats."""
    return builder.load(c.pointer(builder, address, c.DOUBLES), align=4)


@primitive(types.void, INT, doubles)
def store_doubles(builder: Builder, address: Register, value: Register) -> None:
    builder.store(value, c.pointer(builder, address, c.DOUBLES), align=4)


@primitive(types.float32, INT)
def get(builder: Builder, address: Register) -> Register:
    return builder.load(c.pointer(builder, address))


@primitive(types.void, INT, types.float32)
def put(builder: Builder, address: Register, value: Register) -> None:
    builder.store(value, c.pointer(builder, address))


@primitive(types.uint8, INT)
def get_byte(builder: Builder, address: Register) -> Register:
    return builder.load(c.pointer(builder, address, c.I8, 1))


@primitive(INT, INT)
def get_word(builder: Builder, address: Register) -> Register:
    """A uint32."""
    return builder.zext(builder.load(c.pointer(builder, address, c.I32)), c.I64)


@primitive(INT, INT)
def entry(builder: Builder, address: Register) -> Register:
    """An int64."""
    return c.entry(builder, address)


@primitive(types.void, INT, INT)
def put_entry(builder: Builder, address: Register, value: Register) -> None:
    builder.store(value, c.pointer(builder, address, c.I64, 8))


@primitive(floats, types.float32)
def splat(builder: Builder, scalar: Register) -> Register:
    return c.broadcast(builder, scalar)


@primitive(words)
def lane_numbers(builder: Builder) -> Register:
    return ir.Constant(c.WORDS, list(range(LANES)))


@primitive(floats, flags, floats, floats)
def where(builder: Builder, condition: Register, x: Register, y: Register) -> Register:
    return builder.select(condition, x, y)


@primitive(floats, floats)
def sqrt(builder: Builder, x: Register) -> Register:
    return c.call(builder, f"llvm.sqrt.v{LANES}f32", c.FLOATS, x)


@primitive(words, floats)
def to_bits(builder: Builder, x: Register) -> Register:
    return builder.bitcast(x, c.WORDS)


@primitive(floats, words)
def from_bits(builder: Builder, x: Register) -> Register:
    return builder.bitcast(x, c.FLOATS)


def _across_lanes(builder: Builder, x: Register, combine: Any) -> Register:
    for shift in range(LANES.bit_length() - 1):
        x = combine(x, builder.shuffle_vector(x, x, ir.Constant(c.WORDS, [i ^ 1 << shift for i in range(LANES)])))
    return x


@primitive(floats, floats)
def total(builder: Builder, x: Register) -> Register:
    """The sum of the lanes, in every lane."""
    return _across_lanes(builder, x, builder.fadd)


@primitive(floats, floats)
def largest(builder: Builder, x: Register) -> Register:
    """The largest lane, in every lane."""
    return _across_lanes(builder, x, lambda a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))


@primitive(types.void, INT, INT, INT, INT, INT, INT)
def transpose_block(
    builder: Builder,
    source: Register,
    source_step: Register,
    rows: Register,
    columns: Register,
    target: Register,
    target_step: Register,
) -> None:
    """target[j * target_step + i] = source[i * source_step + j], for up to LANES rows i and columns j."""
    sources = [c.offset(builder, source, i, source_step) for i in _row_numbers(builder, rows)]
    _transpose(builder, sources, rows, columns, target, target_step)


@primitive(types.void, INT, INT, INT, INT, INT, INT)
def transpose_rows(
    builder: Builder,
    source: Register,
    table: Register,
    rows: Register,
    columns: Register,
    target: Register,
    step: Register,
) -> None:
    """Like `transpose_block`, with row i at source + table[i]."""
    sources = [builder.add(source, c.entry(builder, builder.add(table, i))) for i in _row_numbers(builder, rows)]
    _transpose(builder, sources, rows, columns, target, step)


def _row_numbers(builder: Builder, rows: Register) -> list[Register]:
    """The last one repeats. Masking off every lane would do, but is very slow at an unmapped address."""
    return [c.smaller(builder, c.I64(i), builder.sub(rows, c.I64(1))) for i in range(LANES)]


def _transpose(
    builder: Builder,
    sources: list[Register],
    rows: Register,
    columns: Register,
    target: Register,
    target_step: Register,
) -> None:
    def shuffled(block: list[Register]) -> list[Register]:
        half = LANES // 2
        zips = [ir.Constant(c.WORDS, [start + i // 2 + i % 2 * LANES for i in range(LANES)]) for start in (0, half)]
        for _ in range(LANES.bit_length() - 1):
            block = [builder.shuffle_vector(block[i], block[i + half], lanes) for i in range(half) for lanes in zips]
        return block

    targets = [c.offset(builder, target, j, target_step) for j in range(LANES)]
    full = builder.and_(*(builder.icmp_signed(">=", side, c.I64(LANES)) for side in (rows, columns)))
    with builder.if_else(full) as (whole, partial):
        with whole:
            for address, column in zip(targets, shuffled([c.load(builder, row) for row in sources]), strict=True):
                c.store(builder, address, column)
        with partial:
            for j, column in enumerate(shuffled([c.load(builder, row, columns) for row in sources])):
                with builder.if_then(builder.icmp_signed("<", c.I64(j), columns)):
                    c.store(builder, targets[j], column, rows)


@primitive(types.void, LITERAL, INT, INT, INT, INT)
def interleave(
    builder: Builder, streams: int, apart: Register, step: Register, mixed: Register, undo: Register
) -> None:
    """mixed[i * streams + j] = apart[j * step + i], for a vector of each stream j; or the reverse, to `undo` that."""
    separate = [c.offset(builder, apart, j, step) for j in range(streams)]
    together = [c.offset(builder, mixed, j * LANES) for j in range(streams)]

    def move(sources: list[Register], targets: list[Register], origins: list[int]) -> None:
        vectors = [c.load(builder, source) for source in sources]
        for k, target in enumerate(targets):
            result, wanted = c.ZEROS, origins[k * LANES :][:LANES]
            for j, vector in enumerate(vectors):
                lanes = [LANES + at % LANES if at // LANES == j else lane for lane, at in enumerate(wanted)]
                result = builder.shuffle_vector(result, vector, ir.Constant(c.WORDS, lanes))
            c.store(builder, target, result)

    with builder.if_else(c.is_set(builder, undo)) as (separating, mixing):
        with separating:
            move(together, separate, [i * streams + j for j in range(streams) for i in range(LANES)])
        with mixing:
            move(separate, together, [j * LANES + i for i in range(LANES) for j in range(streams)])
