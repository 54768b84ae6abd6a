"""A copy of a net's weights in bfloat16, which the solver's update writes too, so that passes need not convert them."""

from netrun.net.runtime.parameters import StoredParameters
from netrun.plan import ops
from netrun.plan.graph import Array, Node, Value
from netrun.plan.layout import same_storage
from netrun.plan.planner import Plan


class ShortWeights:
    """The weights in a narrower type. It is laid out as the parameters' own buffer is. `array` is all of it."""

    def __init__(self, parameters: StoredParameters, dtype: str) -> None:
        self._parameters, self._dtype, backend = parameters, dtype, parameters.backend
        full = Value((parameters.size // backend.real.itemsize,))
        short = full.like()
        self._memory = backend.allocate(backend.size_of(short, dtype))
        self.array = backend.view(self._memory, 0, short, (0,), dtype)
        arrays = {full: backend.view(parameters.value_memory, 0, full, (0,)), short: self.array}
        self._convert = backend.bind([Node(ops.Reorder((0,), (0,)), (full,), (short,))], arrays)
        self._seen: list[int] = []

    def replacing(self, plan: Plan) -> dict[Node, Array]:
        """The plan's conversions that this makes needless, each with the array to use for its output."""
        parameters, backend = self._parameters, self._parameters.backend
        own, found = {p.value: p for p in parameters.owned if p not in parameters.borrowed}, {}
        for node in plan.conversions:
            parameter, storage = own.get(node.inputs[0]), plan.storage[node.output]
            fits = parameter and same_storage(node.output.shape, storage.order, parameter.order)
            if parameter and fits and storage.dtype == self._dtype and node.output not in plan.viewed:
                offset = parameter.offset // backend.real.itemsize * self.array.itemsize
                found[node] = backend.view(self._memory, offset, node.output, *storage)
        return found

    def refresh(self) -> None:
        """Convert the weights again if anything but the update has written to them."""
        writes = [self._parameters.generation, *(parameter.values.writes for parameter in self._parameters.owned)]
        if writes != self._seen:
            self._convert()
            self._seen = writes
