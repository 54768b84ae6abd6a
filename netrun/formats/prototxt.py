"""Nets and solvers in protobuf's text format."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from netrun.errors import FileError, located, suggestion
from netrun.formats import schema
from netrun.formats.files import PathLike, read_bytes
from netrun.formats.schema import Message
from netrun.formats.upgrade import upgrade_net, upgrade_solver

_TOKEN = re.compile(r"""#.*|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|\w+|[{}<>\n]""")
_KINDS = {"NetParameter": "net", "SolverParameter": "solver", "LabelMap": "label map"}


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


@dataclass(frozen=True)
class SolverDefinition:
    message: Message
    path: Path
    text: str

    def place(self, *fields: str) -> str:
        """The file, with the line of the first of these fields that it gives."""
        lines = [line for name in fields for keys, line, _ in _outline(self.text) if keys == (name,)]
        return f"{self.path}:{lines[0]}" if lines else str(self.path)

    def inline_net(self, name: str, index: int = 0) -> NetDefinition:
        """The net written inside the solver, as entry `index` of the field `name`."""
        nets = getattr(self.message, name)
        lines: list[list[int]] = []
        for keys, line, opens in _outline(self.text):
            if opens and keys == (name,):
                lines.append([])
            elif opens and keys in ((name, "layer"), (name, "layers")):
                lines[-1].append(line)
        return _net_definition(nets[index] if name == "test_net_param" else nets, self.path, lines[index])


def read_net(path: PathLike) -> NetDefinition:
    message, text = _read(path, schema.NetParameter)
    lines = [line for keys, line, opens in _outline(text) if opens and keys in (("layer",), ("layers",))]
    return _net_definition(message, Path(path), lines)


def read_solver(path: PathLike) -> SolverDefinition:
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
    first = next((word for word in _TOKEN.findall(_read_text(path)) if word in net ^ solver), None)
    return _read(path, schema.SolverParameter if first in solver else schema.NetParameter)[0]


def _net_definition(message: Message, path: Path, lines: list[int]) -> NetDefinition:
    with located(str(path)):
        upgraded, origins = upgrade_net(message)
    return NetDefinition(upgraded, path, {i: lines[origin] for i, origin in enumerate(origins) if origin is not None})


def _read_text(path: PathLike) -> str:
    return io.TextIOWrapper(io.BytesIO(read_bytes(path)), "utf-8-sig", errors="replace").read()


def _read(path: PathLike, kind: Any) -> tuple[Message, str]:
    text = _read_text(path)
    if "\0" in text:
        raise FileError(f"{path} is not UTF-8 text, so it cannot be a {_KINDS[kind.__name__]} prototxt")
    try:
        return text_format.Parse(text, kind()), text
    except text_format.ParseError as error:
        line, column = error.GetLine(), error.GetColumn()
        place = f"{path}:{line}:{column}" if line else str(path)
        raise FileError(f"{place}: {_explain(str(error), kind)}") from None
    except RecursionError:
        raise FileError(f"{path}: the braces are nested too deeply") from None


def _explain(complaint: str, kind: Any) -> str:
    """Reword protobuf's complaint, with the nearest valid name where a name is unknown."""
    if unknown := re.search(r'Message type "caffe\.(\w+)" has no field named "(\w+)"', complaint):
        owner, name = unknown.groups()
        known = schema.pool.FindMessageTypeByName(f"caffe.{owner}").fields_by_name
        for other in schema.NetParameter, schema.SolverParameter:
            if owner == kind.__name__ and name in other.DESCRIPTOR.fields_by_name:
                expected, found = _KINDS[owner], _KINDS[other.__name__]
                return f"a {expected} has no field {name!r}; this looks like a {found}, not a {expected}"
        return f"{owner} has no field {name!r}{suggestion(name, known)}"
    if unknown := re.search(r'Enum type "caffe\.([\w.]+)" has no value named (.+)\.$', complaint):
        owner, name = unknown.groups()
        values = schema.pool.FindEnumTypeByName(f"caffe.{owner}").values_by_name
        return f"{name} is not a value of {owner}{suggestion(name, values, listing=True)}"
    return re.sub(r"^\d+:\d+ : ('.*': )?", "", complaint, flags=re.DOTALL).replace('"caffe.', '"')[:300]


def _outline(text: str) -> Iterator[tuple[tuple[str, ...], int, bool]]:
    """(enclosing fields and word, line, whether a block opens) for each word and block in the two outer levels."""
    line, word = 1, ""
    enclosing: list[str] = []
    for match in _TOKEN.finditer(text):
        token = match[0]
        if token == "\n":
            line += 1
        elif token in "{<":
            enclosing.append(word)
            if len(enclosing) <= 2:
                yield tuple(enclosing), line, True
        elif token in "}>":
            word = enclosing.pop()
        elif token[0] not in "#\"'":
            word = token
            if not enclosing:
                yield (word,), line, False
