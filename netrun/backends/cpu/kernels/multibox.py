"""SSD's matching and mining. Each task has one image."""

import math
from typing import NamedTuple

import numpy as np

from netrun.backends.cpu.binding import Binder, Launches, tuned
from netrun.backends.cpu.jit.compiler import Kernel, inline, unpack
from netrun.backends.cpu.jit.simd import get, get_word, put
from netrun.backends.cpu.kernels.labels import index_at
from netrun.backends.cpu.kernels.nms import overlap
from netrun.backends.cpu.thread_pool import Launch
from netrun.backends.tuning import all_plain
from netrun.plan.ops.objectives.multibox import LEAST_OVERLAP, UNUSED, MatchPriors, MinePriors, is_usual
from netrun.plan.ops.objectives.scores import SMALLEST_PROBABILITY

_LEAST = np.float32(LEAST_OVERLAP)


class _Matching(NamedTuple):
    offsets: int
    priors: int
    truths: int
    errors: int
    fault: int
    labels: int
    slopes: int
    length: int  # the number of priors
    rows: int  # of true boxes
    classes: int
    background: int
    threshold: float
    background_overlap: float
    steepest: float
    use_difficult: int


@tuned(MatchPriors, applies=is_usual, orders=all_plain, epilogue=False)
def match_priors(op: MatchPriors, binder: Binder) -> Launches:
    node, (_, offsets, priors, _, truths) = binder.node, binder.inputs
    (samples, count, classes), rows = node.inputs[0].shape, node.inputs[-1].shape[0]
    sizes = 0, 2, samples * count, 4 * samples * count
    outputs = (binder.at(value) or binder.temporary(size) for value, size in zip(node.outputs, sizes, strict=True))
    settings = op.background, op.threshold, op.background_overlap, 1 if op.smooth else math.inf, op.use_difficult
    binder.need_scratch(count + 8 * rows)
    yield Launch(_match, _Matching._make([offsets, priors, truths, *outputs, count, rows, classes, *settings]), samples)


# A task copies its true boxes into records of 8 floats: the corners, and then these. A box lays claim to the free prior
# that it overlaps most, but looks for it only once its last claim is the highest and has turned out to be taken.
_CLASS, _CLAIM, _CLAIMED = 4, 5, 6


@inline
def _copy_truths(p: _Matching, image: int, records: int) -> int:
    """Returns where the records end. The first image's task also writes the fault."""
    wrong = -1
    for row in range(p.rows):
        at = p.truths + 8 * row
        label = index_at(at + 1, p.classes)
        if label < 0 or label == p.background:
            wrong = row if wrong < 0 <= get(at) else wrong
        elif get(at) == image and (p.use_difficult or get(at + 7) == 0):
            for corner in range(4):
                put(records + corner, get(at + 3 + corner))
            put(records + _CLASS, label)
            put(records + _CLAIM, math.inf)
            put(records + _CLAIMED, -1)
            records += 8
    if image == 0:
        put(p.fault, wrong + 1)
        put(p.fault + 1, get(p.truths + 8 * wrong + 1) if wrong >= 0 else 0)
    return records


@inline
def _give_each_box_a_prior(p: _Matching, first: int, stop: int, owners: int) -> None:
    while first < stop:
        box = first
        for other in range(first + 8, stop, 8):
            if (get(other + _CLAIM), -get(other + _CLAIMED)) > (get(box + _CLAIM), -get(box + _CLAIMED)):
                box = other
        if get(box + _CLAIM) <= _LEAST:
            return
        claimed, best = int(get(box + _CLAIMED)), np.float32(0)
        if claimed >= 0 and get(owners + claimed) < 0:
            put(owners + claimed, box - first)
        else:
            for prior in range(p.length):
                shared = overlap(p.priors + 4 * prior, box)
                if shared > best and get(owners + prior) < 0:
                    claimed, best = prior, shared
        put(box + _CLAIM, best)
        put(box + _CLAIMED, claimed)


@inline
def _offset(box: int, prior: int, which: int) -> float:
    """One of the four in the code CENTER_SIZE."""
    axis = which % 2
    size = get(prior + axis + 2) - get(prior + axis)
    if which < 2:
        return (get(box + axis) + get(box + axis + 2) - get(prior + axis) - get(prior + axis + 2)) / 2 / size
    return math.log((get(box + axis + 2) - get(box + axis)) / size)


@Kernel
def _match(arguments: int, image: int, owners: int) -> None:
    p = unpack(_Matching, arguments)
    first = owners + p.length
    stop = _copy_truths(p, image, first)
    for prior in range(p.length):
        put(owners + prior, -1)
    _give_each_box_a_prior(p, first, stop, owners)
    for prior in range(p.length):
        corners, at, box, best = p.priors + 4 * prior, image * p.length + prior, 0, np.float32(0)
        for other in range(first, stop, 8):
            shared = overlap(corners, other)
            if shared > best:
                box, best = other, shared
        if get(owners + prior) >= 0:
            box = first + int(get(owners + prior))
        elif best < p.threshold or best <= _LEAST:
            box = 0
        is_background = first < stop and best < p.background_overlap
        put(p.labels + at, get(box + _CLASS) if box else p.background if is_background else UNUSED)
        loss = 0.0
        for which in range(4):
            error = 0.0
            if box:
                error = get(p.offsets + 4 * at + which) - _offset(box, corners, which) / get(
                    corners + 4 * p.length + which
                )
            slope = p.steepest if error > p.steepest else -p.steepest if error < -p.steepest else error
            put(p.slopes + 4 * at + which, slope)
            loss += slope * (error - slope / 2)
        put(p.errors + at, loss)


class _Mining(NamedTuple):
    probabilities: int
    labels: int
    kept: int
    objects: int
    length: int
    classes: int
    background: int
    ratio: float


@tuned(MinePriors, applies=is_usual, orders=all_plain, epilogue=False)
def mine_priors(op: MinePriors, binder: Binder) -> Launches:
    (samples, count, classes), (probabilities, labels, *_) = binder.node.inputs[0].shape, binder.inputs
    kept, objects = (binder.at(value) or binder.temporary(samples * count) for value in binder.node.outputs)
    binder.need_scratch(count)
    yield Launch(_mine, _Mining(probabilities, labels, kept, objects, count, classes, op.background, op.ratio), samples)


@inline
def _count_below(keys: int, count: int, limit: int) -> int:
    below = 0
    for key in range(keys, keys + count):
        below += get_word(key) < limit
    return below


@Kernel
def _mine(arguments: int, image: int, keys: int) -> None:
    """The bits of positive floats are in their order, so the highest probability kept is found bit by bit."""
    p = unpack(_Mining, arguments)
    start, objects = image * p.length, 0
    for at in range(start, start + p.length):
        label, probability = get(p.labels + at), get(p.probabilities + at * p.classes + p.background)
        probability = probability if probability > SMALLEST_PROBABILITY else SMALLEST_PROBABILITY
        put(keys + at - start, probability if label == p.background else math.inf)
        is_object = label != p.background and label != UNUSED
        put(p.objects + at, is_object)
        objects += is_object
    wanted, limit = int(min(np.float32(objects) * np.float32(p.ratio), p.length)), 0
    for bit in range(30, -1, -1):
        if _count_below(keys, p.length, limit | 1 << bit) <= wanted:
            limit |= 1 << bit
    ties = wanted - _count_below(keys, p.length, limit)
    for at in range(start, start + p.length):
        label, key = get(p.labels + at), get_word(keys + at - start)
        ties -= key == limit
        put(p.kept + at, label if label != p.background or key < limit or (key == limit and ties >= 0) else UNUSED)
