"""Chooses the blobs that a segment's whole passes leave out, and gives them their values when Python asks."""

from collections.abc import Collection, Iterable, Mapping

from netrun.net.definition.gradient_flow import Flow
from netrun.net.definition.graph import NetGraph
from netrun.net.runtime.array_kinds import Alias
from netrun.net.runtime.blob import Blob
from netrun.net.runtime.bound_plan import Program
from netrun.net.runtime.hidden.past_weights import PastWeights
from netrun.net.runtime.hidden.replay import PastPass
from netrun.net.runtime.parameters import StoredParameters

COPY_COST = 2**14  # of the call that copies the weights, in values


class HiddenBlobs:
    """Those of a segment's blobs that are not `stored`, and that Python has had no use for.

    They refer to this, so that they can be read after their net is gone. It has twins of them, to avoid a cycle.
    """

    flow: Flow | None

    def __init__(self, parameters: StoredParameters, blobs: Mapping[str, Blob], stored: Collection[str]) -> None:
        self._parameters = parameters
        self.twins = {name: Blob(name, blob.values, blob.gradient) for name, blob in blobs.items() if blob.kept}
        self.names = frozenset(self.twins)
        self._store(self.names.intersection(stored))
        self._asked: dict[str, bool] = {}  # since the last whole pass: whether there was anything to see
        self._has_run = False
        self._weights: tuple[int, PastWeights] | None = None  # with the parameters' generation
        self._last: PastPass | None = None
        self._owed: dict[bool, PastPass] = {}  # by `diff`: the pass whose results the blobs have yet to get
        for name in self.names:
            blobs[name].keeper = self

    def want(self, name: str, surely: bool) -> None:
        """Store this blob in later passes. Unless `surely`, a look at it before the first pass does not count."""
        if name in self.names:
            self._asked[name] = surely or self._has_run or self._asked.get(name, False)

    def reveal(self, name: str, diff: bool) -> None:
        """Bring a blob's values, or its diff, up to date."""
        if (past := self._owed.get(diff)) and name in past.hidden:
            self._replay(past, self.flow if diff else None, diff)

    def take_wishes(self) -> bool:
        """Act on `want`, before a whole pass. Returns whether that leaves fewer blobs to hide."""
        if not self._asked:
            return False
        wanted = [name for name, used in self._asked.items() if used or self.twins[name].values.is_held()]
        self._store(wanted)
        self._asked = {}
        return bool(wanted)

    def of(self, graph: NetGraph) -> frozenset[str]:
        """The blobs to hide in a graph's passes: none, if to remember how each pass began would cost more."""
        saved = sum(graph.versions[name][-1].value.size for name in self.names)
        copied = sum(p.value.size for p in graph.used if p.values.volatile)
        return self.names if saved > copied + COPY_COST * bool(copied) and not graph.states else frozenset()

    def protect_diffs(self) -> None:
        """A forward pass is coming, after which the diffs must still be those of the last backward one."""
        if True in self._owed:
            self._owed[True].detach()

    def before_pass(self, program: Program, backward: bool) -> None:
        """Note a whole forward pass that is about to run, and whether the `backward` one follows at once."""
        self._has_run = True
        if not program.hidden:  # nothing is owed, as the last program has been vacated
            self._weights = None
            return
        if not self._weights or self._weights[0] != self._parameters.generation:
            self._weights = self._parameters.generation, PastWeights(self._parameters, program.graph.used)
        self._weights[1].note()
        self._last = PastPass(program, self._weights[1])
        for diff in (False, True) if backward else (False,):
            for name in () if diff in self._owed else program.hidden:
                (self.twins[name].gradient if diff else self.twins[name].values).release()
            self._owed[diff] = self._last

    def stand_in(self) -> Program:
        """A program that holds all that the last forward pass would have left, had it hidden nothing."""
        assert self._last
        return self._replay(self._last, self.flow, False)

    def vacate(self, remade: Collection[str]) -> None:
        """The memory of the passes so far is to be put to another use. Only the `remade` blobs may lose anything."""
        for diff in True, False:
            if (past := self._owed.get(diff)) and (lost := past.hidden.difference(remade)):
                self.reveal(min(lost), diff)
        self._owed, self._last = {}, None

    def _store(self, names: Iterable[str]) -> None:
        """Stop hiding these, and the blobs whose memory they are."""
        tensors = {self.twins[name].values for name in names}
        for blob in reversed(self.twins.values()):
            if blob.values in tensors and isinstance(blob.values, Alias):
                tensors.add(blob.values.base)
        self.names = frozenset(name for name in self.names if self.twins[name].values not in tensors)

    def _replay(self, past: PastPass, flow: Flow | None, back: bool) -> Program:
        program = past.replay(self._parameters, self.twins, flow, back)
        span = program.graph.span
        hidden = {t for name in past.hidden for t in (self.twins[name].values, self.twins[name].gradient)}
        for diff in (False, True)[: 1 + back]:
            if self._owed.get(diff) is past:
                for tensor, array in (program.backward(span, True) if diff else program.forward(span)).exits:
                    if tensor in hidden:
                        tensor.leave(array)
                del self._owed[diff]
        return program
