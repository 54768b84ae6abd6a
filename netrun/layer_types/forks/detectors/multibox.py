"""SSD's loss."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

from netrun.errors import require, shape_text
from netrun.formats import schema
from netrun.formats.schema import Message
from netrun.layer_types.base import Builder, reshaped
from netrun.layer_types.forks.detectors.priors import count_priors
from netrun.layer_types.losses import Loss, total_over
from netrun.plan import ops
from netrun.plan.graph import Shape, Value
from netrun.plan.ops.objectives.boxes import BoxCode
from netrun.plan.ops.objectives.multibox import UNUSED, Decode, MatchPriors, MinePriors


class MultiBoxLoss(Loss):
    """The loss on the classes of the priors that are mined, plus loc_weight times that on the matched ones' offsets.

    The bottoms are the offsets, the scores, the priors and AnnotatedData's boxes. By default the sum is divided by the
    number of matched priors.
    """

    bottoms = (4, 4)
    options: ClassVar[tuple[str, ...]] = ("multibox_loss_param", "loss_param")

    def setup(self) -> None:
        p, classes = self.param, self.param.num_classes
        self.mining = schema.enum_name(p, "mining_type")
        self.logistic = schema.enum_name(p, "conf_loss_type") == "LOGISTIC"
        self.code = BoxCode(schema.enum_name(p, "code_type"))
        has_background = 0 <= p.background_label_id < classes
        self.background = p.background_label_id if p.background_label_id >= 0 else 1 << 24  # which is no class
        require(classes, "num_classes is missing or zero")
        require(has_background or self.logistic, f"background_label_id must be from 0 to {classes - 1}")
        require(
            not p.HasField("do_neg_mining") or p.do_neg_mining == (self.mining != "NONE"),
            f"do_neg_mining contradicts the mining_type {self.mining}",
        )
        require(
            p.share_location or (self.mining == "NONE" and p.use_prior_for_matching),
            "without share_location, mining_type must be NONE and use_prior_for_matching true",
        )
        require(p.neg_pos_ratio >= 0 and p.sample_size > 0, "neg_pos_ratio and sample_size must be positive")
        require(
            not p.map_object_to_agnostic or classes == p.background_label_id + 2 == 1 + has_background,
            "map_object_to_agnostic needs one class, after any background",
        )

    def target_shape(self, predictions: Shape) -> Shape:
        return 1, 1, 4 * predictions[0], 8

    def detector(self, new_name: Callable[[str], str]) -> list[Message]:
        """The layers and settings with which SSD's own scripts deploy a net."""
        p, (offsets, scores, priors, _) = self.param, self.definition.bottom
        steps: dict[str, dict[str, Any]] = {
            "Reshape": {"reshape_param": {"shape": {"dim": [0, -1, p.num_classes]}}},
            "Softmax": {"softmax_param": {"axis": 2}},
            "Flatten": {},
        }
        layers, last = [], scores
        for kind, options in ({"Sigmoid": {}} if self.logistic else steps).items():
            name = new_name(f"{scores}_{kind.lower()}")
            layers.append(schema.LayerParameter(name=name, type=kind, bottom=[last], top=[name], **options))
            last = name
        settings = {
            name: getattr(p, name) for name in ("num_classes", "share_location", "background_label_id", "code_type")
        }
        settings |= {
            "nms_param": {"nms_threshold": 0.45, "top_k": 400},
            "keep_top_k": 200,
            "confidence_threshold": 0.01,
        }
        settings["variance_encoded_in_target"] = p.encode_variance_in_target or None
        name = new_name("detection_out")
        output = schema.LayerParameter(name=name, type="DetectionOutput", detection_output_param=settings)
        output.bottom[:], output.top[:] = [offsets, last, priors], [name]
        return [*layers, output]

    def emit(self, net: Builder, offsets: Value, scores: Value, priors: Value, truths: Value) -> Value:
        p = self.param
        samples, count = offsets.shape[0], count_priors(p, offsets.shape, scores.shape, priors.shape)
        require(truths.shape[-1:] == (8,), f"expected AnnotatedData's rows of 8, but got {shape_text(truths.shape)}")
        offsets = reshaped(net, offsets, (samples, count, 1 if p.share_location else p.num_classes, 4))
        scores = reshaped(net, scores, (samples, count, p.num_classes))
        priors = reshaped(net, priors if priors.shape[0] == 1 else net.apply(ops.Slice(0, 0, 1), priors), (2, count, 4))
        truths = reshaped(net, truths, (truths.size // 8, 8))

        def predicted() -> Value:
            decode = Decode(self.code, not p.encode_variance_in_target)
            return net.apply(decode, offsets, priors, shape=(samples, count, 4))

        errors, labels, objects = (Value((samples, count)) for _ in range(3))
        operands = [scores, offsets, priors, None if p.use_prior_for_matching else predicted(), truths]
        net.emit(self._matching(), operands, errors, Value((2,)), labels, offsets.like())

        mining, boxes = self._mining(count), None
        if mining.nms_threshold:
            boxes = net.apply(ops.Slice(0, 0, 1), priors) if p.use_prior_for_nms else predicted()
        if self.logistic:
            net.emit(mining, [scores, labels, errors, boxes], targets := scores.like(), objects)
            on_classes = net.apply(ops.SigmoidCrossEntropy(UNUSED, 1), scores, targets, shape=())
        else:
            probabilities, targets = net.apply(ops.Softmax(2), scores), labels.like()
            net.emit(mining, [probabilities, labels, errors, boxes], targets, objects)
            on_classes = self.on_classes(net, scores, probabilities, targets)

        divisor = self.divisor(samples * count, samples)
        learns = self.definition.propagate_down or (True, True)  # as in SSD, a part that does not is left out
        weights = p.loc_weight * learns[0] / (divisor or 1), learns[1] / (divisor or 1)
        total = net.apply(ops.Sum(weights), total_over(net, errors, objects, 1), on_classes)
        if divisor:
            return total
        matched = net.apply(ops.Clip(1, samples * count), total_over(net, objects, None, 1))
        return net.apply(ops.Product(), total, net.apply(ops.Power(power=-1, scale=1, shift=0), matched))

    def on_classes(self, net: Builder, *operands: Value) -> Value:
        """The summed loss, from the scores, their softmax and the mined priors' labels."""
        net.emit(ops.LogLoss(2, UNUSED, 1), operands, loss := Value(()), Value((2,)), Value(()))
        return loss

    def _matching(self) -> MatchPriors:
        p = self.param
        return MatchPriors(
            axis=2,
            ignore_label=None,
            background=self.background,
            threshold=p.overlap_threshold if schema.enum_name(p, "match_type") == "PER_PREDICTION" else math.inf,
            background_overlap=p.neg_overlap if self.mining == "MAX_NEGATIVE" else math.inf,
            code=self.code,
            smooth=schema.enum_name(p, "loc_loss_type") == "SMOOTH_L1",
            use_difficult=p.use_difficult_gt,
            scaled=not p.encode_variance_in_target,
            all_background=self.mining == "NONE",
            inside_priors=p.ignore_cross_boundary_bbox,
            inside_corners=p.bp_inside,
            one_class=p.background_label_id + 1 if p.map_object_to_agnostic else None,
        )

    def _mining(self, priors: int) -> MinePriors:
        p, nms = self.param, self.param.nms_param
        size = {"NONE": priors, "MAX_NEGATIVE": None, "HARD_EXAMPLE": p.sample_size}[self.mining]
        suppression = {}
        if p.HasField("nms_param") and nms.nms_threshold > 0 and self.mining != "NONE":
            suppression = {"nms_threshold": nms.nms_threshold, "top_k": nms.top_k if nms.top_k > 0 else None}
        return MinePriors(self.background, p.neg_pos_ratio, size, self.logistic, **suppression)


class MultiBoxFocalLoss(MultiBoxLoss):
    """MultiBoxLoss, with FocalLoss for SOFTMAX's loss on the classes."""

    options = (*MultiBoxLoss.options, "focal_loss_param")

    def on_classes(self, net: Builder, *operands: Value) -> Value:
        p = self.definition.focal_loss_param
        net.emit(ops.FocalLoss(2, UNUSED, 1, p.alpha, p.gamma), operands, loss := Value(()), Value((2,)))
        return loss
