"""Writes the folder that a fine-tuning runs in: its databases, its first weights, its nets and its solver."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import google_crc32c
from google.protobuf import text_format

from netrun import randomness
from netrun.data.database import CLASSES, open_database
from netrun.data.image_transform import ImageTransform
from netrun.errors import FileError, NetrunError, require
from netrun.formats import outputs
from netrun.formats.datasets.examples import Dataset, Example
from netrun.formats.definitions.prototxt import read_solver
from netrun.formats.files import PathLike, accessing, read_bytes
from netrun.formats.weights.blobs import StoredArray
from netrun.formats.weights.named_arrays import write_caffemodel
from netrun.formats.weights.solverstate import check_weights, checksum_of, read_state
from netrun.logs import log
from netrun.net.definition.input_shapes import InputShapes
from netrun.net.definition.model_card import ModelCard, read_card
from netrun.solver.checkpoints.snapshots import AmbiguousResumeError, SnapshotFiles
from netrun.workflows.datasets.dataset import write_dataset
from netrun.workflows.datasets.folders import hold_out, read_folder
from netrun.workflows.datasets.records import RecordFormat
from netrun.workflows.finetune.heads import KINDS, Adapted, Trained, read_model, with_new_head
from netrun.workflows.finetune.recipe import MANY_IMAGES, PHOTO_SIDE, Choices, StoredSplit, TrainingRecipe
from netrun.workflows.image_files import Overrides, PhotoRecipe, recipe_for
from netrun.workflows.presentation.progress import Progress, silent

TRAINING_NET, DEPLOY_NET, SOLVER, BEST = "train_val.prototxt", "deploy.prototxt", "solver.prototxt", "best.caffemodel"
TORCHVISION = "--rgb --mean 123.675,116.28,103.53 --scale 1/58.395,1/57.12,1/57.375"


@dataclass(frozen=True)
class Project:
    """A folder that is ready to be trained in."""

    folder: Path
    seed: int  # a hash of the model, the data and the settings, which so marks this run's snapshots
    iterations: int

    def snapshots(self) -> SnapshotFiles:
        return SnapshotFiles(read_solver(self.folder / SOLVER))

    def newest_snapshot(self) -> Path | None:
        """Returns this run's furthest whole solverstate."""
        with suppress(AmbiguousResumeError):
            return self.snapshots().newest(
                lambda run: ["seed"] * (run.seed != self.seed), lambda path: check_weights(read_state(path))
            )
        return None


def write_project(
    files: Sequence[PathLike],
    output: PathLike,
    overrides: Overrides,
    choices: Choices,
    input_shapes: InputShapes | None = None,
    progress: Progress = silent,
) -> Project:
    """`files` are a net and its weights, or an ONNX model, and then the images. What is there already is reused."""
    paths, folder = list(map(Path, files)), Path(output)
    require(
        len(paths) == 3 or (len(paths) == 2 and paths[0].suffix.lower() == ".onnx"),
        "give a net and its weights, or an .onnx file, and then the folder of images",
    )
    net, weights, images = paths[0], paths[1] if paths[2:] else None, paths[-1]
    require(not folder.resolve().is_relative_to(images.resolve()), f"{folder} must lie outside the images' folder")
    outputs.check([folder / name for name in (TRAINING_NET, DEPLOY_NET, SOLVER, CLASSES, BEST)], paths)
    trained = read_model(net, weights, input_shapes)
    kind = trained.ending.kind
    photos = _preprocessing(trained, kind, overrides, read_card(weights) if weights else ModelCard())
    # Asked for classes, it would take any folders for those, even "images" and "labels".
    dataset = read_folder(
        images, kind=None if kind == "classes" else kind, ignore_label=choices.ignore_label, skip_bad=True
    )
    require(kind == dataset.kind, f"{net} is {KINDS[kind]}, but {images} has data for {KINDS[dataset.kind]}")
    require(len(dataset.classes) > 1, f"{images} has only the class {dataset.classes[0]!r}; there must be two or more")
    model = with_new_head(trained, len(dataset.classes))
    train, test = _write_parts(dataset, images, folder, photos, progress)
    recipe = TrainingRecipe(model, len(dataset.classes), photos, train, test, choices)

    solver, training_net = recipe.solver(), recipe.training_net()
    solver.weights.append(_write_first_weights(model, folder))
    solver.random_seed = randomness.derive(*(each.SerializeToString().hex() for each in (solver, training_net))) % 2**31
    # A file of this name in the working directory would be found first.
    shadowed = Path(TRAINING_NET).exists() and folder.resolve() != Path.cwd()
    solver.net = (folder.resolve() / TRAINING_NET).as_posix() if shadowed else TRAINING_NET
    for name, message in {DEPLOY_NET: recipe.deploy_net(), TRAINING_NET: training_net, SOLVER: solver}.items():
        outputs.write_output(folder / name, text_format.MessageToBytes(message, as_utf8=True))
    outputs.write_output(folder / CLASSES, read_bytes(folder / train.path / CLASSES))

    log.info("%d classes; %d images to learn from, and %d held out", len(dataset.classes), train.records, test.records)
    frozen = f", with the layers up to {recipe.frozen[-1]!r} frozen" if recipe.frozen else ""
    log.info(
        "%d epochs in batches of %d%s; the new head is %s", recipe.epochs, recipe.batch, frozen, ", ".join(model.heads)
    )
    return Project(folder, solver.random_seed, round(recipe.epochs * (train.records / recipe.batch)))


def _preprocessing(model: Trained, kind: str, given: Overrides, card: ModelCard) -> PhotoRecipe:
    """Returns how test images are prepared. A mean image becomes its channels' means, as it would not fit the crops."""
    deployment, path = model.deployment, model.deployment.definition.path
    require(
        deployment.preprocessing or card.transform or given.mean is not None or given.scale is not None,
        f"{path} does not say how its images are prepared, so give --mean, --scale or both. Most of PyTorch's models "
        f"take {TORCHVISION}, and most of Caffe's --mean 104,117,123. For pixels from 0 to 255, give --scale 1",
    )
    require(kind == "classes" or not given.resize, f"{KINDS[kind]} takes whole images; size them with --input-shape")
    size = next(iter(deployment.inputs.values()))[2:]
    stated = given.applied(next(iter(deployment.preprocessing.values()), card.transform or ImageTransform()))
    try:
        mean = stated.read_mean()
    except FileError:
        if given.mean or not card.transform or (mean := card.transform.mean_image) is None:
            raise
    if kind == "classes" and len(set(size)) == 1:
        size = (round(size[0] / 0.875) if size[0] >= PHOTO_SIDE else size[0],)
    means = () if mean is None else mean.mean((1, 2)).tolist()
    return recipe_for(deployment, replace(given, mean=means, resize=given.resize or size), card)


def _write_parts(
    dataset: Dataset, source: Path, folder: Path, photos: PhotoRecipe, progress: Progress
) -> list[StoredSplit]:
    """Returns the databases to train and test on. A hash of the content names each, so that none is stale."""
    train, test = dataset.split("train"), dataset.split("val", "test")
    if not (train and test):
        train, test = hold_out(train or test)
    require(train and test, f"{source} has too few images to learn from some and test on others")
    side = max(photos.transform.size or ())
    form = RecordFormat(
        gray=photos.shape[0] == 1,
        encode_type="jpg" * (len(train) >= MANY_IMAGES and side >= PHOTO_SIDE),
        shorter_side=side,
        skip_bad=True,
    )
    parts = []
    for name, examples in {"train": train, "val": test}.items():
        digest = randomness.derive(repr(form), ascii(dataset.classes), *map(_digest, examples))
        target = folder / "data" / f"{name}_{digest % 2**32:08x}_lmdb"
        if not target.exists():
            with accessing(target.parent, "write"):
                target.parent.mkdir(parents=True, exist_ok=True)
            write_dataset(dataset, examples, target, form, progress=progress)
        parts.append(StoredSplit(target.relative_to(folder).as_posix(), open_database(target).size))
    return parts


def _digest(example: Example) -> int:
    checksums = []
    with suppress(NetrunError):  # which is reported when the database is written
        checksums.append(checksum_of(example.image))
        if example.mask:
            checksums.append(google_crc32c.value(example.read_mask().tobytes()))
    return randomness.derive(
        *checksums, str(example.label), "" if example.boxes is None else example.boxes.tobytes().hex()
    )


def _write_first_weights(model: Adapted, folder: Path) -> str:
    """Returns their path from the folder, which has a hash of them."""
    checksum, stored = 0, {}
    for name, arrays in model.weights.items():
        stored[name] = [StoredArray(array, four_axes=False) for array in arrays]
        for array in arrays:
            checksum = google_crc32c.extend(checksum, array.tobytes())
    name = f"data/start_{checksum:08x}.caffemodel"
    with outputs.writing(folder / name) as place:
        write_caffemodel(place, stored)
    return name
