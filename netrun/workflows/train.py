"""Readies a solver for training: its device, its ranks, and the snapshot or weights that it starts from."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from netrun.backends import set_device, set_mode_cpu, set_mode_gpu, use_gpu
from netrun.backends.cuda import driver
from netrun.errors import DeviceError, require, shape_text
from netrun.formats import schema
from netrun.formats.definitions.prototxt import SolverDefinition, read_solver
from netrun.formats.files import PathLike
from netrun.formats.outputs import clear_drafts
from netrun.formats.schema import Message
from netrun.logs import log
from netrun.net import Net
from netrun.net.definition.input_shapes import InputShapes
from netrun.parallel.division import own_batch
from netrun.parallel.run import Rank
from netrun.parallel.signals import EFFECTS, handled, watching
from netrun.parallel.team import Team
from netrun.solver import Solver, settings
from netrun.solver.checkpoints.snapshots import AmbiguousResumeError
from netrun.solver.synthetic import synthetic_nets
from netrun.workflows.summary.lint import likely_mistakes

ALONE = Rank(Team(), 0, None, False, EFFECTS)


def prepare(
    solver_file: PathLike,
    snapshot: PathLike | None = None,
    weights: Sequence[PathLike] = (),
    level: int | None = None,
    stages: Sequence[str] = (),
    *,
    resume: bool = False,
    keep: int | None = None,
    split_batch: bool = False,
    synthetic: InputShapes | None = None,
    rank: Rank = ALONE,
) -> Solver:
    """A solver that is ready to `solve`: afresh, resuming from `snapshot`, or fine-tuning `weights`.

    With `resume`, the newest whole snapshot comes before all of those. Only the run's newest `keep` snapshots stay.
    """
    require(not (snapshot and weights), "give a snapshot to resume from or weights to fine-tune, not both")
    definition, team = read_solver(solver_file), rank.team
    param = definition.message
    if level is not None:
        param.train_state.level = level
    param.train_state.stage.extend(stages)
    nets = None if synthetic is None else synthetic_nets(definition, synthetic)
    named = SolverDefinition(schema.SolverParameter(weights=param.weights), definition.path, definition.text)
    param.ClearField("weights")  # they are loaded below, if at all
    _choose_device(param, rank)
    solver = Solver(definition, keep=(), split_batch=split_batch, nets=nets)
    solver.snapshots.keep = keep
    log.info("Using %s", solver.net.parameters.backend)
    if resume:
        first = weights or ([] if snapshot else settings.weight_names(named.message))
        snapshot = team.first(None if team.rank else _take_over(solver, first, bool(snapshot))) or snapshot
    if snapshot:
        log.info("Resuming from %s", snapshot)
        solver.restore(snapshot)
    else:
        for path in (weights := weights or settings.weights(named)):
            log.info("Finetuning from %s", path)
        solver.load_weights(*weights)
    _describe(solver.net)
    if team.size > 1:
        solver.join(team)
        batches = team.gather(own_batch(solver.net))
        log.info("%d ranks take a batch of %d in all (%s)", team.size, sum(batches), " + ".join(map(str, batches)))
    if length := solver.epoch_length:
        log.info("An epoch is %.6g iterations, so max_iter is %.4g epochs", length, solver.param.max_iter / length)
    for warning in likely_mistakes(solver.net, solver.test_nets, solver.param.test_iter):
        log.warning("%s", warning)
    return solver


@contextmanager
def signals(solver: Solver, effects: Mapping[int, str] = EFFECTS) -> Iterator[None]:
    """Meanwhile, signals and the file PREFIX.stop ask the solver to stop or to snapshot."""
    stop_file = Path(f"{solver.snapshots.prefix}.stop")
    with handled(effects, lambda effect: setattr(solver, f"{effect}_requested", True)), watching(stop_file):
        yield


def _take_over(solver: Solver, weights: Sequence[PathLike], has_start: bool) -> Path | None:
    """Returns the snapshot to resume from. Only a run that takes over can be sure that the earlier ones are dead."""
    clear_drafts(solver.snapshots.prefix)
    try:
        newest = solver.newest_snapshot(weights)
    except AmbiguousResumeError:
        if not has_start:
            raise
        return None
    if not (newest or has_start):
        log.info("There is no snapshot %s_iter_N to resume from, so the run starts afresh", solver.snapshots.prefix)
    return newest


def _choose_device(param: Message, rank: Rank) -> None:
    if rank.gpu is not None:
        use_gpu(rank.gpu)
    elif not rank.cpu and schema.enum_name(param, "solver_mode") == "GPU":  # which is also the default
        set_device(param.device_id)
        if rank.team.size > 1:
            with suppress(DeviceError):  # set_mode_gpu reports it
                set_device(rank.local_rank % driver.gpu_count())
        set_mode_gpu(quiet=not param.HasField("solver_mode"))
    else:
        set_mode_cpu()


def _describe(net: Net) -> None:
    parameters = sum(parameter.value.size for parameter in net.parameters.owned)
    sources = [top for wired in net.wiring.layers if not wired.bottoms for top in wired.tops]
    shapes = ", ".join(f"{name} {shape_text(net.blobs[name].shape)}" for name in sources)
    log.info(
        "%s: %d layers, %s parameters; %s", net.name or net.path, len(net.wiring.layers), f"{parameters:,}", shapes
    )
