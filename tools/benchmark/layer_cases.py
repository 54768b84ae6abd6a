"""A net around each type of layer, for given sizes and with options drawn at random.

Inputs named label or index hold whole numbers below 2, cont and flag hold 0 or 1, and p is positive.
"""

import random
from collections.abc import Iterator

FILLED = 'weight_filler { type: "gaussian" } bias_filler { type: "gaussian" }'


def net(kind: str, inputs: dict[str, tuple[int, ...]], options: str = "", tops: str = "y") -> str:

    text = "".join(
        f'layer {{ name: "{name}" type: "Input" top: "{name}" input_param {{ shape {{ dim: {list(shape)} }} }} }}\n'
        for name, shape in inputs.items()
    )
    wires = [f'bottom: "{name}"' for name in inputs] + [f'top: "{name}"' for name in tops.split()]
    # Caffe cannot be forced to differentiate these with respect to their labels.
    forced = "force_backward: true\n" * (
        kind not in ("Embed", "BatchReindex", "InfogainLoss", "Filter", "ArgMax", "Threshold", "Accuracy")
    )
    return f'{forced}{text}layer {{ name: "layer" type: "{kind}" {" ".join(wires)} {options} }}\n'


def cases(n: int, c: int, h: int, w: int, draw: random.Random) -> Iterator[tuple[str, str]]:
    """(name, prototxt). c is even, and h and w are at least 4."""
    pick, between = draw.choice, draw.randint
    x, rows, flag = {"x": (n, c, h, w)}, {"x": (n * h, c * 4)}, lambda: pick(["true", "false"])
    pair = x | {"z": x["x"]}

    def window(axes: int) -> str:
        sizes = {"kernel_size": (1, 3), "stride": (1, 2), "pad": (0, 1)}
        listed = " ".join(f"{name}: {[between(*span) for _ in range(axes)]}" for name, span in sizes.items())
        return f"convolution_param {{ num_output: {2 * c} group: {pick([1, 1, 2])} {listed} {FILLED} }}"

    def normalised() -> str:
        mode, ignoring = pick(["FULL", "VALID", "BATCH_SIZE", "NONE"]), pick(["", "ignore_label: 1"])
        return f"loss_param {{ normalization: {mode} {ignoring} }}"

    def broadcast(extra: str) -> str:
        axis = between(0, 3)
        return f'{{ axis: {axis} num_axes: {between(-1, 4 - axis)} filler {{ type: "gaussian" }} {extra} }}'

    for kind in "AbsVal", "BNLL", "Sigmoid", "TanH", "BatchNorm":
        yield kind, net(kind, x)
    plain = {
        "ReLU": f"relu_param {{ negative_slope: {pick([0, 0.1])} }}",
        "ELU": f"elu_param {{ alpha: {draw.random()} }}",
        "Exp": f"exp_param {{ base: {pick([-1, 2, 0.5])} scale: {draw.random()} shift: {draw.random()} }}",
        "Threshold": f"threshold_param {{ threshold: {draw.random()} }}",
        "PReLU": f'prelu_param {{ channel_shared: {flag()} filler {{ type: "gaussian" }} }}',
        "Dropout": "",
        "Softmax": f"softmax_param {{ axis: {pick([1, 1, 2, 3])} }}",
        "LRN": f"lrn_param {{ local_size: {pick([3, 5])} beta: {pick([0.75, 0.6])} }}",
        "MVN": f"mvn_param {{ across_channels: {flag()} normalize_variance: {flag()} }}",
        "Scale": "scale_param " + broadcast(f"bias_term: {flag()}"),
        "Bias": "bias_param " + broadcast(""),
        "Reduction": f"reduction_param {{ operation: {pick(['SUM', 'ASUM', 'SUMSQ', 'MEAN'])} "
        f"axis: {between(0, 3)} coeff: 0.5 }}",
        "Flatten": f"flatten_param {{ axis: {between(0, 2)} end_axis: {between(2, 3)} }}",
        "Reshape": "reshape_param { shape { dim: [0, 2, -1] } }",
        "Tile": f"tile_param {{ axis: {between(0, 3)} tiles: {between(1, 3)} }}",
        "ArgMax": f"argmax_param {{ top_k: {between(1, 2)} out_max_val: {flag()} "
        f"{pick(['', 'axis: 1', 'axis: -1'])} }}",
        "Pooling": f"pooling_param {{ pool: {pick(['MAX', 'AVE'])} kernel_size: {between(2, 3)} "
        f"stride: {between(1, 2)} pad: {between(0, 1)} }}",
        "SPP": f"spp_param {{ pyramid_height: 2 pool: {pick(['MAX', 'AVE'])} }}",
        "InnerProduct": f"inner_product_param {{ num_output: {c} transpose: {flag()} axis: {between(1, 2)} {FILLED} }}",
        "Convolution": window(2),
        "Deconvolution": window(2),
        "Im2col": f"convolution_param {{ kernel_size: {between(1, 3)} stride: {between(1, 2)} pad: {between(0, 1)} }}",
    }
    for kind, options in plain.items():
        yield kind, net(kind, x, options)
    yield "LRN within", net("LRN", x, "lrn_param { local_size: 3 norm_region: WITHIN_CHANNEL }")
    yield "Log", net("Log", {"p": x["x"]}, f"log_param {{ base: {pick([-1, 2])} scale: 2 shift: {draw.random()} }}")
    yield "Power", net("Power", {"p": x["x"]}, f"power_param {{ power: {pick([1, 2, 0.5, -1, 3, 1.7])} shift: 0.5 }}")
    for kind in "Convolution", "Deconvolution":
        yield f"{kind} 1-D", net(kind, {"x": (n, c, h * w)}, window(1))
        yield f"{kind} 3-D", net(kind, {"x": (-(-n // 4), c, 4, h, w)}, window(3))
    yield "Eltwise", net("Eltwise", pair, f"eltwise_param {{ operation: {pick(['SUM', 'PROD', 'MAX'])} }}")
    yield "Concat", net("Concat", pair, f"concat_param {{ axis: {between(0, 3)} }}")
    yield "Slice", net("Slice", x, f"slice_param {{ axis: {between(1, 3)} slice_point: 1 }}", "y y2")
    yield "Split", net("Split", x, tops="y y2")
    yield (
        "Crop",
        net("Crop", x | {"z": (n, c, h - 2, w - 3)}, f"crop_param {{ offset: [{between(0, 2)}, {between(0, 3)}] }}"),
    )
    yield "Filter", net("Filter", x | {"flag": (n,)})
    yield "BatchReindex", net("BatchReindex", {"x": (n + 1, c, h, w), "index": (n,)})
    yield (
        "Embed",
        net(
            "Embed", {"index": (n, h)}, f"embed_param {{ input_dim: {h * w} num_output: {4 * c} {FILLED} }}", "y"
        ).replace('top: "y"', 'top: "y" loss_weight: 1'),
    )
    for kind in "RNN", "LSTM":
        static = pick([{}, {"z": (n, 3)}])
        yield (
            kind,
            net(
                kind,
                {"x": (h, n, 2 * c), "cont": (h, n)} | static,
                f"recurrent_param {{ num_output: {2 * c} {FILLED} }}",
            ),
        )
    yield "LSTMUnit", net("LSTMUnit", {"x": (1, n * h, c), "z": (1, n * h, 4 * c), "cont": (1, n * h)}, tops="y y2")
    labels = {"label": (n * h,)}
    yield "Accuracy", net("Accuracy", rows | labels, f"accuracy_param {{ top_k: {between(1, 2)} }}")
    yield "SoftmaxWithLoss", net("SoftmaxWithLoss", x | {"label": (n, h, w)}, normalised())
    yield "InfogainLoss", net("InfogainLoss", rows | labels | {"p": (4 * c, 4 * c)}, normalised())
    yield "HingeLoss", net("HingeLoss", rows | labels, f"hinge_loss_param {{ norm: {pick(['L1', 'L2'])} }}")
    yield "MultinomialLogisticLoss", net("MultinomialLogisticLoss", {"p": rows["x"]} | labels)
    yield "EuclideanLoss", net("EuclideanLoss", pair)
    yield "SigmoidCrossEntropyLoss", net("SigmoidCrossEntropyLoss", x | {"flag": x["x"]}, normalised())
    options = f"contrastive_loss_param {{ margin: {8 * c} legacy_version: {flag()} }}"
    yield "ContrastiveLoss", net("ContrastiveLoss", rows | {"z": rows["x"], "flag": (n * h,)}, options)


def branching_net(n: int, c: int, h: int, w: int, draw: random.Random) -> str:
    """Ten layers that keep the shape, each on recent blobs, and a loss.

    No layer subtracts a mean, as a bias before one has a gradient of zero, which is all rounding.
    """
    choices = [
        (kind, 1, "") for kind in ("ReLU", "TanH", "ELU", "BNLL", "AbsVal", "LRN", "Scale", "Bias", "PReLU", "Softmax")
    ]
    choices += [("Eltwise", 2, f"eltwise_param {{ operation: {name} }}") for name in ("SUM", "SUM", "PROD")]
    choices += [("Pooling", 1, "pooling_param { pool: AVE kernel_size: 3 pad: 1 }")]
    for kind, k in ("Convolution", 1), ("Convolution", 3), ("Convolution", 5), ("Deconvolution", 3):
        choices += [(kind, 1, f"convolution_param {{ num_output: {c} kernel_size: {k} pad: {k // 2} {FILLED} }}")]
    text, blobs = net("TanH", {"x": (n, c, h, w)}, tops="b0"), ["x", "b0"]
    for index in range(1, 11):
        kind, count, options = draw.choice(choices)
        bottoms = " ".join(f'bottom: "{name}"' for name in draw.choices(blobs[-3:], k=count))
        blobs.append(f"b{index}")
        text += f'layer {{ name: "{blobs[-1]}" type: "{kind}" {bottoms} top: "{blobs[-1]}" {options} }}\n'
    return text + 'layer { name: "loss" type: "EuclideanLoss" bottom: "b10" bottom: "b7" top: "loss" loss_weight: 0.5 }'
