"""Finds the nets that `summary` and `draw` are to look at."""

from collections.abc import Sequence
from typing import NamedTuple

from netrun.errors import FileError, require
from netrun.formats import schema
from netrun.formats.definitions.prototxt import NetDefinition, read_as_written, read_net, read_solver
from netrun.formats.files import PathLike
from netrun.layer_types import Role, role_of
from netrun.net.definition.deploy import deploy_net, missing_detectors
from netrun.net.definition.input_shapes import InputShapes, data_layers
from netrun.net.definition.wiring import NetChoice
from netrun.solver import settings


class Inspected(NamedTuple):
    """The net to show, and those that are checked for likely mistakes."""

    shown: NetChoice
    train: NetChoice | None  # None for a deploy net
    tests: list[NetChoice]  # that go with `train`
    test_iters: list[int]  # known only from a solver
    hdf5: bool = False  # whether that solver's snapshots are


def inspected(
    path: PathLike, phase: int | None, level: int | None, stages: Sequence[str], input_shapes: InputShapes | None
) -> Inspected:
    """The nets in a net's or a solver's file. The phase is TRAIN unless the net has no data or no loss in it.

    The deploy net stands in for a TEST phase that has no data, or that lacks a detector's last layers.
    """
    try:
        net = read_net(path)
    except FileError:
        if not isinstance(read_as_written(path), schema.SolverParameter):
            raise
        return _of_solver(path, phase, level, stages)
    train, test = (NetChoice(net, each, level or 0, list(stages)) for each in (schema.TRAIN, schema.TEST))
    trains = _has_loss(net) or Role.INPUT not in _sources(train)
    keeps_a_loss = _sources(train) == {Role.INPUT} and _lacks_a_blob(train) and not _lacks_a_blob(test)  # but no labels
    if not _sources(train) or not trains or keeps_a_loss:
        return Inspected(train if phase == schema.TRAIN else test, None, [], [])
    tests = [test] if _sources(test) and test.indices() != train.indices() else []
    if phase == schema.TEST and (not _sources(test) or missing_detectors(net, test.specs())):
        test = NetChoice(deploy_net(net, input_shapes, level or 0, stages).definition)
    return Inspected(test if phase == schema.TEST else train, train, tests, [])


def _of_solver(path: PathLike, phase: int | None, level: int | None, stages: Sequence[str]) -> Inspected:
    solver = read_solver(path)
    settings.check(solver, settings.rule_of(solver))
    train, *tests = (
        net._replace(level=net.level if level is None else level, stages=[*net.stages, *stages])
        for net in settings.nets(solver)
    )
    require(phase != schema.TEST or tests, f"{path}: the solver has no test net")
    hdf5 = schema.enum_name(solver.message, "snapshot_format") == "HDF5"
    return Inspected(tests[0] if phase == schema.TEST else train, train, tests, solver.message.test_iter, hdf5)


def _sources(net: NetChoice) -> set[Role]:
    return set(map(role_of, data_layers(net.specs())))


def _lacks_a_blob(net: NetChoice) -> bool:
    specs = net.specs()
    return not {name for spec in specs for name in spec.bottom} <= {name for spec in specs for name in spec.top}


def _has_loss(net: NetDefinition) -> bool:
    return any(role_of(spec) is Role.LOSS or any(spec.loss_weight) for spec in net.message.layer)
