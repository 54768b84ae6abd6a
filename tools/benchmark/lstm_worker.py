"""Times one engine's training step on one case of lstm.py, and prints the result as JSON."""

import json
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
from clock import median_ms
from worker import DECAY, MOMENTUM, RATE

FILLER = 'weight_filler { type: "gaussian" std: 0.05 }'


def inputs(steps: int, streams: int, units: int, words: int) -> tuple[Any, Any]:
    random = np.random.default_rng(0)
    if words:
        return tuple(random.integers(words, size=(2, steps, streams)))
    return tuple(random.standard_normal((2, steps, streams, units), np.float32))


def definition(steps: int, streams: int, units: int, words: int) -> str:
    shape = f"shape {{ dim: {[steps, streams] if words else [steps, streams, units]} }}"
    text = f'layer {{ name: "x" type: "Input" top: "x" top: "target" input_param {{ {shape} }} }}'
    text += f'layer {{ name: "cont" type: "Input" top: "cont" input_param {{ shape {{ dim: {[steps, streams]} }} }} }}'
    lstm = f'type: "LSTM" bottom: "cont" top: "h" recurrent_param {{ num_output: {units} {FILLER} }}'
    if not words:
        return f"""{text} layer {{ name: "lstm" bottom: "x" {lstm} }}
            layer {{ name: "loss" type: "EuclideanLoss" bottom: "h" bottom: "target" }}"""
    return f"""{text} layer {{ name: "embedding" type: "Embed" bottom: "x" top: "e"
            embed_param {{ input_dim: {words} num_output: {units} bias_term: false {FILLER} }} }}
        layer {{ name: "lstm" bottom: "e" {lstm} }}
        layer {{ name: "scores" type: "InnerProduct" bottom: "h" top: "scores"
            inner_product_param {{ num_output: {words} axis: 2 {FILLER} }} }}
        layer {{ name: "loss" type: "SoftmaxWithLoss" bottom: "scores" bottom: "target"
            softmax_param {{ axis: 2 }} }}"""


def netrun_steps(job: dict[str, Any]) -> Callable[[int], None]:
    import netrun

    netrun.set_threads(job["threads"])
    with tempfile.NamedTemporaryFile("w", suffix=".prototxt") as file:
        file.write(f'base_lr: {RATE} lr_policy: "fixed" momentum: {MOMENTUM} weight_decay: {DECAY}\n')
        file.write(f"net_param {{ {definition(*job['sizes'])} }}")
        file.flush()
        solver = netrun.get_solver(file.name, keep=())
    solver.net.blobs["x"].data[...], solver.net.blobs["target"].data[...] = inputs(*job["sizes"])
    solver.net.blobs["cont"].data[1:] = 1
    return solver.step


def torch_steps(job: dict[str, Any]) -> Callable[[int], None]:
    import torch
    from torch import nn

    torch.set_num_threads(job["threads"])
    torch.set_flush_denormal(True)
    steps, _, units, words = job["sizes"]
    x, target = map(torch.from_numpy, inputs(*job["sizes"]))
    lstm, ends = nn.LSTM(units, units), [nn.Embedding(words, units), nn.Linear(units, words)] if words else []
    parameters = nn.ModuleList([lstm, *ends]).parameters()
    optimizer = torch.optim.SGD(parameters, RATE, MOMENTUM, weight_decay=DECAY, fused=True)

    def loss() -> Any:
        if words:
            return nn.functional.cross_entropy(ends[1](lstm(ends[0](x))[0]).flatten(0, 1), target.flatten())
        return nn.functional.mse_loss(lstm(x)[0], target, reduction="sum") / (2 * steps)

    def run(count: int) -> None:
        for _ in range(count):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()

    return run


ENGINES = {"netrun": netrun_steps, "PyTorch": torch_steps}

if __name__ == "__main__":
    given = json.loads(sys.argv[1])
    print(json.dumps({"ms": median_ms(ENGINES[given["engine"]](given), given["seconds"])}))
