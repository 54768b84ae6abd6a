"""What the commands that draw with Matplotlib share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from netrun.errors import require
from netrun.extras import extra
from netrun.formats.files import PathLike, aside, require_no_input

FORMATS = ".png", ".svg", ".pdf", ".jpg"
STYLE = {
    "text.parse_math": False,  # a name with dollar signs stays text
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 11,
    "font.size": 9,
    "legend.frameon": False,
    "savefig.dpi": 120,
}


@contextmanager
def new_figure(output: PathLike, *inputs: PathLike) -> Iterator[Any]:
    """It becomes the file `output`, whole or not at all. No window opens, so it needs no display."""
    suffix = Path(output).suffix.lower()
    require(suffix in FORMATS, f"cannot draw {output}: its name must end in one of {', '.join(FORMATS)}")
    require_no_input(output, *inputs)
    with extra("matplotlib").rc_context(STYLE), aside(output) as partial:
        partial.touch()  # a folder that is missing is found before the work
        figure = extra("matplotlib.figure").Figure(layout="constrained")
        yield figure
        figure.savefig(partial, format=suffix[1:])
