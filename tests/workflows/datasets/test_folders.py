"""Folders of classes, boxes and masks, as tools and people keep them."""

import json
import unicodedata
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from click.testing import CliRunner

from netrun import NetrunError
from netrun.cli import netrun as commands
from netrun.data.database import open_database
from netrun.formats import limits
from netrun.formats.datasets import datum, images
from netrun.formats.datasets.class_names import read_class_names
from netrun.workflows.datasets.dataset import RecordFormat, build_dataset
from netrun.workflows.datasets.folders import hold_out, read_folder
from tests.helpers import build, data
from tests.pictures import encoded

PHOTO = encoded(np.random.default_rng(0).integers(0, 256, (20, 40, 3)).astype(np.uint8), ".jpg")
BOXES = [[2, 0.1, 0.25, 0.5, 0.75, 0], [1, 0.5, 0, 1, 0.5, 0]]  # a dog, and a café
OBJECT = "<object><name>{}</name><bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox></object>"
SIZE = "<size><width>40</width><height>20</height></size>"
VOC = f"<annotation>{SIZE}{OBJECT.format('dog', 4, 5, 20, 15)}{OBJECT.format('café', 20, 0, 40, 10)}</annotation>"
YOLO, NAMES = "1 0.3 0.5 0.4 0.5\n0 0.75 0.25 0.5 0.5\n", "café\ndog\n"
KITTI_LINE = "{} 0.00 0 -1.57 {} 1.65 1.67 3.64 -0.65 1.71 46.70 -1.59\n"
KITTI = KITTI_LINE.format("dog", "4.00 5.00 20.00 15.00") + KITTI_LINE.format("café", "20 0 40 10")


def coco(name="a.jpg", **changes):
    boxes = [(7, [4, 5, 16, 10]), (3, [20, 0, 20, 10])]
    content = {
        "images": [{"id": 1, "file_name": name, "height": 20, "width": 40}],
        "categories": [
            {"id": 7, "name": "dog", "supercategory": "all"},
            {"id": 3, "name": "café"},
            {"id": 0, "name": "all"},
        ],
        "annotations": [{"image_id": 1, "category_id": label, "bbox": box} | changes for label, box in boxes],
    }
    return json.dumps(content)


def labelme(*shapes):
    shapes = [dict(zip(("label", "shape_type", "points", "group_id"), shape, strict=False)) for shape in shapes]
    return json.dumps({"shapes": shapes, "imagePath": "..\\a.jpg", "imageHeight": 20, "imageWidth": 40})


DOG, CAFE = ("dog", "rectangle", [[20, 15], [4, 5]]), ("café", None, [[20, 0], [40, 0], [40, 10]])


def folder(files):
    for name, content in files.items():
        (path := Path("set", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return "set"


def photos(*names):
    return dict.fromkeys(names, PHOTO)


def stored(name):
    return [datum.decode(value) for _, value in open_database(Path(name)).items()]


def names_in(dataset):
    return {split: [example.name for example in examples] for split, examples in dataset.splits.items()}


SAME_BOXES = {
    "voc": {"a.xml": VOC},
    "voc with a mark and a blank line": {
        "a.xml": '\ufeff<?xml version="1.0"?>' + VOC,
        "notes.xml": "\n<?xml version='1.0'?><a/>",
    },
    "voc in utf-16": {"a.xml": VOC.encode("utf-16")},
    "voc in latin-1": {"a.xml": ("<?xml version='1.0' encoding='ISO-8859-1'?>" + VOC).encode("latin-1")},
    "voc without a size": {"a.xml": VOC.replace(">40</w", ">0</w")},
    "voc with spaces and decimals": {"a.xml": VOC.replace(">dog<", ">\n dog <").replace(">4<", "> 4.0\n<")},
    "voc with parts": {
        "a.xml": VOC.replace("</name>", "</name>" + OBJECT.format("head", 1, 1, 2, 2).replace("object", "part"))
    },
    "voc dragged backwards": {"a.xml": VOC.replace("xmin", "X").replace("xmax", "xmin").replace("X", "xmax")},
    "voc named otherwise": {"b.xml": VOC.replace("<size>", "<filename>C:\\mine\\A.JPG</filename><size>")},
    "voc with a namespace": {"a.jpg.xml": VOC.replace("<annotation", "<annotation xmlns='urn:x'")},
    "voc from macos": {"a.xml": unicodedata.normalize("NFD", VOC), "._a.xml": b"\0\5", "__MACOSX/a.xml": b"\0"},
    "coco": {"labels.json": coco(), "settings.json": "{broken"},
    "coco with text for numbers": {"labels.json": coco("photos\\a.jpg", image_id="1").replace("16,", '"16",')},
    "coco in utf-16": {"labels.json": coco().encode("utf-16")},
    "kitti": {"a.txt": KITTI + KITTI_LINE.format("DontCare", "1 1 2 2"), "readme.txt": "Labels"},
    "kitti from windows, with scores": {"a.txt": "\ufeff" + KITTI.replace("\n", "\t0.9 \r\n\r\n")},
    "labelme": {"a.json": labelme(DOG, CAFE, ("__ignore__", "circle", [[1, 1], [2, 2]]))},
    "labelme with parts and a line": {
        "a.json": labelme(
            ("dog", "circle", [[9, 10], [12, 14]], 0), (*DOG[:2], [[9, 9], [20, 12]], 0), CAFE, ("dog", "line", DOG[2])
        )
    },
    "yolo": {"a.txt": YOLO, "classes.txt": NAMES},
    "yolo from windows": {"a.txt": "\ufeff" + YOLO.replace("\n", " \r\n\r\n").replace(" ", "\t"), "obj.names": NAMES},
    "yolo with decimal commas": {"a.txt": YOLO.replace(".", ","), "data.yaml": "names: [café, dog]"},
    "yolo as csv": {"a.txt": YOLO.replace(" ", ","), "data.yaml": "names:\n  0: café # hot\n  1: 'dog'"},
    "yolo with confidences": {"a.txt": YOLO.replace("\n", " 0.9\n"), "classes.txt": NAMES},
    "yolo outlines": {"a.txt": "1 .1 .25 .5 .25 .3 .75\n0 .5 0 1 0 1 .5 .5 .5", "classes.txt": NAMES},
    "yolo keypoints": {"a.txt": YOLO.replace("\n", " 0 0\n"), "pose.yaml": "kpt_shape: [1, 2]\nnames:\n- café\n- dog"},
}


@pytest.mark.parametrize("files", SAME_BOXES.values(), ids=SAME_BOXES)
def test_every_way_of_saving_boxes_gives_the_same_ones(files):
    dataset = read_folder(folder(photos("a.jpg") | files))
    [example] = dataset.splits["train"]
    assert (dataset.kind, dataset.classes, example.image) == ("boxes", ["background", "café", "dog"], "set/a.jpg")
    np.testing.assert_allclose(example.boxes, BOXES, atol=1e-6)


LAYOUTS = {
    "voc": photos("JPEGImages/a.jpg", "JPEGImages/b.jpg")
    | {"Annotations/a.xml": VOC, "Annotations/b.xml": VOC, "ImageSets/Segmentation/val.txt": "a"}
    | {"ImageSets/Main/trainval.txt": "a\nb", "ImageSets/Main/train.txt": "a", "ImageSets/Main/val.txt": "b"},
    "coco": photos("train2017/a.jpg", "val2017/a.jpg")
    | {f"annotations/{name}2017.json": coco() for name in ("instances_train", "instances_val", "person_keypoints_val")},
    "coco with one folder": photos("images/a.jpg", "images/b.jpg")
    | {"train.json": coco(), "val.json": coco("b.jpg"), "all.json": coco()},
    "roboflow": photos("train/a.jpg", "valid/a.jpg") | {"train/_a.coco.json": coco(), "valid/_a.coco.json": coco()},
    "digits": photos("train/images/a.jpg", "val/images/a.jpg")
    | {"train/labels/a.txt": KITTI, "val/labels/a.txt": KITTI},
    "kitti": photos("training/image_2/a.jpg", "training/image_2/b.jpg", "training/image_3/a.jpg")
    | {"training/label_2/a.txt": KITTI, "training/label_2/b.txt": "", "training/calib/a.txt": "P0: " + "0.0 " * 12}
    | {"ImageSets/train.txt": "a", "ImageSets/val.txt": "b"},
    "ultralytics": photos("images/train/a.jpg", "images/val/a.jpg", "preview.jpg")
    | {"labels/train/a.txt": YOLO, "labels/val/a.txt": YOLO},
    "autosplit": photos("images/a.jpg", "images/b.jpg")
    | {"labels/a.txt": YOLO, "labels/b.txt": YOLO}
    | {"autosplit_train.txt": "./images/a.jpg", "autosplit_val.txt": "./images/b.jpg"},
    "cvat": photos("obj_train_data/a.jpg", "obj_train_data/b.jpg")
    | {"obj_train_data/a.txt": YOLO, "obj_train_data/b.txt": YOLO, "valid.txt": "data/obj_train_data/b.jpg"},
    "darknet": photos("obj/a.jpg", "obj/b.jpg")
    | {"obj/a.txt": YOLO, "obj/b.txt": YOLO, "train.txt": "data/obj/a.jpg", "valid.txt": "C:\\data\\obj\\b.jpg"},
}


@pytest.mark.parametrize("files", LAYOUTS.values(), ids=LAYOUTS)
def test_the_usual_layouts_give_their_splits(files):
    first, second = [name for name in files if name.endswith(".jpg")][:2]
    assert names_in(read_folder(folder(files))) == {"train": [first], "val": [second]}


def test_given_classes_number_the_boxes_and_a_yolo_image_may_show_nothing():
    files = photos("a.jpg", "b.jpg") | {"a.txt": YOLO}
    assert read_folder(folder(files)).classes == ["background", "0", "1"]
    assert read_folder("set", ["__background__", "x", "y"]).splits["train"][0].boxes[:, 0].tolist() == [2, 1]
    dataset = read_folder(folder({"classes.txt": NAMES}), ["dog", "cat", "café"])
    assert [example.boxes[:, 0].tolist() for example in dataset.splits["train"]] == [[1, 3], []]


def test_a_box_that_is_called_background_does_not_get_label_0():
    dataset = read_folder(folder(photos("a.jpg") | {"a.txt": YOLO, "classes.txt": "background\ndog"}))
    assert dataset.classes == read_folder("set", dataset.classes).classes == ["background", "background", "dog"]
    assert dataset.splits["train"][0].boxes[:, 0].tolist() == [2, 1]


DEEP = limits.MOST_NESTING + 1
FAULTS = [
    ({"b.xml": VOC}, r"b.xml: its image is not in set"),
    ({"a.xml": VOC.replace(">20</xmin", ">50</xmin")}, r"a.xml: the box of 'café' at \(50, 0, 40, 10\) is outside"),
    ({"a.xml": VOC.replace(">4<", ">4,5<")}, "a.xml: the xmin of object 1 is '4,5', which is not a number"),
    ({"a.xml": VOC.replace(">4<", ">nan<")}, "is not a number"),
    ({"a.xml": VOC.replace("<xmin>4</xmin>", "")}, "the xmin of object 1 is missing"),
    ({"a.xml": VOC[:99]}, "a.xml is not well-formed XML"),
    ({"a.xml": "<a>" * DEEP + "</a>" * DEEP}, "a.xml is nested past the limit of 32"),
    ({"a.xml": VOC, "classes.txt": "dogs\ncafé"}, "a.xml: the class 'dog' is unknown; did you mean 'dogs'"),
    ({"a.xml": VOC.replace(SIZE, "<size><width>20</width><height>40</height></size>")}, "EXIF"),
    ({"a.xml": VOC, "old/a.xml": VOC}, "old/a.xml: its image set/a.jpg is also that of set/a.xml"),
    ({"a.xml": VOC, "a.png": PHOTO}, "its image may be set/a.jpg or set/a.png"),
    ({"c.json": coco("b.jpg")}, "c.json: its image 'b.jpg' is not in set"),
    ({"val/c.json": coco(), "val/b.jpg": PHOTO, "train/a.jpg": PHOTO, "a.jpg": None}, "its image 'a.jpg' is not in"),
    ({"c.json": coco(category_id=9)}, "annotation 1 has the category_id 9, which no category has"),
    ({"c.json": coco(bbox=[1, 2, 3])}, "annotation 1 has no bbox of four numbers"),
    ({"c.json": coco()[:-9]}, "c.json is not valid JSON"),
    ({"c.json": coco(notes="]" * 99, x=json.loads("[" * DEEP + "]" * DEEP))}, "c.json is nested past the limit"),
    ({"a.json": labelme(("dog", "circle", [[1, 2]]))}, "a.json: shape 1 has too few points for a circle"),
    ({"a.json": labelme(("dog", "polygon", [1, 2]))}, "a.json: shape 1 has no list of points"),
    ({"a.json": labelme(DOG), "b.json": labelme(DOG).replace("a.jpg", "b.jpg")}, "b.json: its image '../b.jpg' is not"),
    ({"a.txt": KITTI, "b.txt": KITTI}, "b.txt: its image is not in set"),
    ({"a.txt": KITTI + "big dog" + " 0" * 13}, "a.txt:3: a value is 'dog', which is not a number"),
    ({"a.txt": KITTI + "dog 4 5 20 15"}, "a.txt:3: expected a class and 14 numbers"),
    ({"image_2/a.jpg": PHOTO, "label_2/a.csv": "1"}, "no masks, for the images in 'image_2'"),
    ({"a.txt": YOLO, "b.txt": YOLO}, "b.txt: its image is not in set"),
    ({"a.txt": YOLO + "0 0.5 0.5"}, "a.txt:3: expected a class"),
    ({"a.txt": "0 12 10 8 10"}, r"a.txt: the box of '0' at \(8, 5, 16, 15\) is outside"),
    ({"a.txt": YOLO, "classes.txt": "café"}, "a.txt has the class 1, but only 1 have names"),
    ({"a.txt": YOLO, "data.yaml": "names: " + "[" * DEEP + "]" * DEEP}, "data.yaml is nested past the limit"),
    ({"a.txt": YOLO, "data.yaml": "names: [a"}, "data.yaml is not valid YAML"),
    ({"a.txt": YOLO, "x/classes.txt": NAMES, "y/classes.txt": "dog"}, "number the classes differently"),
    ({"images/a.jpg": PHOTO, "labels/a.csv": "1"}, "no masks, for the images in 'images'"),
    ({"train/a.jpg": PHOTO, "test/a.jpg": PHOTO}, "no masks, for the images in 'test'"),
    ({"masks/a.png": PHOTO}, "the mask 'set/masks/a.png': .*colours but no palette.*class_dict.csv"),
]


@pytest.mark.parametrize(("files", "message"), FAULTS, ids=range(len(FAULTS)))
def test_a_fault_is_named_by_its_file(files, message):
    with pytest.raises(NetrunError, match=message):
        read_folder(folder({name: content for name, content in (photos("a.jpg") | files).items() if content}))


def test_a_huge_annotation_is_refused_unread():
    with Path(folder(photos("a.jpg")), "a.xml").open("wb") as file:
        file.truncate(limits.MOST_TEXT_BYTES + 1)
    with pytest.raises(NetrunError, match="a.xml is past the limit of 16 MiB"):
        read_folder("set")


def test_odd_boxes_are_clipped_or_dropped_and_bad_files_may_be_skipped(caplog):
    odd = (
        VOC.replace(">40</xmax", ">60</xmax")
        .replace(">15<", ">5<")
        .replace("café</name>", "cat</name><difficult>1</difficult>")
    )
    dataset = read_folder(folder(photos("a.jpg", "b.jpg", "c.jpg") | {"a.xml": odd, "b.xml": "<"}), skip_bad=True)
    assert [example.boxes.tolist() for example in dataset.splits["train"]] == [[[1, 0.5, 0, 1, 0.5, 1]]]
    assert dataset.skipped == 1
    for words in "has no area", "is clipped", "Skipping", "'set/b.jpg' and 1 more, with no annotation":
        assert words in caplog.text


def test_boxes_are_stored_with_a_label_map_and_a_turned_photo_upright():
    turned, exif = PIL.Image.new("RGB", (20, 40)), PIL.Image.Exif()
    exif[0x112] = 6
    turned.save(Path(folder(LAYOUTS["voc"]), "JPEGImages/b.jpg"), exif=exif)
    result = CliRunner().invoke(commands, "dataset set db val_db", catch_exceptions=False)
    assert result.output.endswith("Wrote 1 records to db and 1 to val_db\n")
    assert read_class_names(Path("db/labelmap.prototxt")) == read_class_names(Path("val_db/classes.txt"))
    for image, boxes in *stored("db"), *stored("val_db"):
        assert image.shape == (3, 20, 40)
        np.testing.assert_allclose(np.delete(boxes.rows, 1, axis=1), BOXES[::-1])
    assert PHOTO in next(open_database(Path("db")).items())[1]
    assert build_dataset("set", "both", split="trainval").records == 2


MASK = np.tile(np.uint8([0] * 16 + [1] * 16 + [2] * 8), (20, 1))
COLORS = np.uint8([[0, 0, 0], [200, 0, 0], [0, 90, 0]])
CODINGS = {
    "grey": ({"masks/a.png": encoded(MASK)}, ["0", "1", "2"], MASK),
    "palette": (
        {"SegmentationClass/a.png": images.encode_indices(MASK[None], COLORS), "classes.txt": "x\ny\nz"},
        list("xyz"),
        MASK,
    ),
    "beside": ({"images/a_mask.png": encoded(np.dstack([MASK] * 3))}, ["0", "1", "2"], MASK),
    "0 and 255": ({"gt/A.PNG": encoded((MASK == 1) * np.uint8(255))}, ["background", "foreground"], MASK == 1),
    "jpeg": (
        {"masks/a.jpg": encoded((MASK == 1) * np.uint8(255), ".jpg"), "classes.txt": "polyp"},
        ["background", "polyp"],
        MASK == 1,
    ),
    "table": (
        {
            "labels/a_L.png": encoded(COLORS[MASK][..., ::-1]),
            "class_dict.csv": 'Colours\nB;"Name";Red;g\n0;x; 0; 0\n;;;\n0;"y";200.0;0\n0;z;0;90',
        },
        list("xyz"),
        MASK,
    ),
    "cvat": (
        {
            "masks/a.png": encoded(COLORS[MASK][..., ::-1]),
            "labelmap.txt": "# label\nx:0,0,0::\ny:200,0,0::\nz:0,90,0::",
        },
        list("xyz"),
        MASK,
    ),
}


@pytest.mark.parametrize(("files", "classes", "mask"), CODINGS.values(), ids=CODINGS)
def test_masks_give_class_numbers(files, classes, mask):
    build_dataset(folder(photos("images/a.jpg") | files), "db")
    assert read_class_names(Path("db/classes.txt")) == classes
    np.testing.assert_array_equal(stored("db")[0][1].values[0], mask)


def test_masks_may_be_renumbered_ignored_and_shrunk():
    files = photos("train/a.jpg", "val/a.jpg") | {f"{split}annot/a.png": encoded(MASK) for split in ("train", "val")}
    with pytest.raises(NetrunError, match="trainannot/a.png' has the number 2.*--ignore-label 2"):
        build_dataset(folder(files | {"classes.txt": "x\ny"}), "db")
    Path("other.txt").write_text("y\nx")
    build_dataset("set", "db", RecordFormat(shorter_side=5), classes="other.txt", ignore_label=2, split="val")
    outputs = build(data("db", 2)).forward()
    assert (
        outputs["data"].shape == (2, 3, 5, 10) and outputs["label"][0, 0, 0].tolist() == [1] * 4 + [0] * 4 + [255] * 2
    )


def test_a_list_may_have_masks_or_several_labels():
    folder(photos("my a.jpg") | {"my a.png": encoded(MASK), "masks.txt": "my a.jpg my a.png"})
    build_dataset("set/masks.txt", "masks")
    np.testing.assert_array_equal(stored("masks")[0][1].values[0], MASK)
    Path("set/labels.txt").write_text("my a.jpg 1 0.5\nmy a.jpg\t-2 1e3")
    build_dataset("set/labels.txt", "labels")
    assert build(data("labels", 2)).forward()["label"].tolist() == [[1, 0.5], [-2, 1000]]
    Path("set/labels.txt").write_text("my a.jpg 1 0.5\nmy a.jpg 1")
    with pytest.raises(NetrunError, match="labels.txt:2: expected an image's path and 2 numbers"):
        build_dataset("set/labels.txt", "ragged")


CLASS_FOLDERS = [
    (["bus/a.JPG", "train/a.jpeg", "train/a.txt", "Thumbs.db"], ["bus", "train"], {"train": 2}),
    (["bus/red/a.jpg", "car/red/a.jpg", "train/red/a.jpg"], ["bus", "car", "train"], {"train": 3}),
    (["Training/x/a.jpg", "valid/x/a.jpg", "valid/y/a.jpg", "test/a.jpg"], ["x", "y"], {"train": 1, "val": 2}),
    (
        ["zip/seg_train/seg_train/x/a.jpg", "zip/seg_test/seg_test/x/a.jpg", "__MACOSX/x/a.jpg"],
        ["x"],
        {"train": 1, "test": 1},
    ),
    (["mask/1.png", "no_mask/1.png", "other/1.png", "other/1_mask.png"], ["mask", "no_mask", "other"], {"train": 4}),
    (["train/cafe\u0301/a.jpg", "val/caf\u00e9/a.jpg"], ["caf\u00e9"], {"train": 1, "val": 1}),
]


@pytest.mark.parametrize(("names", "classes", "counts"), CLASS_FOLDERS, ids=range(len(CLASS_FOLDERS)))
def test_class_folders_as_people_keep_them(names, classes, counts):
    dataset = read_folder(folder(photos(*names)))
    assert (dataset.kind, dataset.classes) == ("classes", classes)
    assert {split: len(examples) for split, examples in dataset.splits.items()} == counts


def test_any_pixels_are_stored_as_colour_and_a_broken_file_is_named(caplog):
    files = {"x/grey.png": encoded(MASK), "x/alpha.PNG": encoded(np.dstack([MASK] * 4)), "y/broken.jpg": PHOTO[:99]}
    with pytest.raises(NetrunError, match="'set/y/broken.jpg': its image cannot be decoded"):
        build_dataset(folder(files | {"y/phone.HEIC": b"?"}), "db")
    assert build_dataset("set", "db", RecordFormat(encoded=True, skip_bad=True)) == (2, 1)
    assert [image.shape for image, _ in stored("db")] == [(3, 20, 40)] * 2 and "phone.HEIC" in caplog.text


def test_the_same_share_of_each_class_is_held_out_but_never_its_last_image():
    folder(photos(*(f"{name}/{n}.jpg" for name, count in (("x", 20), ("y", 2), ("z", 1)) for n in range(count))))
    examples = read_folder("set").splits["train"]
    kept, held = hold_out(examples, 0.25)
    assert [each.label for each in held] == [0] * 5 + [1] and sorted(kept + held) == sorted(examples)
    assert sorted(hold_out(examples[::-1], 0.25)[1]) == sorted(held) != sorted(hold_out(examples, 0.25, seed=1)[1])
    build_dataset("set", "db", val_target="val_db", hold_out=0.5)
    assert (len(stored("db")), len(stored("val_db"))) == (12, 11)


def grey(*values):
    return encoded(np.resize(np.uint8(values), (20, 40)), ".png")


def test_a_few_yolo_files_without_images_are_named_and_left_out(caplog):
    files = photos(*(f"images/{n}.jpg" for n in range(20))) | {f"labels/{n}.txt": YOLO for n in range(21)}
    assert len(read_folder(folder(files)).splits["train"]) == 20
    assert "'set/labels/20.txt', whose image is not in set" in caplog.text


def test_a_split_or_a_coco_file_that_is_left_out_is_named(caplog):
    read_folder(folder(photos("train/a.jpg", "val/b.jpg", "c/c.jpg") | {"train.json": coco(), "c.json": coco("c.jpg")}))
    assert "'set/val/b.jpg', with no annotation" in caplog.text
    assert "'set/c.json', in none of" in caplog.text


def test_trainval_needs_no_val():
    lists = {"ImageSets/Main/trainval.txt": "a", "ImageSets/Main/test.txt": "b"}
    source = folder(photos("a.jpg", "b.jpg") | {"a.xml": VOC, "b.xml": VOC} | lists)
    build_dataset(source, "db", split="trainval", val_target="test_db")
    assert [[key[-5:] for key, _ in open_database(Path(db)).items()] for db in ("db", "test_db")] == [
        [b"a.jpg"],
        [b"b.jpg"],
    ]


def test_labelme_shapes_make_masks():
    ignored = "__ignore__", "circle", [[10, 10], [12, 10]]
    source = folder(photos("a.jpg") | {"a.json": labelme(DOG, CAFE, ignored)})
    dataset = read_folder(source, ["__ignore__", "_background_", "dog", "café"], kind="masks")
    [mask] = dataset.splits["train"][0].read_mask()
    assert dataset.classes == ["_background_", "dog", "café"]
    assert mask[[19, 14, 1, 9, 10], [0, 5, 38, 24, 10]].tolist() == [0, 1, 2, 0, 255]
    folder({"a.json": labelme(("lane", "line", DOG[2]))})
    with pytest.raises(NetrunError, match="a.json': its 'lane' is a line, but only"):
        build_dataset(source, "db", kind="masks")


def test_masks_with_soft_edges_are_black_and_white():
    dataset = read_folder(folder(photos("images/a.jpg") | {"masks/a.png": grey(0, 30, 230, 245, 251, 255)}))
    assert dataset.classes == ["background", "foreground"]
    assert dataset.splits["train"][0].read_mask().ravel()[:6].tolist() == [0, 0, 1, 1, 1, 1]


def test_masks_are_never_taken_by_number_against_their_names():
    source = folder(photos("images/a.jpg") | {"masks/a.png": grey(0, 1, 2), "classes.txt": "sky\ncat\ndog\nvoid"})
    assert read_folder(source, ["sky", "cat", "dog"]).splits["train"][0].read_mask()[0, 0, :3].tolist() == [0, 1, 2]
    with pytest.raises(NetrunError, match="the class 'void' is unknown"):
        read_folder(source, ["sky", "dog", "cat"])


def test_the_copies_of_a_photograph_are_held_out_together():
    names = [f"cat/{photo}_jpg.rf.{photo}f{copy}.jpg" for photo in range(10) for copy in range(3)]
    train, held = hold_out(read_folder(folder(photos(*names))).splits["train"])
    assert len(held) == 6 and {each.name[4] for each in held}.isdisjoint(each.name[4] for each in train)
