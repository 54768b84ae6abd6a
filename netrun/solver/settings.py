"""Checks a solver's definition, and finds its nets."""

import copy
import math
from collections.abc import Iterator
from pathlib import Path

from netrun.errors import DefinitionError, located, require, suggestion
from netrun.formats import schema
from netrun.formats.definitions.prototxt import NetDefinition, SolverDefinition, read_net
from netrun.formats.files import resolve
from netrun.formats.schema import Message
from netrun.layer_types.forks.detectors.average_precision import AP_VERSIONS
from netrun.net.definition.wiring import NetChoice
from netrun.plan.ops import Rule
from netrun.solver.schedule import POLICIES

_TRAIN_NETS = ("net", "net_param", "train_net", "train_net_param")

# Each length in epochs, and the length in iterations that it stands in for.
IN_EPOCHS = {
    "max_epochs": "max_iter",
    "test_interval_epochs": "test_interval",
    "snapshot_epochs": "snapshot",
    "stepsize_epochs": "stepsize",
    "stepvalue_epochs": "stepvalue",
    "rampup_epochs": "rampup_interval",
}
_BUILT_IN = {
    *(*_TRAIN_NETS, "test_net", "test_net_param", "train_state", "test_state"),
    *("type", "solver_type", "random_seed", "weights", "ema_decay", "best_output", "best_goal", *IN_EPOCHS),
}
OF_THE_UPDATE = {
    *("momentum", "momentum2", "rms_decay", "delta"),
    *("weight_decay", "regularization_type", "clip_gradients", "iter_size"),
}
_LEAST = {"iter_size": 1, "average_loss": 1, "rampup_interval": 0, "rampup_lr": 0, "rampup_power": 0, "min_lr": 0}


def rule_of(solver: SolverDefinition) -> Rule:
    p, known = solver.message, Rule.__members__
    with located(solver.place("type")):
        require(p.type in known, f"unknown solver type {p.type!r}{suggestion(p.type, known, listing=True)}")
    return Rule[p.type]


def check(solver: SolverDefinition, rule: Rule) -> None:
    counted = SolverDefinition(copy.copy(solver.message), solver.path, solver.text)
    count_in_iterations(counted, 1)
    for fields, message in _faults(counted.message, rule):
        raise DefinitionError(f"{solver.place(*fields.split())}: {message}")


def count_in_iterations(solver: SolverDefinition, epoch: float | None) -> None:
    """Replaces each length in epochs by the nearest number of iterations, of which an `epoch` has this many."""
    p = solver.message
    given = {field.name: value for field, value in p.ListFields()}
    for name in filter(given.__contains__, IN_EPOCHS):
        with located(solver.place(name)):
            require(IN_EPOCHS[name] not in given, f"give {name} or {IN_EPOCHS[name]}, not both")
            require(epoch, f"{name} needs a data layer that can count its records; give {IN_EPOCHS[name]} instead")
            single = isinstance(given[name], float)
            lengths = [epochs * (epoch or 0) for epochs in ([given[name]] if single else given[name])]
            require(all(0 <= n < 2**31 - 1 for n in lengths), f"{name} must come to from 0 to 2**31 - 1 iterations")
        counts = [max(round(length), min(math.ceil(length), 1)) for length in lengths]
        p.MergeFrom(schema.SolverParameter(**{IN_EPOCHS[name]: counts[0] if single else counts}))
        p.ClearField(name)


def check_changes(before: Message, solver: SolverDefinition, rule: Rule) -> set[str]:
    """Returns the fields that a script has changed since the solver was built, if it can go on with them."""
    p = solver.message
    changed = {name for name in p.DESCRIPTOR.fields_by_name if getattr(p, name) != getattr(before, name)}
    with located("solver.param"):
        for name in sorted(changed & _BUILT_IN):
            raise DefinitionError(f"{name} cannot change once the solver is built; put it back, or build another")
        require(len(p.test_iter) == len(before.test_iter), "test_iter must keep one entry for each test net")
        for _, message in _faults(p, rule):
            raise DefinitionError(message)
    return changed


def require_policy(solver: SolverDefinition) -> None:
    if not solver.message.lr_policy:
        raise DefinitionError(f"{solver.path}: there is no lr_policy; known: {', '.join(sorted(POLICIES))}")


def _faults(p: Message, rule: Rule) -> Iterator[tuple[str, str]]:
    """Yields the fields at fault and what is wrong, for each fault of a solver's definition."""
    if sum(map(p.HasField, _TRAIN_NETS)) != 1:
        yield " ".join(reversed(_TRAIN_NETS)), f"give exactly one of {', '.join(_TRAIN_NETS)}"
    if rule in (Rule.AdaGrad, Rule.RMSProp) and p.momentum:
        yield "momentum", f"{rule.name} takes no momentum"
    if rule == Rule.RMSProp and not 0 <= p.rms_decay < 1:
        yield "rms_decay", "rms_decay must be at least 0 and less than 1"
    if rule in (Rule.Adam, Rule.AdamW) and not (0 <= p.momentum < 1 and 0 <= p.momentum2 < 1):
        yield "momentum momentum2", "Adam's momentum and momentum2 must be at least 0 and less than 1"
    if rule not in (Rule.SGD, Rule.Nesterov) and p.delta < 0:
        yield "delta", "delta cannot be negative"
    if p.lr_policy and p.lr_policy not in POLICIES:  # a script that updates the weights itself needs none
        yield "lr_policy", f"unknown lr_policy {p.lr_policy!r}{suggestion(p.lr_policy, POLICIES, listing=True)}"
    if p.lr_policy == "step" and p.stepsize < 1:
        yield "stepsize lr_policy", 'lr_policy "step" needs a stepsize of at least 1'
    if p.lr_policy in ("poly", "cosine") and p.max_iter < 1:
        yield "max_iter lr_policy", f'lr_policy "{p.lr_policy}" needs a max_iter of at least 1'
    if p.lr_policy == "plateau" and min(p.plateau_winsize, default=0) < 1:
        yield "plateau_winsize lr_policy", 'lr_policy "plateau" needs a plateau_winsize of at least 1 for each step'
    if p.lr_policy not in ("fixed", "poly", "cosine", "sigmoid") and p.gamma < 0:
        yield "gamma", f'lr_policy "{p.lr_policy}" needs a gamma of at least 0'
    if p.weight_decay and p.regularization_type not in ("L1", "L2"):
        yield "regularization_type", f"unknown regularization_type {p.regularization_type!r}; known: L1, L2"
    for name, known in {"eval_type": ("classification", "detection"), "ap_version": AP_VERSIONS}.items():
        if getattr(p, name) not in known:
            yield name, f"unknown {name} {getattr(p, name)!r}{suggestion(getattr(p, name), known, listing=True)}"
    for name, least in _LEAST.items():
        if not getattr(p, name) >= least:
            yield name, f"{name} must be at least {least}"
    if not 0 <= p.ema_decay < 1:
        yield "ema_decay", "ema_decay must be at least 0 and less than 1"
    if not p.best_output and (p.patience or p.HasField("best_goal")):
        yield "patience best_goal", 'patience and best_goal need a best_output, such as "accuracy"'
    if p.best_output and not p.test_iter:
        yield "best_output", "best_output needs a test net; give test_iter and test_interval"
    named, tests = len(p.test_net_param) + len(p.test_net), len(p.test_iter)
    if tests < named or (tests > named and not (p.HasField("net") or p.HasField("net_param"))):
        yield (
            "test_iter test_net test_net_param",
            f"expected a test_iter for each of {named} test nets, but got {tests}",
        )
    if len(p.test_state) not in (0, tests):
        yield "test_state", f"expected a test_state for each of {tests} test nets, but got {len(p.test_state)}"
    if tests and p.test_interval < 1:
        yield "test_interval test_iter", "test nets need a test_interval of at least 1"


def nets(solver: SolverDefinition) -> list[NetChoice]:
    """The training net, then the test nets."""
    p = solver.message

    def read(field: str, name: str) -> NetDefinition:
        with located(solver.place(field)):
            path = resolve(name, solver.path)
        return read_net(path)

    field = next(filter(p.HasField, _TRAIN_NETS))
    train = solver.inline_net(field) if field.endswith("_param") else read(field, getattr(p, field))
    tests = [solver.inline_net("test_net_param", index) for index in range(len(p.test_net_param))]
    tests += [read("test_net", name) for name in p.test_net]
    tests += [train] * (len(p.test_iter) - len(tests))
    states = p.test_state or [schema.NetState()] * len(tests)
    return [_choice(train, schema.TRAIN, p.train_state), *map(_choice, tests, [schema.TEST] * len(tests), states)]


def weights(solver: SolverDefinition) -> list[Path]:
    """The caffemodels that the solver names to start from."""
    with located(solver.place("weights") if solver.message.weights else ""):
        return [resolve(name, solver.path) for name in weight_names(solver.message)]


def weight_names(param: Message) -> list[str]:
    return [name.strip() for names in param.weights for name in names.split(",")]


def _choice(definition: NetDefinition, phase: int, override: Message) -> NetChoice:
    state = schema.NetState(phase=phase)
    state.MergeFrom(definition.message.state)
    state.MergeFrom(override)
    return NetChoice(definition, state.phase, state.level, list(override.stage))
