"""Reads and writes solverstates, with the field that netrun adds to Caffe's and its checksums."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import google_crc32c
from google.protobuf.message import DecodeError

from netrun.errors import FileError, located
from netrun.formats import schema
from netrun.formats.files import PathLike, accessing, read_binary
from netrun.formats.outputs import Earlier, writing
from netrun.formats.schema import Message
from netrun.formats.weights import blobs, hdf5_snapshots, wire
from netrun.formats.weights.blobs import Floats, StoredArray

RUN_VERSION = 1  # of the field that netrun adds; see proto/netrun.proto
RUN_FIELD = schema.StoredState.DESCRIPTOR.fields_by_name["run"].number


class NewerFormatError(FileError):
    """A file is whole, but needs a later version of netrun."""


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
    solver_type: str | None = None
    seed: int | None = None
    places: Mapping[tuple[int, str], tuple[int, bytes]] = field(default_factory=dict)  # (position, key) by (net, layer)
    carried: Sequence[Carried] = ()
    ranks: int = 1
    settings: int | None = None  # a hash of the seed and the definitions
    origin: int | None = None  # the same in all of a run's snapshots
    experiment: Mapping[str, int] = field(default_factory=dict)  # a hash of each setting that shapes the weights
    choices: Mapping[str, str] = field(default_factory=dict)  # the backend's
    weights_checksum: int | None = None
    methods: Mapping[str, object] = field(default_factory=dict)  # more of the Run's fields to write; see `read_run`


def checksum_of(path: PathLike) -> int:
    checksum = 0
    with accessing(path), Path(path).open("rb") as file:
        while piece := file.read(2**20):
            checksum = google_crc32c.extend(checksum, piece)
    return checksum


def _own_checksum(stored: Message) -> int:
    """Returns a solverstate's checksum, which leaves out what people edit: the iteration and the caffemodel's name."""
    run = type(stored.run).FromString(stored.run.SerializeToString())
    run.ClearField("checksum")
    checksum = google_crc32c.value(run.SerializeToString())
    for blob in stored.history:
        for values in blob.data:
            checksum = google_crc32c.extend(checksum, values)
    return checksum


def _is_whole(stored: Message) -> bool:
    return stored.run.checksum == _own_checksum(stored) and stored.HasField("current_step")  # which ends the file


def read_run(path: PathLike) -> Message:
    """Returns the Run field alone, without reading the history. That of Caffe's own file is empty."""
    run = hdf5_snapshots.read_run(path) if hdf5_snapshots.is_hdf5(path) else _find_run(path)
    if run.version > RUN_VERSION:
        raise NewerFormatError(f"{path} was written by a newer netrun")
    return run


def _find_run(path: PathLike) -> Message:
    run = schema.StoredState().run
    with accessing(path), Path(path).open("rb") as file:
        try:
            for number, _, size in wire.find_fields(file):
                if number == RUN_FIELD and size <= Path(path).stat().st_size - file.tell():
                    return run.FromString(file.read(size))
            if not file.tell():
                raise DecodeError
        except DecodeError:
            raise FileError(f"{path} is not a solverstate, or is cut short") from None
    return run


def read_state(path: PathLike) -> SolverState:
    """Raises an error if the file does not match its checksum. `check_weights` does the same for its caffemodel."""
    hdf5 = hdf5_snapshots.is_hdf5(path)
    stored = hdf5_snapshots.read_state(path) if hdf5 else read_binary(path, schema.StoredState, "solverstate")
    run = stored.run
    if run.version > RUN_VERSION:
        raise NewerFormatError(f"{path} was written by a newer netrun")
    if run.HasField("weights_checksum") and not _is_whole(stored):
        raise FileError(f"{path} is cut short or damaged: it does not match its checksum")
    if not stored.HasField("iter") or not isinstance(stored.learned_net, str) or not stored.learned_net:
        raise FileError(f"{path} is not a solverstate; a caffemodel is given as weights, not as a snapshot")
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
        {setting.name: setting.hash for setting in run.experiment},
        {entry.subject: entry.choice for entry in run.choices},
        run.weights_checksum if run.weights_name == beside.name else None,  # else someone has named other weights
    )


def check_weights(state: SolverState) -> None:
    if state.weights_checksum is not None and checksum_of(state.weights) != state.weights_checksum:
        raise FileError(
            f"{state.weights} is cut short, damaged or changed: it does not match the checksum in its solverstate "
            "(weights that were changed on purpose can be given as weights to fine-tune)"
        )


def caffes_fields(state: SolverState) -> Message:
    """Returns the message as Caffe would write it, without the Run field."""
    stored = schema.StoredState(iter=state.iteration, learned_net=str(state.weights), current_step=state.schedule_steps)
    for array in state.history:
        blobs.store(stored.history.add(), array.values)
    return stored


def write_state(path: PathLike, state: SolverState) -> None:
    stored = caffes_fields(state)
    stored.run.version, stored.run.solver_type, stored.run.seed = RUN_VERSION, state.solver_type, state.seed
    for (net, layer), (position, key) in state.places.items():
        stored.run.source.add(net=net, layer=layer, position=position, key=key)
    stored.run.MergeFrom(
        type(stored.run)(ranks=state.ranks, settings=state.settings, origin=state.origin, **state.methods)
    )
    for rank, net, layer, slot, statistic, values in state.carried:
        entry = stored.run.carried.add(rank=rank, net=net, layer=layer, slot=slot, statistic=statistic)
        blobs.store(entry.values, values)
    for name, value in state.experiment.items():
        stored.run.experiment.add(name=name, hash=value)
    for subject, choice in sorted(state.choices.items()):
        stored.run.choices.add(subject=subject, choice=choice)
    if state.weights_checksum is not None:
        stored.run.weights_name, stored.run.weights_checksum = state.weights.name, state.weights_checksum
        stored.run.checksum = _own_checksum(stored)
    if Path(path).suffix == ".h5":
        hdf5_snapshots.write_state(path, stored)
    else:
        first = schema.StoredState(run=stored.run).SerializeToString()
        stored.ClearField("run")
        with writing(path, earlier=Earlier.REPLACE) as place, place.open("wb") as file:
            file.writelines([first, stored.SerializeToString()])
