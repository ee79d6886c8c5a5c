"""Finding translucent marks whose position varies, by the fine detail that recurs."""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from cnnviz_cli.audit.marks import regions
from cnnviz_cli.audit.marks.places import LEAST_CARRIERS, detail, same_detail
from cnnviz_cli.audit.marks.regions import ClassSample, Suspect, shows_more
from cnnviz_cli.audit.marks.stickers import COMPARED, Point, hot_spots, placed, window
from cnnviz_cli.support.arrays import Floats, unit

RADIUS = 5  # of the patches that are matched
SEEDS_EACH = 10
LIKER = 0.12  # how much higher a match's cosine must be than in other classes' pictures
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
            _patches(picture)[hot_spots(heat[member, inner, inner], SEEDS_EACH, random)]
            for member, picture in enumerate(members)
        ]
    ).reshape(len(members) * SEEDS_EACH, -1)
    inside, outside = (
        np.stack([_cosines(picture, seeds).max((0, 1)) for picture in group])
        for group in (members, others)
    )
    # Take a later rank, since the best match is the patch itself.
    lead = np.sort(inside, axis=0)[-1 - max(2, len(members) // 3)] - np.median(outside, axis=0)
    if lead.max() < LIKER:
        return None
    # Averaging its copies cancels the photos behind them.
    seed = seeds[best := lead.argmax()]
    copies = members[inside[:, best] > np.median(outside[:, best]) + LIKER]
    return np.asarray(
        np.mean([_patches(plane)[_match(plane, seed)[1]] for plane in copies], axis=0)
    )


def _aligned(sample: ClassSample, patch: Floats) -> tuple[dict[int, Point], ClassSample]:
    """Return where the class's copies lie, and windows centred on each picture's best match."""
    members, others = sample.small_members, sample.small_others[: 2 * COMPARED]
    inside, outside = (
        [_match(plane, patch) for plane in detail(group)] for group in (members, others)
    )
    least = np.median([cosine for cosine, _ in outside]) + LIKER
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


def _patches(plane: Floats) -> Floats:
    windows = sliding_window_view(plane, (2 * RADIUS + 1,) * 2)
    return windows.reshape(*windows.shape[:2], -1)


def _cosines(plane: Floats, patches: Floats) -> Floats:
    every = _patches(plane)
    lengths = np.sqrt(np.einsum("...i,...i", every, every)) + 0.5  # a flat patch is like none
    return np.asarray(np.tensordot(every, unit(patches), (2, 1)) / lengths[..., None])


def _match(plane: Floats, patch: Floats) -> tuple[float, Point]:
    cosines = _cosines(plane, patch[None])[..., 0]
    return float(cosines.max()), divmod(int(cosines.argmax()), cosines.shape[1])
