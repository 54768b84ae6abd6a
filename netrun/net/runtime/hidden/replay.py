"""Runs a past pass again with every blob stored, in memory of its own and without its side effects."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from netrun.net.definition.gradient_flow import Flow
from netrun.net.runtime.blob import Blob
from netrun.net.runtime.bound_plan import Program
from netrun.net.runtime.hidden.past_weights import PastWeights
from netrun.net.runtime.packed_weights import Prepared
from netrun.net.runtime.parameters import StoredParameters
from netrun.net.runtime.plan_request import plan_request
from netrun.plan.graph import Value
from netrun.plan.planner import make_plan


class Givens(NamedTuple):
    """All that a pass's results depend on. Random draws come from values that layers feed."""

    values: Mapping[Value, NDArray[Any]]  # the inputs, what was fed, and the weights
    seeds: Mapping[Value, NDArray[Any]]  # the gradients from outside, by the value that each belongs to


class PastPass:
    """A whole pass that did not store the `hidden` blobs. It depends on the net's memory until it is detached."""

    def __init__(self, program: Program, weights: PastWeights) -> None:
        self.hidden, self._program, self._weights = program.hidden, program, weights
        self._copies: Givens | None = None

    def detach(self) -> None:
        """Copy what it started from, so that other passes may follow."""
        self._copies = self._copies or Givens(*({v: np.array(x) for v, x in each.items()} for each in self._givens()))

    def replay(self, parameters: StoredParameters, blobs: Mapping[str, Blob], flow: Flow | None, back: bool) -> Program:
        """A program that has run it forward and, if asked, `back`. Given a flow, it holds what going back reads."""
        backend, graph, givens = parameters.backend, self._program.graph, self._givens()
        request = plan_request(graph, blobs, frozenset(), flow, repeatable=not back)
        request.fixed = []  # packed weights follow the present ones
        if back:  # the parameters' diffs stay as they are
            request.wanted, request.parameters = {*request.wanted, *request.parameters}, {}
        plan = replace(make_plan(request, backend), conversions=[])  # a solver's converted weights do too
        program = Program(graph, parameters, plan, Prepared(parameters), {}, backend.allocate(plan.size), blobs)
        program.arrays[parameters.loss] = parameters.new_array(parameters.loss, ())
        program.load_constants()
        for value, values in givens.values.items():
            if values is not program.arrays[value]:
                if value in request.external:
                    program.arrays[value] = parameters.new_array(value, request.external[value])
                backend.write(program.arrays[value], values)
        program.forward(graph.span).call()
        if back:
            for value, values in givens.seeds.items():
                backend.write(program.arrays[plan.seeds[value]], values)
            program.backward(graph.span, accumulate=True).call()
        return program

    def _givens(self) -> Givens:
        if self._copies:
            return self._copies
        read, arrays, graph = self._program.backend.read, self._program.arrays, self._program.graph
        taken = [value for _, value in graph.inputs.values()] + [v for fed in graph.feeds.values() for v in fed]
        values = {value: read(arrays[value]) for value in taken} | self._weights.read()
        return Givens(values, {value: read(arrays[seed]) for value, seed in self._program.plan.seeds.items()})
