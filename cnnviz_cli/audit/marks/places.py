"""Finding marks at a fixed position in a class's pictures, such as a stamp or a border."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cnnviz_cli.audit.marks import regions
from cnnviz_cli.audit.marks.regions import ClassSample, Suspect, alike, ends_sharply, shows_more
from cnnviz_cli.support.arrays import Floats, Mask, unit

EXEMPLARS = 12
MOST_PARTS = 2
LEAST_CARRIERS = 3
LARGEST_AREA = 0.45
MARGIN_DEPTH = 0.17  # a region this near the edge is unlikely to be the picture's subject
CORNER_GAP = 0.07
DETAIL_LEVEL = 6  # the contrast, in grey levels, at which `detail` gives 0.5
SAME_DETAIL = 0.45  # the least cosine similarity between two copies of a mark's fine detail


@dataclass(frozen=True)
class Agreement:
    part: Mask
    carriers: list[int]  # the held-out pictures of the class that show it
    exact: bool  # whether they match as closely as identical pixels do


def same_place(first: ClassSample, held_out: ClassSample) -> Iterator[Suspect]:
    """Yield the regions where the class's pictures agree with each other and others do not."""
    for search in (_same_colours, same_detail, _same_tint):
        for found in search(first, held_out):
            region = _solid(regions.dilated(found.part, 1))
            if len(found.carriers) < LEAST_CARRIERS or region.mean() > LARGEST_AREA:
                continue
            suspect = Suspect(dict.fromkeys(found.carriers, region), found.exact)
            # A region away from the edge may be the subject itself, so it must match exactly.
            in_margin = regions.depth(found.part) < MARGIN_DEPTH
            if (in_margin or found.exact) and _is_beside_a_subject(suspect, held_out):
                yield suspect


def hot_margins(heat: Floats, held_out: ClassSample) -> Iterator[Suspect]:
    """Yield the region at the edge, if any, where the class's mean heatmap is highest."""
    mean = heat.mean(0)
    floor = np.median(mean)
    hot = mean > max((mean.max() + floor) / 2, 1.5 * floor)
    for part in itertools.islice(regions.parts(hot, mean), 1):
        region = _solid(regions.dilated(part, max(part.shape) // 24))
        suspect = Suspect(dict.fromkeys(range(len(held_out.members)), region), recurs=False)
        in_margin = regions.depth(part) < MARGIN_DEPTH and region.mean() < LARGEST_AREA
        if in_margin and _is_beside_a_subject(suspect, held_out):
            yield suspect


def _is_beside_a_subject(suspect: Suspect, sample: ClassSample) -> bool:
    """Whether the pictures show a subject apart from this region.

    A region in a corner always passes, since the subject may be too faint to detect.
    """
    region = next(iter(suspect.regions.values()))
    (height, width), box = region.shape, regions.bounds(region)
    gaps = min(box.left, width - box.right) / width, min(box.top, height - box.bottom) / height
    copies = [(sample.small_members[member], region) for member in suspect.regions]
    return max(gaps) < CORNER_GAP or shows_more(copies)


def _same_colours(first: ClassSample, held_out: ClassSample) -> Iterator[Agreement]:
    """Find opaque marks from each pixel's commonest colour, as only some pictures may have one."""
    members, others = first.small_members, first.small_others
    exemplars = members[:EXEMPLARS]
    shares = np.stack(
        [(alike(members, exemplar).sum(0) - 1) / (len(members) - 1) for exemplar in exemplars]
    )
    colours = np.take_along_axis(exemplars, shares.argmax(0)[None, ..., None], 0)[0]
    excess = shares.max(0) - alike(others, colours).mean(0)
    least = max(0.2 + 0.7 / len(members) ** 0.5, excess.max() / 2)
    for part in _parts(excess > least, excess):
        core = part & (excess > least)
        inside, outside = (alike(group[:, core], colours[core]).mean(1) for group in held_out.small)
        if carriers := _carriers(inside > 0.5, outside > 0.5):
            agreement = alike(held_out.small_members[carriers], colours).mean(0)
            yield Agreement(part, carriers, ends_sharply(agreement, core))


def same_detail(first: ClassSample, held_out: ClassSample) -> Iterator[Agreement]:
    """Find translucent marks. Averaging keeps their fine lines, and cancels the photos' own."""
    members, others = map(detail, first.small)
    pattern = members.mean(0)
    noise = members.var(0) / len(members) + others.var(0) / len(others) + 0.002
    strength = regions.box_mean(np.maximum(pattern * (pattern - others.mean(0)), 0) / noise, 2)
    for part in _parts(strength > max(3.5, strength.max() / 5), strength):
        inside, outside = (
            unit(detail(group)[:, part]) @ unit(pattern[part]) for group in held_out.small
        )
        if carriers := _carriers(inside > 0.3, outside > 0.3):
            typical = np.median(inside[carriers])
            # Any two aligned edges correlate, so the class must match better than other pictures.
            exact = typical > SAME_DETAIL + max(np.median(outside) - 0.1, 0) and part.sum() > 30
            yield Agreement(part, carriers, bool(exact))


def _same_tint(first: ClassSample, held_out: ClassSample) -> Iterator[Agreement]:
    """Find faint, plain marks: regions that differ from each picture's median colour alike."""

    def relative(pictures: Floats) -> Floats:
        return np.asarray(pictures - np.median(pictures[:, ::4, ::4], (1, 2), keepdims=True))

    members, others = map(relative, first.small)
    difference = members.mean(0) - others.mean(0)
    direction = unit(difference)
    noise = sum((group * direction).sum(3).var(0) / len(group) for group in (members, others)) + 4
    strength = regions.box_mean((difference**2).sum(2) / noise, 1)
    for part in _parts(strength > max(12, strength.max() / 3), strength):
        inside, outside = (
            (relative(group)[:, part] * difference[part]).sum((1, 2)) for group in held_out.small
        )
        usual = np.quantile(outside, 0.85)
        yield Agreement(part, _carriers(inside > usual, outside > usual), exact=False)


def detail(pictures: Floats) -> Floats:
    """Return local contrast, squashed into −1 to 1 so that no picture outweighs the rest."""
    grey = np.moveaxis(pictures.mean(3), 0, 2)
    fine = np.moveaxis(grey - regions.box_mean(grey, 1), 2, 0)
    levelled: Floats = fine / (np.abs(fine) + DETAIL_LEVEL)
    return levelled


def _parts(found: Mask, strength: Floats) -> list[Mask]:
    joined = regions.closed(found, max(found.shape) // 20 + 1)
    every = itertools.islice(regions.parts(joined, strength), 4 * MOST_PARTS)
    parts = [part for part in every if part.sum() >= 4]
    # Resizing can break a thin border into its sides.
    sides = [
        part for part in parts if regions.depth(part) < 0.05 and regions.span(part).max() > 0.5
    ]
    if len(sides) > 1:
        parts = [np.any(sides, axis=0), *(p for p in parts if not any(p is side for side in sides))]
    return parts[:MOST_PARTS]


def _carriers(members: Mask, others: Mask) -> list[int]:
    """List the class's pictures that show the mark, if it is clearly rarer in other classes."""
    return np.flatnonzero(members).tolist() if members.mean() > 2 * others.mean() + 0.1 else []


def _solid(region: Mask) -> Mask:
    """Fill a region's bounding box, as around letters, unless that is large, as for a border."""
    box = regions.filled(region)
    return box if box.mean() < LARGEST_AREA / 2 else region
