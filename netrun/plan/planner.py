"""Runs the passes: from what the layers emitted to what a backend binds."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from netrun.plan import epilogues, fusion, memory, neighbours, precision, repeats, sharing
from netrun.plan.compounds import expanded
from netrun.plan.constants import Constants
from netrun.plan.gradients import BackwardPass
from netrun.plan.graph import Node, Order, Value, read_by, written_by
from netrun.plan.layout import Demands, Layout, Storage, plain
from netrun.plan.symbolic import room


class BackendRules(Demands, sharing.Sharer, Protocol):
    """What planning needs to know of a backend."""

    shares_launches: bool  # whether it runs neighbouring nodes as one, as plan/neighbours.py expects
    most_centred: int  # bytes; see plan/memory.py

    def absorbs(self, node: Node) -> bool:
        """Whether the node's own call can run all of its epilogue."""

    def rewritten(self, forward: Sequence[Node], pinned: Collection[Value], cuts: Collection[int]) -> Sequence[Node]:
        """The pass with the backend's own merges. They come before differentiation, so the gradients are merged too."""

    def packed(self, node: Node) -> Sequence[Node]:
        """Nodes that do the same, and faster if those that only rearrange the weights need not be repeated."""

    def size_of(self, value: Value, stored: str | None) -> int:
        """In bytes."""


@dataclass
class Request:
    """A forward pass, and what its user wants of it."""

    nodes: list[Node]
    external: dict[Value, Order]  # stored outside the plan: parameters, their gradients and the loss
    visible: list[Value]  # readable after a pass
    fixed: list[Value] = field(default_factory=list)  # the parameters that seldom change between passes
    # For the backward pass; see BackwardPass.
    seeds: dict[Value, Value] = field(default_factory=dict)
    weights: dict[Value, float] = field(default_factory=dict)
    wanted: set[Value] = field(default_factory=set)
    parameters: dict[Value, Value] = field(default_factory=dict)
    visible_gradients: list[list[Value]] = field(default_factory=list)  # of the first in each list that has one
    repeatable: bool = True  # whether backward may run again without another forward
    cuts: frozenset[int] = frozenset()  # the layers that a pass may start at, or stop before


@dataclass(frozen=True)
class Plan:
    forward: list[Node]
    backward: list[Node]
    gradients: Mapping[Value, Value]
    storage: Mapping[Value, Storage]
    offsets: Mapping[Value, int]
    lasting: frozenset[Value]  # values whose space is never reused
    size: int
    seeds: Mapping[Value, Value]
    viewed: frozenset[Value]  # values that are read under other names
    cuts: frozenset[int]
    preparation: list[Node]  # to be run again only when a fixed parameter has changed
    prepared: list[Value]  # its results that the passes read; they are stored outside the plan
    parts: Mapping[Value, sharing.Part]
    conversions: list[Node]  # the copies of parameters that the forward pass starts with


def make_plan(request: Request, target: BackendRules) -> Plan:
    cuts, seeded = request.cuts, [*request.seeds, *request.weights]
    # A blob's diff is the gradient of its first value, so in-place layers must not be merged with that one's producer.
    pinned = {*request.visible, *seeded, *(values[0] for values in request.visible_gradients if values)}
    forward = fusion.fuse(expanded(request.nodes), fusion.scale_after_norm, pinned, cuts)
    if seeded:
        forward = forward if cuts else fusion.pool_before_relu(forward, pinned)
        forward = [*target.rewritten(forward, pinned, cuts)]
    derived = BackwardPass(
        forward, request.seeds, request.weights, request.wanted, request.parameters, separate=bool(cuts)
    )
    gradients = derived.gradients
    choices = (*request.visible_gradients, *([parameter] for parameter in request.parameters))
    results = [
        found[0] for values in choices if (found := [gradients[value] for value in values if value in gradients])
    ]
    backward = repeats.merge_products(fusion.prune(derived.nodes, results))
    # Between the passes Python may write to a blob, which must then change no other value.
    separate = {*request.visible, *results} if backward else set()
    backward = backward if cuts else sharing.gate_wholes(forward, backward, target, separate)

    rule = epilogues.rule(target.absorbs, {*request.parameters.values()})
    pinned = {*request.visible, *read_by(backward)}
    constants = Constants(
        {value: request.external[value] for value in request.fixed}, {*request.visible}, target.absorbs
    )
    forward = fusion.prune(forward, pinned)
    if request.fixed:
        forward = constants.pack(constants.fold(forward, pinned, cuts), target.packed)
    forward = fusion.fuse(forward, rule, pinned, cuts)
    backward = fusion.fuse(backward, rule, set(results), cuts)
    forward, backward = (repeats.pack_once(nodes, target.packed) for nodes in (forward, backward))

    layout = Layout(target, request.external | constants.orders)
    constants.nodes = layout.arrange(constants.nodes, cuts)
    forward, backward = constants.hoist(layout.arrange(forward, cuts)), layout.arrange(backward, cuts)
    prepared = [*written_by(constants.nodes) & read_by(forward + backward)] if constants.nodes else []
    external = {*request.external, *prepared}

    # A pass that starts at a cut may be given one side of a copy and not the other, so there the copies stay.
    views = {} if cuts else sharing.views(forward + backward, layout.storage, external)
    forward, backward = (
        [node for node in nodes if not node.outputs or node.output not in views] for nodes in (forward, backward)
    )
    conversions = []
    if target.shares_launches and not cuts:
        conversions = neighbours.conversions(forward, request.external)
        forward = [*dict.fromkeys([*conversions, *forward])]
        backward = neighbours.sums_after_producers(backward)
        backward = neighbours.gradient_copies_together(backward, {*request.parameters.values()})
    nodes = forward + backward
    parts = {} if cuts else sharing.parts(nodes, layout.storage, target, separate | external, views)
    made = written_by(nodes)
    given = [value for node in nodes for value in node.reads() if views.get(value, value) not in made]
    lasting = [*given, *request.visible, *results, *request.seeds.values()]
    if cuts:
        lasting += (value for node in nodes for value in node.writes())
    elif request.repeatable:
        saved = written_by(forward)
        lasting += (value for node in backward for value in node.reads() if views.get(value, value) in saved)
    storage = {value: Storage(plain(value.shape)) for value in (*lasting, *views.values())} | layout.storage
    within = views | {value: views.get(part.whole, part.whole) for value, part in parts.items()}
    if not (backward or cuts):
        short = precision.short_values(nodes, target, within, {*lasting, *external})
        storage |= {value: storage[value]._replace(dtype=precision.BFLOAT16) for value in short}
    offsets, size = memory.place(
        nodes, lasting, external, within, lambda v: room(target.size_of(v, storage[v].dtype)), target.most_centred
    )
    return Plan(
        forward,
        backward,
        gradients,
        storage,
        offsets,
        frozenset(lasting),
        size,
        request.seeds,
        frozenset(views.values()),
        cuts,
        constants.nodes,
        prepared,
        parts,
        conversions,
    )
