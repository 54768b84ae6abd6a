"""A summary as lines of text, which a terminal and a file can both take."""

import math
from collections.abc import Callable, Iterator, Sequence

from rich.cells import cell_len

from netrun.errors import shape_text
from netrun.workflows.presentation.text import amount, bytes_text, printable
from netrun.workflows.summary import FLOAT, Row, Statistics, Summary

BARS = " ▁▂▃▄▅▆▇█"
WIDEST = 48  # a longer cell pushes its own row out, and no other


def summary_lines(summary: Summary) -> Iterator[str]:
    yield printable(summary.name) + f", phase {summary.phase}, {len(summary.layers):,} layers" * bool(summary.layers)
    if summary.layers:
        headings = ["layer", "type", "output", "parameters", "FLOPs", "memory"]
        yield from _table([headings, *map(_layer_cells, summary.layers)], left=(0, 1, 2))
        yield from _totals(summary)
    if summary.weights:
        headings = ["layer", "blob", "shape", "min", "max", "mean", "std", "zeros", "histogram, from min to max"]
        yield from _table([headings, *map(_weight_cells, summary.weights)], left=(0, 2, 8))
    for title, items in {
        "Not known": summary.notes,
        "Likely mistakes": summary.mistakes,
        "Errors": summary.errors,
    }.items():
        if items:
            yield f"\n{title}:"
            yield from (f"- {printable(item)}" for item in items)


def _table(rows: Sequence[Sequence[str]], left: Sequence[int]) -> Iterator[str]:
    rows = [list(map(printable, row)) for row in rows]
    widths = [min(max(map(cell_len, column)), WIDEST) for column in zip(*rows, strict=True)]
    yield ""
    for row in rows:
        gaps = (" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        cells = (cell + gap if at in left else gap + cell for at, (cell, gap) in enumerate(zip(row, gaps, strict=True)))
        yield "  ".join(cells).rstrip()


def _known(value: int | None, text: Callable[[int], str]) -> str:
    return "?" if value is None else text(value) if value else ""


def _layer_cells(row: Row) -> Sequence[str]:
    shapes = ", ".join("?" if shape is None else shape_text(shape) for shape in row.tops)
    figures = _known(row.parameters, "{:,}".format), _known(row.flops, amount), _known(row.memory, bytes_text)
    return row.name, row.type, shapes, *figures


def _totals(summary: Summary) -> Iterator[str]:
    def total(values: list[int | None], text: Callable[[int], str]) -> str:
        known = sum(filter(None, values))
        return text(known) if None not in values else f"at least {text(known)}" if known else "?"

    rows, unknown = summary.layers, [row.parameters and 0 for row in summary.layers]
    others = f", and {summary.not_learned:,} statistics" * bool(summary.not_learned)
    yield f"\nParameters: {total([summary.learned, *unknown], '{:,}'.format)}{others}"
    yield f"FLOPs:      {total([row.flops for row in rows], amount)} in a forward pass of the batch"
    weights = total([FLOAT * (summary.learned + summary.not_learned), *unknown], bytes_text)
    yield f"Memory:     {weights} of weights, {total([row.memory for row in rows], bytes_text)} of outputs"


def _weight_cells(blob: Statistics) -> Sequence[str]:
    figures = (f"{value:.3g}" for value in (blob.lowest, blob.highest, blob.mean, blob.deviation))
    most = max(blob.histogram) or 1
    bars = "".join(BARS[math.ceil(count * (len(BARS) - 1) / most)] for count in blob.histogram)
    zeros = f"{blob.zeros / (math.prod(blob.shape) or 1):.0%}"
    return blob.layer, str(blob.slot), shape_text(blob.shape), *figures, zeros, bars
