"""The nets that the GPU's self-check trains. Between them they have every step that the backend fuses."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from netrun.data.database import write_database
from netrun.formats.datasets import datum

CLASSES, BATCH, SIDE = 8, 16, 44  # a batch is large enough to be uploaded on the second stream
_FILLERS = 'weight_filler { type: "xavier" } bias_filler { type: "uniform" min: -0.1 max: 0.2 }'


class TrialNet(NamedTuple):
    layers: str  # from `data` to `features`
    solver: str = "momentum: 0.9"


def _layer(kind: str, bottoms: str, top: str, options: str = "") -> str:
    wires = "".join(f'bottom: "{bottom}" ' for bottom in bottoms.split())
    return f'layer {{ name: "{top} {kind}" type: "{kind}" {wires} top: "{top}" {options} }}\n'


def _convolution(bottom: str, top: str, outputs: int, window: str, kind: str = "Convolution") -> str:
    return _layer(kind, bottom, top, f"convolution_param {{ num_output: {outputs} {window} {_FILLERS} }}")


def _rectified(bottom: str, top: str, outputs: int, window: str) -> str:
    return _convolution(bottom, top, outputs, window) + _layer("ReLU", top, top)


def _normalised(bottom: str, top: str, outputs: int, window: str) -> str:
    layers = _convolution(bottom, top, outputs, f"{window} bias_term: false") + _layer("BatchNorm", top, top)
    return layers + _layer("Scale", top, top, "scale_param { bias_term: true }")


def _product(bottom: str, top: str, outputs: int) -> str:
    return _layer("InnerProduct", bottom, top, f"inner_product_param {{ num_output: {outputs} {_FILLERS} }}")


def _images(width: int) -> str:
    return "".join(
        [
            _rectified("data", "stem", width, "kernel_size: 11 stride: 4 pad: 4"),  # large enough to be autotuned
            _layer("LRN", "stem", "even", "lrn_param { local_size: 5 alpha: 1 beta: 0.75 }"),
            _layer("Pooling", "even", "small", "pooling_param { pool: MAX kernel_size: 3 stride: 2 }"),
            _normalised("small", "inner", width, "kernel_size: 1") + _layer("ReLU", "inner", "inner"),
            _normalised("inner", "branch", width, "kernel_size: 3 pad: 1"),
            _layer("Eltwise", "small branch", "sum") + _layer("ReLU", "sum", "sum"),
            _rectified("sum", "left", width, "kernel_size: 1"),
            _rectified("sum", "right", width, "kernel_size: 3 pad: 1"),
            _layer("Concat", "left right", "both"),
            _layer("Pooling", "both", "mean", "pooling_param { pool: AVE kernel_size: 3 stride: 2 }"),
            _product("mean", "features", 2 * width) + _layer("ReLU", "features", "features"),
            _layer("Dropout", "features", "features", "dropout_param { dropout_ratio: 0.25 }"),
        ]
    )


_OTHERS = "".join(
    [
        _convolution("data", "stem", 16, "kernel_size: 4 stride: 4") + _layer("PReLU", "stem", "stem"),
        _convolution("stem", "apart", 16, "kernel_size: 3 group: 16") + _layer("TanH", "apart", "apart"),
        _convolution("apart", "wide", 16, "kernel_size: 3 dilation: 2 group: 2") + _layer("ELU", "wide", "wide"),
        _convolution("wide", "large", 16, "kernel_size: 2 stride: 2", "Deconvolution"),
        _layer("Pooling", "large", "features", "pooling_param { pool: AVE global_pooling: true }"),
    ]
)
_SEQUENCES = "".join(
    [
        _product("data", "rows", 32),
        _layer("Reshape", "rows", "steps", "reshape_param { shape { dim: [8, 2, 32] } }"),
        _layer("DummyData", "", "on", "dummy_data_param { shape { dim: [8, 2] } data_filler { value: 1 } }"),
        _layer("LSTM", "steps on", "hidden", f"recurrent_param {{ num_output: 16 {_FILLERS} }}"),
        _layer("Reshape", "hidden", "features", "reshape_param { shape { dim: [16, 16] } }"),
    ]
)
NETS = {
    "images": TrialNet(_images(32)),
    "odd widths": TrialNet(_images(13), 'type: "Nesterov" momentum: 0.9 iter_size: 2 clip_gradients: 1'),
    "Adam": TrialNet(_images(16), 'type: "Adam" momentum: 0.9 delta: 0.1'),
    "other layers": TrialNet(_OTHERS),
    "LSTM": TrialNet(_SEQUENCES),
}


def write_solver(net: TrialNet, folder: Path) -> Path:
    """Make the folder, with a solver and its data: noisy images, whose colours tell their classes."""
    folder.mkdir()
    random, labels = np.random.default_rng(0), np.arange(3 * BATCH + 5) % CLASSES
    colours = 120 * (labels[:, None] >> np.arange(3) & 1)
    images = random.integers(0, 136, (len(labels), 3, SIDE, SIDE)) + colours[..., None, None]
    write_database(folder / "lmdb", map(datum.encode, images.astype(np.uint8), labels.tolist()))
    source = json.dumps(str(folder / "lmdb"), ensure_ascii=False)
    reading = f'top: "label" data_param {{ source: {source} backend: LMDB batch_size: {BATCH} }} '
    reading += "transform_param { crop_size: 40 mirror: true mean_value: 128 scale: 0.02 }"
    testing = "include { phase: TEST }"
    layers = f'layer {{ name: "data" type: "Data" top: "data" {reading} }}\n{net.layers}'
    layers += _product("features", "scores", CLASSES) + _layer("SoftmaxWithLoss", "scores label", "loss")
    layers += _layer("Accuracy", "scores label", "accuracy", testing)
    layers += "".join(_layer("Power", name, f"{name}_copy", testing) for name in ("scores", "label"))
    settings = 'base_lr: 0.002 lr_policy: "fixed" weight_decay: 0.001 random_seed: 1 '
    settings += "test_iter: 1 test_interval: 1000 test_initialization: false"
    (path := folder / "solver.prototxt").write_text(f"{settings} {net.solver} net_param {{ {layers} }}", "utf-8")
    return path
