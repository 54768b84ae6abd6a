"""Functions that exported modules need and PyTorch lacks. A module gets a copy of each one that it calls."""

import torch


def largest(x: torch.Tensor, k: int, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The places and the values of the k largest. Among equals the later one is first."""
    if k == 1:
        places = x.shape[dim] - 1 - x.flip(dim).argmax(dim, keepdim=True)
    else:
        places = x.argsort(dim=dim, stable=True).flip(dim).narrow(dim, 0, k)
    return places.to(x.dtype), x.gather(dim, places)


def roi_pool(x: torch.Tensor, regions: torch.Tensor, bins: tuple[int, int], scale: float) -> torch.Tensor:
    """Fast R-CNN's maximum of each bin of each region (image, left, top, right, bottom). An empty bin gives zero."""
    corners = regions[:, 1:].detach().float() * scale
    corners = corners.trunc() + (2 * corners.frac()).trunc()  # halves go away from zero
    spans = []
    for side, count, first, last in zip(x.shape[2:], bins, corners.T[[1, 0]], corners.T[[3, 2]], strict=True):
        edges = torch.arange(count + 1).to(corners) * ((last - first + 1).clamp(min=1) / count)[:, None]
        bounds = torch.stack([edges[:, :-1].floor(), edges[:, 1:].ceil()], 2) + first[:, None, None]
        spans.append(bounds.clamp(0, side).long().tolist())

    def maxima(y: torch.Tensor, bounds: list[list[int]], dim: int) -> torch.Tensor:
        parts = (y.narrow(dim, start, stop - start) for start, stop in bounds)
        return torch.stack([part.max(dim).values if part.shape[dim] else part.sum(dim) for part in parts], dim)

    images = regions[:, 0].long().tolist()
    pooled = [maxima(maxima(x[i], rows, 1), columns, 2) for i, rows, columns in zip(images, *spans, strict=True)]
    return torch.stack(pooled) if pooled else x.new_zeros(0, x.shape[1], *bins)


def suppress(
    boxes: torch.Tensor,
    scores: torch.Tensor,
    background: int,
    threshold: float,
    overlap: float,
    top_k: int | None = None,
    keep_top_k: int | None = None,
    across_classes: bool = False,
) -> torch.Tensor:
    """SSD's detections: 1 x 1 x n rows of (image, class, score, left, top, right, bottom)."""
    found = []
    for image, (corners, table) in enumerate(zip(boxes, scores, strict=True)):
        ranks = table.argsort(dim=0, descending=True, stable=True).argsort(dim=0)
        foreground = torch.arange(table.shape[1], device=table.device) != background
        places, classes = ((table > threshold) & foreground & (top_k is None or ranks < top_k)).nonzero().T
        labels = torch.stack([torch.full_like(classes, image), classes], 1).to(table)
        rows = torch.cat([labels, table[places, classes, None], corners[places]], 1)
        rows, kept = rows[rows[:, 2].argsort(descending=True, stable=True)], list[torch.Tensor]()
        while len(rows) and len(kept) != keep_top_k:
            best, rows = rows[0], rows[1:]
            kept.append(best)
            shared = (rows[:, 5:].minimum(best[5:]) - rows[:, 3:5].maximum(best[3:5])).clamp(min=0).prod(1)
            union = (rows[:, 5:] - rows[:, 3:5]).prod(1) + (best[5:] - best[3:5]).prod() - shared
            rows = rows[~(((rows[:, 1] == best[1]) | across_classes) & (shared / union > overlap))]
        found += kept if across_classes else sorted(kept, key=lambda row: row[1].item())
    found = found or [boxes.new_tensor([image, *[-1] * 6]) for image in range(len(boxes))]
    return torch.stack(found)[None, None]
