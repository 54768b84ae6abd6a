"""A confusion matrix as text, as a CSV or as a picture."""

import csv
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from netrun.errors import require
from netrun.formats.files import PathLike
from netrun.formats.outputs import writing
from netrun.workflows.evaluate.classification import Tally
from netrun.workflows.presentation.figures import FORMATS, new_figure
from netrun.workflows.presentation.text import printable, table

MOST_IN_FULL = 21  # classes whose every count is shown
MOST_MISTAKES = 20
LONGEST_NAME = 24


def class_titles(classes: int, names: Sequence[str]) -> list[str]:
    """A title for each class. It starts with the number, which also keeps a spreadsheet from running a name."""
    return [f"{label} {name}".rstrip() for label, name in zip_longest(range(classes), names[:classes], fillvalue="")]


def confusion_text(tally: Tally, names: Sequence[str] = ()) -> str:
    """The whole matrix or, for many classes, the commonest mistakes."""
    titles = [printable(title)[:LONGEST_NAME] for title in class_titles(tally.classes, names)]
    if tally.classes > MOST_IN_FULL:
        wrong = [(titles[a], titles[b], str(count)) for (a, b), count in tally.pairs.most_common() if a != b]
        return table([("label", "taken for", "times"), *wrong[:MOST_MISTAKES]], left=2)
    rows = [["label \\ predicted", *map(str, range(tally.classes)), "right"]]
    for label, counts in enumerate(tally.matrix()):
        rows.append([titles[label], *map(str, counts), f"{counts[label] / counts.sum():.1%}" if counts.any() else "-"])
    return table(rows, left=1)


@contextmanager
def confusion_file(path: PathLike, *inputs: PathLike) -> Iterator[Callable[[Tally, Sequence[str]], None]]:
    """Gives the function that writes it, with the classes' names. Whether it can be written is found out first."""
    suffix = Path(path).suffix.lower()
    require(suffix in (".csv", *FORMATS), f"the name {path} must end in .csv, or in one of {', '.join(FORMATS)}")
    if suffix in FORMATS:
        with new_figure(path, *inputs) as figure:
            yield lambda tally, names: _draw(figure, tally, class_titles(tally.classes, names))
        return
    with writing(path, inputs) as place, place.open("w", encoding="utf-8", errors="replace", newline="") as file:

        def write(tally: Tally, names: Sequence[str]) -> None:
            titles, writer = class_titles(tally.classes, names), csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
            writer.writerow(["label \\ predicted", *titles])
            writer.writerows([title, *row.tolist()] for title, row in zip(titles, tally.matrix(), strict=True))

        yield write


def _draw(figure: Any, tally: Tally, titles: Sequence[str]) -> None:
    counts = tally.matrix()
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    side = min(4 + 0.25 * tally.classes, 10)
    figure.set_size_inches(side + 1, side)
    axes = figure.add_subplot(xlabel="predicted", ylabel="label")
    figure.colorbar(axes.imshow(shares, "Blues", vmin=0, vmax=1), shrink=0.7, label="share of the label")
    if tally.classes <= MOST_IN_FULL:
        short = [printable(title)[:LONGEST_NAME] for title in titles]
        axes.set_xticks(range(tally.classes), short, rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(tally.classes), short)
        for (label, predicted), count in tally.pairs.items():
            color = "white" if shares[label, predicted] > 0.5 else "black"
            axes.text(predicted, label, count, color=color, ha="center", va="center", fontsize=8)
