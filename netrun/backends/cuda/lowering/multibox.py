"""SSD's matching and mining. Each block has one image."""

import math

from netrun.backends.cuda.binding import BLOCK, Calls, CudaBinder, tuned
from netrun.backends.tuning import all_plain
from netrun.plan.ops.objectives.multibox import MatchPriors, MinePriors, is_usual


@tuned(MatchPriors, applies=is_usual, orders=all_plain, epilogue=False)
def match_priors(op: MatchPriors, binder: CudaBinder) -> Calls:
    (samples, count, classes), rows = binder.node.inputs[0].shape, binder.node.inputs[-1].shape[0]
    _, offsets, priors, _, truths = binder.inputs
    given = offsets, priors, truths, count, rows, classes
    settings = op.background, op.threshold, op.background_overlap, 1 if op.smooth else math.inf, op.use_difficult
    working = binder.temporary(samples * count, "int32"), binder.temporary(3 * rows)
    yield binder.launch("multibox.match_priors", samples * BLOCK, *given, *settings, *working, *binder.outputs)


@tuned(MinePriors, applies=is_usual, orders=all_plain, epilogue=False)
def mine_priors(op: MinePriors, binder: CudaBinder) -> Calls:
    samples, count, classes = binder.node.inputs[0].shape
    settings = count, (count - 1).bit_length(), classes, op.background, op.ratio
    keys = binder.temporary(samples * count, "uint32")
    yield binder.launch("multibox.mine_priors", samples * BLOCK, *binder.inputs[:2], *settings, keys, *binder.outputs)
