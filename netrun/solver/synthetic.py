"""Training on made-up data."""

from netrun.formats.definitions.prototxt import SolverDefinition
from netrun.logs import log
from netrun.net.definition.input_shapes import InputShapes
from netrun.net.definition.synthetic_data import with_synthetic_data
from netrun.net.definition.wiring import NetChoice
from netrun.solver import settings
from netrun.solver.checkpoints.snapshots import SnapshotFiles


def synthetic_nets(solver: SolverDefinition, input_shapes: InputShapes) -> list[NetChoice]:
    """The solver's nets. Its snapshot_prefix is changed, so that such weights never take the place of real ones."""
    settings.check(solver, settings.rule_of(solver))
    nets = [net._replace(definition=with_synthetic_data(net, input_shapes)) for net in settings.nets(solver)]
    solver.message.snapshot_prefix = f"{SnapshotFiles(solver).prefix}_synthetic"
    log.info("The data is made up; snapshots go to %s", solver.message.snapshot_prefix)
    return nets
