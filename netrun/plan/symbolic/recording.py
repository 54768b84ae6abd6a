"""Writes down, as straight-line Python, what some code computes from its arguments.

The code is given symbols, each with an example's value. Arithmetic on one adds a line. A comparison is answered from
the example, and adds a guard: the written function returns None for arguments that would take the other branch.
Whatever needs the number itself, such as `range` or NumPy, adds the guard that it is the example's. So code need know
nothing of this to be recorded rightly, provided that it has no side effects and leaves no symbol in a closure.
"""

import dataclasses
import functools
import math
import operator
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from netrun.plan.graph import Value

_NAME = re.compile(r"(?<![\w.])[vc]\d+")


class Operand(NamedTuple):
    """An operand in the written code, and its value in the example."""

    source: str
    value: Any

    @property
    def varies(self) -> bool:
        return self.source[0] == "v"


class Recording:
    """The lines so far. Variables are named v0, v1..., and the objects that they refer to c0, c1..."""

    def __init__(self, parts: dict[Hashable, Callable[..., Any]]) -> None:
        self.is_open, self.parts = True, parts  # by pattern: the calls that it shares with other recordings
        self.parameters: list[Symbol] = []
        self._lines: dict[str, str] = {}  # each expression, by its variable
        self._guards: dict[str, None] = {}  # in order
        self._constants: dict[str, Any] = {}
        self._computed: dict[str, Any] = {}  # by expression
        self._terms: dict[int, tuple[object, Operand]] = {}  # by the id of the object, which is kept alive

    def parameter(self, value: Any) -> Any:
        """What stands for a new argument."""
        self.parameters.append(Symbol(self, term := self._assign("None", value)))
        return self._stand_in(term)

    def close(self) -> None:
        """Let go of everything. Any symbol that is left then acts as its value in the example."""
        vars(self).clear()
        self.is_open = False

    def compute(self, form: str, function: Callable[..., Any], *operands: Any) -> Any:
        """What stands for the function's result. `form` is its syntax, with {} for each operand."""
        sources, values = zip(*map(self.term, operands), strict=True)
        if (source := form.format(*sources)) not in self._computed:
            self._computed[source] = self._stand_in(self._assign(source, function(*values)))
        return self._computed[source]

    def call(self, function: Any, *arguments: Any) -> Any:
        """What stands for the result of a call, which the written code makes anew."""
        result = self._stand_in(self._called(*map(self.term, (function, *arguments))))
        if isinstance(result, Symbol):
            self.decide("{} is None", lambda value: value is None, result)
        return result

    def decide(self, form: str, function: Callable[..., Any], *operands: Any) -> bool:
        """Like `compute`, for a condition. It adds the guard that the answer is the example's."""
        sources, values = zip(*map(self.term, operands), strict=True)
        answer = bool(function(*values))
        self._guards[f"if {'not ' * answer}({form.format(*sources)}): return None"] = None
        return answer

    def term(self, x: Any) -> Operand:
        """The operand for any object. A container that holds symbols is built anew by the written code."""
        if isinstance(x, Symbol):
            return x._term if x._recording is self else self.term(x._term.value)
        if x is None or type(x) in (int, bool):
            return Operand(f"({x})", x)
        if id(x) in self._terms:
            return self._terms[id(x)][1]
        if type(x) is tuple:
            parts = list(map(self.term, x))
            varies, source = any(part.varies for part in parts), "".join(f"{part.source}," for part in parts)
            term = self._assign(f"({source})", tuple(part.value for part in parts)) if varies else self._constant(x)
        else:
            parts = list(map(self.term, _constructor(x)))
            term = self._called(*parts) if any(part.varies for part in parts) else self._constant(x)
        if not isinstance(x, list | set | dict):  # which may change
            self._terms[id(x)] = x, term
        return term

    def function(self, given: Sequence["Symbol"], result: Operand, guarded: bool) -> Callable[..., Any]:
        """The function that computes the result from what is `given`. It has only the lines that it needs."""
        parameters, guards = [symbol._term.source for symbol in given], self._guards if guarded else {}
        body, scope, known = list[str](), dict[str, Any](), set(parameters)
        for statement in *guards, f"return {result.source}":
            needed, waiting = list[str](), _NAME.findall(statement)
            while waiting:
                if (name := waiting.pop()) in self._constants:
                    scope[name] = self._constants[name]
                elif name not in known:
                    known.add(name)
                    needed.append(name)
                    waiting += _NAME.findall(self._lines[name])
            body += *(f"{name} = {self._lines[name]}" for name in sorted(needed, key=_number)), statement
        text = "\n ".join([f"def recorded({', '.join(parameters)}):", *body])
        compiled = functools.cache(functools.partial(_compiled, text, scope))
        return compiled() if guarded else lambda *values: compiled()(*values)  # most are never called

    def _assign(self, source: str, value: Any) -> Operand:
        self._lines[name := f"v{len(self._lines)}"] = source
        return Operand(name, value)

    def _constant(self, x: Any) -> Operand:
        if isinstance(x, np.ndarray) and x.dtype == object:
            raise TypeError("NumPy has put symbols into an array")
        self._constants[name := f"c{id(x)}"] = x
        return Operand(name, x)

    def _called(self, function: Operand, *arguments: Operand) -> Operand:
        source = f"{function.source}({', '.join(each.source for each in arguments)})"
        return self._assign(source, function.value(*(each.value for each in arguments)))

    def _stand_in(self, term: Operand) -> Any:
        """A symbol, or a tuple of them. `is` cannot be recorded, so None and truth values stand for themselves."""
        symbol = Symbol(self, term)
        if term.value is None or isinstance(term.value, bool):
            self.decide("{} is {}", operator.is_, symbol, term.value)
            return term.value
        return tuple(symbol) if type(term.value) is tuple else symbol


def _number(variable: str) -> int:
    return int(variable[1:])


def _compiled(text: str, scope: dict[str, Any]) -> Callable[..., Any]:
    exec(text, scope)
    function: Callable[..., Any] = scope.pop("recorded")
    return function


def pattern(x: Any, symbols: dict[str, "Symbol"], numbers: dict[int | str, int]) -> Any:
    """A key that is equal for two objects that differ only in their symbols, which it collects in `symbols`.

    `numbers` starts empty too. It numbers the symbols and the values, so that the key tells where one is repeated.
    """
    if isinstance(x, Symbol):
        symbols[x._term.source] = x
        return numbers.setdefault(x._term.source, len(numbers))
    if type(x) is tuple:
        return tuple(pattern(part, symbols, numbers) for part in x)
    if parts := _constructor(x):
        return pattern(parts, symbols, numbers), isinstance(x, Value) and numbers.setdefault(id(x), len(numbers))
    return type(x), x if isinstance(x, Hashable) else id(x)


def _constructor(x: Any) -> tuple[Any, ...]:
    """A function and the arguments for which it returns a container like x; nothing, if x is no container."""
    if isinstance(x, tuple):
        return tuple.__new__, type(x), tuple(x)
    if isinstance(x, list | set | frozenset):
        return type(x), tuple(x)
    if isinstance(x, dict):
        return dict, tuple(x.items())
    if isinstance(x, slice):
        return slice, x.start, x.stop, x.step
    if dataclasses.is_dataclass(x) and not isinstance(x, type):
        return type(x), *(getattr(x, field.name) for field in dataclasses.fields(x))
    return ()


def _operator(form: str, function: Callable[..., Any], swapped: bool = False, decides: bool = False) -> Any:
    def method(self: "Symbol", *others: Any) -> Any:
        operands, recording = (*others, self) if swapped else (self, *others), self._recording
        if not recording.is_open:  # a cache has kept it
            return function(*(self._term.value if x is self else x for x in operands))
        return (recording.decide if decides else recording.compute)(form, function, *operands)

    return method


def _binary(sign: str, function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return _operator(f"{{}} {sign} {{}}", function), _operator(f"{{}} {sign} {{}}", function, swapped=True)


def _fixing(convert: Callable[[Any], Any]) -> Any:
    def method(self: "Symbol") -> Any:
        _ = self == self._term.value
        return convert(self._term.value)

    return method


class Symbol:
    """Stands for a number or another object. It is no int, so that nothing can use its value unnoticed."""

    __slots__ = "_recording", "_term"
    __array_ufunc__ = None

    def __init__(self, recording: Recording, term: Operand) -> None:
        self._recording, self._term = recording, term

    __add__, __radd__ = _binary("+", operator.add)
    __sub__, __rsub__ = _binary("-", operator.sub)
    __mul__, __rmul__ = _binary("*", operator.mul)
    __truediv__, __rtruediv__ = _binary("/", operator.truediv)
    __floordiv__, __rfloordiv__ = _binary("//", operator.floordiv)
    __mod__, __rmod__ = _binary("%", operator.mod)
    __pow__, __rpow__ = _binary("**", operator.pow)
    __and__, __rand__ = _binary("&", operator.and_)
    __or__, __ror__ = _binary("|", operator.or_)
    __neg__, __abs__ = _operator("-{}", operator.neg), _operator("abs({})", abs)
    __ceil__, __floor__ = _operator("{}.__ceil__()", math.ceil), _operator("{}.__floor__()", math.floor)
    __getitem__ = _operator("{}[{}]", operator.getitem)

    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = (
        _operator(f"{{}} {sign} {{}}", getattr(operator, name), decides=True)
        for sign, name in (("==", "eq"), ("!=", "ne"), ("<", "lt"), ("<=", "le"), (">", "gt"), (">=", "ge"))
    )
    __bool__ = _operator("{}", bool, decides=True)
    __index__, __int__, __float__ = map(_fixing, (operator.index, int, float))

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __len__(self) -> int:
        return operator.index(_operator("len({})", len)(self))

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getattr__(self, name: str) -> Any:
        return _operator(f"{{}}.{name}", operator.attrgetter(name))(self)

    def __call__(self, *arguments: Any) -> Any:
        assert self._recording.is_open, "a closure has kept a symbol"
        return self._recording.call(self, *arguments)

    def __hash__(self) -> int:
        """A key that is found is compared, which adds a guard. One that is not found is taken never to be."""
        return hash(self._term.value)

    def __format__(self, specification: str) -> str:
        """Text is taken to be for a message, and adds no guard."""
        return format(self._term.value, specification)

    def __repr__(self) -> str:
        return repr(self._term.value)

    def __deepcopy__(self, memo: object) -> "Symbol":
        return self
