"""Times one engine's training step on several ranks of this host, and prints the result as JSON."""

import functools
import json
import os
import statistics
import sys
import tempfile
import time
from unittest import mock

from clock import FEWEST_TIMINGS, WARM_UP_STEPS

from netrun.parallel.run import Devices, on_ranks


def netrun_steps(job, team):
    import worker

    import netrun.backends

    if job["gpu"] is not None:
        netrun.backends.use_gpu(job["gpu"])
    solver, _ = worker.prototxt_solver(job, lambda path: netrun.get_solver(path, keep=()))
    if team.size > 1:
        solver.join(team)

    def steps(count):
        solver.step(count)
        solver.net.parameters.backend.synchronize()

    return steps


def torch_steps(job, team):
    import torch
    import torch_models
    import worker

    device = torch.device("cpu" if job["gpu"] is None else f"cuda:{job['gpu']}")
    layout = torch.channels_last if "channels-last" in job["setup"] else torch.contiguous_format
    if device.type == "cuda":
        torch.cuda.set_device(device)
    model = getattr(torch_models, job["net"])().to(device, memory_format=layout)
    if team.size > 1:
        store = torch.distributed.FileStore(job["store"], team.size)
        backend = "gloo" if device.type == "cpu" else "nccl"
        torch.distributed.init_process_group(backend, store=store, rank=team.rank, world_size=team.size)
        model = torch.nn.parallel.DistributedDataParallel(model, broadcast_buffers=False, gradient_as_bucket_view=True)
    with mock.patch.object(torch_models, job["net"], lambda: model):
        return worker.torch_steps(job)[0]


def measure(job, rank):
    team, count = rank.team, 1 if rank.gpu is None else 5
    steps = {"netrun": netrun_steps, "PyTorch": torch_steps}[job["engine"]](job | {"gpu": rank.gpu}, team)
    steps(WARM_UP_STEPS)
    times, stop = [], time.perf_counter() + job["seconds"]
    while len(times) < FEWEST_TIMINGS or team.first(time.perf_counter() < stop):
        start = time.perf_counter()
        steps(count)
        times.append((time.perf_counter() - start) / count)
    slowest = max(team.gather(statistics.median(times)))
    if not team.rank:
        print(json.dumps({"ms": 1000 * slowest}), flush=True)


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    gpus, workers = ((), job["ranks"]) if job["gpu"] is None else (range(job["ranks"]), None)
    with tempfile.TemporaryDirectory() as folder:
        work = functools.partial(measure, job | {"store": f"{folder}/store"})
        on_ranks(work, Devices(gpus, workers, 1, job["precision"]))
