"""Reads nets and solvers in protobuf's text format, with errors that name the line."""

import codecs
import contextlib
import functools
import io
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from netrun.errors import DefinitionError, FileError, located
from netrun.formats import schema
from netrun.formats.definitions.tokens import block_depths, outline, respelt, tokens, with_lists, with_typed_paths
from netrun.formats.definitions.unknown_names import LAYER_TYPES, Unknown, find_unknown, report
from netrun.formats.definitions.upgrade import upgrade_net, upgrade_solver
from netrun.formats.files import SWAPPED, PathLike, is_text, read_bytes
from netrun.formats.limits import MOST_BLOCKS, MOST_LAYERS, MOST_NESTING, MOST_TEXT_BYTES
from netrun.formats.schema import Message

_KINDS = {schema.NetParameter: "net", schema.SolverParameter: "solver", schema.LabelMap: "label map"}


@dataclass(frozen=True)
class NetDefinition:
    """A net in today's syntax, and where it was written."""

    message: Message
    path: Path
    lines: dict[int, int] = field(default_factory=dict)  # by layer index

    def place(self, index: int) -> str:
        layer = self.message.layer[index]
        line = f":{self.lines[index]}" if index in self.lines else ""
        return f"{self.path}{line}: layer {layer.name!r}"

    def require_known_types(self, indices: Iterable[int]) -> None:
        """Raises one error that lists these layers' unknown types, if there are several. A lone one is its layer's."""
        types = ((self.message.layer[index].type, self.lines.get(index, 0)) for index in indices)
        found = [(Unknown(None, kind), line) for kind, line in types if kind not in LAYER_TYPES]
        if len(found) > 1:
            raise DefinitionError(report(self.path, found))


@dataclass(frozen=True)
class SolverDefinition:
    message: Message
    path: Path
    text: str

    def place(self, *fields: str) -> str:
        """The file, with the line of the first of these fields that it gives."""
        lines = [line for name in fields for keys, line, _ in outline(self.text) if keys == (name,)]
        return f"{self.path}:{lines[0]}" if lines else str(self.path)

    def inline_net(self, name: str, index: int = 0) -> NetDefinition:
        """The net written inside the solver, as entry `index` of the field `name`."""
        nets = getattr(self.message, name)
        lines: list[list[int]] = []
        for keys, line, opens in outline(self.text):
            if opens and keys == (name,):
                lines.append([])
            elif opens and keys in ((name, "layer"), (name, "layers")):
                lines[-1].append(line)
        return _net_definition(nets[index] if name == "test_net_param" else nets, self.path, lines[index])


def read_net(path: PathLike | bytes) -> NetDefinition:
    path = os.fsdecode(path)
    return _written_net(*_read(path, schema.NetParameter), path)


def read_net_loosely(path: PathLike) -> tuple[NetDefinition, str]:
    """Returns the net as OpenCV reads it, without unknown fields or the forks' meanings, and the file's text."""
    message, text = _read(path, schema.NetParameter, allow_unknown=True)
    return _written_net(message, text, path, know_forks=False), text


def _written_net(message: Message, text: str, path: PathLike, know_forks: bool = True) -> NetDefinition:
    lines = [line for keys, line, opens in outline(text) if opens and keys in (("layer",), ("layers",))]
    return _net_definition(message, Path(path), lines, know_forks)


def read_solver(path: PathLike | bytes) -> SolverDefinition:
    path = os.fsdecode(path)
    message, text = _read(path, schema.SolverParameter)
    solver = SolverDefinition(message, Path(path), text)
    with located(solver.place("solver_type")):
        upgrade_solver(message)
    return solver


def read_label_map(path: PathLike) -> dict[int, str]:
    """SSD's names of the classes."""
    return {item.label: item.display_name or item.name for item in _read(path, schema.LabelMap)[0].item}


def read_as_written(path: PathLike) -> Message:
    """A net or a solver, not upgraded. The first field that only one of them has says which it is."""
    net, solver = (set(kind.DESCRIPTOR.fields_by_name) for kind in (schema.NetParameter, schema.SolverParameter))
    first = next((word for word, _ in tokens(_read_text(path)) if word in net ^ solver), None)
    return _read(path, schema.SolverParameter if first in solver else schema.NetParameter)[0]


def _net_definition(message: Message, path: Path, lines: list[int], know_forks: bool = True) -> NetDefinition:
    with located(str(path)):
        upgraded, origins = upgrade_net(message, know_forks)
    return NetDefinition(upgraded, path, {i: lines[origin] for i, origin in enumerate(origins) if origin is not None})


def _read_text(path: PathLike) -> str:
    content = read_bytes(path, MOST_TEXT_BYTES + 1)
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise FileError(f"{path} is UTF-16 text; save it as UTF-8")
    if not is_text(content):
        raise FileError(f"{path} is not UTF-8 text, so it is no prototxt; if it is a caffemodel, {SWAPPED}")
    if len(content) > MOST_TEXT_BYTES:
        raise FileError(f"{path} is past the limit of {MOST_TEXT_BYTES >> 20} MiB for a prototxt")
    return with_typed_paths(io.TextIOWrapper(io.BytesIO(content), "utf-8-sig", errors="replace").read())


def _read(path: PathLike, kind: Any, allow_unknown: bool = False) -> tuple[Message, str]:
    text = _read_text(path)
    _check_limits(path, text, layer_depth=2 if kind is schema.SolverParameter else 1)
    parse = functools.partial(text_format.Parse, allow_unknown_field=allow_unknown)
    with contextlib.suppress(text_format.ParseError):
        return parse(respelt(text), kind()), text
    try:  # only now, as it takes time
        return parse(with_lists(respelt(text)), kind()), text
    except text_format.ParseError as error:
        raise FileError(_explain(error, path, text, kind)) from None


def _check_limits(path: PathLike, text: str, layer_depth: int) -> None:
    """Raises an error if the text is too deep or has too many blocks. Parsing is slow, so this comes first."""
    layers = 0
    for blocks, depth in enumerate(block_depths(text), 1):
        layers += depth == layer_depth
        if depth > MOST_NESTING:
            raise FileError(f"{path}: the braces are nested past the limit of {MOST_NESTING} levels")
        if layers > MOST_LAYERS or blocks > MOST_BLOCKS:
            raise FileError(f"{path} is past the limit of {MOST_LAYERS:,} layers, or {MOST_BLOCKS:,} blocks in braces")


def _explain(error: text_format.ParseError, path: PathLike, text: str, kind: Any) -> str:
    """Reword protobuf's complaint. It stops at the first unknown name, so look for the others."""
    place, complaint = f"{path}:{error.GetLine()}:{error.GetColumn()}" if error.GetLine() else path, str(error)
    if unknown := re.search(rf'Message type "caffe\.{kind.__name__}" has no field named "(\w+)"', complaint):
        for other in _KINDS.keys() - {kind}:
            if unknown[1] in other.DESCRIPTOR.fields_by_name:
                expected, found = _KINDS[kind], _KINDS[other]
                return f"{place}: a {expected} has no field {unknown[1]!r}; this looks like a {found}, not a {expected}"
    if re.search("has no (field|value) named", complaint) and (
        names := report(path, find_unknown(text, kind.DESCRIPTOR))
    ):
        return names
    return f"{place}: " + re.sub(r"^\d+:\d+ : ('.*': )?", "", complaint, flags=re.DOTALL).replace('"caffe.', '"')[:300]
