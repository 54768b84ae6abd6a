"""The commands that make data sets, or work something out from one, under netrun's names and under Caffe's."""

import dataclasses
from pathlib import Path
from typing import Any

import click

from netrun.cli.group import netrun
from netrun.cli.options import flags, image_flags, shape_flag
from netrun.cli.options.flags import BACKEND, CaffeProgram, flag, note_backend
from netrun.cli.output.progress import shown_progress
from netrun.logs import log

SIDE = click.IntRange(0, 2**15)


@netrun.command()
@click.argument("source")
@click.argument("target", metavar="LMDB")
@click.argument("val_target", metavar="[VAL_LMDB]", required=False)
@flag("hold_out", type=float, metavar="SHARE", help="For VAL_LMDB. Default: the source's own val or test, or else 0.2.")
@flag("root", metavar="DIR", help="The folder that a list's paths start from.")
@flag("classes", metavar="FILE", help="The classes in the order of their labels: one a line, or a label map.")
@flag("split", type=click.Choice(["train", "val", "trainval", "test"]), help="Default: train.")
@flag("kind", type=click.Choice(["classes", "boxes", "masks"]), help="What to read, where a folder has several.")
@flag("ignore_label", type=int, metavar="N", help="The number in masks that marks unlabelled pixels, besides 255.")
@click.option("--shuffle/--no-shuffle", "-shuffle", default=None, help="Default: only for folders of images.")
@flag("seed", type=int, default=0, help="Of the shuffle, and of what is held out.")
@flag("gray", is_flag=True, help="Store one channel, not three.")
@flag("resize_height", type=SIDE, default=0, metavar="PIXELS")
@flag("resize_width", type=SIDE, default=0, metavar="PIXELS")
@flag("shorter_side", type=SIDE, default=0, metavar="PIXELS", help="Shrink larger images to this, keeping their shape.")
@flag("encoded", is_flag=True, help="Store each image in its file format, not as pixels.")
@flag("encode_type", default="", metavar="png|jpg", help="Store every image in this format.")
@flag("check_size", is_flag=True, help="Insist that all images have one size.")
@flag("skip_bad", is_flag=True, help="Leave out the images and annotations that cannot be read.")
def dataset(root: str | None, **options: Any) -> None:
    """Build an LMDB from images and their labels, boxes or masks.

    SOURCE is a folder of class folders; of Pascal VOC, COCO, KITTI or YOLO annotations; of images and masks; or of
    MNIST or CIFAR files. Or it is a file with `PATH LABEL...` or `PATH MASK` on each line.
    """
    _build(root=root.removesuffix("/") + "/" if root else "", **options)


def _build(target: str, **options: Any) -> None:
    from netrun.data.database import open_database
    from netrun.workflows.datasets.dataset import RecordFormat, build_dataset

    stored = {field.name: options.pop(field.name, field.default) for field in dataclasses.fields(RecordFormat)}
    with shown_progress("files") as progress:
        records, skipped = build_dataset(target=target, conversion=RecordFormat(**stored), progress=progress, **options)
    if val_target := options.get("val_target"):
        held = open_database(Path(val_target)).size
        records, target = records - held, f"{target} and {held:,} to {val_target}"
    click.echo(f"Wrote {records:,} records to {target}" + f", and skipped {skipped:,}" * bool(skipped))


@netrun.command()
@click.argument("source", metavar="DATABASE")
@click.argument("target", metavar="[OUT]", required=False)
def mean(source: str, target: str | None) -> None:
    """Print a database's mean_value, and write its mean image to OUT (.binaryproto or .npy)."""
    for value in _channel_means(source, target):
        click.echo(f"mean_value: {value:g}")


def _channel_means(source: str, target: str | None) -> list[float]:
    from netrun.workflows.datasets.mean import compute_mean

    with shown_progress("files") as progress:
        return compute_mean(source, target, progress).mean((1, 2), "float64").tolist()


@netrun.command()
@click.argument("model")
@click.argument("weights")
@click.argument("blobs")
@click.argument("targets", metavar="OUTS")
@click.argument("images", nargs=-1)
@image_flags.preprocessing
@shape_flag.input_shape
@flag("iterations", type=click.IntRange(1), help="Batches to run. Default: exactly one pass over the data.")
@flags.allow_unfilled
@flags.net_layers
@flags.device
def features(**options: Any) -> None:
    """Store a net's blobs for IMAGES, or for its TEST data, as .npy, HDF5 (.h5) or an LMDB (any other name).

    WEIGHTS, BLOBS and OUTS are separated by commas. Each blob has its own OUT, or all go into one HDF5 file.
    """
    _extract(**options)


def _extract(model: str, weights: str, blobs: str, targets: str, **options: Any) -> None:
    from netrun.workflows.features import extract_features

    with shown_progress("batches") as progress:
        counts = extract_features(
            model, weights.split(","), blobs.split(","), targets.split(","), progress=progress, **options
        )
    for name, count in counts.items():
        click.echo(f"Wrote {count:,} rows of {name}")


@netrun.command()
@click.argument("model", metavar="NET")
def vocabulary(model: str) -> None:
    """Print the words that a net's TextData layer numbers, one a line, from word 0 on.

    NET may also be a caffemodel, which holds the words that it was trained with.
    """
    from netrun.workflows.datasets import vocabulary as workflow

    click.echo("\n".join(workflow.vocabulary(model)).encode())


@netrun.command("convert_imageset", cls=CaffeProgram, hidden=True)
@click.argument("root", metavar="ROOTFOLDER/")
@click.argument("source", metavar="LISTFILE")
@click.argument("target", metavar="DB_NAME")
@flag("backend", type=BACKEND, default="lmdb")
@flag("shuffle", type=bool, default=False)
@flag("gray", type=bool, default=False)
@flag("resize_height", type=SIDE, default=0)
@flag("resize_width", type=SIDE, default=0)
@flag("encoded", type=bool, default=False)
@flag("encode_type", default="")
@flag("check_size", type=bool, default=False)
def convert_imageset(backend: str, **options: Any) -> None:
    """`netrun dataset`, with the arguments of Caffe's program. Like it, this skips images that cannot be read."""
    note_backend(backend)
    _build(skip_bad=True, kind="classes", **options)


@netrun.command("compute_image_mean", cls=CaffeProgram, hidden=True)
@click.argument("source", metavar="INPUT_DB")
@click.argument("target", metavar="[OUTPUT_FILE]", required=False)
@flag("backend", type=BACKEND, expose_value=False)
def compute_image_mean(source: str, target: str | None) -> None:
    """`netrun mean`, with the arguments and the log of Caffe's program."""
    means = _channel_means(source, target)
    log.info("Number of channels: %d", len(means))
    for channel, value in enumerate(means):
        log.info("mean_value channel [%d]: %g", channel, value)


@netrun.command("extract_features", cls=CaffeProgram, hidden=True)
@click.argument("weights")
@click.argument("model")
@click.argument("blobs")
@click.argument("targets", metavar="DATABASES")
@click.argument("iterations", metavar="BATCHES", type=click.IntRange(1))
@click.argument("backend", type=BACKEND)
@click.argument("mode", metavar="[CPU|GPU]", default="CPU")
@click.argument("device", metavar="[DEVICE_ID]", type=click.IntRange(0), default=0)
def extract_features(backend: str, mode: str, device: int, **options: Any) -> None:
    """`netrun features`, with the arguments of Caffe's program."""
    note_backend(backend)
    if mode == "GPU":
        from netrun.backends import set_device, set_mode_gpu

        set_device(device)
        set_mode_gpu()
    _extract(allow_unfilled=True, always_lmdb=True, **options)
