"""Export rules for the detectors' layers."""

from collections.abc import Sequence
from typing import Any

from netrun.convert.site import LayerSite, Site, exports, exports_layer
from netrun.convert.targets.vocabulary import Operand, Suppression, Term
from netrun.errors import require
from netrun.plan.ops.spatial.regions import GridTaps

FAR = 1e30  # beyond any score or size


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


def _above(x: Term, limit: Operand) -> Term:
    """Ones where x is above the limit, and else zeros."""
    return x.target.exceeds(x.target.let("margin", x - limit), 0)


def _halves(x: Term) -> list[Term]:
    return [x.target.slice(x, {2: span}) for span in ((0, 2), (2, 4))]


def _moved(boxes: Term, moves: Term) -> Term:
    """Decodes CENTER_SIZE along the last of three axes."""
    g, (first, last), (shift, growth) = boxes.target, _halves(boxes), _halves(moves)
    sizes = g.let("sizes", last - first)
    centres = g.let("centres", (first + last) / 2 + shift * sizes)
    reach = g.let("reach", g.call("Exp", growth) * sizes / 2)
    return g.concat([centres - reach, centres + reach], 2)


@exports_layer("DetectionOutput")
def _detection_output(site: LayerSite, offsets: Term, scores: Term, priors: Term) -> Term:
    g, p, layer = site.target, site.param, site.layer
    require(len(layer.definition.top) == 1, "only a DetectionOutput with one top has an equivalent; delete its second")
    require(p.share_location, "only a DetectionOutput with share_location has an equivalent")
    require(p.nms_param.eta == 1, "only a DetectionOutput with an eta of 1 has an equivalent")

    def rows(name: str, part: int) -> Term:
        return g.let(name, g.reshape(g.slice(priors, {0: (0, 1), 1: (part, part + 1)}), [1, -1, 4]))

    boxes, moves = rows("boxes", 0), g.reshape(offsets, [offsets.size(0), -1, 4])
    moves = g.let("moves", moves if p.variance_encoded_in_target else moves * rows("variances", 1))
    if layer.code.name == "CORNER":
        boxes += moves
    elif layer.code.name == "CORNER_SIZE":
        first, last = _halves(boxes)
        boxes += moves * g.tile(last - first, [1, 1, 2])
    else:
        boxes = _moved(boxes, moves)
    boxes = g.call("Clip", boxes, 0.0, 1.0) if p.clip else boxes
    settings = Suppression(
        p.background_label_id, layer.threshold, layer.top_k, p.nms_param.nms_threshold, layer.keep_top_k
    )
    by_box = g.let("scores", g.reshape(scores, [scores.size(0), -1, p.num_classes]))
    return g.suppress(g.let("decoded", boxes), by_box, settings)


@exports_layer("Proposal")
def _proposal(site: LayerSite, scores: Term, offsets: Term, info: Term) -> list[Term]:
    g, p, anchors = site.target, site.param, site.layer.anchors

    def by_anchor(x: Term, columns: int) -> Term:
        return g.reshape(g.call("Transpose", x, perm=(0, 2, 3, 1)), [1, -1, columns])

    info = g.let("info", g.reshape(info, [-1]))
    height, width, scale = (g.slice(info, {0: (i, i + 1)}) for i in range(3))
    rows = g.unsqueeze(g.count(scores.size(2), scores), 3) * g.table([0, 1, 0, 1], scores)
    pixels = rows + g.unsqueeze(g.count(scores.size(3), scores), 2) * g.table([1, 0, 1, 0], scores)
    placed = g.let("anchors", g.reshape(pixels * p.feat_stride + g.table(anchors.tolist(), scores), [1, -1, 4]))
    boxes = _moved(placed, g.let("moves", by_anchor(offsets, 4)))
    boxes = g.let("boxes", g.call("Relu", g.call("Min", boxes, g.concat([width, height] * 2, 0) - 1)))
    first, last = _halves(boxes)
    small = g.let("small", g.reduce("max", _above(scale * p.min_size, last - first + 1), [2]))
    scores = by_anchor(g.slice(scores, {1: (len(anchors), None)}), 1) - small * FAR
    settings = Suppression(-1, -FAR / 2, p.pre_nms_topn or None, p.nms_thresh, p.post_nms_topn or None)
    found = g.suppress(g.let("edges", boxes + g.table([0, 0, 1, 1], info)), g.let("scores", scores), settings)
    found = g.let("found", g.reshape(found, [-1, 7]))
    image, score, edges = (g.slice(found, {1: span}) for span in ((0, 1), (2, 3), (3, 7)))
    return [g.concat([image, edges - g.table([0, 0, 1, 1], info)], 1), score]


def _regions(regions: Term, margin: float = 0) -> Term:
    """As `RegionPooling.rows`."""
    g = regions.target
    rows = regions if regions.rank == 2 else g.let("regions", g.reshape(regions, [-1, 5]))
    if not margin:
        return rows
    image, first, last = (g.slice(rows, {1: span}) for span in ((0, 1), (1, 3), (3, 5)))
    extra = g.let("margin", (last - first) * margin + margin)
    return g.let("regions", g.concat([image, first - extra, last + extra], 1))


def _column(rows: Term, index: int) -> Term:
    return rows.target.reshape(rows.target.slice(rows, {1: (index, index + 1)}), [-1])


@exports_layer("ROIPooling")
def _roi_pooling(site: LayerSite, x: Term, regions: Term) -> Term:
    p = site.param
    return site.target.roi_pool(x, _regions(regions, p.pad_ratio), (p.pooled_h, p.pooled_w), p.spatial_scale)


@exports_layer("PSROIPooling")
def _position_sensitive_pooling(site: LayerSite, x: Term, regions: Term) -> Term:
    """Products with each place's share in each bin, as in RegionMean."""
    g, p, rows = site.target, site.param, _regions(regions)
    side, above, below = p.group_size, g.call("Relu", rows), g.call("Relu", rows * -1)
    rows = g.let("rounded", g.call("Floor", above + 0.5) - g.call("Floor", below + 0.5))

    def shares(column: int, axis: int) -> Term:
        """Bins x places x regions."""
        first, stop = g.let("first", _column(rows, column) * p.spatial_scale), _column(rows, column + 2) + 1
        length = g.call("Clip", stop * p.spatial_scale - first, 0.1, FAR) / side
        edges = g.let("edges", g.unsqueeze(g.count(side + 1, x), 2) * length + first)
        places = g.let("places", g.unsqueeze(g.count(x.size(axis), x), 1))
        starts, stops = g.slice(edges, {0: (0, side)}), g.slice(edges, {0: (1, None)})
        inside = g.let("inside", _above(places + 1, starts) * _above(stops, places))
        return inside / g.call("Clip", g.reduce("sum", inside, [1]), 1.0, FAR)

    planes = g.reshape(x, [x.size(0), p.output_dim, side, side, *x.sizes(2)])
    down = g.reshape(shares(2, 2), [side, 1, x.size(2), -1])
    means = g.reduce("sum", (planes @ shares(1, 3)) * down, [4], keep=False)
    own = 1 - _above(g.call("Abs", g.unsqueeze(g.count(x.size(0), x), 4) - _column(rows, 0)), 0)
    return g.call("Transpose", g.reduce("sum", means * own, [0], keep=False), perm=(3, 0, 1, 2))


@exports(GridTaps, sized=True)
def _grid_taps(site: Site, node: Any, regions: Term) -> list[Term]:
    g, op = site.target, node.op
    height, width = map(g.real, site.sizes(node, lambda each: each.op.sides))
    corners, taps = g.let("corners", regions * op.scale - 0.5), []
    for side, bins, column, shape in (height, op.bins[0], 2, [1, 2, 1]), (width, op.bins[1], 1, [1, 2]):
        first, last = (g.let("corner", g.unsqueeze(_column(corners, i), 4)) for i in (column, column + 2))
        places = g.let("places", first + g.unsqueeze(g.count(bins + 1, regions), len(shape)) * ((last - first) / bins))
        inside = _above(last, first) * (1 - _above(places * -1, 0.5) - _above(places, side - 0.5))
        limit = g.let("limit", g.zeros([1], regions) + (side - 1))
        places = g.let("places", g.call("Relu", g.call("Min", places, limit)))
        pixels = g.let("pixels", g.call("Floor", places) + g.reshape(g.count(2, regions), shape))
        taps.append((g.call("Min", pixels, limit), (1 - g.call("Abs", pixels - places)) * inside))
    (rows, down), (columns, across) = taps
    pixels = (g.unsqueeze(_column(regions, 0), 4) * height + rows) * width + columns
    return [g.reshape(each, [-1, *node.output.shape[1:]]) for each in (pixels, down * across)]
