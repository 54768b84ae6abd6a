"""cuDNN's plans for one pass of one convolution and its epilogue, through NVIDIA's frontend."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from netrun.plan.graph import Shape
from netrun.plan.layout import channels_last, steps
from netrun.plan.precision import BFLOAT16

X, W, Y, ADDEND, BIAS, GATE = 1, 2, 3, 4, 5, 6  # the tensors' ids
FORWARD, INPUT_GRADIENT = Y, X  # a pass is known by the tensor that it computes

# cuDNN has ready kernels for few epilogues. It compiles the others, in about a second each, which a smaller result
# would take too long to repay.
WORTH_COMPILING = 1 << 22  # values


@dataclass(frozen=True)
class Problem:
    """All tensors are channels-last. The number of groups follows from the shapes of x and w."""

    result: int
    x: Shape
    w: Shape
    y: Shape
    pad: Shape
    stride: Shape
    dilation: Shape
    precision: str
    deterministic: bool
    # The epilogue, in the order of cuDNN's ready kernels.
    addend: bool = False
    bias: bool = False
    relu: bool = False
    gate: bool = False
    gap: int = 0  # the channels between the result's pixels, where it is part of a wider image
    inseparable: bool = False  # whether it would be wrong to round the result before its epilogue

    @property
    def bare(self) -> "Problem":
        """The convolution alone."""
        return replace(self, addend=False, bias=False, relu=False, gate=False, gap=0, inseparable=False)

    @property
    def itemsize(self) -> int:
        return 2 if self.precision == BFLOAT16 else 4

    @property
    def shapes(self) -> dict[int, Shape]:
        shapes = {X: self.x, W: self.w, Y: self.y}
        result = shapes[self.result]
        bias = (1, result[1], *[1] * len(self.pad))
        further = [(ADDEND, self.addend, result), (BIAS, self.bias, bias), (GATE, self.gate, result)]
        return shapes | {uid: shape for uid, present, shape in further if present}

    @property
    def size(self) -> int:
        """The values in the result."""
        return math.prod(self.shapes[self.result])

    @property
    def multiplications(self) -> int:
        return math.prod(self.y) * math.prod(self.w[1:])

    @property
    def suits_tensor_cores(self) -> bool:
        """Whether they are allowed, and likely to win. Groups of few channels have special kernels without them."""
        return self.precision != "float32" and (self.w[1] == self.x[1] or self.w[1] >= 8)


@dataclass(frozen=True)
class CudnnPlan:
    problem: Problem
    graph: Any
    index: int

    @property
    def name(self) -> str:
        return self.graph.get_plan_name_at_index(self.index)

    @property
    def workspace(self) -> int:
        return self.graph.get_workspace_size_plan_at_index(self.index)

    def execute(self, addresses: Mapping[int, int], workspace: int, handle: int) -> None:
        self.graph.execute_plan_at_index(addresses, workspace, self.index, handle=handle)


class _Engines(NamedTuple):
    """A class of cuDNN's engines, and how many of its plans are worth a look."""

    tensor_cores: bool  # whether they must use those
    compiled: bool  # at run time
    most: int


def plans(cudnn: Any, problem: Problem, limit: int, **target: Any) -> Iterator[CudnnPlan]:
    """Plans with at most `limit` bytes of workspace, the likeliest to be fast first. Each is built when it is reached.

    `target` is a handle, or a GPU's description.
    """
    tensor_cores, bare = problem.suits_tensor_cores, problem == problem.bare
    ready = [_Engines(tensor_cores, False, 6)] + [_Engines(False, False, 3)] * (tensor_cores and bare)
    if problem.gap:  # a ready kernel would write to its workspace, and then copy
        ready = []
    names: set[str] = set()
    for engines in ready:
        for plan in _built(cudnn, problem, engines, limit, target):
            if plan.name not in names:
                names.add(plan.name)
                yield plan
    if not names and (bare or problem.size >= WORTH_COMPILING):
        yield from _built(cudnn, problem, _Engines(tensor_cores and not bare, True, 1), limit, target)


def _built(
    cudnn: Any, problem: Problem, engines: _Engines, limit: int, target: Mapping[str, Any]
) -> Iterator[CudnnPlan]:
    note, compiled = cudnn.numerical_note, [cudnn.behavior_note.RUNTIME_COMPILATION]
    excluded = [note.DOWN_CONVERT_INPUTS] + [note.TENSOR_CORE] * (problem.precision == "float32")
    try:
        graph = _graph(cudnn, problem, target)
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        graph.deselect_numeric_notes(excluded + [note.NONDETERMINISTIC] * problem.deterministic)
        if engines.tensor_cores:
            graph.select_numeric_notes([note.TENSOR_CORE])
        (graph.select_behavior_notes if engines.compiled else graph.deselect_behavior_notes)(compiled)
        graph.deselect_workspace_greater_than(limit)
        graph.check_support()
    except cudnn.cudnnGraphNotSupportedError:
        return iter(())

    def builds(index: int) -> bool:
        try:
            graph.build_plan_at_index(index)
        except (cudnn.cudnnGraphNotSupportedError, RuntimeError):  # excluded, or failed to finalise
            return False
        return True

    indices = itertools.islice(filter(builds, range(graph.get_execution_plan_count())), engines.most)
    return (CudnnPlan(problem, graph, index) for index in indices)


def _graph(cudnn: Any, p: Problem, target: Mapping[str, Any]) -> Any:
    single = cudnn.data_type.FLOAT
    stored = cudnn.data_type.BFLOAT16 if p.precision == BFLOAT16 else single
    graph = cudnn.pygraph(io_data_type=stored, intermediate_data_type=single, compute_data_type=single, **target)
    shapes = p.shapes

    def strides(uid: int, gap: int = 0) -> list[int]:
        first, channels, *sides = shapes[uid]
        return list(steps((first, channels + gap, *sides), channels_last(shapes[uid])))

    def given(uid: int) -> Any:
        return graph.tensor(dim=list(shapes[uid]), stride=strides(uid), data_type=stored, uid=uid)

    window = {"padding": list(p.pad), "stride": list(p.stride), "dilation": list(p.dilation)}
    if p.result == FORWARD:
        result = graph.conv_fprop(image=given(X), weight=given(W), **window)
    elif p.result == INPUT_GRADIENT:
        result = graph.conv_dgrad(loss=given(Y), filter=given(W), **window)
    else:
        result = graph.conv_wgrad(image=given(X), loss=given(Y), **window)
    result.set_dim(list(shapes[p.result]))
    if p.addend:
        result = graph.add(a=result, b=given(ADDEND))
    if p.bias:
        result = graph.bias(input=result, bias=given(BIAS))
    if p.relu:
        result = graph.relu(input=result)
    if p.gate:
        result = graph.relu_backward(loss=result, input=given(GATE))
    result.set_output(True).set_dim(list(shapes[p.result])).set_stride(strides(p.result, p.gap)).set_uid(p.result)
    result.set_data_type(stored)
    graph.validate()
    graph.build_operation_graph()
    return graph
