"""Times one engine's training step on one net, and prints the result as JSON.

tools/bench runs it, for Caffe under Python 3.6, so it uses nothing newer.
"""

import importlib
import json
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
from clock import median_ms

RATE, MOMENTUM, DECAY = 1e-4, 0.9, 5e-4
GPU_STEPS = 5  # timed together, so that the host can run ahead of the device


def synthetic(shape):
    random = np.random.RandomState(0)
    return random.standard_normal(shape).astype(np.float32), random.randint(10, size=shape[0])


def prototxt_solver(job, get_solver):
    """Caffe and netrun have one interface."""
    with tempfile.NamedTemporaryFile("w", suffix=".prototxt") as file:
        file.write(f'net: {json.dumps(job["prototxt"])} base_lr: {RATE} lr_policy: "fixed" solver_mode: CPU\n')
        file.write(f"momentum: {MOMENTUM} weight_decay: {DECAY} random_seed: 0\n")
        file.flush()
        solver = get_solver(file.name)
    net = solver.net
    if "weights" in job:
        net.copy_from(job["weights"])
        net.blobs[net.inputs[0]].data[...] = synthetic(job["shape"])[0]
    elif net.inputs:
        net.blobs["data"].reshape(*job["shape"])
        net.blobs["label"].reshape(job["shape"][0])
        net.blobs["data"].data[...], net.blobs["label"].data[...] = synthetic(job["shape"])
    return solver, sum(blob.count for layer in net.layers if layer.type != "BatchNorm" for blob in layer.blobs)


def netrun_steps(job):
    import netrun.backends

    netrun.set_threads(job["threads"])
    if job["gpu"] is not None:
        netrun.backends.use_gpu(job["gpu"])
    netrun.set_precision(job["precision"])
    solver, parameters = prototxt_solver(job, netrun.get_solver)

    def steps(count):
        solver.step(count)
        solver.net.parameters.backend.synchronize()

    return steps, parameters


def caffe_steps(job):
    import caffe

    solver, parameters = prototxt_solver(job, caffe.get_solver)
    return solver.step, parameters


def torch_steps(job):
    import torch
    import torch_models

    torch.set_num_threads(job["threads"])
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    device = torch.device("cpu" if job["gpu"] is None else f"cuda:{job['gpu']}")
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = job["precision"] != "float32"
    layout = torch.channels_last if "channels-last" in job["setup"] else torch.contiguous_format
    if "module" in job:
        sys.path.append(str(Path(job["module"]).parent))
        make = importlib.import_module(Path(job["module"]).stem).load
    else:
        make = getattr(torch_models, job["net"])
    model = make().train().to(device, memory_format=layout)
    data, labels = (torch.from_numpy(array).to(device) for array in synthetic(job["shape"]))
    data = data.to(memory_format=layout)
    optimizer = torch.optim.SGD(model.parameters(), RATE, MOMENTUM, weight_decay=DECAY, fused=True)

    def loss(data, labels):
        with torch.autocast(device.type, torch.bfloat16, enabled=job["precision"] == "bfloat16"):
            scores = model(data)
            if "module" not in job:
                return torch.nn.functional.cross_entropy(scores, labels)
            return sum(each.square().mean() for each in (scores.values() if isinstance(scores, dict) else [scores]))

    if "compile" in job["setup"]:
        loss = torch.compile(loss, mode="reduce-overhead" if "graphs" in job["setup"] else None)

    def steps(count):
        for _ in range(count):
            optimizer.zero_grad()
            loss(data, labels).backward()
            optimizer.step()
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    return steps, sum(parameter.numel() for parameter in model.parameters())


def main():
    job = json.loads(sys.argv[1])
    steps, parameters = {"netrun": netrun_steps, "PyTorch": torch_steps, "Caffe": caffe_steps}[job["engine"]](job)
    ms = median_ms(steps, job["seconds"], 1 if job["gpu"] is None else GPU_STEPS)
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()).group(1)) / 1024
    print(json.dumps({"ms": ms, "parameters": parameters, "peak_mb": peak}))


if __name__ == "__main__":
    main()
