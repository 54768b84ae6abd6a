"""Lists and copies the ready models, whose folder beside this file is a link to the repository's prototxts/."""

import itertools
import shutil
from pathlib import Path

from netrun.errors import FileError, require, suggestion
from netrun.formats.files import PathLike, accessing
from netrun.formats.outputs import writing

FOLDER = Path(__file__).with_name("prototxts")


def training_net(name: str) -> Path:
    """Returns a model's net, which is named after it: a solver would take a namesake in the working directory first."""
    return FOLDER / name / f"{name}_train_val.prototxt"


def descriptions() -> dict[str, str]:
    """What each model's net says of itself in its first line."""
    names = sorted(solver.parent.name for solver in FOLDER.glob("*/solver.prototxt"))
    return {name: _comments(name)[0] for name in names}


def copy_model(name: str, folder: PathLike) -> list[Path]:
    """Write a model's net, solver and deploy net into a new folder."""
    known, folder = descriptions(), Path(folder)
    require(name in known, f"unknown model {name!r}{suggestion(name, known, listing=True)}")
    files = sorted((FOLDER / name).glob("*.prototxt"))
    with accessing(folder, "write in"):
        if folder.exists():
            raise FileError(f"{folder} exists already; name a new folder")
        folder.parent.mkdir(parents=True, exist_ok=True)
    with writing(folder) as place:
        place.mkdir()
        for file in files:
            shutil.copyfile(file, place / file.name)
    return [folder / file.name for file in files]


def data_note(name: str) -> str:
    """How to get the model's data."""
    return "\n".join(_comments(name)[1:])


def _comments(name: str) -> list[str]:
    lines = training_net(name).read_text("utf-8").splitlines()
    return [line.removeprefix("# ") for line in itertools.takewhile(lambda line: line.startswith("#"), lines)]
