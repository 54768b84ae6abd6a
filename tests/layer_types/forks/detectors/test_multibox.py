"""MultiBoxLoss against its definition, written as loops, and its kernels against the reference."""

import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest
from google.protobuf import text_format

from netrun import NetrunError
from netrun.formats import schema
from tests.backends.cuda.on_gpu import Watched
from tests.boxes import overlap, random_boxes, random_truths
from tests.helpers import Poisoned, assert_close, build, exact, layer, source

CLASSES, VARIANCES = 4, np.array([0.1, 0.1, 0.2, 0.2])
USUAL = [
    "",
    "loc_loss_type: L2 loc_weight: 2 overlap_threshold: 0.35 neg_overlap: 0.2",
    "match_type: BIPARTITE use_difficult_gt: false neg_pos_ratio: 1.5",
    "neg_pos_ratio: 1000",
]
RARE = [
    "code_type: CORNER bp_inside: true",
    "code_type: CORNER_SIZE ignore_cross_boundary_bbox: true",
    "use_prior_for_matching: false",
    "conf_loss_type: LOGISTIC",
    "mining_type: NONE",
    "mining_type: NONE share_location: false",
    "mining_type: HARD_EXAMPLE sample_size: 9",
    "mining_type: HARD_EXAMPLE sample_size: 9 nms_param { nms_threshold: 0.2 top_k: 30 }",
    "nms_param { nms_threshold: 0.1 } use_prior_for_nms: true",
    "encode_variance_in_target: true",
    "map_object_to_agnostic: true num_classes: 2",
]


def case(options, seed=0, counts=(5, 0, 2), priors=60, extra=""):
    """A net's text, its loss's options, and its inputs."""
    for default in "code_type: CENTER_SIZE", f"num_classes: {CLASSES}":
        options += "" if default.split()[0] in options else f" {default}"
    text = layer("MultiBoxLoss", "offsets scores priors truths", "loss", f"{extra} multibox_loss_param {{ {options} }}")
    p, random = schema.LayerParameter(), np.random.default_rng(seed)
    text_format.Parse(text[7:-2], p)
    p, boxes = p.multibox_loss_param, random_boxes(random, priors) * 1.2 - 0.1
    boxes[-10:] = boxes[:10]  # for ties
    truths = random_truths(random, counts, CLASSES)
    truths[1, 3:7] = truths[0, 3:7]  # two boxes that want one prior
    inputs = {
        "offsets": random.standard_normal((len(counts), priors * 4 * (1 if p.share_location else CLASSES)), "f"),
        "scores": random.standard_normal((len(counts), priors * p.num_classes), "f"),
        "priors": np.stack([boxes, np.broadcast_to(VARIANCES, boxes.shape)]).reshape(1, 2, -1).astype("f"),
        "truths": truths[None, None],
    }
    return "force_backward: true\n" + "".join(source(name, *x.shape) for name, x in inputs.items()) + text, p, inputs


def passes(net, inputs):
    return {"loss": net.forward(**inputs)["loss"].copy()} | {name: diff.copy() for name, diff in net.backward().items()}


def encoded(p, box, prior):
    (left, top, right, bottom), (width, height) = prior, prior[2:] - prior[:2]
    if p.code_type != 2:
        return (box - prior) / (1 if p.code_type == 1 else np.array([width, height] * 2))
    shift = (box[0] + box[2] - left - right) / 2 / width, (box[1] + box[3] - top - bottom) / 2 / height
    return np.array([*shift, math.log((box[2] - box[0]) / width), math.log((box[3] - box[1]) / height)])


def decoded(offsets, prior):
    (x, y, w, h), size = offsets * VARIANCES, prior[2:] - prior[:2]
    centre, reach = (prior[:2] + prior[2:]) / 2 + size * (x, y), size * np.exp([w, h]) / 2
    return np.hstack([centre - reach, centre + reach])


def judged(p, offsets, scores, priors, truths):
    """One image's priors, each with its true box, its largest overlap and its two losses."""
    placed = priors if p.use_prior_for_matching else list(map(decoded, offsets[:, 0], priors))
    usable = [i for i, box in enumerate(placed) if not p.ignore_cross_boundary_bbox or 0 <= min(box) <= max(box) <= 1]
    pairs = [(-overlap(placed[i], truths[j, 3:7]), i, j) for i, j in itertools.product(usable, range(len(truths)))]
    pairs, matches = sorted(pair for pair in pairs if pair[0] < -1e-6), {}
    for _, i, j in pairs:
        if i not in matches and j not in matches.values():
            matches[i] = j
    for score, i, j in pairs:
        if p.match_type == 1 and -score >= p.overlap_threshold:
            matches.setdefault(i, j)
    for i in usable:
        label, place = 0, 0
        if i in matches:
            label = 1 if p.map_object_to_agnostic else int(truths[matches[i], 1])
            given, wanted = offsets[i, 0 if p.share_location else label], encoded(p, truths[matches[i], 3:7], priors[i])
            errors = abs(given - wanted) / VARIANCES if p.encode_variance_in_target else abs(given - wanted / VARIANCES)
            errors = errors[(priors[i] >= 0) & (priors[i] <= 1)] if p.bp_inside else errors
            place = sum(error - 0.5 if error >= 1 and p.loc_loss_type == 1 else error**2 / 2 for error in errors)
        powers = np.exp(scores[i])
        kind = (np.log1p(powers).sum() if p.conf_loss_type else np.log(powers.sum())) - scores[i, label]
        most = max((-score for score, prior, _ in pairs if prior == i), default=0)
        box = priors[i] if p.use_prior_for_nms else decoded(offsets[i, 0], priors[i])
        yield SimpleNamespace(label=label, place=place, kind=kind, most=most, box=box)


def mined(p, priors):
    objects = [prior for prior in priors if prior.label]
    kept, offered, wanted = [], priors, p.sample_size
    if p.mining_type == 1:
        kept, wanted = objects, int(len(objects) * p.neg_pos_ratio)
        offered = [prior for prior in priors if not prior.label and prior.most < p.neg_overlap]
    chosen = []
    for prior in sorted(offered, key=lambda prior: -prior.kind - prior.place)[: p.nms_param.top_k or None]:
        if not p.HasField("nms_param") or all(overlap(prior.box, x.box) <= p.nms_param.nms_threshold for x in chosen):
            chosen.append(prior)
    return kept + chosen[:wanted]


def expected(p, inputs):
    """The losses on places and on classes, and the number of matches."""
    priors, truths, kept = inputs["priors"][0, 0].reshape(-1, 4), inputs["truths"][0, 0], []
    for image, (offsets, scores) in enumerate(zip(inputs["offsets"], inputs["scores"], strict=True)):
        own = truths[(truths[:, 0] == image) & (p.use_difficult_gt | (truths[:, 7] == 0))]
        found = list(judged(p, offsets.reshape(len(priors), -1, 4), scores.reshape(len(priors), -1), priors, own))
        kept += found if p.mining_type == 0 else mined(p, found) if len(own) else []
    return p.loc_weight * sum(x.place for x in kept), sum(x.kind for x in kept), sum(x.label > 0 for x in kept)


@pytest.mark.parametrize("options", USUAL + RARE)
def test_loss_and_gradients(options):
    text, p, inputs = case(options)
    net, (places, kinds, matches) = build(text, backend=exact()), expected(p, inputs)
    got = passes(net, inputs)
    assert got["loss"] == pytest.approx((places + kinds) / matches, rel=1e-5)
    if p.encode_variance_in_target:  # SSD leaves the variances out of this gradient
        got["offsets"] /= np.tile(VARIANCES, 60)
    for name in "offsets", "scores":
        step = np.random.default_rng(1).standard_normal(inputs[name].shape) * 1e-7
        up, down = (float(net.forward(**inputs | {name: inputs[name] + s})["loss"]) for s in (step, -step))
        assert (got[name] * step).sum() == pytest.approx((up - down) / 2, rel=1e-4, abs=0)


def test_divisors_and_parts_that_do_not_learn():
    for extra, want in {
        "loss_param { normalization: FULL }": lambda places, kinds, _: (places + kinds) / 180,
        "loss_param { normalize: false }": lambda places, kinds, _: (places + kinds) / 3,
        "propagate_down: [false, true, false, false]": lambda _, kinds, matches: kinds / matches,
    }.items():
        text, p, inputs = case("", extra=extra)
        assert build(text, backend=exact()).forward(**inputs)["loss"] == pytest.approx(want(*expected(p, inputs)))


@pytest.fixture(params=["cpu", "gpu"])
def backend(request):
    return Poisoned() if request.param == "cpu" else request.getfixturevalue("gpu") or Watched()


def test_the_focal_loss_weighs_each_prior(backend):
    text, p, inputs = case("mining_type: NONE", extra="focal_loss_param { alpha: 0.5 }")
    text, priors = text.replace("MultiBoxLoss", "MultiBoxFocalLoss"), inputs["priors"][0, 0].reshape(-1, 4)
    places, _, matches = expected(p, inputs)
    [[truths]], kinds = inputs["truths"], []
    for image, (offsets, scores) in enumerate(zip(inputs["offsets"], inputs["scores"], strict=True)):
        own = truths[truths[:, 0] == image]
        kinds += [x.kind for x in judged(p, offsets.reshape(60, 1, 4), scores.reshape(60, -1), priors, own)]
    got, focal = passes(build(text, backend=backend), inputs), sum(0.5 * math.expm1(-x) ** 2 * x for x in kinds)
    assert got["loss"] == pytest.approx((places + focal) / matches, rel=1e-5)
    assert_close(got, passes(build(text, backend=exact()), inputs))


@pytest.mark.parametrize("options", [*USUAL, RARE[1], RARE[3], RARE[7]])
def test_kernels(options, backend):
    text, _, inputs = case(options, 1, (9, 0, 1, 14), 300)
    inputs["scores"][3] = inputs["scores"][3].reshape(-1, CLASSES)[np.arange(300) % 7].ravel()  # for ties
    assert_close(passes(build(text, backend=backend), inputs), passes(build(text, backend=exact()), inputs))
    assert not backend.untuned or options in RARE


def test_a_batch_without_boxes_has_no_loss(backend):
    text, _, inputs = case("")
    inputs["truths"][...] = -1
    assert not any(np.any(values) for values in passes(build(text, backend=backend), inputs).values())


@pytest.mark.parametrize(("label", "cause"), [(0, "which is the background's"), (4, "but num_classes is 4")])
def test_a_label_that_is_no_class(label, cause, backend):
    text, _, inputs = case("")
    inputs["truths"][..., 5:7, 1] = label
    for each in backend, exact():
        with pytest.raises(NetrunError, match=f"item 5 of 'truths' has the label {label}, {cause}"):
            build(text, backend=each).forward(**inputs)
