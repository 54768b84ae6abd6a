"""The commands that make and read data sets, and rewrite old files."""

from typing import Any

import click

from netrun.cli.group import netrun
from netrun.cli.options import flags
from netrun.cli.options.flags import BACKEND, Program, flag, note_backend
from netrun.cli.output.progress import shown_progress

SIDE = click.IntRange(0, 2**15)


@netrun.command()
@click.argument("source")
@click.argument("target", metavar="LMDB")
@flag("root", metavar="DIR", help="The folder that a list's paths start from.")
@flag("classes", metavar="FILE", help="Class folders' names, one a line, in the order of their labels.")
@flag("split", type=click.Choice(["train", "test"]), help="Of MNIST or CIFAR. Default: train.")
@click.option("--shuffle/--no-shuffle", "-shuffle", default=None, help="Default: only for class folders.")
@flag("seed", type=int, default=0, help="Of the shuffle.")
@flag("gray", is_flag=True, help="Store one channel, not three.")
@flag("resize_height", type=SIDE, default=0, metavar="PIXELS")
@flag("resize_width", type=SIDE, default=0, metavar="PIXELS")
@flag("encoded", is_flag=True, help="Store each image in its file format, not as pixels.")
@flag("encode_type", default="", metavar="png|jpg", help="Store every image in this format.")
@flag("check_size", is_flag=True, help="Insist that all images have one size.")
@flag("skip_bad", is_flag=True, help="Leave out the images that cannot be read.")
def dataset(
    source: str,
    target: str,
    root: str | None,
    classes: str | None,
    split: str | None,
    shuffle: bool | None,
    seed: int,
    **conversion: Any,
) -> None:
    """Build an LMDB from images.

    SOURCE is a file with `PATH LABEL` on each line, a folder with a folder for each class, or a folder of MNIST or
    CIFAR files.
    """
    root = root.removesuffix("/") + "/" if root else ""
    _build(source, target, conversion, root=root, classes=classes, split=split, shuffle=shuffle, seed=seed)


def _build(source: str, target: str, conversion: dict[str, Any], **options: Any) -> None:
    from netrun.workflows.datasets.dataset import RecordFormat, build_dataset

    with shown_progress("files") as progress:
        records, skipped = build_dataset(source, target, RecordFormat(**conversion), progress=progress, **options)
    click.echo(f"Wrote {records:,} records to {target}" + f", and skipped {skipped:,}" * bool(skipped))


@netrun.command()
@click.argument("source", metavar="DATABASE")
@click.argument("target", metavar="[OUT]", required=False)
def mean(source: str, target: str | None) -> None:
    """Print a database's mean_value, and write its mean image to OUT (.binaryproto or .npy)."""
    from netrun.workflows.datasets.mean import compute_mean

    with shown_progress("files") as progress:
        image = compute_mean(source, target, progress)
    for value in image.mean((1, 2), "float64"):
        click.echo(f"mean_value: {value:g}")


@netrun.command()
@click.argument("model")
@click.argument("weights")
@click.argument("blobs")
@click.argument("targets", metavar="OUTS")
@flag("iterations", type=click.IntRange(1), help="Batches to run. Default: exactly one pass over the data.")
@flag("allow_unfilled", is_flag=True, help="Run the net even if some layers get no weights.")
@flags.level
@flags.stage
@flags.device
def features(level: int | None, gpu: int | None, **options: Any) -> None:
    """Store blobs of a net's TEST phase as .npy, HDF5 (.h5) or an LMDB (any other name).

    WEIGHTS, BLOBS and OUTS are separated by commas. Each blob has its own OUT, or all go into one HDF5 file.
    """
    _extract(level=level or 0, **options)


def _extract(model: str, weights: str, blobs: str, targets: str, **options: Any) -> None:
    from netrun.workflows.features import extract_features

    with shown_progress("batches") as progress:
        counts = extract_features(
            model, weights.split(","), blobs.split(","), targets.split(","), progress=progress, **options
        )
    for name, count in counts.items():
        click.echo(f"Wrote {count:,} rows of {name}")


@netrun.command()
@click.argument("source", metavar="IN")
@click.argument("target", metavar="[OUT]", required=False)
def upgrade(source: str, target: str | None) -> None:
    """Rewrite an old net, solver or caffemodel in today's form.

    Without OUT, the file is replaced, and the original is kept as IN.old.
    """
    from netrun.workflows import upgrade as workflow

    changed, original = workflow.upgrade(source, target)
    if changed:
        click.echo(f"Wrote {target or source}" + f"; the original is {original}" * bool(original))
    else:
        click.echo(f"{source} is in today's form already")


@netrun.command("convert_imageset", cls=Program, hidden=True)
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
def convert_imageset(root: str, source: str, target: str, backend: str, shuffle: bool, **conversion: Any) -> None:
    """`netrun dataset`, with the arguments of Caffe's program. Like it, this skips images that cannot be read."""
    note_backend(backend)
    _build(source, target, conversion | {"skip_bad": True}, root=root, shuffle=shuffle)


@netrun.command("compute_image_mean", cls=Program, hidden=True)
@click.argument("source", metavar="INPUT_DB")
@click.argument("target", metavar="[OUTPUT_FILE]", required=False)
@flag("backend", type=BACKEND, expose_value=False)
def compute_image_mean(source: str, target: str | None) -> None:
    """`netrun mean`, with the arguments and the log of Caffe's program."""
    from netrun.logs import log
    from netrun.workflows.datasets.mean import compute_mean

    with shown_progress("files") as progress:
        image = compute_mean(source, target, progress)
    log.info("Number of channels: %d", len(image))
    for channel, value in enumerate(image.mean((1, 2), "float64")):
        log.info("mean_value channel [%d]: %g", channel, value)


@netrun.command("extract_features", cls=Program, hidden=True)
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
