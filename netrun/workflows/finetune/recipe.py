"""Chooses how to fine-tune a model on a data set, and writes that as its nets and its solver."""

import copy
import itertools
import math
from dataclasses import dataclass

from netrun.errors import require, suggestion
from netrun.formats import schema
from netrun.formats.datasets.targets import IGNORED
from netrun.formats.schema import Message
from netrun.layer_types.base import type_of
from netrun.workflows.finetune.heads import Adapted, size_of, unused_name
from netrun.workflows.image_files import PhotoRecipe

NAME = "finetuned"
RATE = 1e-4  # for weights of USUAL_SIZE
USUAL_SIZE = 0.05
HEAD_FACTOR = 10
FROZEN_SHARE = 0.07  # of a classifier's weights, from its start
MANY_IMAGES = 5000  # from which nothing is frozen
LEAST = {"classes": (8, 60), "boxes": (20, 1000), "masks": (15, 500)}  # epochs, and iterations
TESTS = 10  # in a run, at the least
PHOTO_SIDE = 64  # smaller inputs are taken for characters or icons, which are not mirrored, and hardly cropped
BEST_OUTPUTS = {"classes": "accuracy", "boxes": "detection_eval", "masks": "mean_iou"}


@dataclass(frozen=True)
class Choices:
    """What the user decides. The rest follows from the model and the number of images."""

    epochs: int | None = None
    lr: float | None = None
    batch_size: int | None = None
    freeze: str | None = None  # the last layer that stays as it is, or "none"
    mirror: bool | None = None
    ignore_label: int | None = None  # the number of unlabelled pixels in masks

    def __post_init__(self) -> None:
        for name, value in {"epochs": self.epochs, "lr": self.lr, "batch_size": self.batch_size}.items():
            require(value is None or value > 0, f"{name} must be more than 0, not {value}")


@dataclass(frozen=True)
class StoredSplit:
    """A database of images."""

    path: str
    records: int


class TrainingRecipe:
    """The definitions that fine-tune a model on one database, and test it on another."""

    def __init__(
        self, model: Adapted, classes: int, photos: PhotoRecipe, train: StoredSplit, test: StoredSplit, asked: Choices
    ):
        self._model, self._classes, self._photos, self._parts, self._asked = (
            model,
            classes,
            photos,
            (train, test),
            asked,
        )
        usual = 8 if model.kind != "classes" or train.records < 100 else 16 if train.records < MANY_IMAGES else 32
        self.batch = min(asked.batch_size or usual, train.records)
        self._test_batch = max(size for size in range(1, 2 * self.batch + 1) if test.records % size == 0)
        epochs, iterations = LEAST[model.kind]
        self.epochs = asked.epochs or max(epochs, math.ceil(iterations * self.batch / train.records))
        self.frozen = self._frozen_layers()
        self._layers = list(map(self._with_rates, model.layers))
        self._label, self._loss, self._score = (
            unused_name(name, [*model.layers, *model.detecting]) for name in ("label", "loss", BEST_OUTPUTS[model.kind])
        )

    def deploy_net(self) -> Message:
        model, name = self._model, unused_name("prob", self._model.layers)
        softmax = schema.LayerParameter(name=name, type="Softmax", bottom=model.predictions, top=[name])
        return schema.NetParameter(name=NAME, layer=[*model.layers, *(model.detecting or [softmax])])

    def training_net(self) -> Message:
        body = [spec for spec in self._layers if spec is not self._input()]
        net = schema.NetParameter(
            name=NAME, layer=[self._data_layer(schema.TRAIN), self._data_layer(schema.TEST), *body]
        )
        judged = [*self._model.predictions, self._label]
        loss = net.layer.add(name=self._loss, type="SoftmaxWithLoss", bottom=judged, top=[self._loss])
        first_tested = len(net.layer)
        net.layer.extend(self._model.detecting)
        score = net.layer.add(name=self._score, type="Accuracy", bottom=judged, top=[self._score])
        for spec in net.layer[first_tested:]:
            spec.include.add(phase=schema.TEST)
        if self._model.kind == "classes":
            loss.softmax_param.label_smooth_factor = 0.1 * (1 - 1 / self._classes)
        elif self._model.kind == "masks":
            loss.loss_param.ignore_label = IGNORED
            score.type, score.top[:] = "SegAccuracy", [unused_name("accuracy", body), self._score]
            score.seg_accuracy_param.ignore_label.append(IGNORED)
        else:
            self._judge_boxes(loss, score)
        return net

    def solver(self) -> Message:
        """Returns it without its net, weights and seed."""
        train, test = self._parts
        interval = max(self.epochs // TESTS, 1) * train.records / self.batch
        return schema.SolverParameter(
            type="AdamW",
            base_lr=self._asked.lr or RATE,
            weight_decay=0.01,
            lr_policy="cosine",
            max_epochs=self.epochs,
            rampup_epochs=self.epochs / 8,
            rampup_power=1,
            test_iter=[test.records // self._test_batch],
            test_interval=math.ceil(interval),  # rounded down, it would put a test just before the last
            test_initialization=False,
            best_output=self._score,
            display=max(self.epochs * train.records // self.batch // 50, 1),
            snapshot=1000,
        )

    def _input(self) -> Message:
        return next(spec for spec in self._layers if not spec.bottom and spec.name not in self._model.weights)

    def _frozen_layers(self) -> list[str]:
        """Returns the first layers, whose weights stay. They find edges and textures, and take long to train."""
        model, last = self._model, self._asked.freeze
        names = [spec.name for spec in model.layers]
        body = [name for name in names if name in model.weights and name not in model.heads]
        if last in names:
            return [name for name in body if names.index(name) <= names.index(last)]
        require(last in (None, "none"), f"there is no layer {last!r} to freeze{suggestion(last or '', body)}")
        if last or model.kind != "classes" or self._parts[0].records >= MANY_IMAGES:
            return []
        totals = list(itertools.accumulate(model.weights[name][0].size for name in body))
        return [name for name, total in zip(body, totals, strict=True) if total < FROZEN_SHARE * totals[-1]]

    def _with_rates(self, given: Message) -> Message:
        """Returns the layer with a rate for each blob in proportion to its size, so that one base_lr suits any net."""
        spec, arrays = copy.deepcopy(given), self._model.weights.get(given.name, [])
        head = self._model.heads.get(spec.name)
        for slot, array in enumerate(arrays):
            param = spec.param[slot] if slot < len(spec.param) else spec.param.add()
            if head is not None:
                size = HEAD_FACTOR * (head or USUAL_SIZE)
            elif spec.name in self.frozen or not param.lr_mult:
                size = 0
            else:
                size = max(size_of(array), size_of(arrays[0]))
            param.lr_mult, param.decay_mult = float(f"{size / USUAL_SIZE:.2g}"), array.ndim > 1
        return spec

    def _data_layer(self, phase: int) -> Message:
        kind, (channels, height, width), transform = self._model.kind, self._photos.shape, self._photos.transform
        training, image = phase == schema.TRAIN, self._input()
        spec = schema.LayerParameter(
            name=image.name,
            type="AnnotatedData" if kind == "boxes" else "Data",
            top=[*image.top, self._label],
            include=[{"phase": phase}],
            transform_param=transform.as_message(),
            data_param={
                "source": self._parts[not training].path,
                "backend": "LMDB",
                "batch_size": self.batch if training else self._test_batch,
                "shuffle": training or None,
            },
        )
        t, photo = spec.transform_param, min(height, width) >= PHOTO_SIDE
        setattr(t, "force_color" if channels == 3 else "force_gray", True)
        if training and (photo if self._asked.mirror is None else self._asked.mirror):
            t.mirror = True
        if training and kind == "classes":
            t.ClearField("crop_size")
            t.crop_h, t.crop_w = height, width
            t.random_aspect_ratio_param.min_area_ratio = 0.35 if photo else 0.8
            t.random_aspect_ratio_param.aspect_ratio_change = 0.75 if photo else 0.9
        else:
            size = transform.size or (height, width)
            t.resize_param.resize_mode = t.resize_param.WARP if len(size) > 1 else t.resize_param.FIT_SMALL_SIZE
            t.resize_param.height, t.resize_param.width = size[0], size[-1]
        if training and kind != "classes":
            t.color_jitter_param.brightness = t.color_jitter_param.contrast = t.color_jitter_param.saturation = 0.2
        if training and kind == "boxes":
            t.emit_constraint.emit_type = t.emit_constraint.CENTER
            t.expand_param.prob, t.expand_param.max_expand_ratio = 0.5, 2
            spec.annotated_data_param.batch_sampler.add(max_sample=1, max_trials=1)
            for overlap in 0.1, 0.5, 0.9:
                spec.annotated_data_param.batch_sampler.add(
                    sampler={"min_scale": 0.5, "min_aspect_ratio": 0.5, "max_aspect_ratio": 2},
                    sample_constraint={"min_jaccard_overlap": overlap},
                    max_sample=1,
                    max_trials=20,
                )
        return spec

    def _judge_boxes(self, loss: Message, score: Message) -> None:
        """Makes them SSD's loss and score, which read the boxes as the net's DetectionOutput does."""
        output = next(spec for spec in self._model.detecting if spec.detection_output_param.num_classes)
        score.type, score.bottom[:] = "DetectionEvaluate", [*output.top, self._label]
        loss.type = "MultiBoxLoss"
        loss.include.add(phase=schema.TRAIN)
        loss.propagate_down[:] = True, True, False, False
        for name in "num_classes", "share_location", "code_type":
            setattr(loss.multibox_loss_param, name, getattr(output.detection_output_param, name))
        loss.multibox_loss_param.encode_variance_in_target = output.detection_output_param.variance_encoded_in_target
        if not any(type_of(spec).gives_probabilities for spec in self._model.detecting):  # a Sigmoid, as in SSDLite
            loss.multibox_loss_param.conf_loss_type = loss.multibox_loss_param.LOGISTIC
        score.detection_evaluate_param.num_classes = self._classes
        score.detection_evaluate_param.evaluate_difficult_gt = False
