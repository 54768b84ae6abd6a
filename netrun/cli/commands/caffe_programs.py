"""The commands that stand in for an installed Caffe: its Python package, its folder and its examples' programs."""

import os
from pathlib import Path

import click

from netrun import system
from netrun.cli.group import netrun
from netrun.cli.options.flags import BACKEND, CaffeProgram, flag, note_backend

_PASS_ON = {"ignore_unknown_options": True, "allow_interspersed_args": False, "help_option_names": ["--help"]}
_PATH = click.Path(path_type=Path)


@netrun.command(context_settings=_PASS_ON)
@click.argument("arguments", metavar="[SCRIPT [ARGUMENTS]...]", nargs=-1, type=click.UNPROCESSED)
def python(arguments: list[str]) -> None:
    """Run an unedited script, in which `import caffe` gives netrun and `cv2.dnn` reads Caffe's models.

    Python's own flags, such as -m, work too.
    """
    from netrun.workflows.caffe_shim.scripts import run_python

    run_python(arguments)


@netrun.command("caffe-root")
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
def caffe_root(folder: Path) -> None:
    """Write python/caffe and Caffe's programs into DIR, so that it stands in for a built Caffe."""
    from netrun.workflows.caffe_shim.caffe_root import write_root

    write_root(folder)
    root = folder.resolve()
    path = os.pathsep.join(filter(None, [str(root / "python"), os.environ.get("PYTHONPATH")]))
    click.echo("To use it:")
    for variable, value in ("CAFFE_ROOT", str(root)), ("PYTHONPATH", path):
        click.echo(f"  {system.setting_line(variable, value)}")


@netrun.command(hidden=True)
@click.argument("model", type=_PATH)
@click.argument("weights", type=_PATH)
@click.argument("mean", type=_PATH)
@click.argument("labels", type=_PATH)
@click.argument("image", type=click.Path(dir_okay=False))
def classification(model: Path, weights: Path, mean: Path, labels: Path, image: str) -> None:
    """Print an image's five best classes, with the arguments and output of Caffe's C++ example."""
    from netrun.errors import DataError, require
    from netrun.formats.weights.blobs import read_mean
    from netrun.workflows.image_files import Overrides
    from netrun.workflows.predict import predict

    colour = read_mean(mean).mean(axis=(1, 2), dtype=float).tolist()
    [result] = predict(model, weights, [image], Overrides(mean=colour), labels=labels)
    if result.error:
        raise DataError(f"{image}: {result.error}")
    require(result.classes, f"{model} finds boxes, not classes; `netrun predict` prints them")
    click.echo(f"---------- Prediction for {image} ----------")
    for found in result.classes or ():
        click.echo(f'{found.score:.4f} - "{found.label}"')


@netrun.command("convert_mnist_data", cls=CaffeProgram, hidden=True)
@click.argument("images", type=_PATH)
@click.argument("labels", type=_PATH)
@click.argument("target", type=_PATH)
@flag("backend", type=BACKEND, default="lmdb")
def convert_mnist_data(images: Path, labels: Path, target: Path, backend: str) -> None:
    """Build an LMDB from MNIST's two files, with the arguments of Caffe's program."""
    from netrun.workflows.caffe_shim.tutorial_data import convert_mnist

    note_backend(backend)
    convert_mnist(images, labels, target)


@netrun.command("convert_mnist_siamese_data", hidden=True)
@click.argument("images", type=_PATH)
@click.argument("labels", type=_PATH)
@click.argument("target", type=_PATH)
def convert_mnist_siamese_data(images: Path, labels: Path, target: Path) -> None:
    """Build an LMDB of pairs from MNIST's two files, with the arguments of Caffe's program."""
    from netrun.workflows.caffe_shim.tutorial_data import convert_mnist_pairs

    note_backend("leveldb")
    convert_mnist_pairs(images, labels, target)


@netrun.command("convert_cifar_data", hidden=True)
@click.argument("source", type=_PATH)
@click.argument("folder", type=_PATH)
@click.argument("backend", type=BACKEND)
def convert_cifar_data(source: Path, folder: Path, backend: str) -> None:
    """Build the LMDBs cifar10_train_BACKEND and cifar10_test_BACKEND, with the arguments of Caffe's program."""
    from netrun.workflows.caffe_shim.tutorial_data import convert_cifar

    note_backend(backend)
    convert_cifar(source, folder, backend)
