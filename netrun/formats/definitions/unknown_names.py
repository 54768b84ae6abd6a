"""Finds every name in a prototxt that netrun does not know, and words one error about them all."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from netrun.errors import suggestion
from netrun.formats.definitions.fork_names import FORK_OF
from netrun.formats.definitions.tokens import tokens
from netrun.formats.files import PathLike

MOST_NAMES, MOST_LINES = 40, 4  # that an error spells out

LAYER_TYPES: dict[str, Any] = {}  # each class in layer_types/ enters itself


class Unknown(NamedTuple):
    """A field of a message, a value of an enum or, without an owner, a layer type."""

    owner: Any  # a descriptor
    name: str

    @property
    def fork(self) -> str | None:
        return FORK_OF.get(f"{self.owner.name}.{self.name}" if self.owner else self.name)

    def __str__(self) -> str:
        return self.describe(alone=True)

    def describe(self, alone: bool = False) -> str:
        name, origin = self.name[:100], self.fork and f", which is from the fork {self.fork}"
        if self.owner is None:
            return f"unknown layer type {name!r}{origin or suggestion(name, LAYER_TYPES, listing=alone)}"
        if hasattr(self.owner, "values_by_name"):
            hint = origin or suggestion(name, self.owner.values_by_name, listing=True)
            return f"{name} is not a value of {self.owner.full_name.removeprefix('caffe.')}{hint}"
        return f"{self.owner.name} has no field {name!r}{origin or suggestion(name, self.owner.fields_by_name)}"


def find_unknown(text: str, root: Any) -> Iterator[tuple[Unknown, int]]:
    """Yields the unknown names in the text of a `root` message, with their lines, but none inside an unknown field."""
    enclosing: list[Any] = []  # the fields whose blocks are open; None for an unknown one
    field = None
    for (token, line), (following, _) in itertools.pairwise(itertools.chain(tokens(text), [("", 0)])):
        owner = enclosing[-1] and enclosing[-1].message_type if enclosing else root
        if token in "{<":
            enclosing.append(field)
        elif token in "}>":
            field = enclosing.pop() if enclosing else None
        elif owner is None:
            field = None
        elif following in (":", "{", "<") and token.isidentifier():
            if not (field := owner.fields_by_name.get(token)):
                yield Unknown(owner, token), line
        elif field and field.enum_type and token.isidentifier() and token not in field.enum_type.values_by_name:
            yield Unknown(field.enum_type, token), line
        elif field and field.full_name == "caffe.LayerParameter.type" and token[0] in "\"'":
            kind = token[1:-1]
            if kind not in LAYER_TYPES and (LAYER_TYPES or kind in FORK_OF):
                yield Unknown(None, kind), line


def report(path: PathLike, found: Iterable[tuple[Unknown, int]]) -> str:
    """Returns a message about the names, which is empty if there are none. After too many names it stops looking."""
    lines: dict[Unknown, list[int]] = defaultdict(list)
    for unknown, line in found:
        lines[unknown].append(line)
        if len(lines) > MOST_NAMES:
            break
    if sum(map(len, lines.values())) == 1:
        [(unknown, [line])] = lines.items()
        return f"{path}:{line}: {unknown}"
    entries = [f"  {_listed(sorted(set(at)))}: {unknown.describe()}" for unknown, at in lines.items()]
    entries[MOST_NAMES:] = ["  and more"] * (len(entries) > MOST_NAMES)
    return "\n".join([f"{path}: netrun does not know these names:", *entries]) if lines else ""


def _listed(lines: list[int]) -> str:
    more = f" and {len(lines) - MOST_LINES:,} more" * (len(lines) > MOST_LINES)
    return f"line{'s' * (len(lines) > 1)} {', '.join(map(str, lines[:MOST_LINES]))}{more}"
