"""Times one engine's training step on one net, and prints the result as JSON.

tools/bench runs it, for Caffe under Python 3.6, so it uses nothing newer.
"""

import json
import statistics
import sys
import tempfile
import time

import numpy as np

RATE, MOMENTUM, DECAY = 1e-4, 0.9, 5e-4
WARM_UP_STEPS, FEWEST_STEPS = 3, 5


def synthetic(shape):
    random = np.random.RandomState(0)
    return random.standard_normal(shape).astype(np.float32), random.randint(10, size=shape[0])


def prototxt_step(job, get_solver):
    """Caffe and netrun have one interface."""
    with tempfile.NamedTemporaryFile("w", suffix=".prototxt") as file:
        file.write(f'net: {json.dumps(job["prototxt"])} base_lr: {RATE} lr_policy: "fixed" solver_mode: CPU\n')
        file.write(f"momentum: {MOMENTUM} weight_decay: {DECAY} random_seed: 0\n")
        file.flush()
        solver = get_solver(file.name)
    net = solver.net
    net.blobs["data"].data[...], net.blobs["label"].data[...] = synthetic(job["shape"])
    learned = (blobs for name, blobs in net.params.items() if not name.endswith("_norm"))
    return lambda: solver.step(1), sum(blob.count for blobs in learned for blob in blobs)


def netrun_step(job):
    import netrun

    netrun.set_threads(job["threads"])
    keep = None if job["setup"] == "every blob" else ()
    return prototxt_step(job, lambda path: netrun.get_solver(path, keep=keep))


def caffe_step(job):
    import caffe

    return prototxt_step(job, caffe.get_solver)


def torch_step(job):
    import torch
    import torch_models

    torch.set_num_threads(job["threads"])
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    layout = torch.channels_last if "channels-last" in job["setup"] else torch.contiguous_format
    model = getattr(torch_models, job["net"])().to(memory_format=layout)
    data, labels = map(torch.from_numpy, synthetic(job["shape"]))
    data = data.to(memory_format=layout)
    optimizer = torch.optim.SGD(model.parameters(), RATE, MOMENTUM, weight_decay=DECAY, fused=True)

    def loss(data, labels):
        return torch.nn.functional.cross_entropy(model(data), labels)

    loss = torch.compile(loss) if "compile" in job["setup"] else loss

    def step():
        optimizer.zero_grad()
        loss(data, labels).backward()
        optimizer.step()

    return step, sum(parameter.numel() for parameter in model.parameters())


def main():
    job = json.loads(sys.argv[1])
    step, parameters = {"netrun": netrun_step, "PyTorch": torch_step, "Caffe": caffe_step}[job["engine"]](job)
    for _ in range(WARM_UP_STEPS):
        step()
    times, stop = [], time.perf_counter() + job["seconds"]
    while len(times) < FEWEST_STEPS or time.perf_counter() < stop:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    print(json.dumps({"ms": 1000 * statistics.median(times), "parameters": parameters}))


if __name__ == "__main__":
    main()
