"""Finding marks whose position varies from picture to picture.

An opaque sticker recurs as the same pixels, and a translucent watermark only in its fine detail.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from cnnviz_cli.audit.marks import regions
from cnnviz_cli.audit.marks.places import LEAST_CARRIERS, detail, same_detail
from cnnviz_cli.audit.marks.regions import (
    SAME_COLOUR,
    ClassSample,
    Spectra,
    Suspect,
    alike,
    ends_sharply,
    shows_more,
)
from cnnviz_cli.support.arrays import Floats, Mask, unit
from cnnviz_cli.tasks.classes.measures import Indices

PATCH = 4  # pixels a side, taken at every pixel and at every second one
COMPARED, SEEDS_EACH, MOST_SEEDS = 14, 20, 3
NOISE = 6.0  # the usual difference between two copies of one mark, in grey levels
NEARER = 1.8  # a patch recurs if it is this many times nearer to members than to other pictures
ALIGNMENTS, MOST_SHIFT = 4, 2
OUTSIDE = -255.0  # fills what is outside a picture, and matches no colour

Point = tuple[int, int]  # row, column


@dataclass(frozen=True)
class Template:
    colours: Floats  # a square window
    core: Mask  # where the copies agree

    def find(self, spectra: Spectra, shape: tuple[int, ...]) -> tuple[Floats, list[Point]]:
        """In each picture, the best match's distance in levels, and its window's centre."""
        left, top, right, bottom = map(int, regions.bounds(self.core))
        inside = np.s_[top:bottom, left:right]
        sums = regions.patch_distances(spectra, shape, self.colours[inside], self.core[inside])
        rows, columns = np.divmod(sums.reshape(len(sums), -1).argmin(1), sums.shape[2])
        radius = len(self.core) // 2
        centres = zip(rows - top + radius, columns - left + radius, strict=True)
        return np.sqrt(np.maximum(sums.min((1, 2)), 0)) + NOISE, list(centres)

    def copies(self, sample: ClassSample) -> dict[int, Point]:
        """Locate the template in the class's pictures. It is empty if other classes have it too."""
        (members, others), shape = sample.spectra, sample.small_members.shape[1:3]
        distances, centres = self.find(members, shape)
        elsewhere, _ = self.find(others[: 2 * COMPARED], shape)
        near = min(np.median(elsewhere) / NEARER, 2 * np.quantile(distances, 0.15))
        found = np.flatnonzero(distances < near)
        enriched = len(found) / len(distances) > 2 * np.mean(elsewhere < near) + 0.15
        return {int(member): centres[member] for member in found} if enriched else {}


def stickers(first: ClassSample, heat: Floats, held_out: ClassSample) -> Iterator[Suspect]:
    shape = heat.shape[1:]
    if min(shape) < 6 * PATCH:
        return
    grown = filter(None, (_grown(seed, first) for seed in _seeds(first, heat)))
    # A small template may be only the inside of a large one.
    for template in sorted(grown, key=lambda found: -found.core.sum() * len(found.copies(first))):
        copies = template.copies(held_out)
        if len(copies) < LEAST_CARRIERS:
            continue
        pictures, radius = held_out.small_members, len(template.core) // 2
        windows = np.stack([window(pictures[member], at, radius) for member, at in copies.items()])
        whole = regions.dilated(regions.closed(template.core, 3), 2)
        found = {member: placed(whole, at, shape) for member, at in copies.items()}
        shown = [(pictures[member], region) for member, region in found.items()]
        if ends_sharply(_agreement(windows, template.colours), template.core) and shows_more(shown):
            yield Suspect(found, recurs=True)


def hot_spots(heat: Floats, count: int, random: np.random.Generator) -> tuple[Indices, ...]:
    """The rows and columns of points drawn mostly from where a map is hottest."""
    odds = (heat.astype(float) ** 3 + 1e-4).ravel()
    return np.unravel_index(random.choice(odds.size, count, False, odds / odds.sum()), heat.shape)


def _seeds(first: ClassSample, heat: Floats) -> Iterator[Template]:
    """Yield salient patches that match other pictures of the class far better than the rest."""
    random = np.random.default_rng(0)
    members, others = first.small_members[:COMPARED], first.small_others[:COMPARED]
    radius = min(members.shape[1:3]) // 4
    for step in (1, 2):
        span, spots, chosen = PATCH * step, [], []
        for member, picture in enumerate(members):
            patches = _patches(picture, step)
            centres = heat[member, span // 2 :: step, span // 2 :: step]
            hot = hot_spots(centres[: patches.shape[0], : patches.shape[1]], SEEDS_EACH, random)
            for y, x in zip(*hot, strict=True):
                spots.append((member, (y * step + span // 2, x * step + span // 2)))
                chosen.append(patches[y, x])
        vectors = np.stack(chosen)
        inside, outside = (_nearest(vectors, group, step) for group in (members, others))
        # Take a later rank, since the nearest match is the patch itself.
        typical = np.sort(inside, axis=0)[min(max(2, len(members) // 3), len(members) - 1)]
        ratios = np.median(outside, axis=0) / typical
        core = np.zeros((2 * radius + 1,) * 2, bool)
        core[(slice(radius - span // 2, radius + span // 2),) * 2] = True
        for _ in range(MOST_SEEDS):
            if ratios[best := int(ratios.argmax())] < NEARER:
                break
            member, centre = spots[best]
            yield Template(window(members[member], centre, radius), core)
            # Skip similar patches, or a white background could use up all the seeds.
            ratios[np.square(vectors - vectors[best]).mean(1) < (2 * SAME_COLOUR) ** 2] = 0


def _patches(picture: Floats, step: int) -> Floats:
    """Rows × columns × values, from the picture shrunk by `step`."""
    height, width = (length - length % step for length in picture.shape[:2])
    shifts = itertools.product(range(step), repeat=2)
    small = np.mean([picture[y:height:step, x:width:step] for y, x in shifts], axis=0) - 128
    windows = sliding_window_view(small, (PATCH, PATCH, 3))
    return windows.reshape(*windows.shape[:2], -1)


def _nearest(vectors: Floats, pictures: Floats, step: int) -> Floats:
    """Return pictures × vectors: the distance in grey levels to the most similar patch."""
    found = []
    extended = np.column_stack([-2 * vectors, np.ones(len(vectors), np.float32)])
    for picture in pictures:
        patches = _patches(picture, step).reshape(-1, vectors.shape[1])
        found.append((np.column_stack([patches, (patches**2).sum(1)]) @ extended.T).min(0))
    squares = np.maximum(np.stack(found) + (vectors**2).sum(1), 0)
    return np.asarray(np.sqrt(squares / vectors.shape[1]) + NOISE)


def _grown(seed: Template, first: ClassSample) -> Template | None:
    """Grow a seed to all that its aligned copies agree on. None if that is tiny or unbounded."""
    copies = seed.copies(first)
    if len(copies) < LEAST_CARRIERS:
        return None
    radius, core = len(seed.core) // 2, seed.core
    reach = radius + MOST_SHIFT
    for _ in range(ALIGNMENTS):
        wide = np.stack([window(first.small_members[i], at, reach) for i, at in copies.items()])
        windows = wide[:, MOST_SHIFT:-MOST_SHIFT, MOST_SHIFT:-MOST_SHIFT]
        colours = np.median(windows, axis=0)
        agreement = _agreement(windows, colours)
        agreed = agreement > 0.5 + 0.5 / len(copies)
        core = agreed & regions.connected(regions.closed(agreed, 2), core)
        if core.sum() < PATCH**2 * 0.75 or core.mean() > 0.5:
            return None
        rows, columns = np.nonzero(regions.dilated(core, 2))
        weights = agreement[rows, columns] - 0.4
        shifts = list(itertools.product(range(2 * MOST_SHIFT + 1), repeat=2))
        fits = [
            alike(wide[:, rows + y, columns + x], colours[rows, columns]) @ weights
            for y, x in shifts
        ]
        moves = np.array(shifts)[np.argmax(fits, axis=0)] - MOST_SHIFT
        copies = {i: tuple(at + move) for (i, at), move in zip(copies.items(), moves, strict=True)}
    return Template(colours, core)


def _agreement(windows: Floats, colours: Floats) -> Floats:
    return np.asarray(alike(windows, colours).mean(0) * (colours[..., 0] >= 0))


def window(picture: Floats, centre: Point, radius: int, outside: float | None = OUTSIDE) -> Floats:
    """Cut out a square. Beyond the picture it holds `outside` or, if that is None, the edge."""
    rows, columns = (np.arange(at - radius, at + radius + 1) for at in centre)
    window = picture.take(rows, 0, mode="clip").take(columns, 1, mode="clip")
    if outside is not None:
        window[(rows < 0) | (rows >= picture.shape[0])] = outside
        window[:, (columns < 0) | (columns >= picture.shape[1])] = outside
    return window


def placed(mask: Mask, centre: Point, shape: tuple[int, ...]) -> Mask:
    points = np.argwhere(mask) + centre - len(mask) // 2
    region = np.zeros(shape, bool)
    region[tuple(points[((points >= 0) & (points < shape)).all(1)].T)] = True
    return region


RADIUS = 5  # of the patches that are matched
DETAIL_SEEDS_EACH = 10
LEAST_COSINE_LEAD = 0.12  # how much higher a match's cosine must be than in other classes' pictures
SMALLEST_MARK = 80  # pixels


def watermarks(first: ClassSample, heat: Floats, held_out: ClassSample) -> Iterator[Suspect]:
    shape = heat.shape[1:]
    if min(shape) < 8 * RADIUS or (patch := _recurring_patch(first, heat)) is None:
        return
    (_, proposing), (centres, confirming) = (_aligned(half, patch) for half in (first, held_out))
    if min(len(proposing.members), len(confirming.members)) < LEAST_CARRIERS:
        return
    # The other pictures' best matches show how much detail the matching alone lines up.
    for found in same_detail(proposing, confirming):
        if (
            found.exact
            and len(found.carriers) >= LEAST_CARRIERS
            and found.part.sum() > SMALLEST_MARK
        ):
            box, rows = regions.filled(regions.dilated(found.part, 1)), list(centres)
            copies = {rows[at]: placed(box, centres[rows[at]], shape) for at in found.carriers}
            if shows_more([(held_out.small_members[i], region) for i, region in copies.items()]):
                yield Suspect(copies, recurs=True)


def _recurring_patch(first: ClassSample, heat: Floats) -> Floats | None:
    members, others = (detail(group[:COMPARED]) for group in first.small)
    random, inner = np.random.default_rng(0), slice(RADIUS, -RADIUS)
    seeds = np.stack(
        [
            _detail_patches(picture)[
                hot_spots(heat[member, inner, inner], DETAIL_SEEDS_EACH, random)
            ]
            for member, picture in enumerate(members)
        ]
    ).reshape(len(members) * DETAIL_SEEDS_EACH, -1)
    inside, outside = (
        np.stack([_cosines(picture, seeds).max((0, 1)) for picture in group])
        for group in (members, others)
    )
    # Take a later rank, since the best match is the patch itself.
    lead = np.sort(inside, axis=0)[-1 - max(2, len(members) // 3)] - np.median(outside, axis=0)
    if lead.max() < LEAST_COSINE_LEAD:
        return None
    # Averaging its copies cancels the photos behind them.
    seed = seeds[best := lead.argmax()]
    copies = members[inside[:, best] > np.median(outside[:, best]) + LEAST_COSINE_LEAD]
    return np.asarray(
        np.mean([_detail_patches(plane)[_match(plane, seed)[1]] for plane in copies], axis=0)
    )


def _aligned(sample: ClassSample, patch: Floats) -> tuple[dict[int, Point], ClassSample]:
    """Return where the class's copies lie, and windows centred on each picture's best match."""
    members, others = sample.small_members, sample.small_others[: 2 * COMPARED]
    inside, outside = (
        [_match(plane, patch) for plane in detail(group)] for group in (members, others)
    )
    least = np.median([cosine for cosine, _ in outside]) + LEAST_COSINE_LEAD
    centres = {
        i: (y + RADIUS, x + RADIUS) for i, (cosine, (y, x)) in enumerate(inside) if cosine > least
    }
    radius = min(members.shape[1:3]) * 2 // 5
    return centres, ClassSample(
        [window(members[i], at, radius, None).astype(np.uint8) for i, at in centres.items()],
        [
            window(picture, (y + RADIUS, x + RADIUS), radius, None).astype(np.uint8)
            for picture, (_, (y, x)) in zip(others, outside, strict=True)
        ],
    )


def _detail_patches(plane: Floats) -> Floats:
    windows = sliding_window_view(plane, (2 * RADIUS + 1,) * 2)
    return windows.reshape(*windows.shape[:2], -1)


def _cosines(plane: Floats, patches: Floats) -> Floats:
    every = _detail_patches(plane)
    lengths = np.sqrt(np.einsum("...i,...i", every, every)) + 0.5  # so a flat patch matches nothing
    return np.asarray(np.tensordot(every, unit(patches), (2, 1)) / lengths[..., None])


def _match(plane: Floats, patch: Floats) -> tuple[float, Point]:
    cosines = _cosines(plane, patch[None])[..., 0]
    return float(cosines.max()), divmod(int(cosines.argmax()), cosines.shape[1])
