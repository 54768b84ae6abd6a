"""The random steps follow their formulas: torchvision's, and those of SSD's fork. An LMDB can be shuffled."""

import colorsys
from pathlib import Path
from random import Random

import numpy as np
import pytest
from google.protobuf import text_format

import netrun
from netrun import NetrunError
from netrun.data.augmentation import colors, windows
from netrun.data.database import open_database, write_database
from netrun.data.samples import Window
from netrun.formats import schema
from netrun.formats.datasets import datum
from tests.helpers import build, data, database, dense, layer, write

# From torchvision 0.28: its adjust_* functions on one image, and quantiles of 10,000 of RandomResizedCrop's windows.
TORCHVISION = np.load(Path(__file__).with_name("torchvision_results.npz"))
IMAGE = TORCHVISION["image"]


def transform(text):
    return text_format.Parse(text, schema.LayerParameter().transform_param)


@pytest.mark.parametrize("case", [name for name in TORCHVISION if " " in name])
def test_colour_jitter_has_torchvisions_formulas(case):
    name, amount = case.split()
    changes = {"brightness": colors.brighten, "contrast": colors.contrast, "saturation": colors.saturate}
    change = changes.get(name, lambda image, hue: colors.turn(image, hue=hue))
    got = colors.recolored(IMAGE, [lambda image: change(image, float(amount))])
    np.testing.assert_allclose(got, TORCHVISION[case], atol=0.52)  # they are rounded to bytes


def test_jitter_draws_torchvisions_ranges_in_any_order():
    p = transform("color_jitter_param { brightness: 1.5 contrast: 0.25 hue: 0.1 }").color_jitter_param
    drawn = [colors.jitters(p, Random(seed)) for seed in range(600)]
    assert len({tuple(step.func for step in steps) for steps in drawn}) == 6
    for change, low, high in (colors.brighten, 0, 2.5), (colors.contrast, 0.75, 1.25), (colors.turn, -0.1, 0.1):
        amounts = [
            value for steps in drawn for step in steps if step.func is change for value in step.keywords.values()
        ]
        np.testing.assert_allclose([min(amounts), max(amounts)], [low, high], atol=(high - low) / 50)


def test_random_resized_crops_are_spread_as_torchvisions_are():
    p = transform("random_aspect_ratio_param { min_area_ratio: 0.08 aspect_ratio_change: 0.75 }")
    p, random = p.random_aspect_ratio_param, Random(0)
    drawn = [windows.any_aspect(300, 500, p, random) for _ in range(10_000)]
    np.testing.assert_allclose(np.quantile(drawn, [0.1, 0.3, 0.5, 0.7, 0.9], axis=0), TORCHVISION["windows"], atol=5)
    p.min_area_ratio = 0.9
    assert list(windows.any_aspect(30, 500, p, random)) == TORCHVISION["fallback"].tolist()


@pytest.mark.parametrize(("saturation", "hue"), [(0.5, 0), (1.5, 0.1), (3, -0.1)])
def test_ssd_changes_saturation_and_hue_in_hsv(saturation, hue):
    def turned(blue, green, red):
        h, s, v = colorsys.rgb_to_hsv(red, green, blue)
        return colorsys.hsv_to_rgb((h + hue) % 1, min(s * saturation, 1), v)[::-1]

    got = colors.recolored(IMAGE, [lambda image: colors.turn(image, saturation, hue)])
    np.testing.assert_allclose(got, np.vectorize(turned)(*IMAGE.astype(float)), atol=0.51)


def test_ssd_adds_brightness_and_multiplies_by_contrast_even_in_grey():
    p = "brightness_prob: 1 brightness_delta: 32 contrast_prob: 1 contrast_lower: 1.5 contrast_upper: 1.5"
    p = transform(f"distort_param {{ {p} hue_prob: 1 hue_delta: 18 random_order_prob: 1 }}").distort_param
    steps = colors.distortions(p, Random(1))
    brighter = np.rint(IMAGE[:1] + steps[0].keywords["offset"]).clip(0, 255)
    np.testing.assert_array_equal(colors.recolored(IMAGE[:1], steps), np.rint(brighter * 1.5).clip(0, 255))


@pytest.mark.parametrize("measure", ["jaccard_overlap", "sample_coverage", "object_coverage"])
def test_a_samplers_windows_meet_its_constraint(measure):
    text = "sampler { min_scale: 0.3 max_scale: 0.8 min_aspect_ratio: 0.5 max_aspect_ratio: 2 } max_sample: 1"
    text = f"batch_sampler {{ {text} sample_constraint {{ min_{measure}: 0.3 max_{measure}: 0.5 }} max_trials: 200 }}"
    samplers = windows.BoxSamplers(text_format.Parse(text, schema.LayerParameter().annotated_data_param).batch_sampler)
    corners, canvas, random = np.float32([[0.2, 0.3, 0.7, 0.8]]), Window(-500, 0, 10**4, 10**4), Random(0)
    top, left, height, width = np.array([samplers.draw(canvas, corners, random) for _ in range(200)]).T / 10**4
    top += 0.05
    shared = (np.minimum(left + width, 0.7) - np.maximum(left, 0.2)) * (
        np.minimum(top + height, 0.8) - np.maximum(top, 0.3)
    )
    whole = {
        "jaccard_overlap": height * width + 0.25 - shared,
        "sample_coverage": height * width,
        "object_coverage": 0.25,
    }
    for values, low, high in (
        (shared / whole[measure], 0.3, 0.5),
        (width / height, 0.5, 2),
        (height * width, 0.09, 0.64),
    ):
        assert low - 2e-3 < values.min() < values.max() < high + 2e-3
    assert samplers.draw(canvas, corners[:0], random) == canvas


@pytest.mark.parametrize(("count", "side"), [(3000, 2), (50, 60)], ids=["in the leaves", "on overflow pages"])
def test_a_database_is_shuffled_anew_in_each_epoch(count, side):
    write_database(Path("db"), [datum.encode(np.full((1, side, side), n % 256, np.uint8), n) for n in range(count)])
    net = build(data("db", count // 2 + 5).replace("backend", "shuffle: true backend"))
    batches = [[array.copy() for array in net.forward().values()] for _ in range(4)]
    images, labels = map(np.concatenate, zip(*batches, strict=True))
    first, second = labels[:count].tolist(), labels[count : 2 * count].tolist()
    assert sorted(first) == sorted(second) == list(range(count)) and sorted(first) != first != second
    np.testing.assert_array_equal(images[:, 0, 0, 0], labels % 256)
    with pytest.raises(NetrunError, match="has lost its record 'gone'"):
        open_database(Path("db")).get([b"gone"])


RANDOM = "crop_size: 6 mirror: true random_aspect_ratio_param { aspect_ratio_change: 0.75 } "
JITTER = "color_jitter_param { brightness: 0.4 contrast: 0.4 saturation: 0.4 hue: 0.1 }"


def test_an_augmented_run_resumes_bit_for_bit():
    database("db", np.random.default_rng(0).integers(0, 256, (7, 3, 9, 11)), np.arange(7) % 2)
    net = data("db", 3, f"{RANDOM} {JITTER} scale: 0.01").replace("backend", "shuffle: true backend")
    write("net.prototxt", net + dense("data", "scores", 2) + layer("SoftmaxWithLoss", "scores label", "loss"))
    options = 'base_lr: 0.01 lr_policy: "fixed" snapshot: 3 snapshot_prefix: "run"'
    whole = netrun.get_solver(write("solver.prototxt", f'net: "net.prototxt" {options}'))
    whole.step(5)
    resumed = netrun.get_solver("solver.prototxt")
    resumed.restore("run_iter_3.solverstate")
    resumed.step(2)
    np.testing.assert_array_equal(resumed.net.params["scores"][0].data, whole.net.params["scores"][0].data)


def test_a_second_database_of_targets_gets_the_same_order_and_windows():
    database("db", np.random.default_rng(0).integers(0, 256, (7, 1, 9, 11)), range(7))
    source = 'data_param { source: "db" batch_size: 5 shuffle: true }'

    def paired(second):
        layers = (
            layer("Data", "", top, f"{source} transform_param {{ {p} }}") for top, p in (("a", RANDOM), ("b", second))
        )
        return build("".join(layers) + layer("EuclideanLoss", "a b", "loss"))

    assert paired(RANDOM + "distort_param {}").forward()["loss"] == 0
    with pytest.raises(NetrunError, match="would not line up .* whose random_aspect_ratio_param differs"):
        paired("crop_size: 6 mirror: true")
