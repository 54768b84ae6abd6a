"""Short ways to write nets, solvers and databases."""

from pathlib import Path

import numpy as np

import netrun
from netrun.backends import Backend, bfloat16
from netrun.backends.cpu import CpuBackend
from netrun.data.database import write_database
from netrun.formats.datasets import datum

RANDOM = 'weight_filler { type: "xavier" } bias_filler { type: "gaussian" std: 0.1 }'


def source(name, *shape):
    return f'layer {{ name: "{name}" type: "Input" top: "{name}" input_param {{ shape {{ dim: {list(shape)} }} }} }}\n'


def layer(kind, bottoms, top, options="", name=None):
    wires = "".join(f'bottom: "{bottom}" ' for bottom in bottoms.split()) + "".join(f'top: "{t}" ' for t in top.split())
    return f'layer {{ name: "{name or top}" type: "{kind}" {wires} {options} }}\n'


def conv(bottom, top, outputs, options="kernel_size: 3", extra=""):
    return layer(
        "Convolution", bottom, top, f"{extra} convolution_param {{ num_output: {outputs} {options} {RANDOM} }}"
    )


def dense(bottom, top, outputs, options="", extra=""):
    return layer(
        "InnerProduct", bottom, top, f"{extra} inner_product_param {{ num_output: {outputs} {options} {RANDOM} }}"
    )


def pool(bottom, top, options="kernel_size: 2 stride: 2"):
    return layer("Pooling", bottom, top, f"pooling_param {{ {options} }}")


def in_place(kind, blob, options=""):
    return layer(kind, blob, blob, options, name=f"{blob}_{kind}")


def norm(blob):
    scale = (
        'scale_param { bias_term: true filler { type: "uniform" min: 0.5 max: 1.5 } bias_filler { type: "gaussian" } }'
    )
    return in_place("BatchNorm", blob) + in_place("Scale", blob, scale)


def data(database, batch, transform="", phase=None):
    rule = f"include {{ phase: {phase} }}" if phase else ""
    options = f"{rule} transform_param {{ {transform} }} "
    options += f'data_param {{ source: "{database}" backend: LMDB batch_size: {batch} }}'
    return layer("Data", "", "data label", options, name="data")


def write(name, text):
    Path(name).write_text(text, "utf-8")
    return name


def build(text, phase=netrun.TRAIN, **options):
    return netrun.Net(write("net.prototxt", text), phase, **{"seed": 1} | options)


def database(name, images, labels):
    records = [datum.encode(np.uint8(image), int(label)) for image, label in zip(images, labels, strict=True)]
    write_database(Path(name), records, sum(map(len, records)))
    return name


def project(solver="", records=23, test_records=10):
    """A small learnable task with every source of randomness. Returns the solver's file."""
    random = np.random.default_rng(0)
    for name, count in ("train_lmdb", records), ("test_lmdb", test_records):
        if not Path(name).exists():
            labels = np.arange(count) % 3
            database(name, random.integers(0, 100, (count, 3, 8, 8)) + 150 * np.eye(3)[labels][..., None, None], labels)
    transform = "scale: 0.01 mean_value: 100 crop_size: 6"
    text = data("train_lmdb", 4, transform + " mirror: true", "TRAIN") + data("test_lmdb", 4, transform, "TEST")
    text += conv("data", "conv", 5) + norm("conv") + in_place("ReLU", "conv") + pool("conv", "pool")
    text += in_place("Dropout", "pool") + dense("pool", "scores", 3) + layer("SoftmaxWithLoss", "scores label", "loss")
    write("net.prototxt", text + layer("Accuracy", "scores label", "accuracy", "include { phase: TEST }"))
    settings = {
        "base_lr": 0.02,
        "lr_policy": '"fixed"',
        "max_iter": 40,
        "snapshot_prefix": '"out/run"',
        "random_seed": 3,
    }
    defaults = "".join(f"{name}: {value}\n" for name, value in settings.items() if name + ":" not in solver)
    return write("solver.prototxt", f'net: "net.prototxt"\nmomentum: 0.9\n{defaults}{solver}\n')


def weights(net):
    return {(name, i): blob.data.copy() for name, blobs in net.params.items() for i, blob in enumerate(blobs)}


def exact():
    return Backend(np.float64)


class Poisoned(CpuBackend):
    """Its working memory starts as NaNs, and it records the ops that were not tuned."""

    def __init__(self, threads=2):
        super().__init__(threads)
        self.untuned = set()

    def _floats(self, count):
        memory = super()._floats(count)
        memory[...] = np.nan
        return memory

    def bind_definition(self, node, arrays):
        self.untuned.add(type(node.op).__name__)
        return super().bind_definition(node, arrays)


def run(net, seed=0, rounded=False):
    """Random inputs and output gradients through both passes. Returns all that can be read afterwards."""
    random = np.random.default_rng(seed)
    for name in net.inputs:
        blob = net.blobs[name]
        blob.data[...] = (
            random.integers(0, 2, blob.shape) if name == "label" else random.standard_normal(blob.shape, "f")
        )
        if rounded:
            blob.data[...] = bfloat16.widen(bfloat16.narrow(blob.data))
    net.forward()
    for name in net.outputs:
        net.blobs[name].diff[...] = random.standard_normal(net.blobs[name].shape, "f")
    net.backward()
    blobs = {name: blob for name, blob in net.blobs.items() if blob.kept}
    blobs |= {f"{name}/{i}": blob for name, owned in net.params.items() for i, blob in enumerate(owned)}
    return {f"{name}.{side}": getattr(blob, side).copy() for name, blob in blobs.items() for side in ("data", "diff")}


def assert_close(got, want, tolerance=1e-4, floor=1e-6):
    """To a share of each array's largest value, as in the reference cases."""
    for name, array in got.items():
        limit = tolerance * np.abs(want[name]).max(initial=0) + floor
        np.testing.assert_allclose(array, want[name], rtol=0, atol=limit, equal_nan=False, err_msg=str(name))
