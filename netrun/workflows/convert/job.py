"""One conversion: its options, the net and weights in the files that it was given, and places for its results."""

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path

from netrun.convert import ends, file_kinds, loading, minerva
from netrun.convert.blob_layout import BlobLayout
from netrun.convert.model import Model, require_convertible
from netrun.data.image_transform import ImageTransform
from netrun.errors import FileError, require, shape_text
from netrun.formats import schema
from netrun.formats.definitions.prototxt import NetDefinition, read_net
from netrun.formats.files import accessing
from netrun.formats.outputs import writing_together
from netrun.formats.weights.embedded_net import ambiguities, read_embedded
from netrun.formats.weights.named_arrays import READERS, Weights
from netrun.formats.weights.solverstate import SolverState, read_state
from netrun.logs import log
from netrun.net.definition.deploy import Deployment, deploy_net
from netrun.net.definition.input_shapes import InputShapes
from netrun.net.definition.model_card import ModelCard, listed_classes, read_card
from netrun.net.definition.wiring import NetChoice
from netrun.workflows.image_files import Overrides, recipe_for

MOST_NAMES = 25  # of classes, in a note


@dataclass(frozen=True)
class Options:
    """The command's flags."""

    to: str | None = None
    input_shapes: InputShapes | None = None
    level: int = 0
    stages: Sequence[str] = ()
    fold: bool = False
    opset: int | None = None
    forks: bool = False
    outputs: Sequence[str] = ()
    preprocess: bool = False
    overrides: Overrides = field(default_factory=Overrides)
    half: bool = False
    int8: bool = False
    images: str | None = None
    fixed_shape: bool = False
    allow_unfilled: bool = False
    random_weights: bool = False
    iteration: int | None = None


@dataclass
class Conversion:
    files: list[Path] = field(default_factory=list)
    check: str = ""  # what the check found
    narrowing: str = ""  # what float16 or int8 costs
    notes: list[str] = field(default_factory=list)  # what whoever uses the files needs to know


class ConversionJob:
    """What every kind of conversion starts from. A file is read when it is first needed."""

    def __init__(self, files: dict[str, Path], output: Path, options: Options) -> None:
        self.files, self.output, self.options, self.result = files, output, options, Conversion()
        self.to = options.to or file_kinds.SUFFIXES.get(output.suffix.lower(), "")
        require(
            self.to, f"the suffix of {output} names no format; use --to, or one of {', '.join(file_kinds.SUFFIXES)}"
        )
        require(output.name not in ("", ".."), f"give the output a name of its own, not {output}")

    def name_files(self, *others: str | Path) -> None:
        """Notes the output and the files beside it, each of which is given as a path or a suffix."""
        named = (self.output.with_suffix(other) if isinstance(other, str) else other for other in others)
        self.result.files = [self.output, *named]
        if len(set(self.result.files)) < len(self.result.files):
            beside = f"a {self.output.suffix} file beside {self.output}"
            raise FileError(f"this conversion writes {beside}; choose another suffix")

    def staged(self, *others: str | Path) -> AbstractContextManager[list[Path]]:
        """Gives places for the output and the files beside it, which appear once they are all written and checked."""
        self.name_files(*others)
        inputs = [*self.files.values(), *([self.state.weights] if self.state else [])]
        if "minerva" in self.files:
            inputs += self.files["minerva"].iterdir()
        with accessing(self.output, "write"):
            self.output.parent.mkdir(parents=True, exist_ok=True)
        return writing_together(self.result.files, inputs)

    @functools.cached_property
    def state(self) -> SolverState | None:
        return read_state(self.files["solverstate"]) if "solverstate" in self.files else None

    @functools.cached_property
    def weights_kind(self) -> str | None:
        if self.state and not self.files.keys() & set(file_kinds.WEIGHTS):
            self.files["caffemodel"] = self.state.weights
        return next((kind for kind in file_kinds.WEIGHTS if kind in self.files), None)

    @property
    def weights_name(self) -> str:
        return str(self.files[self.weights_kind]) if self.weights_kind else ""

    @functools.cached_property
    def definition(self) -> NetDefinition:
        if "prototxt" in self.files:
            return read_net(self.files["prototxt"])
        require(self.weights_kind == "caffemodel", f"{self.weights_name} holds only weights; give the prototxt too")
        return read_embedded(self.files["caffemodel"])

    @functools.cached_property
    def layout(self) -> BlobLayout:
        return BlobLayout(self.definition, self.options.input_shapes, self.options.level, self.options.stages)

    @functools.cached_property
    def deployment(self) -> Deployment:
        """The net to write, and what is left for a program to do to its images."""
        o = self.options
        deployment = deploy_net(self.definition, o.input_shapes, o.level, o.stages)
        deployment = ends.cut(deployment, o.outputs) if o.outputs else deployment
        if "prototxt" not in self.files:
            require_convertible(ambiguities(deployment.definition))
        deployment = replace(deployment, preprocessing=self._preprocessing(deployment))
        if o.preprocess:
            require(deployment.preprocessing, "the model records no preprocessing; give --mean, --scale or --rgb")
            deployment = ends.with_preprocessing(deployment)
        self.result.notes += (f"For {name!r}, {steps}" for name, steps in deployment.preprocessing.items())
        if names := self._classes:
            shown = ", ".join(map(repr, names[:MOST_NAMES])) + "..." * (len(names) > MOST_NAMES)
            self.result.notes.append(f"The {len(names)} classes are {shown}")
        return deployment

    @functools.cached_property
    def card(self) -> ModelCard:
        """The one that the weights carry."""
        return read_card(self.files["caffemodel"]) if self.weights_kind == "caffemodel" else ModelCard()

    @functools.cached_property
    def final_card(self) -> ModelCard:
        """The one for the net that is written."""
        transforms = list(self.deployment.preprocessing.values())
        transform = replace(transforms[0], mirror=False) if len(transforms) == 1 else None
        if transform and transform.mean_file:
            try:
                transform = replace(transform, mean_file="", mean_image=transform.read_mean())
            except FileError as error:
                log.warning("The result does not record its preprocessing: %s", error)
                transform = None
        return ModelCard(transform, self._classes, self.card.ignore_label)

    @functools.cached_property
    def _classes(self) -> tuple[str, ...]:
        o = self.options
        return self.card.classes or listed_classes(NetChoice(self.definition, schema.TEST, o.level, o.stages))

    def _preprocessing(self, deployment: Deployment) -> dict[str, ImageTransform]:
        """How each input's images are prepared, as far as the flags, the net or the weights tell."""
        given, images = self.options.overrides, [name for name, shape in deployment.inputs.items() if len(shape) == 4]
        transform = self.card.completed(deployment.preprocessing.get(images[0])) if len(images) == 1 else None
        if given != Overrides():
            transform = recipe_for(deployment, given, self.card).transform
            sides = "its shorter side to " * (len(transform.size or ()) == 1) or "to "
            transform = replace(transform, sizing=f"resize {sides}{shape_text(transform.size or ())}")
        return {images[0]: transform} if transform else deployment.preprocessing

    def read_weights(self) -> Weights:
        if self.weights_kind == "minerva":
            folder = self.files["minerva"]
            return minerva.read_snapshot(folder, self.layout, minerva.shapes_of(self.layout, folder))
        return READERS[self.weights_kind](self.files[self.weights_kind]) if self.weights_kind else {}

    def model(self, definition: NetDefinition, objection: loading.Objection = lambda layer: None) -> Model:
        fill = loading.filling(self.read_weights, self.weights_name, self.options.allow_unfilled)
        return loading.load_model(
            definition, loading.fill_at_random if self.options.random_weights else fill, objection
        )
