"""Boxes and masks stay on what they mark, whatever is done to their images."""

from pathlib import Path

import numpy as np
import pytest

import netrun
from netrun import NetrunError
from netrun.data.batches import Share
from netrun.data.database import write_database
from netrun.formats import schema
from netrun.formats.datasets import datum, images
from netrun.formats.datasets.targets import Boxes, mask_of
from netrun.formats.definitions.prototxt import read_net
from netrun.layer_types import Context, describe_layer
from tests.helpers import build, data, exact, layer, write

SAMPLERS = "batch_sampler { max_sample: 1 max_trials: 1 }" + "".join(
    "batch_sampler { sampler { min_scale: 0.3 min_aspect_ratio: 0.5 max_aspect_ratio: 2 } "
    f"sample_constraint {{ {constraint} }} max_sample: 1 max_trials: 50 }}"
    for constraint in ("min_jaccard_overlap: 0.1", "min_jaccard_overlap: 0.5", "max_jaccard_overlap: 1")
)
EXPAND = "mirror: true expand_param { prob: 0.5 max_expand_ratio: 3 } "
WARP = "resize_param { height: 40 width: 56 interp_mode: [LINEAR, AREA, NEAREST, CUBIC, LANCZOS4] } "
DISTORT = (
    "distort_param { brightness_prob: 0.5 brightness_delta: 32 hue_prob: 0.5 hue_delta: 18 random_order_prob: 0.5 } "
)
GEOMETRIES = [
    WARP,
    EXPAND + WARP,
    EXPAND + WARP + "crop_size: 32",
    EXPAND + WARP + "crop_h: 24 crop_w: 40",
    EXPAND + "resize_param { resize_mode: FIT_LARGE_SIZE_AND_PAD height: 40 width: 56 }",
    "resize_param { resize_mode: FIT_SMALL_SIZE height: 40 width: 40 } crop_size: 36",
    "random_resize_param { min_size: 40 max_size: 60 } crop_size: 36 mirror: true",
    "random_aspect_ratio_param { min_area_ratio: 0.2 aspect_ratio_change: 0.75 } crop_size: 36 mirror: true",
    "scale_factors: [1, 1.5] crop_size: 36",
]


def scene(seed):
    """A black image with a white rectangle, and the rectangle's corners."""
    random = np.random.default_rng(seed)
    height, width = random.integers(40, 70, 2)
    (top, left), (rows, columns) = random.integers(0, 15, 2), random.integers(18, 25, 2)
    image = np.zeros((3, height, width), np.uint8)
    image[:, top : top + rows, left : left + columns] = 255
    return image, [left / width, top / height, (left + columns) / width, (top + rows) / height]


def boxes_database(count=6):
    scenes = [(*scene(seed), seed) for seed in range(count)]
    records = [datum.encode(image, Boxes(np.float32([[n + 1, 0, *box, n % 2]]))) for image, box, n in scenes]
    write_database(Path("db"), records)


def annotated(transform, samplers="", batch=12, options=""):
    options = f'data_param {{ source: "db" batch_size: {batch} {options} }} annotated_data_param {{ {samplers} }}'
    return layer("AnnotatedData", "", "data label", f"transform_param {{ {transform} }} {options}", name="data")


def outputs(net):
    return [array.copy() for array in net.forward().values()]


def rows_of(table):
    return table[0, 0, table[0, 0, :, 0] >= 0]


@pytest.mark.parametrize("samplers", ["", SAMPLERS], ids=["whole", "sampled"])
@pytest.mark.parametrize("transform", GEOMETRIES, ids=range(len(GEOMETRIES)))
def test_a_box_stays_on_its_object(transform, samplers):
    boxes_database()
    samplers *= "scale_factors" not in transform  # whose windows would be smaller than the crop
    pictures, table = outputs(build(annotated(transform, samplers, 36), backend=exact()))
    boxes, (height, width) = {int(row[0]): row for row in rows_of(table)}, pictures.shape[2:]
    assert len(boxes) > 24
    for number, picture in enumerate(pictures):
        rows, columns = np.nonzero(picture[0] > 127)
        if picture.max() == 255:  # else at most a blurred edge is left
            assert boxes[number][[1, 7]].tolist() == [number % 6 + 1, number % 2]
            seen = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
            # Nearest resizing moves an edge by up to one old pixel, which may be four new ones.
            slack = 4 if "NEAREST" in transform else 1
            np.testing.assert_allclose(boxes[number][3:7] * [width, height, width, height], seen, atol=slack)


@pytest.mark.parametrize("transform", [*GEOMETRIES[1:], "crop_size: 64 mirror: true"], ids=range(len(GEOMETRIES)))
def test_a_mask_stays_on_its_object(transform):
    scenes = [scene(seed)[0] for seed in range(6)]
    write_database(Path("db"), [datum.encode(image, mask_of(image, image[:1] // 255 * 7)) for image in scenes])
    pictures, masks = outputs(build(data("db", 18, transform), backend=exact()))
    assert masks.shape == pictures[:, :1].shape and {0, 7} <= set(np.unique(masks)) <= {0, 7, 255}
    assert ((pictures[:, :1] > 127) != (masks == 7)).mean() < 0.025
    assert not pictures[:, :1][masks == 255].any()


def test_a_record_of_the_fork_is_read_and_written():
    """The bytes follow from the numbers of the fork's fields."""
    image = b"\x0a\x15\x08\x01\x10\x01\x18\x02\x22\x02\x07\x09\x28" + b"\xff" * 9 + b"\x01"
    box = b"\x0d\x00\x00\x00\x3e\x15\x00\x00\x80\x3e\x1d\x00\x00\x00\x3f\x25\x00\x00\x40\x3f\x30\x01"
    record = image + b"\x10\x00\x1a\x1e\x08\x03\x12\x1a\x08\x05\x12\x16" + box
    write_database(Path("db"), [record])
    pictures, table = outputs(build(annotated("", batch=2)))
    assert pictures.tolist() == [[[[7, 9]]]] * 2 and table.shape == (1, 1, 64, 8) and (table[0, 0, 2:] == -1).all()
    assert table[0, 0, :2].tolist() == [[image, 3, 5, 0.125, 0.25, 0.5, 0.75, 1] for image in (0, 1)]
    assert datum.encode(*datum.decode(record)) == record


def test_the_table_grows_for_a_crowd_and_may_be_empty():
    image = np.zeros((1, 4, 4), np.uint8)
    crowds = [Boxes(np.tile(np.float32([1, 0, 0, 0, 1, 1, 0]), (count, 1))) for count in (1, 40, 0)]
    write_database(Path("db"), [datum.encode(image, boxes) for boxes in crowds])
    net = build(annotated("", SAMPLERS[: SAMPLERS.index("}") + 1], batch=1))
    tables = [outputs(net)[1] for _ in crowds]
    assert [(table.shape[2], len(rows_of(table))) for table in tables] == [(32, 1), (128, 40), (32, 0)]


@pytest.mark.parametrize(
    ("emit", "kept"),
    [
        ("", [1, 2, 3]),
        ("emit_constraint {}", [1, 2]),
        ("emit_constraint { emit_type: MIN_OVERLAP emit_overlap: 0.7 }", [1]),
    ],
)
def test_a_crop_drops_boxes_by_the_emit_constraint(emit, kept):
    spans = (0.3, 0.5), (0.15, 0.4), (0, 0.3), (0, 0.25)  # the crop is from 0.25 to 0.75
    rows = np.float32([[n, 0, left, 0.4, right, 0.6, 0] for n, (left, right) in enumerate(spans, 1)])
    write_database(Path("db"), [datum.encode(np.zeros((1, 8, 8), np.uint8), Boxes(rows))])
    table = rows_of(outputs(build(annotated(f"crop_size: 4 {emit}", batch=1), netrun.TEST))[1])
    assert table[:, 1].tolist() == kept
    np.testing.assert_allclose(table[0, 3:7], [0.1, 0.3, 0.5, 0.7], atol=1e-6)


def test_the_canvas_has_the_mean_colour_and_is_not_distorted():
    boxes_database()
    transform = f"expand_param {{ max_expand_ratio: 4 }} mean_value: [10, 20, 30] rgb: true {WARP} {DISTORT}"
    pictures, _ = outputs(build(annotated(transform)))
    assert (pictures == 0).all(1).mean() > 0.6


@pytest.mark.parametrize("options", ["", "shuffle: true"])
def test_a_sample_depends_only_on_the_seed_and_its_position(options):
    boxes_database()

    def loader(batch, seed=1):
        net = build(annotated(EXPAND + WARP + DISTORT, SAMPLERS, batch, options), seed=seed)
        return net.wiring.layers[0].layer.loader

    whole, resumed, rank = loader(16).take().arrays, loader(4), loader(8)
    resumed.skip(2)
    rank.divide(Share(start=1, total=2))
    for other in resumed, rank:
        pictures, _, table = other.take().arrays
        np.testing.assert_array_equal(pictures, whole[0][8 : 8 + len(pictures)])
        later = rows_of(whole[2]) - np.float32([8, *[0] * 7])
        np.testing.assert_array_equal(rows_of(table), later[(later[:, 0] >= 0) & (later[:, 0] < len(pictures))])
    assert (loader(16, seed=2).take().arrays[0] != whole[0]).any()


def test_a_gpu_gets_the_same_batch(gpu):
    boxes_database()
    text = annotated(EXPAND + WARP + DISTORT + "mean_value: 9", SAMPLERS, 4)
    expected = outputs(build(text))
    netrun.set_mode_gpu()
    for got, want in zip(outputs(build(text)), expected, strict=True):
        np.testing.assert_array_equal(got, want)


def test_shapes_are_known_without_the_data():
    text = annotated(WARP + "mean_value: [1, 2, 3]", batch=2)
    spec = read_net(write("net.prototxt", text)).message.layer[0]
    described = describe_layer(spec, Context(Path("net.prototxt")))
    assert described.top_shapes() == [(2, 3, 40, 56), (1, 1, 64, 8)]
    assert described.whole_transform().size == (40, 56)


def listed(kind, options="", transform="", tops="data label", mask=None, line="my photo.png  my mask.png"):
    Path("my photo.png").write_bytes(images.encode(np.arange(72, dtype=np.uint8).reshape(3, 4, 6), "png"))
    palette = np.random.default_rng(0).integers(0, 256, (24, 3)).astype(np.uint8)
    Path("my mask.png").write_bytes(
        mask or images.encode_indices(np.arange(24, dtype=np.uint8).reshape(1, 4, 6), palette)
    )
    field = "dense_image_data_param" if kind == "DenseImageData" else "image_data_param"
    options = f'{field} {{ source: "{write("list.txt", line)}" batch_size: 8 {options} }}'
    return layer(kind, "", tops, f"{options} transform_param {{ {transform} }}", name="data")


@pytest.mark.parametrize(
    ("kind", "options", "transform", "sides"),
    [
        ("DenseImageData", "", "", (4, 6)),
        ("DenseImageData", "mirror: true crop_height: 2 crop_width: 5", "", (2, 5)),
        ("ImageSegData", "label_type: PIXEL", "crop_size: 3 mirror: true", (3, 3)),
    ],
)
def test_a_palette_mask_gives_its_indices(kind, options, transform, sides):
    pictures, masks = outputs(build(listed(kind, options, transform)))
    assert masks.shape == (8, 1, *sides) and len(np.unique(masks, axis=0)) > bool(options)
    np.testing.assert_array_equal(pictures[:, :1], masks)


def test_a_resized_mask_has_no_new_classes():
    mask = images.encode(np.uint8([[[0, 0, 0, 9, 9, 9]] * 4]), "png")
    _, masks = outputs(build(listed("DenseImageData", "new_height: 7 new_width: 11", mask=mask)))
    assert masks.shape == (8, 1, 7, 11) and np.unique(masks).tolist() == [0, 9]


def test_enets_masks_are_smaller_than_their_images():
    pictures, masks = outputs(build(listed("DenseImageData", "label_divide_factor: 2")))
    np.testing.assert_array_equal(masks, pictures[:, :1, ::2, ::2])


def test_deeplab_pads_a_small_image_and_tells_its_size():
    text = listed(
        "ImageSegData", "label_type: PIXEL ignore_label: -1", "crop_size: 6 mean_value: 5", "data label sides"
    )
    pictures, masks, sides = outputs(build(text, netrun.TEST))
    assert (masks[:, :, 4:] == -1).all() and not pictures[:, :, 4:].any() and sides.tolist() == [[[[4, 6]]]] * 8
    np.testing.assert_array_equal(pictures[:, :1, :4] + 5, masks[:, :, :4])


@pytest.mark.parametrize(
    ("options", "line", "label"), [("", "my photo.png 3", 3), ("label_type: NONE", "my photo.png", 255)]
)
def test_deeplab_fills_a_mask_with_one_label(options, line, label):
    assert (outputs(build(listed("ImageSegData", options, line=line)))[1] == label).all()


def test_an_edge_map_is_rounded():
    mask = images.encode(np.uint8([[[0, 1, 127, 128, 200, 255]] * 4]), "png")
    assert outputs(build(listed("ImageLabelmapData", mask=mask)))[1][0, 0, 0].tolist() == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"line": "my photo.png"}, r"list.txt:1\): the path of its mask is missing"),
        ({"line": "my photo.png gone.png"}, r"list.txt:1\): the mask 'gone.png': cannot read"),
        ({"line": "my photo.png my photo.png"}, "has colours but no palette"),
        ({"mask": images.encode(np.zeros((1, 3, 3), np.uint8), "png")}, "it is 4 x 6, but its mask is 3 x 3"),
        ({"options": "crop_height: 2"}, "both crop_height and crop_width"),
        ({"transform": "resize_param { height: 3 }"}, "needs a height and a width"),
        ({"transform": "random_aspect_ratio_param {}"}, "needs the size to resize to"),
        ({"transform": "color_jitter_param { hue: 18 }"}, "hue must be from 0 to 0.5"),
    ],
)
def test_faults_are_named(arguments, message):
    with pytest.raises(NetrunError, match=message):
        build(listed("DenseImageData", **arguments)).forward()


def test_records_of_two_kinds_are_named():
    image = np.zeros((1, 4, 4), np.uint8)
    boxes = schema.AnnotatedDatum(datum=schema.Datum.FromString(datum.encode(image)), type="BBOX")
    write_database(Path("db"), [boxes.SerializeToString(), datum.encode(image, 1)])
    with pytest.raises(NetrunError, match="'00000001' of db has one label, but others in its batch have boxes"):
        build(annotated("", batch=2)).forward()


@pytest.mark.parametrize("order", [1, -1], ids=["bgr", "rgb"])
@pytest.mark.parametrize("crop", ["", "crop_size: 8", "crop_h: 6 crop_w: 30"])
def test_a_mean_image_lies_over_the_uncropped_image(crop, order):
    image = np.random.default_rng(0).integers(10, 256, (3, 12, 16), np.uint8)
    write_database(Path("db"), [datum.encode(image, mask_of(image, image[:1] % 2))])
    np.save("mean.npy", (image - np.float32([1, 2, 3])[:, None, None])[::order])
    transform = f'mean_file: "mean.npy" mirror: true scale: 2 rgb: {int(order < 0)} {crop}'
    pictures, masks = outputs(build(data("db", 8, transform), backend=exact()))
    assert (pictures == np.where(masks == 255, 0, np.array([2, 4, 6])[::order, None, None])).all()
