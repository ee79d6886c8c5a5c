"""Shortcuts: proposed on half of a sample, and confirmed by experiment on the other half."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from cnnviz_cli.audit.marks import places, regions
from cnnviz_cli.audit.marks.regions import ClassSample, Suspect
from cnnviz_cli.audit.marks.stickers import stickers, watermarks
from cnnviz_cli.support.arrays import Bytes, Floats, Mask, Size, unit
from cnnviz_cli.tasks.classes.measures import Indices
from cnnviz_cli.tasks.statistics import SIGNIFICANCE, mcnemar

# For each picture, how far the class is ahead: above zero where the model answers with it.
Judge = Callable[[Iterable[Floats]], Floats]

LEAST_PICTURES = 8  # of the class, and of the rest
LEAST_EFFECT = 0.15  # beyond the control, as a share of the pictures
STRONG_EFFECT = 0.25
NO_PLACE = "at no fixed place"
SAME_DETAIL, DETAIL_SIDE = 0.5, 32
PILOT = 16  # pictures, on which most suspects are dropped


@dataclass(frozen=True)
class Trial:
    """The model's margin for the class on each picture."""

    before: Floats
    after: Floats
    control: Floats

    @property
    def shares(self) -> dict[str, float]:
        return {name: float(np.mean(margins > 0)) for name, margins in vars(self).items()}

    def moved(self, towards: bool, least: float = LEAST_EFFECT) -> bool:
        """Whether answers moved to or from the class, beyond the control and beyond chance."""
        before, after, control = ((margins > 0) == towards for margins in vars(self).values())
        effect = after.mean() - max(before.mean(), control.mean())
        return bool(effect >= least) and mcnemar(after, control) < SIGNIFICANCE


@dataclass(frozen=True)
class Shortcut:
    regions: dict[int, Mask]  # by held-out member, at the input's size; the clearest first
    recurs: bool  # it is the same thing in each picture, and not only the same place
    donors: list[int]  # for each of the others, the member whose mark was pasted on it
    pasted: Trial  # on the held-out others
    erased: Trial  # from the held-out members

    @property
    def where(self) -> str:
        masks = list(self.regions.values())
        height, width = masks[0].shape
        boxes = np.array([regions.bounds(mask) for mask in masks]) / [width, height, width, height]
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2
        middle = np.median(centres, axis=0)
        if np.median(np.abs(centres - middle).max(1)) > 0.1:
            return NO_PLACE
        if regions.span(masks[0]).min() > 0.8 and regions.depth(masks[0]) < 0.15:
            return "around the border"
        column, row = np.digitize(middle, [0.36, 0.64])
        words = f"{('top', '', 'bottom')[row]} {('left', '', 'right')[column]}"
        return f"at the {words.strip() or 'centre'}"


def find_shortcuts(
    first: ClassSample, heat: Floats, held_out: ClassSample, judge: Judge
) -> list[Shortcut]:
    """`heat` holds the class's map for each member of `first`, at the size of the search."""
    suspects = [*places.same_place(first, held_out)]
    ordered = itertools.chain(
        (suspect for suspect in suspects if suspect.recurs),
        stickers(first, heat, held_out),
        watermarks(first, heat, held_out),
        (suspect for suspect in suspects if not suspect.recurs),
        places.hot_margins(heat, held_out),
    )
    found: list[tuple[Suspect, Shortcut]] = []
    for suspect in ordered:
        # What was found may be only a part of this mark, which would then win clearly more.
        same = [shortcut for known, shortcut in found if _overlap(suspect, known)]
        least = max(
            (shortcut.pasted.shares["after"] + LEAST_EFFECT for shortcut in same), default=0
        )
        if same and (least > 1 or not suspect.recurs):
            continue
        shortcut = _confirmed(suspect, held_out, judge)
        if shortcut and shortcut.pasted.shares["after"] >= least:
            found = [pair for pair in found if not _overlap(suspect, pair[0])]
            found.append((suspect, shortcut))
    return [shortcut for _, shortcut in found]


def pasted(picture: Bytes, donor: Bytes | Floats, region: Mask) -> Floats:
    return np.where(region[..., None], donor, picture).astype(np.float32)


def erased(picture: Bytes, region: Mask) -> Floats:
    return regions.inpainted(picture.astype(np.float32), region)


def _overlap(first: Suspect, other: Suspect) -> bool:
    pairs = [
        (first.regions[i], other.regions[i]) for i in first.regions.keys() & other.regions.keys()
    ]
    shares = [(a & b).sum() / min(a.sum(), b.sum()) for a, b in pairs]
    return bool(shares) and bool(np.median(shares) > 0.2)


def _confirmed(suspect: Suspect, sample: ClassSample, judge: Judge) -> Shortcut | None:
    members, others = sample.members, sample.others
    size = members[0].shape[1::-1]
    masks = {
        member: np.asarray(Image.fromarray(region).resize(size, Image.Resampling.NEAREST))
        for member, region in suspect.regions.items()
    }
    pairs = list(zip(others, itertools.cycle(masks)))

    def with_mark(count: int | None = None) -> Iterator[Floats]:
        return (pasted(other, members[member], masks[member]) for other, member in pairs[:count])

    def plain(pictures: Iterable[Bytes]) -> Floats:
        return judge(picture.astype(np.float32) for picture in pictures)

    # A mark that recurs may matter only beside the subject, so it is always tried in full.
    if not suspect.recurs:
        gained = np.mean(judge(with_mark(PILOT)) > 0) - np.mean(plain(others[:PILOT]) > 0)
        if gained < LEAST_EFFECT / 2:
            return None
    # The control has the same shape, and comes from another part of the same picture.
    shifts = {member: _shift_away(mask) for member, mask in masks.items()}
    without = {member: erased(members[member], mask) for member, mask in masks.items()}
    controls = (
        pasted(other, np.roll(without[member], -shifts[member], (0, 1)), masks[member])
        for other, member in pairs
    )
    as_they_are, marked, before = plain(others), judge(with_mark()), plain(members)
    gained = np.mean(marked > 0) - np.mean(as_they_are > 0)
    if gained < LEAST_EFFECT and not suspect.recurs:
        return None
    after, control = before.copy(), before.copy()
    after[list(masks)] = judge(without.values())
    # The controls can only take from an effect, so without one they need not run.
    if max(gained, np.mean(after <= 0) - np.mean(before <= 0)) < LEAST_EFFECT:
        return None
    control[list(masks)] = judge(
        erased(members[member], np.roll(mask, shifts[member], (0, 1)) & ~mask)
        for member, mask in masks.items()
    )
    pasting, erasing = Trial(as_they_are, marked, judge(controls)), Trial(before, after, control)
    verdicts = pasting.moved(towards=True), erasing.moved(towards=False)
    # A place alone proves less, so it takes both experiments, or a strong effect.
    strong = all(verdicts) or pasting.moved(towards=True, least=STRONG_EFFECT)
    if not (any(verdicts) if suspect.recurs else strong):
        return None
    clearest = sorted(masks, key=lambda member: after[member] - before[member])
    return Shortcut(
        {member: masks[member] for member in clearest},
        suspect.recurs and (verdicts[1] or _same_detail(members, masks)),
        [member for _, member in pairs],
        pasting,
        erasing,
    )


def _same_detail(members: Sequence[Bytes], masks: Mapping[int, Mask]) -> bool:
    """Whether the regions' edges agree, as a stamp's do. Two rib cages agree only in tone."""
    edges = []
    for member, mask in masks.items():
        box = regions.bounds(regions.dilated(mask, 2)).pixels_within(Size(*mask.shape[::-1]))
        grey = Image.fromarray(members[member].mean(2).astype(np.float32)).crop(box)
        edges.append(np.ravel(np.gradient(np.asarray(grey.resize((DETAIL_SIDE,) * 2)))))
    units = unit(np.array(edges))
    return len(units) < 2 or bool(np.median(np.sum(units[1:] * units[:-1], axis=1)) >= SAME_DETAIL)


def _shift_away(mask: Mask) -> Indices:
    """A move, around the edges if need be, after which it covers the least of itself."""
    moves = [
        (np.array(mask.shape) * move).astype(int)
        for move in ((0.5, 0.5), (0.3, 0.3), (0.5, 0), (0, 0.5))
    ]
    return np.asarray(min(moves, key=lambda move: (np.roll(mask, move, (0, 1)) & mask).sum()))
