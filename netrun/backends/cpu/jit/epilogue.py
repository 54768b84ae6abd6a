"""The instructions that take a result through an Output's epilogue to memory. For `mixed`, see short.py."""

from collections.abc import Sequence

from numba.core import cgutils

from netrun.backends.cpu.jit import codegen as c
from netrun.backends.cpu.jit import short
from netrun.backends.cpu.jit.codegen import I64, ZEROS, Builder, Register
from netrun.backends.cpu.jit.machine import LANES


def prefetch_output(builder: Builder, output: Sequence[Register], places: Sequence[Register], mixed: int = 0) -> None:
    """These places in an Output and in its epilogue's operands."""
    address, addend, _, gate, _ = output
    for operand in address, addend, gate:
        with builder.if_then(c.is_set(builder, operand)):
            for place in places:
                line = short.to_fetch(builder, mixed, builder.add(operand, place))
                (c.claim if operand is address else c.prefetch)(builder, line)


def store_finished(
    builder: Builder,
    output: Sequence[Register],
    vectors: Sequence[tuple[Register, Register, Register | None]],
    channels: Sequence[Register] = (),
    mixed: int = 0,
) -> None:
    """Apply an Output's epilogue to each (place, value, count), and store it. All loads precede all stores.

    Only a kernel that gives each vector's first channel can apply slopes.
    """
    address, addend, relu, gate, slopes = output
    slots = [(place, cgutils.alloca_once_value(builder, value), count) for place, value, count in vectors]
    with builder.if_then(c.is_set(builder, addend)):
        for is_short in short.either(builder, mixed, addend):
            for place, slot, count in slots:
                other = short.load(builder, is_short, builder.add(addend, place), count)
                builder.store(builder.fadd(builder.load(slot), other), slot)
    if channels:
        with builder.if_then(c.is_set(builder, slopes)):
            for (_, slot, count), channel in zip(slots, channels, strict=True):
                value = builder.load(slot)
                sloped = builder.fmul(value, c.load(builder, builder.add(slopes, channel), count))
                builder.store(builder.select(builder.fcmp_ordered(">", value, ZEROS), value, sloped), slot)
        relu = builder.select(c.is_set(builder, slopes), I64(0), relu)
    with builder.if_then(c.is_set(builder, relu)):
        ceiling = c.broadcast(builder, builder.bitcast(builder.trunc(relu, c.I32), c.F32))
        for _, slot, _ in slots:
            value = builder.load(slot)
            value = builder.select(builder.fcmp_ordered("<", value, ZEROS), ZEROS, value)
            builder.store(builder.select(builder.fcmp_ordered(">", value, ceiling), ceiling, value), slot)
    with builder.if_then(c.is_set(builder, gate)):
        for place, slot, count in slots:
            is_open = builder.fcmp_ordered(">", c.load(builder, builder.add(gate, place), count), ZEROS)
            builder.store(builder.select(is_open, builder.load(slot), ZEROS), slot)
    for is_short in short.either(builder, mixed, address):
        for place, slot, count in slots:
            short.store(builder, is_short, builder.add(address, place), builder.load(slot), count)


def store_sums(
    builder: Builder,
    output: Sequence[Register],
    bias: Register,
    rows: Sequence[tuple[Register, Sequence[Register]]],
    counts: Sequence[Register | None],
    mixed: int,
) -> None:
    """Finish a product's rows, each a place and the slots of its vectors. These have `counts` lanes."""
    with builder.if_then(c.is_set(builder, bias)):  # last, so that a large one does not round each product
        for j, count in enumerate(counts):
            shift = c.load(builder, c.offset(builder, bias, j * LANES), count)
            for _, sums in rows:
                builder.store(builder.fadd(builder.load(sums[j]), shift), sums[j])
    vectors = [
        (c.offset(builder, place, j * LANES), builder.load(sums[j]), count)
        for place, sums in rows
        for j, count in enumerate(counts)
    ]
    store_finished(builder, output, vectors, [I64(j * LANES) for j in range(len(counts))] * len(rows), mixed)
