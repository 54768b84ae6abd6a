"""cuDNN's plans for one pass of one convolution, through NVIDIA's frontend."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from netrun.plan.graph import Shape
from netrun.plan.layout import channels_last, steps

X, W, Y, BIAS = 1, 2, 3, 4  # the tensors' ids
FORWARD, INPUT_GRADIENT = Y, X  # a pass is known by the tensor that it computes

WORKSPACE_LIMIT = 4 << 30  # bytes


@dataclass(frozen=True)
class Problem:
    """All tensors are dense and channels-last. The number of groups follows from the shapes of x and w."""

    result: int
    x: Shape
    w: Shape
    y: Shape
    pad: Shape
    stride: Shape
    dilation: Shape
    precision: str
    deterministic: bool
    fused: bool = False  # the forward pass then adds a bias and applies a ReLU

    @property
    def itemsize(self) -> int:
        return 2 if self.precision == "bfloat16" else 4

    @property
    def shapes(self) -> dict[int, Shape]:
        bias = {BIAS: (1, self.y[1], *[1] * len(self.pad))} if self.fused else {}
        return {X: self.x, W: self.w, Y: self.y} | bias


@dataclass(frozen=True)
class Plan:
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


def plans(cudnn: Any, problem: Problem, most: int, **target: Any) -> list[Plan]:
    """The first plans that build, best first by cuDNN's heuristics. `target` is a handle, or a GPU's description."""
    try:
        graph = _graph(cudnn, problem, target)
    except cudnn.cudnnGraphNotSupportedError:
        return []

    def built() -> Iterator[Plan]:
        for index in range(graph.get_execution_plan_count()):
            try:
                graph.build_plan_at_index(index)
            except (cudnn.cudnnGraphNotSupportedError, RuntimeError):  # excluded, or failed to finalise
                continue
            yield Plan(problem, graph, index)

    return list(itertools.islice(built(), most))


def _graph(cudnn: Any, p: Problem, target: Mapping[str, Any]) -> Any:
    single = cudnn.data_type.FLOAT
    stored = cudnn.data_type.BFLOAT16 if p.precision == "bfloat16" else single
    graph = cudnn.pygraph(io_data_type=stored, intermediate_data_type=single, compute_data_type=single, **target)
    shapes = p.shapes

    def strides(uid: int) -> list[int]:
        return list(steps(shapes[uid], channels_last(shapes[uid])))

    def given(uid: int) -> Any:
        return graph.tensor(dim=list(shapes[uid]), stride=strides(uid), data_type=stored, uid=uid)

    window = {"padding": list(p.pad), "stride": list(p.stride), "dilation": list(p.dilation)}
    if p.result == FORWARD:
        result = graph.conv_fprop(image=given(X), weight=given(W), **window)
    elif p.result == INPUT_GRADIENT:
        result = graph.conv_dgrad(loss=given(Y), filter=given(W), **window)
    else:
        result = graph.conv_wgrad(image=given(X), loss=given(Y), **window)
    if p.fused:
        result = graph.relu(input=graph.bias(input=result, bias=given(BIAS)))
    result.set_output(True).set_dim(list(shapes[p.result])).set_stride(strides(p.result)).set_uid(p.result)
    result.set_data_type(stored)
    graph.validate()
    graph.build_operation_graph()
    graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])

    note = cudnn.numerical_note
    excluded = [note.DOWN_CONVERT_INPUTS] + [note.TENSOR_CORE] * (p.precision == "float32")
    graph.deselect_numeric_notes(excluded + [note.NONDETERMINISTIC] * p.deterministic)
    graph.deselect_workspace_greater_than(WORKSPACE_LIMIT)
    graph.check_support()
    return graph
