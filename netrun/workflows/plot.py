"""Draws the loss, accuracy and learning rate of training runs, for `netrun plot`."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from netrun.errors import require
from netrun.extras import extra
from netrun.formats.files import PathLike
from netrun.formats.metrics import LOSS, RATE, Curves, read_curves
from netrun.workflows.presentation.figures import new_figure
from netrun.workflows.presentation.text import printable

LOSS_PANEL, ACCURACY_PANEL, RATE_PANEL = "Loss", "Accuracy", "Learning rate"
PANELS_ACROSS = 3
SMOOTH_POINTS = 60  # a noisy curve is averaged over a window that fits into it this many times
DASHES = "-", "--", ":", "-."


class Line(NamedTuple):
    run: int
    name: str
    points: dict[int, float]


def plot(
    sources: Sequence[PathLike], output: PathLike, names: Sequence[str] = (), log_loss: bool = False, start: int = 0
) -> None:
    """Draw the runs whose metrics or logs these are, from the iteration `start` on. `names` are for the legend."""
    require(len(names) in (0, len(sources)), f"give one name for each of the {len(sources)} runs, not {len(names)}")
    paths = list(map(Path, sources))
    with new_figure(output, *paths) as figure:
        panels = arrange([_from(start, read_curves(path)) for path in paths])
        require(panels, f"no run has figures from iteration {start} on")
        across = min(len(panels), PANELS_ACROSS)
        down = -(-len(panels) // across)
        figure.set_size_inches(4 * across, 3.2 * down)
        for number, (title, lines) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(down, across, number, title=printable(title), xlabel="iteration")
            _draw(axes, lines, names or _run_names(paths), smooth=title != RATE_PANEL)
            if log_loss and title == LOSS_PANEL:
                axes.set_yscale("log")
                low, high = axes.get_ylim()
                axes.yaxis.set_major_formatter("{x:g}")
                axes.yaxis.set_major_locator(
                    extra("matplotlib.ticker").LogLocator(subs=(1, 2, 5) if high < 1000 * low else (1,))
                )
                axes.minorticks_off()


def _from(start: int, curves: Curves) -> Curves:
    late = {name: {at: value for at, value in curve.items() if at >= start} for name, curve in curves.items()}
    return {name: curve for name, curve in late.items() if curve}


def arrange(runs: Sequence[Curves]) -> dict[str, list[Line]]:
    """The lines of each panel. An output that is not named like a loss or an accuracy gets a panel of its own."""
    panels: dict[str, list[Line]] = defaultdict(list)
    for run, curves in enumerate(runs):
        terms = [name for name in curves if name.startswith("train ") and _panel(name) == LOSS_PANEL]
        repeated = terms if len(terms) == 1 and LOSS in curves else ()  # a lone term is the loss over again
        for name in sorted(curves, key=lambda name: name.startswith("test")):
            if name not in repeated:
                panels[_panel(name)].append(Line(run, "train" if name == LOSS else name, curves[name]))
    places = {LOSS_PANEL: 0, ACCURACY_PANEL: 1, RATE_PANEL: 3}
    return {title: panels[title] for title in sorted(panels, key=lambda title: places.get(title, 2))}


def _panel(column: str) -> str:
    output = column.partition(" ")[2] or column
    if re.search(r"acc|top.?\d", output, re.IGNORECASE):
        return ACCURACY_PANEL
    return RATE_PANEL if column == RATE else LOSS_PANEL if "loss" in output.lower() else output


def _run_names(paths: Sequence[Path]) -> list[str]:
    """The shortest kind of name that tells the runs apart."""
    shared = os.path.commonpath([path.resolve().parent for path in paths])
    kinds = (
        [path.stem.replace("_metrics", "") for path in paths],
        [str(path.resolve().parent.relative_to(shared)) for path in paths],
    )
    return next((names for names in kinds if len(set(names)) == len(paths)), list(map(str, paths)))


def _draw(axes: Any, lines: Sequence[Line], runs: Sequence[str], smooth: bool) -> None:
    """Several runs differ in colour, and their figures in dashes. One run's figures differ in colour."""
    kinds, handles, labels = list(dict.fromkeys(line.name for line in lines)), [], []
    for run, name, points in lines:
        iterations, values = np.array(sorted(points.items())).T
        kind, tested, several = kinds.index(name), name.startswith("test"), len(runs) > 1
        style = {"color": f"C{run if several else kind}", "linestyle": DASHES[kind * several % len(DASHES)]}
        if smooth and not tested and (window := len(values) // SMOOTH_POINTS) > 2:
            axes.plot(iterations, values, color=style["color"], linewidth=0.6, alpha=0.2)
            iterations, values = (np.convolve(x, np.ones(window) / window, "valid") for x in (iterations, values))
        marked = len(values) == 1 or (tested and len(values) <= SMOOTH_POINTS)
        handles += axes.plot(iterations, values, marker="o" * marked, markersize=3, linewidth=1.4, **style)
        labels.append(": ".join([runs[run]] * several + [name] * (name != RATE)))
    axes.grid(alpha=0.25)
    axes.locator_params(axis="x", integer=True, nbins=5)
    if any(labels):
        axes.legend(handles, list(map(printable, labels)))
