"""Makes Matplotlib figures in netrun's style, and saves them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from netrun.errors import require
from netrun.extras import extra
from netrun.formats.files import PathLike
from netrun.formats.outputs import writing

FORMATS = ".png", ".svg", ".pdf", ".jpg"
STYLE = {
    "text.parse_math": False,  # a name with dollar signs stays text
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 11,
    "font.size": 9,
    "legend.frameon": False,
    "savefig.dpi": 120,
    "svg.hashsalt": "netrun",
}
# With this and the salt, the same picture has the same bytes, so drawing it again leaves no earlier copy.
UNDATED = {".svg": {"Date": None}, ".pdf": {"CreationDate": None}}


@contextmanager
def new_figure(output: PathLike, *inputs: PathLike) -> Iterator[Any]:
    """Gives a figure that becomes the file `output`, whole or not at all. No window opens, so it needs no display."""
    suffix = Path(output).suffix.lower()
    require(suffix in FORMATS, f"cannot draw {output}: its name must end in one of {', '.join(FORMATS)}")
    with extra("matplotlib").rc_context(STYLE), writing(output, inputs) as place:
        figure = extra("matplotlib.figure").Figure(layout="constrained")
        yield figure
        figure.savefig(place, format=suffix[1:], metadata=UNDATED.get(suffix))
