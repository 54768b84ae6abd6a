"""A simulation of many cores: every task is timed here, alone, and the step is then replayed on that many threads."""

import heapq
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from benchmark.jobs import Job, Rows, prototxt_of

from netrun.backends.cpu import CpuBackend
from netrun.backends.cpu.binding import Binder
from netrun.backends.cpu.jit.compiler import Kernel, pack
from netrun.backends.cpu.thread_pool import Launch, address
from netrun.formats import schema
from netrun.formats.definitions.prototxt import read_net
from netrun.net import Net
from netrun.net.definition.deploy import deploy_net
from netrun.plan.graph import Node
from netrun.workflows.timing import describe

NETS = "resnet50", "googlenet"
CASES = (True, 32, 32), (False, 1, 8)  # whether it trains, the batch and the threads
BARRIER_US = 0.5  # for each doubling of the threads
TASK_US = 0.05  # for taking one
GB_PER_THREAD = 10  # the memory's bandwidth each second; every byte of a node's arrays counts, even if it is cached
ROUNDS = 3
WORKING_FLOATS = 1 << 27  # only the pages that are used take memory


class Replayed(NamedTuple):
    node: Node
    alone: float  # seconds on one thread
    seconds: float
    uncapped: float  # with no limit on the memory's bandwidth
    barriers: int
    scratch: int  # bytes for all threads


def run(nets: Sequence[str], job: Job) -> Rows:
    rows = [["Net", "Work", "Batch", "Threads", "One thread, ms", "Simulated, ms", "Efficiency"]]
    rows[0] += "Without the cap", "Barriers", "Scratch, MB", "Loses most"
    for net in nets or NETS:
        for training, batch, threads in CASES:
            nodes = replay(net, training, batch, threads)
            alone, seconds = sum(each.alone for each in nodes), sum(each.seconds for each in nodes)
            worst = max(nodes, key=lambda each: each.seconds - each.alone / threads)
            rows.append([net, "Training" if training else "Inference", str(batch), str(threads)])
            rows[-1] += f"{1000 * alone:.4g}", f"{1000 * seconds:.4g}", f"{alone / threads / seconds:.0%}"
            rows[-1].append(f"{alone / threads / sum(each.uncapped for each in nodes):.0%}")
            rows[-1] += str(sum(each.barriers for each in nodes)), f"{max(each.scratch for each in nodes) / 1e6:.0f}"
            rows[-1].append(describe(worst.node))
    return rows


def replay(name: str, training: bool, batch: int, threads: int) -> list[Replayed]:
    definition = read_net(prototxt_of(name))
    definition = definition if training else deploy_net(definition).definition
    net = Net(definition, schema.TRAIN if training else schema.TEST, backend=CpuBackend(1), keep=())
    for blob in map(net.blobs.get, net.inputs):
        blob.reshape(batch, *blob.shape[1:])
    images = net.blobs[net.inputs[0]].data
    images[...] = np.random.default_rng(0).standard_normal(images.shape, np.float32)
    net.forward()
    if training:
        net.backward()
    [program], backend = net.executor.programs(), net.executor.backend
    workspace, scratch = (backend.allocate(4 * WORKING_FLOATS).view(np.float32) for _ in range(2))
    single = False  # whether the last launch had one task; there is no barrier between two of those
    nodes, call = [], min(_task_times(Launch(_nothing, (), 100), 0))
    for node in program.plan.forward + program.plan.backward:
        binders = [Binder(program.arrays, count, address(workspace)) for count in (1, threads)]
        lowered = [backend.lower([node], binder) for binder in binders]
        rounds = [[[_task_times(each, address(scratch)) for each in both] for both in lowered] for _ in range(ROUNDS)]
        alone, shared = (
            [np.maximum(np.min(times, 0) - call, 0) for times in zip(*launches, strict=True)]
            for launches in zip(*rounds, strict=True)
        )
        streaming = sum(program.arrays[value].nbytes for value in (*node.reads(), *node.writes()) if shared)
        busy = sum(_longest_thread(tasks, threads) for tasks in shared)
        barriers = 0
        for tasks in shared:
            barriers, single = barriers + (len(tasks) > 1 or not single), len(tasks) == 1
        waiting = barriers * math.log2(threads) * BARRIER_US / 1e6
        seconds = max(busy, streaming / GB_PER_THREAD / threads / 1e9) + waiting, busy + waiting
        nodes.append(Replayed(node, sum(map(sum, alone)), *seconds, barriers, 4 * threads * binders[1].scratch_size))
    return nodes


@Kernel
def _nothing(arguments: int, task: int, scratch: int) -> None:
    pass


def _task_times(launch: Launch, scratch: int) -> list[float]:
    arguments = np.frombuffer(pack(launch.arguments) if launch.arguments else bytes(8), np.int64)
    call, at, moments = launch.kernel.call, address(arguments), [time.perf_counter()]
    for task in range(launch.tasks):
        call(at, task, scratch)
        moments.append(time.perf_counter())
    return np.diff(moments).tolist()


def _longest_thread(tasks: Sequence[float], threads: int) -> float:
    """Each task goes to the thread that is free first, as stealing has it."""
    ends = [0.0] * threads
    for seconds in tasks:
        heapq.heapreplace(ends, ends[0] + seconds + TASK_US / 1e6)
    return max(ends)
