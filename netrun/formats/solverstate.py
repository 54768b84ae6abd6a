"""A solver's saved state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from netrun.errors import FileError, located
from netrun.formats import blobs, hdf5_snapshots, schema
from netrun.formats.blobs import Floats, StoredArray
from netrun.formats.files import PathLike, read_binary, write_whole

RUN_VERSION = 1  # of the field that netrun adds; see proto/netrun.proto


class Carried(NamedTuple):
    """An array that one rank's passes leave for later ones."""

    rank: int
    net: int
    layer: str
    slot: int
    statistic: bool  # one of the layer's blobs; otherwise a recurrent state
    values: Floats


@dataclass(frozen=True)
class SolverState:
    iteration: int
    weights: Path
    history: list[StoredArray]
    schedule_steps: int
    # Caffe's own files lack the rest.
    solver_type: str | None
    seed: int | None
    places: Mapping[tuple[int, str], tuple[int, bytes]]  # (position, key) by (net, layer)
    carried: Sequence[Carried] = ()
    ranks: int = 1
    settings: int | None = None  # a hash of the seed and the definitions
    origin: int | None = None  # the same in all of a run's snapshots


def read_state(path: PathLike) -> SolverState:
    hdf5 = hdf5_snapshots.is_hdf5(path)
    stored = hdf5_snapshots.read_state(path) if hdf5 else read_binary(path, schema.StoredState, "solverstate")
    if not stored.HasField("iter") or not isinstance(stored.learned_net, str) or not stored.learned_net:
        raise FileError(f"{path} is not a solverstate; a caffemodel is given as weights, not as a snapshot")
    run = stored.run
    if run.version > RUN_VERSION:
        raise FileError(f"{path} was written by a newer netrun")
    with located(str(path)):
        history = [blobs.to_array(blob) for blob in stored.history]
        carried = [
            Carried(c.rank, c.net, c.layer, c.slot, c.statistic, blobs.to_array(c.values).values) for c in run.carried
        ]
    # The pair of files may have been moved, and another run's weights may now have the recorded name.
    beside = Path(path).with_name(Path(stored.learned_net).name)
    return SolverState(
        stored.iter,
        beside if beside.exists() else Path(stored.learned_net),
        history,
        stored.current_step,
        schema.optional(run, "solver_type"),
        schema.optional(run, "seed"),
        {(source.net, source.layer): (source.position, source.key) for source in run.source},
        carried,
        run.ranks,
        schema.optional(run, "settings"),
        schema.optional(run, "origin"),
    )


def write_state(path: PathLike, state: SolverState) -> None:
    stored = schema.StoredState(iter=state.iteration, learned_net=str(state.weights), current_step=state.schedule_steps)
    for array in state.history:
        blobs.store(stored.history.add(), array.values)
    stored.run.version, stored.run.solver_type, stored.run.seed = RUN_VERSION, state.solver_type, state.seed
    for (net, layer), (position, key) in state.places.items():
        stored.run.source.add(net=net, layer=layer, position=position, key=key)
    stored.run.MergeFrom(type(stored.run)(ranks=state.ranks, settings=state.settings, origin=state.origin))
    for rank, net, layer, slot, statistic, values in state.carried:
        entry = stored.run.carried.add(rank=rank, net=net, layer=layer, slot=slot, statistic=statistic)
        blobs.store(entry.values, values)
    if Path(path).suffix == ".h5":
        hdf5_snapshots.write_state(path, stored)
    else:
        write_whole(path, stored.SerializeToString())
