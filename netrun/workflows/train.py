"""`netrun train`"""

import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from netrun.backends import set_device, set_mode_cpu, set_mode_gpu, use_gpu
from netrun.errors import require, shape_text
from netrun.formats import schema
from netrun.formats.files import PathLike
from netrun.formats.prototxt import read_solver
from netrun.layer_types.source import Source
from netrun.logs import log
from netrun.net import Net
from netrun.solver import Solver


def prepare(
    solver_file: PathLike,
    snapshot: PathLike | None = None,
    weights: Sequence[PathLike] = (),
    level: int | None = None,
    stages: Sequence[str] = (),
    gpu: int | None = None,
) -> Solver:
    """A solver that is ready to `solve`: afresh, resuming from `snapshot`, or fine-tuning `weights`.

    It runs on the GPU numbered `gpu`, or else where its solver_mode says.
    """
    require(not (snapshot and weights), "give a snapshot to resume from or weights to fine-tune, not both")
    definition = read_solver(solver_file)
    param = definition.message
    if level is not None:
        param.train_state.level = level
    param.train_state.stage.extend(stages)
    if snapshot or weights:
        param.ClearField("weights")
    if gpu is not None:
        use_gpu(gpu)
    elif schema.enum_name(param, "solver_mode") == "GPU":  # which is also the default
        set_device(param.device_id)
        set_mode_gpu(quiet=not param.HasField("solver_mode"))
    else:
        set_mode_cpu()
    solver = Solver(definition, keep=())
    log.info("Using %s", solver.net.parameters.backend)
    for path in weights:
        log.info("Finetuning from %s", path)
    solver.load_weights(*weights)
    if snapshot:
        log.info("Resuming from %s", snapshot)
        solver.restore(snapshot)
    _describe(solver.net)
    for warning in _likely_mistakes(solver):
        log.warning("%s", warning)
    return solver


@contextmanager
def signals(solver: Solver, sigint: str = "stop", sighup: str = "snapshot") -> Iterator[None]:
    """Give signals their effects: "stop" (with a snapshot), "snapshot" or "none". A second stop does not wait."""

    def handler(effect: str) -> Callable[..., None]:
        def handle(*_: object) -> None:
            if effect == "stop" and solver.stop_requested:
                raise KeyboardInterrupt
            solver.stop_requested |= effect == "stop"
            solver.snapshot_requested |= effect == "snapshot"

        return handle

    effects = {signal.SIGINT: sigint, signal.SIGHUP: sighup, signal.SIGTERM: "stop"}
    previous = {number: signal.signal(number, handler(effect)) for number, effect in effects.items()}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


def _describe(net: Net) -> None:
    parameters = sum(parameter.value.size for parameter in net.parameters.owned)
    sources = [top for wired in net.wiring.layers if not wired.bottoms for top in wired.tops]
    shapes = ", ".join(f"{name} {shape_text(net.blobs[name].shape)}" for name in sources)
    log.info(
        "%s: %d layers, %s parameters; %s", net.name or net.path, len(net.wiring.layers), f"{parameters:,}", shapes
    )


def _likely_mistakes(solver: Solver) -> Iterator[str]:
    for p in solver.net.parameters.owned:
        if (
            p.lr_mult
            and len(p.value.shape) > 1
            and not p.filled
            and p.filler
            and p.filler.type == "constant"
            and not p.filler.value
        ):
            yield f"{p.owner.place}: its weights start as zeros, which may never learn; give it a weight_filler"
    if not solver.net.executor.has_loss:
        yield f"{solver.net.path}: the training net has no loss, so it will learn nothing"
    for index, (net, batches) in enumerate(zip(solver.test_nets, solver.param.test_iter, strict=True)):
        for layer in net.wiring.of_type(Source):
            covered, records = batches * layer.loader.batch_size, layer.records
            if covered != records:
                yield f"Test net #{index} covers {covered} records (test_iter x batch_size), but has {records}"
