"""For each filter, the patches of the images that excite it most."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from netrun.formats.files import PathLike
from netrun.net.definition.receptive_field import Field
from netrun.workflows.presentation.figures import new_figure
from netrun.workflows.presentation.progress import Progress, silent
from netrun.workflows.visualize.activations import Activations, Subject
from netrun.workflows.visualize.sheets import Picture, draw_numbered, picture, tiled

SIDE = 3  # a filter's sheet has this many rows and columns of patches
MOST_FILTERS, MOST_IMAGES = 64, 5000
BEYOND = 0.5  # the grey of what lies outside an image


class Patch(NamedTuple):
    strength: float
    pixels: Picture


def draw_patches(
    subject: Subject, output: PathLike, count: int = MOST_FILTERS, limit: int = MOST_IMAGES, progress: Progress = silent
) -> None:
    """Draw the strongest patches of the first `count` filters, among the first `limit` images."""
    activations = Activations(subject)
    with new_figure(output, subject.model, subject.weights, *activations.paths) as figure:
        sheets = []
        for patches in strongest_patches(activations, count, limit, progress):
            pixels = [patch.pixels for patch in patches]
            pixels += [np.ones_like(pixels[0])] * (SIDE**2 - len(pixels))
            sheets.append(tiled(pixels, SIDE, gap=max(len(pixels[0]) // 20, 1)))
        images = min(activations.count, limit)
        title = f"{activations.layer}: each filter's strongest patches in {images:,} image{'s' * (images > 1)}"
        draw_numbered(figure, title, sheets)


def strongest_patches(
    activations: Activations, count: int, limit: int, progress: Progress = silent
) -> list[list[Patch]]:
    """Each filter's patches, from the strongest down. They come from different images, if there are enough."""
    total, best = min(activations.count, limit), list[list[Patch]]()
    weakest, size = np.full(count, -np.inf), None  # what a patch must beat, for each filter
    for done, (_, image, maps) in enumerate(itertools.islice(activations, total), 1):
        maps, field = np.nan_to_num(maps[:count]), activations.field
        if size is None:
            best, size = [[] for _ in maps], np.minimum(np.ceil(field.size), image.shape[1:]).astype(int)
        contenders = np.flatnonzero(maps.max((1, 2)) > weakest[: len(maps)])
        pixels = picture(image, activations.rgb) if contenders.size else image
        for number in contenders:
            for strength, place in itertools.islice(_peaks(maps[number], field), -(-(SIDE**2) // total)):
                best[number].append(Patch(strength, _cut(pixels, field.first + place * field.step, size)))
            best[number] = sorted(best[number], key=lambda patch: -patch.strength)[: SIDE**2]
            if len(best[number]) == SIDE**2:
                weakest[number] = best[number][-1].strength
        progress(done, total)
    return best


def _peaks(values: NDArray[Any], field: Field) -> Iterator[tuple[float, NDArray[Any]]]:
    """From the highest down, each at least half a field from those before it."""
    reach = (field.size / field.step / 2).astype(int)
    while (highest := float(values.max())) > -np.inf:
        place = np.array(np.unravel_index(values.argmax(), values.shape))
        yield highest, place
        values[tuple(map(slice, np.maximum(place - reach, 0), place + reach + 1))] = -np.inf


def _cut(pixels: Picture, centre: NDArray[Any], size: NDArray[Any]) -> Picture:
    """Along an axis where the patch is as long as the image, it is the image."""
    sides = np.array(pixels.shape[:2])
    start = np.where(size == sides, 0, np.floor(centre - size / 2 + 1).astype(int))
    first, stop = np.clip([start, start + size], 0, sides)
    patch = np.full((*size, 3), BEYOND, np.float32)
    if (stop > first).all():
        patch[tuple(map(slice, first - start, stop - start))] = pixels[tuple(map(slice, first, stop))]
    return patch
