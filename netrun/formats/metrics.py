"""A training run's figures: the CSV that `netrun train` writes, and Caffe's log.

The CSV has a row for each report, and a column for each figure; a report leaves the others' cells empty.
"""

import csv
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from netrun.errors import FileError
from netrun.formats.files import accessing

Row = dict[str, str]
Curves = dict[str, dict[int, float]]  # by column, then by iteration

ITERATION, SECONDS, SEED, RATE, LOSS = "iteration", "seconds", "seed", "lr", "loss"
BOOKKEEPING = ITERATION, SECONDS, SEED

MOST_TITLE_ROWS = 50

_WHOLE = re.compile(r"([1-9]\d{0,2}(?:[,.' \xa0\u202f]\d{3})+|\d+)(?:[.,]0+)?")  # such as 100, 100.0 or 12,500
_NUMBER = r"([-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf))"
_OWN_COLUMN = re.compile(rf"{RATE}|{LOSS}|(?:train|test(?:#\d+)?) .*", re.DOTALL)
_ITERATION = re.compile(r"\bIteration (\d+)\b")
_FIGURE = re.compile(rf", (loss|lr) = {_NUMBER}")
_TESTING = re.compile(r"Testing net(?: \(#(\d+)\))?")
_OUTPUT = re.compile(rf"\b(Train|Test) net output #\d+: (.*) = {_NUMBER}$")
_WEIGHT = re.compile(r" \(\* \S+ = \S+ loss\)$")
_OLD_OUTPUT = re.compile(rf"\b(Test) (score #\d+): {_NUMBER}$")


def column(output: str, test_net: int | None = None) -> str:
    """Returns the heading of a training or test net's output. Its first word keeps a spreadsheet from running it."""
    return f"train {output}" if test_net is None else f"test#{test_net} {output}" if test_net else f"test {output}"


def row_writer(file: TextIO, columns: Iterable[str], header: bool = False) -> Any:
    """Returns a CSV writer of rows, which leaves out the figures that have no column."""
    columns = list(columns)
    if header:  # quoted, as a spreadsheet may also split cells at a semicolon or a tab
        csv.writer(file, quoting=csv.QUOTE_ALL, lineterminator="\n").writerow(columns)
    return csv.DictWriter(file, columns, extrasaction="ignore", lineterminator="\n")


def read_rows(path: Path, with_notes: bool = False) -> list[Row]:
    """Returns each row's cells that are not empty. A last row that lacks some was cut by a crash, and is left out.

    A spreadsheet may have saved the file again. `with_notes` passes over a title, and added columns of text.
    """
    with accessing(path), path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        lines = list(file)
    reader, columns = _under_headings(lines, path)
    if not with_notes and any(line.strip(",;\t\r\n ") for line in lines[: reader.line_num - 1]):
        raise FileError(f"{path} has text above its headings")
    rows = list[Row]()
    try:
        for cells in reader:
            if len(cells) < len(columns) and reader.line_num == len(lines):
                break
            if row := {name: cell.strip() for name, cell in zip(columns, cells, strict=False) if cell.strip()}:
                if len(cells) != len(columns):
                    raise ValueError("the row does not have one cell for each column")
                rows.append(_numbers(row, with_notes))
    except (csv.Error, ValueError) as error:
        raise FileError(f"{path}:{reader.line_num}: {error}") from None
    return rows


def _under_headings(lines: list[str], path: Path) -> tuple[Any, list[str]]:
    """Returns a reader of the rows after the headings, and the columns. A title may stand above them."""
    for delimiter in ",;\t":
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        with suppress(csv.Error):
            for cells in itertools.islice(reader, MOST_TITLE_ROWS):
                if ITERATION in (columns := list(map(_as_written, cells))) and sum(map(bool, columns)) > 1:
                    return reader, columns
    raise FileError(f"{path} is not a file of metrics: no column is headed {ITERATION!r}")


def _as_written(heading: str) -> str:
    """Returns a heading with netrun's own word in lower case again. An output's name keeps its case."""
    word, space, output = heading.strip().partition(" ")
    own = f"{word.lower()}{space}{output}"
    return own if own in BOOKKEEPING or _OWN_COLUMN.fullmatch(own) else heading.strip()


def _iteration(row: Row) -> str:
    cell = row.get(ITERATION, "")
    if not (whole := _WHOLE.fullmatch(cell)):
        raise ValueError(f"expected a whole number as the iteration, but got {cell!r}")
    if grouped := re.fullmatch(r"[1-9]\d{0,2}([.,])\d{3}", cell):  # the row's figures show which the decimal mark is
        marks = {mark for name, text in row.items() if name != ITERATION for mark in re.findall(r"\d([.,])\d", text)}
        if marks != {".", ","} - {grouped[1]}:
            raise ValueError(f"the iteration {cell!r} may have decimals or thousands; write it in digits alone")
    return re.sub(r"\D", "", whole[1])


def _numbers(row: Row, with_notes: bool) -> Row:
    row = row | {ITERATION: _iteration(row)}
    numbers = {}
    for name, cell in row.items():
        if name and re.fullmatch(_NUMBER, number := cell.replace(",", "."), re.IGNORECASE):
            numbers[name] = number
        elif not with_notes or _OWN_COLUMN.fullmatch(name):
            raise ValueError(f"expected a number in the column {name!r}, but got {cell[:50]!r}")
    return numbers


def figures(row: Row) -> Iterator[tuple[str, float]]:
    return ((name, float(cell)) for name, cell in row.items() if name not in BOOKKEEPING)


def read_curves(path: Path) -> Curves:
    """Returns a run's curves, from a file whose name ends in .csv, or else from a log."""
    curves: Curves = defaultdict(dict)
    if path.suffix.lower() == ".csv":
        for row in read_rows(path, with_notes=True):
            for name, value in figures(row):
                curves[name][int(row[ITERATION])] = value
    else:
        with accessing(path), path.open(encoding="utf-8-sig", errors="replace") as file:
            curves = _logged(file)
    if not curves:
        raise FileError(f"{path} has no figures from training; give a run's PREFIX_metrics.csv, or its log")
    return dict(curves)


def _logged(lines: Iterable[str]) -> Curves:
    """Returns a log's curves. Where it goes back to an earlier iteration, the resumed run replaces what it repeats."""
    curves: Curves = defaultdict(dict)
    iteration, test_net = None, 0
    reported, arrays = set[str](), set[str]()  # an output that one report names twice is no single number
    for line in map(str.rstrip, lines):
        output = _OUTPUT.search(_WEIGHT.sub("", line)) or _OLD_OUTPUT.search(line)
        if output and iteration is not None:
            name = column(output[2], test_net if output[1] == "Test" else None)
            (arrays if name in reported else reported).add(name)
            curves[name][iteration] = float(output[3])
        elif start := _ITERATION.search(line):
            now, rest = int(start[1]), line[start.end() :]
            if iteration is not None and now < iteration:
                for name, curve in curves.items():
                    curves[name] = {at: value for at, value in curve.items() if at < now}
            iteration, reported = now, set()
            if testing := _TESTING.search(rest):
                test_net = int(testing[1] or 0)
            for name, value in _FIGURE.findall(rest):
                curves[name][now] = float(value)
    return {name: curve for name, curve in curves.items() if curve and name not in arrays}
