"""Export rules for the detectors' layers."""

from collections.abc import Sequence
from typing import Any

from netrun.convert.site import LayerSite, exports_layer
from netrun.convert.targets.vocabulary import Operand, Suppression, Term
from netrun.errors import require


@exports_layer("PriorBox")
def _prior_box(site: LayerSite, x: Term, image: Term) -> Term:
    """A constant, unless the image's size is free."""
    g, layer = site.target, site.layer
    if not any(x.depends[2:] + image.depends[2:]):
        return g.weight(site.step.stored[site.step.tops[0]], "priors")

    def table(name: str, values: Sequence[Any]) -> Term:
        return g.let(name, g.table(values, x))

    across, down = table("across", [1, 0, 1, 0]), table("down", [0, 1, 0, 1])

    def corners(y: Operand, x: Operand) -> Term:
        """(x, y, x, y)"""
        return across * x + down * y

    height, width = layer.image or map(g.real, image.sizes(2))
    steps = layer.steps or (height / g.real(x.size(2)), width / g.real(x.size(3)))
    boxes = [(size, offset) for size in layer.sizes for offset in layer.offsets]
    offsets = table("offsets", [offset * 2 for _, offset in boxes])
    reach = table("reach", [(-w / 2, -h / 2, w / 2, h / 2) for (w, h), _ in boxes])
    pixels = g.let("pixels", corners(g.unsqueeze(g.count(x.size(2), x), 3), g.unsqueeze(g.count(x.size(3), x), 2)))
    centres = g.let("centres", (pixels + offsets) * corners(*steps))
    priors = (centres + reach) / corners(height, width)
    priors = g.let("priors", g.call("Clip", priors, 0.0, 1.0) if site.param.clip else priors)
    return g.reshape(g.concat([priors, priors * 0 + table("variances", layer.variances)], 0), [1, 2, -1])


@exports_layer("DetectionOutput")
def _detection_output(site: LayerSite, offsets: Term, scores: Term, priors: Term) -> Term:
    g, p, layer = site.target, site.param, site.layer
    require(len(layer.definition.top) == 1, "only a DetectionOutput with one top has an equivalent; delete its second")
    require(p.share_location, "only a DetectionOutput with share_location has an equivalent")
    require(p.nms_param.eta == 1, "only a DetectionOutput with an eta of 1 has an equivalent")

    def rows(name: str, part: int) -> Term:
        return g.let(name, g.reshape(g.slice(priors, {0: (0, 1), 1: (part, part + 1)}), [1, -1, 4]))

    def halves(x: Term) -> list[Term]:
        return [g.slice(x, {2: span}) for span in ((0, 2), (2, 4))]

    boxes, moves = rows("boxes", 0), g.reshape(offsets, [offsets.size(0), -1, 4])
    moves = g.let("moves", moves if p.variance_encoded_in_target else moves * rows("variances", 1))
    if layer.code.name == "CORNER":
        boxes += moves
    else:
        (first, last), (shift, growth) = halves(boxes), halves(moves)
        sizes = g.let("sizes", last - first)
        if layer.code.name == "CORNER_SIZE":
            boxes += moves * g.concat([sizes, sizes], 2)
        else:
            centres = g.let("centres", (first + last) / 2 + shift * sizes)
            reach = g.let("reach", g.call("Exp", growth) * sizes / 2)
            boxes = g.concat([centres - reach, centres + reach], 2)
    boxes = g.call("Clip", boxes, 0.0, 1.0) if p.clip else boxes
    settings = Suppression(
        p.background_label_id, layer.threshold, layer.top_k, p.nms_param.nms_threshold, layer.keep_top_k
    )
    by_box = g.let("scores", g.reshape(scores, [scores.size(0), -1, p.num_classes]))
    return g.suppress(g.let("decoded", boxes), by_box, settings)


@exports_layer("ROIPooling")
def _roi_pooling(site: LayerSite, x: Term, regions: Term) -> Term:
    g, p = site.target, site.param
    rows = regions if regions.rank == 2 else g.reshape(regions, [-1, 5])
    return g.roi_pool(x, rows, (p.pooled_h, p.pooled_w), p.spatial_scale)
