"""Writes nets as Python expressions.

    net = NetSpec()
    net.data = layers.Input(shape={"dim": [1, 3, 8, 8]})
    net.pool = layers.Pooling(net.data, kernel_size=2, pool=params.Pooling.MAX)
    print(net.to_proto())
"""  # fmt: skip

import itertools
from collections import Counter, OrderedDict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from netrun.errors import DefinitionError, also, located, require, suggestion
from netrun.formats import schema
from netrun.formats.schema import Message
from netrun.pycaffe.exports import on_request
from netrun.pycaffe.fields import assign_proto as assign_proto
from netrun.pycaffe.fields import layer_message
from netrun.pycaffe.fields import param_name_dict as param_name_dict
from netrun.pycaffe.proto import caffe_pb2


@dataclass(eq=False)
class Top:
    """Top number `n` of the layer `fn`."""

    fn: "Function"
    n: int

    def to_proto(self) -> Message:
        return to_proto(self)

    def _to_proto(self, layers: "Written", names: "dict[Part, str]", autonames: dict[str, int]) -> None:
        self.fn._to_proto(layers, names, autonames)


class Function:
    """A layer. Besides its fields, `params` may give `ntop`, the number of tops, and `in_place`."""

    def __init__(self, type_name: str, inputs: Sequence[Top], params: Mapping[str, Any]) -> None:
        for slot, bottom in enumerate(inputs):
            if not isinstance(bottom, Top):
                with also(TypeError):  # pycaffe's tests match these words
                    raise DefinitionError(f"{type_name} input {slot} is not a Top (type is {type(bottom)})")
        self.type_name, self.inputs, self.params = type_name, inputs, dict(params)
        self.ntop, self.in_place = self.params.pop("ntop", 1), self.params.pop("in_place", False)
        has_tops = not self.in_place or self.ntop <= len(inputs) or "top" in params
        require(has_tops, f"an in-place {type_name} layer needs a bottom for each top")
        self.tops = tuple(Top(self, slot) for slot in range(self.ntop))

    def __repr__(self) -> str:
        return f"<{self.type_name} layer>"

    def _to_proto(self, layers: "Written", names: "dict[Part, str]", autonames: dict[str, int]) -> None:
        """Add this layer, and all that it needs, to `layers`. Scripts with a `to_proto` of their own call this."""
        _add_layers([self], layers, names, autonames)


Part = Top | Function  # a layer with no tops stands for itself
Written = dict[Function, Message]
_param_names = param_name_dict()  # scripts import this from pycaffe


class NetSpec:
    """A net being written. Assigning a top to an attribute or item names it and, if it is a first top, its layer."""

    tops: dict[str, Part]

    def __init__(self) -> None:
        vars(self)["tops"] = OrderedDict()

    def __setitem__(self, name: str, top: Part) -> None:
        self.tops[name] = top

    __setattr__ = __setitem__

    def __getitem__(self, name: str) -> Any:
        tops = vars(self).get("tops", {})  # an object that is being copied has none yet
        if name not in tops:
            latest = itertools.islice(reversed(tops), 50)  # scripts ask hasattr at every layer of a deep net
            with also(KeyError), also(AttributeError):
                raise DefinitionError(f"the NetSpec has no top {name!r}{suggestion(str(name), latest)}")
        return tops[name]

    def __delitem__(self, name: str) -> None:
        del self.tops[name]

    def __getattr__(self, name: str) -> Any:
        """A top or, unless one has its name, a method that SSD's fork adds."""
        added = {"keys": lambda: list(self.tops), "vals": lambda: list(self.tops.values()), "update": self._update}
        return added[name] if name in added and name not in self.tops else self[name]

    def _update(self, name: str, params: Mapping[str, Any]) -> None:
        """Change settings of the layer that makes a top."""
        part = self[name]
        (part.fn if isinstance(part, Top) else part).params.update(params)

    def to_proto(self) -> Message:
        """The NetParameter of the named tops and all that they need."""
        with also(AttributeError):
            for name, top in self.tops.items():
                require(isinstance(top, Part), f"{name!r} must name one top, or a layer without any, not {top!r}")
        return _write(self.tops.values(), {top: name for name, top in self.tops.items()})


def to_proto(*tops: Part) -> Message:
    """The NetParameter of all that these tops need. Names are made from the types: ReLU1, ReLU2..."""
    with also(AttributeError):
        for top in tops:
            require(isinstance(top, Part), f"to_proto takes tops, not {top!r}")
    return _write(tops, {})


def _write(wanted: Iterable[Part], names: dict[Part, str]) -> Message:
    written = Written()
    _add_layers(wanted, written, names, Counter())
    return schema.NetParameter(layer=written.values())


def _add_layers(wanted: Iterable[Part], written: Written, names: dict[Part, str], counts: dict[str, int]) -> None:
    def name_of(part: Part, kind: str) -> str:
        while part not in names:
            counts[kind] = counts.get(kind, 0) + 1
            if (name := f"{kind}{counts[kind]}") not in given:
                names[part] = name
        return names[part]

    given = set(names.values())
    for fn in in_order(wanted, written):
        bottoms = [written[top.fn].top[top.n] for top in fn.inputs]
        tops = bottoms if fn.in_place else [name_of(top, fn.type_name) for top in fn.tops]
        name = name_of(fn if fn in names or not fn.tops else fn.tops[0], fn.type_name)
        with located(f"layer {name!r}"):
            written[fn] = layer_message(fn.type_name, fn.params, name=name, bottom=bottoms, top=tops)


def in_order(wanted: Iterable[Part], had: Container[Function] = ()) -> Iterator[Function]:
    """Each layer needed and not yet `had`, once, after those that it reads. A net may be too deep for recursion."""
    done: set[Function] = set()
    pending = [part.fn if isinstance(part, Top) else part for part in wanted][::-1]
    while pending:
        if waiting := [top.fn for top in reversed(pending[-1].inputs) if top.fn not in done and top.fn not in had]:
            pending += waiting
        elif (fn := pending.pop()) not in done and fn not in had:
            done.add(fn)
            yield fn


class Layers:
    """`layers.Type(*bottoms, **fields)` gives a new layer's top, a tuple of several, or the layer if it has none."""

    def __getattr__(self, kind: str) -> Callable[..., Any]:
        if kind.startswith("_"):
            raise AttributeError(kind)

        def make(*bottoms: Top, **fields: Any) -> Any:
            fn = Function(kind, bottoms, fields)
            return fn.tops[0] if len(fn.tops) == 1 else fn.tops or fn

        return make


class Parameters:
    """`params.Pooling` is the class PoolingParameter, which holds constants such as MAX."""

    def __getattr__(self, kind: str) -> Any:
        return getattr(caffe_pb2, f"{kind}Parameter")


layers, params = Layers(), Parameters()


__getattr__ = on_request(__name__, "protobuf six")
