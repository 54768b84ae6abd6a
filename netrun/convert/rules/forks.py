"""Export rules for the ops and layers that only the forks for faces, text and YOLO need."""

from typing import Any

from netrun.convert.site import LayerSite, Site, exports, exports_layer
from netrun.convert.targets.vocabulary import Suppression, Target, Term
from netrun.plan import ops


def _differs(g: Target, a: Term, b: Term | int) -> Term:
    """Ones where two whole numbers differ, and zeros elsewhere."""
    return g.exceeds(g.let("gap", g.call("Abs", a - b)), 0.5)


@exports(ops.Reverse)
def _reverse(site: Site, node: Any, x: Term) -> Term:
    return site.target.reverse(x, node.op.axis)


@exports(ops.UnitRows)
def _unit_rows(site: Site, node: Any, x: Term) -> Term:
    return x / site.target.call("Sqrt", site.target.reduce("sum", x * x, [1]) + node.op.eps)


@exports(ops.OneHot)
def _one_hot(site: Site, node: Any, scores: Term, labels: Term) -> Term:
    g = site.target
    return g.unsqueeze(1 - _differs(g, g.reshape(labels, [-1, 1]), g.count(scores.size(1), labels)), scores.rank - 2)


@exports(ops.AngularMargin)
def _angular_margin(site: Site, node: Any, x: Term, units: Term) -> Term:
    g = site.target
    length = g.let("length", g.call("Sqrt", g.reduce("sum", x * x, [1], keep=False) + 1e-20))
    cosine = g.let("cosine", g.reduce("sum", x * units, [1], keep=False) / length)
    psi: Term = node.op.psi(cosine, g.exceeds)[0]
    return length * psi


@exports(ops.BestPath)
def _best_path(site: Site, node: Any, scores: Term) -> Term:
    """Each kept step goes to the place that counts the kept steps so far, and the others to place 0, which is cut."""
    g, steps = site.target, scores.size(0)
    from_last = g.largest(g.let("reversed", g.reverse(scores, 2)), 2, 1)[0]  # so that the first of equals wins
    best = g.let("best", scores.fix(2)[0] - 1 - g.call("Transpose", g.reshape(from_last, [steps, -1]), perm=(1, 0)))
    kept = _differs(g, best, node.op.blank)
    padding = g.let("padding", g.zeros([scores.size(1), steps + 1], scores) - 1)
    if node.op.merge:
        kept *= _differs(g, best, g.concat([g.slice(padding, {1: (0, 1)}), g.slice(best, {1: (0, -1)})], 1))
    kept, order = g.let("kept", kept), g.let("order", g.count(steps, scores))
    so_far = g.exceeds(g.let("lead", order - g.unsqueeze(order, 1)), -0.5)
    return g.slice(g.scatter(padding, kept * (kept @ so_far), best, 1), {1: (1, None)})


@exports_layer("Yolov3DetectionOutput")
def _yolo(site: LayerSite, *bottoms: Term) -> Term:
    g, p, boxes, scores = site.target, site.param, [], []
    across, down = (g.let(name, g.table(row, bottoms[0])) for name, row in (("across", [1, 0]), ("down", [0, 1])))
    for x, anchors in zip(bottoms, site.layer.anchors, strict=True):
        samples, _, height, width = x.sizes()
        cells = g.reshape(x, [samples, p.num_box, 5 + p.num_classes, height, width])
        cells = g.let("cells", g.call("Transpose", cells, perm=(0, 3, 4, 1, 2)))
        shift, growth, present, classes = (g.slice(cells, {4: span}) for span in ((0, 2), (2, 4), (4, 5), (5, None)))
        corners = across * g.unsqueeze(g.count(width, x), 2) + down * g.unsqueeze(g.count(height, x), 3)
        sides = g.let("sides", across * g.real(width) + down * g.real(height))
        centres = g.let("centres", (corners + g.call("Sigmoid", shift)) / sides)
        reach = g.let("reach", g.call("Exp", growth) * g.table(anchors.tolist(), x) / sides / 2)
        boxes.append(g.reshape(g.concat([centres - reach, centres + reach], 4), [samples, -1, 4]))
        table = g.concat([present, g.call("Sigmoid", present) * g.call("Sigmoid", classes)], 4)  # class 0 is not read
        scores.append(g.reshape(table, [samples, -1, 1 + p.num_classes]))
    settings = Suppression(0, p.confidence_threshold, None, p.nms_threshold, None, across_classes=True)
    return g.suppress(g.let("boxes", g.concat(boxes, 1)), g.let("scores", g.concat(scores, 1)), settings)
