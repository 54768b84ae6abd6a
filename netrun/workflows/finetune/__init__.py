"""Adapts a trained classifier, SSD or segmenter to a folder of images, for `netrun finetune`."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from netrun.errors import NetrunError, require
from netrun.formats import outputs
from netrun.formats.files import PathLike, read_bytes
from netrun.formats.weights.solverstate import read_run
from netrun.logs import log
from netrun.plan.graph import Shape
from netrun.solver.metrics import Metrics
from netrun.workflows import train
from netrun.workflows.evaluate import evaluate
from netrun.workflows.evaluate.quality import Quality
from netrun.workflows.finetune.project import BEST, DEPLOY_NET, SOLVER, TRAINING_NET, Project, write_project
from netrun.workflows.finetune.recipe import Choices
from netrun.workflows.image_files import Overrides
from netrun.workflows.plot import plot


class FineTuned(NamedTuple):
    """A model that is ready for use, and its score on the held-out images."""

    net: Path
    weights: Path
    quality: Quality


def finetune(
    *files: PathLike,
    output: PathLike,
    mean: str | Sequence[float] | None = None,
    scale: float | Sequence[float] | None = None,
    resize: Shape | None = None,
    rgb: bool | None = None,
    input_shape: Shape | None = None,
    epochs: int | None = None,
    lr: float | None = None,
    batch_size: int | None = None,
    freeze: str | None = None,
    mirror: bool | None = None,
    ignore_label: int | None = None,
) -> FineTuned:
    """Fine-tunes a model, or goes on doing so, as `netrun finetune` does with these flags.

    `files` are a net and its weights, or an ONNX model, and then the folder of images.
    """
    overrides, choices = (
        Overrides(mean, scale, resize, rgb),
        Choices(epochs, lr, batch_size, freeze, mirror, ignore_label),
    )
    project = write_project(files, output, overrides, choices, {0: input_shape} if input_shape else None)
    solver = train.prepare(project.folder / SOLVER, resume=bool(project.newest_snapshot()), keep=1)
    solver.listeners.append(Metrics(solver, solver.snapshots.prefix))
    solver.solve()
    result = finish(project)
    assert result
    return result


def finish(project: Project) -> FineTuned | None:
    """Writes the best weights and the plot, and scores those weights. Returns None if the training is not over."""
    files, state = project.snapshots(), project.newest_snapshot()
    if state != files.paths(project.iterations)[1]:
        return None
    run = read_run(state)
    require(run.HasField("best"), f"no test of {project.folder / SOLVER} gave a score")
    outputs.write_output(best := project.folder / BEST, read_bytes(files.paths(run.best.iteration)[0]))
    try:
        plot([f"{files.prefix}_metrics.csv"], project.folder / "training.png")
    except NetrunError as error:
        log.warning("There is no plot: %s", error)
    quality = evaluate(project.folder / TRAINING_NET, [best], after_batch=lambda *_: None).quality
    assert quality
    return FineTuned(project.folder / DEPLOY_NET, best, quality)
