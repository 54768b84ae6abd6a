"""Rewrites an old net, solver or caffemodel in today's form, for `netrun upgrade`."""

import itertools
import shutil
from pathlib import Path
from typing import NamedTuple

from google.protobuf import text_format

from netrun.errors import FileError, located
from netrun.formats import schema
from netrun.formats.definitions.prototxt import read_as_written
from netrun.formats.definitions.upgrade import upgrade_net, upgrade_solver
from netrun.formats.files import PathLike, accessing, is_text, read_binary, read_bytes
from netrun.formats.outputs import Earlier, check, write_output, write_whole, writing
from netrun.formats.schema import Message
from netrun.formats.weights.hdf5_snapshots import is_hdf5


class Upgraded(NamedTuple):
    changed: bool
    original: Path | None  # where it was kept, if it was replaced


def upgrade(source: PathLike, target: PathLike | None = None) -> Upgraded:
    """Write a net, solver or caffemodel in today's form to `target`, or else in its own place.

    A file that has that form already stays as it is, comments included. Another file at `target` is an error.
    """
    source, target = Path(source), Path(target or source)
    content = read_bytes(source)
    rewritten = None if is_hdf5(source) else _rewrite(source, binary=not is_text(content))
    with accessing(target, "write"):
        in_place, original = target.exists() and target.samefile(source), None
        if in_place and rewritten:
            names = (f"{source.name}.old" + f"-{number}" * (number > 1) for number in itertools.count(1))
            original = next(path for path in map(source.with_name, names) if not path.exists())
            check([source])
            with writing(original, earlier=Earlier.REFUSE) as place:
                shutil.copy2(source, place)
            write_whole(target, rewritten)
    if not in_place:  # `netrun upgrade *.prototxt` can make a second input look like the target
        write_output(target, rewritten or content, earlier=Earlier.REFUSE)
    return Upgraded(bool(rewritten), original)


def _rewrite(path: Path, binary: bool) -> bytes | None:
    """Returns the file's new content, or None if there is nothing to change."""
    old = read_binary(path, schema.NetParameter, "caffemodel") if binary else read_as_written(path)
    with located(str(path)):
        new = _solver(old) if isinstance(old, schema.SolverParameter) else _net(old, binary)
    if new == old:
        return None
    return new.SerializeToString() if binary else text_format.MessageToBytes(new, as_utf8=True)


def _net(old: Message, binary: bool = False) -> Message:
    if not (old.layer or old.layers or old.input):
        raise FileError("it holds no layers, so it is not a net or a caffemodel")
    new, _ = upgrade_net(old)
    if binary and old.input and not (old.input_dim or old.input_shape):  # early caffemodels only name their inputs
        del new.layer[0]
    return new


def _solver(old: Message) -> Message:
    new = schema.SolverParameter()
    new.CopyFrom(old)
    upgrade_solver(new)
    training = [getattr(new, name) for name in ("net_param", "train_net_param") if new.HasField(name)]
    for net in *training, *new.test_net_param:
        net.CopyFrom(upgrade_net(net)[0])
    return new
