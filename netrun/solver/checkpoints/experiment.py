"""Tells whether a snapshot is of the same experiment as a solver: whether the same settings shape their weights."""

import copy
from collections.abc import Iterable, Sequence
from pathlib import Path

from netrun import randomness
from netrun.formats.definitions.prototxt import SolverDefinition
from netrun.formats.files import PathLike
from netrun.formats.schema import Message
from netrun.net.definition.wiring import NetChoice

# The solver's fields that shape the weights. The others say how long, where and how visibly it runs.
SHAPING = (
    *("base_lr", "lr_policy", "gamma", "power", "stepsize", "stepvalue", "iter_size", "random_seed", "type"),
    *("momentum", "momentum2", "rms_decay", "delta", "weight_decay", "regularization_type", "clip_gradients"),
)
# These shape them too, but have a hash only where they are set, as earlier snapshots have none.
SHAPING_IF_SET = ("rampup_interval", "rampup_lr", "rampup_power", "min_lr", "plateau_winsize", "ema_decay")
WEIGHTS = "first weights"


class Experiment:
    def __init__(self, solver: SolverDefinition, nets: Sequence[NetChoice]) -> None:
        layers = nets[0].specs()
        names = *SHAPING, *(field.name for field, _ in solver.message.ListFields() if field.name in SHAPING_IF_SET)
        self.hashes = {name: randomness.derive(str(_plain(getattr(solver.message, name)))) for name in names}
        self.hashes["net"] = _hash(layers)
        self.hashes[WEIGHTS] = 0
        whole = copy.copy(solver.message)
        for name in "max_iter", "weights":
            whole.ClearField(name)
        self.digest = _hash([whole, *(net.definition.message for net in nets)])  # of all that the ranks must share

    def add_weights(self, paths: Iterable[PathLike]) -> None:
        self.hashes[WEIGHTS] = _hash_names(paths, self.hashes[WEIGHTS])

    def differences(self, run: Message, weights: Sequence[PathLike] = ()) -> list[str]:
        """Returns the names of the settings that a solverstate's Run has otherwise. Its `weights` count if given."""
        if not run.experiment:  # an older one has a single hash of everything
            return [] if run.settings == randomness.derive(run.seed, self.digest) else ["solver or net"]
        stored = {setting.name: setting.hash for setting in run.experiment}
        own = self.hashes | {WEIGHTS: _hash_names(weights) if weights else stored.get(WEIGHTS, 0)}
        changed = [name for name, value in own.items() if stored.get(name, value) != value]
        return changed + [name for name in SHAPING_IF_SET if (name in own) != (name in stored)]

    def take_weights_of(self, run: Message) -> None:
        self.hashes[WEIGHTS] = next((setting.hash for setting in run.experiment if setting.name == WEIGHTS), 0)

    def origin(self, *start: int) -> int:
        """Returns what marks the snapshots of a run of this experiment, from a seed or from another run's snapshot."""
        return randomness.derive(*start, *self.hashes.values())


def _hash_names(paths: Iterable[PathLike], before: int = 0) -> int:
    """A hash of the files' names and their last folders only, as the same file has other paths from elsewhere."""
    for path in paths:
        before = randomness.derive(before, *Path(path).resolve().parts[-2:])
    return before


def _plain(value: object) -> object:
    return list(value) if isinstance(value, Iterable) else value


def _hash(messages: Iterable[Message]) -> int:
    return randomness.derive(*(message.SerializeToString().hex() for message in messages))
