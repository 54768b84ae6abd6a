"""Times one engine's training step for detection.py, and prints the result as JSON."""

import json
import math
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from clock import median_ms
from PIL import Image, ImageEnhance
from worker import DECAY, MOMENTUM, RATE

SIDE, VARIANCES = 300, [0.1, 0.1, 0.2, 0.2]
LEAST_OVERLAPS = 0.1, 0.3, 0.5, 0.7, 0.9, 0  # a crop's with some box, for each of SSD's samplers


class Block(NamedTuple):
    """A convolution with BatchNorm and ReLU. One with the sizes of priors also has a head."""

    inputs: int
    outputs: int
    kernel: int
    stride: int = 1
    groups: int = 1
    sizes: tuple[int, ...] = ()

    @property
    def ratios(self) -> list[int]:
        return [2, 3] if len(self.sizes) > 1 else [2]

    @property
    def priors(self) -> int:
        return len(self.sizes) + 2 * len(self.ratios)


def blocks() -> Iterator[Block]:
    yield Block(3, channels := 32, 3, 2)
    for number, outputs in enumerate([64, 128, 128, 256, 256, *[512] * 6, 1024, 1024], 1):
        yield Block(channels, channels, 3, 2 if number in (2, 4, 6, 12) else 1, channels)
        yield Block(channels, channels := outputs, 1, sizes={11: (60,), 13: (105, 150)}.get(number, ()))
    for outputs, sizes in (512, (150, 195)), (256, (195, 240)), (256, (240, 285)), (128, (285, 300)):
        yield Block(channels, outputs // 2, 1)
        yield Block(outputs // 2, channels := outputs, 3, 2, sizes=sizes)


def definition(job: dict[str, Any]) -> str:
    def layer(kind: str, bottoms: list[str], top: str, options: str = "") -> str:
        return f'layer {{ name: "{top}/{kind}" type: "{kind}" bottom: {bottoms} top: "{top}" {options} }}\n'

    samplers = "".join(
        f"""batch_sampler {{ sampler {{ min_scale: 0.3 max_scale: 1 min_aspect_ratio: 0.5 max_aspect_ratio: 2 }}
            sample_constraint {{ min_jaccard_overlap: {least} }} max_sample: 1 max_trials: 50 }}"""
        for least in LEAST_OVERLAPS
    )
    text = f"""layer {{ name: "data" type: "AnnotatedData" top: "data" top: "label"
        data_param {{ source: {json.dumps(job["folder"] + "/lmdb")} backend: LMDB batch_size: {job["batch"]} }}
        annotated_data_param {{ batch_sampler {{ max_sample: 1 max_trials: 1 }} {samplers} }}
        transform_param {{ mean_value: 127.5 scale: {1 / 127.5} mirror: true emit_constraint {{ emit_type: CENTER }}
            resize_param {{ height: {SIDE} width: {SIDE} interp_mode: [LINEAR, AREA, NEAREST, CUBIC, LANCZOS4] }}
            expand_param {{ prob: 0.5 max_expand_ratio: 4 }}
            distort_param {{ brightness_prob: 0.5 brightness_delta: 32 hue_prob: 0.5 hue_delta: 18
                contrast_prob: 0.5 contrast_lower: 0.5 contrast_upper: 1.5
                saturation_prob: 0.5 saturation_lower: 0.5 saturation_upper: 1.5 }} }} }}"""
    last, heads, filler = "data", [], 'weight_filler { type: "msra" }'
    for number, b in enumerate(blocks()):
        options = f"num_output: {b.outputs} kernel_size: {b.kernel} stride: {b.stride} pad: {b.kernel // 2}"
        options = f"convolution_param {{ {options} group: {b.groups} bias_term: false {filler} }}"
        text += layer("Convolution", [last], last := f"conv{number}", options) + layer("BatchNorm", [last], last)
        text += layer("Scale", [last], last, "scale_param { bias_term: true }") + layer("ReLU", [last], last)
        if b.sizes:
            heads.append(last)
            for part, each in ("loc", 4), ("conf", job["classes"]):
                options = f"convolution_param {{ num_output: {b.priors * each} kernel_size: 1 {filler} }}"
                text += layer("Convolution", [last], raw := f"{last}/{part}/raw", options)
                text += layer("Permute", [raw], f"{raw}/last", "permute_param { order: [0, 2, 3, 1] }")
                text += layer("Flatten", [f"{raw}/last"], f"{last}/{part}")
            options = (
                f"min_size: {b.sizes[0]} max_size: {[*b.sizes[1:]]} aspect_ratio: {b.ratios} variance: {VARIANCES}"
            )
            text += layer("PriorBox", [last, "data"], f"{last}/priors", f"prior_box_param {{ {options} }}")
    for part, axis in ("loc", 1), ("conf", 1), ("priors", 2):
        text += layer("Concat", [f"{head}/{part}" for head in heads], part, f"concat_param {{ axis: {axis} }}")
    options = f"multibox_loss_param {{ num_classes: {job['classes']} code_type: CENTER_SIZE }}"
    return text + layer("MultiBoxLoss", ["loc", "conf", "priors", "label"], "loss", options)


def netrun_steps(job: dict[str, Any], waits: list[float]) -> tuple[Callable[[int], None], int]:
    import netrun

    netrun.set_threads(job["threads"])
    path, settings = Path(job["folder"], "solver.prototxt"), f"momentum: {MOMENTUM} weight_decay: {DECAY}"
    path.write_text(f'base_lr: {RATE} lr_policy: "fixed" {settings} net_param {{ {definition(job)} }}', "utf-8")
    solver = netrun.get_solver(path, keep=())
    data = solver.net.wiring.layers[0].layer
    for name in "upcoming", "feed":
        setattr(data, name, timed(getattr(data, name), waits))
    return solver.step, sum(x.count for each in solver.net.layers if each.type != "BatchNorm" for x in each.blobs)


def timed(function: Callable[..., Any], times: list[float]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        start, result = time.perf_counter(), function(*arguments)
        times.append(time.perf_counter() - start)
        return result

    return call


def overlaps(first: Any, second: Any) -> Any:
    """Of tensors of boxes, each with each."""
    shared = (first[:, None, 2:].minimum(second[:, 2:]) - first[:, None, :2].maximum(second[:, :2])).clamp(0).prod(2)
    one, other = ((boxes[:, 2:] - boxes[:, :2]).prod(1) for boxes in (first, second))
    return shared / (one[:, None] + other - shared)


def augmented(path: Path, random: np.random.Generator) -> tuple[Any, Any]:
    """An image and its boxes after the same steps, done by Pillow as torchvision would have them."""
    import torch

    image, truths = Image.open(path).convert("RGB"), np.load(path.with_suffix(".npy"))[:, :5]
    for enhancer in ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color:
        image = enhancer(image).enhance(random.uniform(0.5, 1.5)) if random.random() < 0.5 else image
    if random.random() < 0.5:
        (hue, *rest), shift = image.convert("HSV").split(), random.integers(-25, 26)
        image = Image.merge("HSV", [hue.point(lambda value: (value + shift) % 256), *rest]).convert("RGB")
    ratio = random.uniform(1, 4) if random.random() < 0.5 else 1
    corner = np.tile(random.uniform(1 - ratio, 0, 2), 2) if ratio > 1 else np.zeros(4)
    scales, shapes = random.uniform(0.3, 1, (50, 1)), np.sqrt(random.uniform(0.5, 2, (50, 1)))
    sizes = np.minimum(scales * np.hstack([shapes, 1 / shapes]), 1)
    starts = random.random((50, 2)) * (1 - sizes)
    crops = np.vstack([np.hstack([starts, starts + sizes]), [0, 0, 1, 1]]) * ratio + corner
    suits = overlaps(torch.from_numpy(crops), torch.from_numpy(truths[:, 1:])).amax(1).numpy()
    crop = crops[next(iter(np.flatnonzero(suits >= random.choice([*LEAST_OVERLAPS, 2]))), -1)]
    boxes = (truths[:, 1:] - np.tile(crop[:2], 2)) / np.tile(crop[2:] - crop[:2], 2)
    inside = (abs(boxes[:, :2] + boxes[:, 2:] - 1) <= 1).all(1)
    image = image.crop(tuple(crop * np.tile(image.size, 2))).resize((SIDE, SIDE), int(random.integers(5)))
    if random.random() < 0.5:
        image, boxes = (
            image.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
            boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [1, 0, 1, 0],
        )
    return torch.from_numpy(np.array(image)), torch.from_numpy(
        np.column_stack([truths[:, 0], boxes.clip(0, 1)])[inside]
    ).float()


def priors_of(block: Block, side: int) -> Any:
    small = block.sizes[0]
    sizes = [(math.sqrt(small * size),) * 2 for size in block.sizes]
    sizes += [(small * math.sqrt(r), small / math.sqrt(r)) for ratio in block.ratios for r in (ratio, 1 / ratio)]
    centres, reach = (np.indices((side, side))[::-1].reshape(2, -1).T[:, None] + 0.5) / side, np.array(sizes) / SIDE / 2
    return np.concatenate([centres - reach, centres + reach], 2).reshape(-1, 4)


def torch_loss(offsets: Any, scores: Any, priors: Any, truths: list[Any]) -> Any:
    import torch
    import torch.nn.functional as F

    labels, boxes = torch.zeros(scores.shape[:2], dtype=torch.long), torch.zeros_like(offsets)
    for image, own in enumerate(truths):
        if len(own):
            table = overlaps(priors, own[:, 1:])
            (best, matches), favourites = table.max(1), table.argmax(0)
            best[favourites], matches[favourites] = 1, torch.arange(len(own))
            labels[image], boxes[image] = own[matches, 0] * (best >= 0.5), own[matches, 1:]
    objects = labels > 0
    (first, last), (low, high) = boxes[objects].split(2, 1), priors.expand_as(boxes)[objects].split(2, 1)
    wanted = torch.cat([(first + last - low - high) / 2 / (high - low), ((last - first) / (high - low)).log()], 1)
    on_offsets = F.smooth_l1_loss(offsets[objects], wanted / torch.tensor(VARIANCES), reduction="sum")
    losses = F.cross_entropy(scores.flatten(0, 1), labels.flatten(), reduction="none").view_as(labels)
    ranks = losses.detach().masked_fill(objects, -1).argsort(1, descending=True).argsort(1)
    kept = objects | (ranks < 3 * objects.sum(1, keepdim=True))
    return (on_offsets + losses[kept].sum()) / objects.sum().clamp(1)


def torch_steps(job: dict[str, Any], waits: list[float]) -> tuple[Callable[[int], None], int]:
    import torch
    from torch import nn

    torch.set_num_threads(job["threads"])
    torch.set_flush_denormal(True)
    paths, random = sorted(Path(job["folder"]).glob("*.jpg")), np.random.default_rng(0)
    body, heads, priors, side = nn.ModuleList(), nn.ModuleDict(), [], SIDE
    for number, b in enumerate(blocks()):
        convolution = nn.Conv2d(b.inputs, b.outputs, b.kernel, b.stride, b.kernel // 2, groups=b.groups, bias=False)
        body.append(nn.Sequential(convolution, nn.BatchNorm2d(b.outputs), nn.ReLU(inplace=True)))
        side = -(-side // b.stride)
        if b.sizes:
            heads[str(number)] = nn.Conv2d(b.outputs, b.priors * (4 + job["classes"]), 1)
            priors.append(torch.from_numpy(priors_of(b, side)).float())
    layout = torch.channels_last if "channels-last" in job["setup"] else torch.contiguous_format
    parameters = [*nn.ModuleList([body, heads]).to(memory_format=layout).parameters()]
    optimizer = torch.optim.SGD(parameters, RATE, MOMENTUM, weight_decay=DECAY, fused=True)

    def predict(x: Any) -> Any:
        found = []
        for number, block in enumerate(body):
            x = block(x)
            if str(number) in heads:
                found.append(heads[str(number)](x).permute(0, 2, 3, 1).reshape(len(x), -1, 4 + job["classes"]))
        return torch.cat(found, 1)

    def batch_of(files: list[Path]) -> tuple[Any, Any]:
        images, truths = zip(*(augmented(path, random) for path in files), strict=True)
        return torch.stack(images), truths

    model = torch.compile(predict) if "compile" in job["setup"] else predict
    workers = -(-job["threads"] // 4)
    batches = iter(torch.utils.data.DataLoader(paths * 1000, job["batch"], num_workers=workers, collate_fn=batch_of))

    def steps(count: int) -> None:
        for _ in range(count):
            images, truths = timed(next, waits)(batches)
            optimizer.zero_grad()
            found = model((images.permute(0, 3, 1, 2) / 127.5 - 1).contiguous(memory_format=layout))
            torch_loss(found[..., :4], found[..., 4:], torch.cat(priors), truths).backward()
            optimizer.step()

    return steps, sum(parameter.numel() for parameter in parameters)


def main(job: dict[str, Any]) -> None:
    waits, times = list[float](), list[float]()
    steps, parameters = {"netrun": netrun_steps, "PyTorch": torch_steps}[job["engine"]](job, waits)
    steps(1)
    waits.clear()
    ms = median_ms(timed(steps, times), job["seconds"])
    print(json.dumps({"ms": ms, "parameters": parameters, "waiting": sum(waits) / sum(times)}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
