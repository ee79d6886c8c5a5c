"""Average precision of boxes, as COCO defines it (Lin et al., 2014, and its evaluation code).

A picture's detections are an array with a row for each box, best first: its left, top, right and
bottom, its score and its class. Mistakes are sorted into kinds after Bolya et al., 2020, "TIDE".
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np

from cnnviz_cli.images.geometry import overlap
from cnnviz_cli.models.detectors import Detector
from cnnviz_cli.support.arrays import Floats, Mask
from cnnviz_cli.tasks.classes.measures import Indices

SCORE, CLASS = 4, 5  # columns of the detections
THRESHOLDS = np.linspace(0.5, 0.95, 10)  # of the overlap at which a box counts as right
RECALLS = np.linspace(0, 1, 101)
AREAS = {"all": (0, 1e10), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}
MOST_OF_A_CLASS = 100  # in one picture


class Labelled(Protocol):
    """A picture's true objects, in pixels."""

    @property
    def boxes(self) -> Floats: ...
    @property
    def classes(self) -> Indices: ...
    @property
    def crowds(self) -> Mask: ...
    @property
    def areas(self) -> Floats: ...


class Matches(NamedTuple):
    """A picture's detections, matched to its objects for each range of area and each threshold."""

    objects: Indices  # detections × areas × thresholds: the object that each has found, or −1
    ignored: Mask  # the same shape: the detection is neither right nor wrong
    counted: Mask  # objects × areas: the object has to be found


def match(detections: Floats, truth: Labelled) -> Matches:
    """Gives each detection in turn the free object of its class that it overlaps most."""
    limits = np.array(list(AREAS.values()))

    def within(areas: Floats) -> Mask:
        return np.asarray((areas[:, None] >= limits[:, 0]) & (areas[:, None] <= limits[:, 1]))

    counted = within(truth.areas) & ~truth.crowds[:, None]
    boxes, classes = detections[:, :4], detections[:, CLASS]
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    overlaps = _overlaps(boxes, areas, truth) * (classes[:, None] == truth.classes)
    surplus = np.tril(classes[:, None] == classes).sum(axis=1) > MOST_OF_A_CLASS
    objects = np.full((len(boxes), len(AREAS), len(THRESHOLDS)), -1)
    ignored = np.repeat(~within(areas)[..., None] | surplus[:, None, None], len(THRESHOLDS), 2)
    taken = np.zeros((len(AREAS), len(THRESHOLDS), len(counted)), bool)
    for row in np.flatnonzero((overlaps >= THRESHOLDS[0]).any(axis=1) & ~surplus):
        is_open = (overlaps[row] >= THRESHOLDS[:, None]) & (~taken | truth.crowds)
        # An object that counts beats any that does not, and of equals the last wins.
        merits = np.where(is_open, overlaps[row] + 2 * counted.T[:, None], -1)
        best = len(counted) - 1 - merits[..., ::-1].argmax(axis=-1)
        area, threshold = np.nonzero(is_open.any(axis=-1))
        found = objects[row, area, threshold] = best[area, threshold]
        ignored[row, area, threshold] = ~counted[found, area]
        taken[area, threshold, found] = True
    return Matches(objects, ignored, counted)


def _overlaps(boxes: Floats, areas: Floats, truth: Labelled) -> Floats:
    """Detections × objects. With a crowd, it is the share of the detection that lies inside."""
    starts = np.maximum(boxes[:, None, :2], truth.boxes[:, :2])
    shared = (np.minimum(boxes[:, None, 2:], truth.boxes[:, 2:]) - starts).clip(min=0).prod(axis=-1)
    inside = shared / np.maximum(areas, 1e-12)[:, None]
    return np.where(truth.crowds, inside, overlap(boxes[:, None], truth.boxes))


class Ranking:
    """Each class's detections in all of the pictures, from the best score down."""

    def __init__(
        self, detections: Sequence[Floats], truths: Sequence[Labelled], matches: Sequence[Matches]
    ) -> None:
        table, self.pictures = np.concatenate(detections), len(truths)
        order = np.argsort(-table[:, SCORE], kind="stable")
        self._scores, classes = table[order, SCORE], table[order, CLASS]
        self._picture = np.repeat(range(len(truths)), list(map(len, detections)))[order]
        heeded = ~np.concatenate([found.ignored for found in matches])[order]
        self._right = (np.concatenate([found.objects >= 0 for found in matches])[order]) & heeded
        self._heeded = heeded
        self._counted = np.concatenate([found.counted for found in matches])
        true = np.concatenate([truth.classes for truth in truths])
        self._home = np.repeat(range(len(truths)), [len(truth.classes) for truth in truths])
        self.classes: list[int] = np.unique(true[self._counted[:, 0]]).tolist()
        self._rows = [
            (np.flatnonzero(classes == c), np.flatnonzero(true == c)) for c in self.classes
        ]

    def precisions(
        self, min_score: float, area: str = "all", weights: Floats | None = None
    ) -> Floats:
        """Returns the average precision by class and threshold. It is NaN without an object.

        Args:
            min_score: Weaker detections are left out.
            area: One of `AREAS`.
            weights: How many times each picture counts, for a bootstrap.
        """
        weights = np.ones(self.pictures) if weights is None else weights
        size, found = list(AREAS).index(area), np.full((len(self.classes), len(THRESHOLDS)), np.nan)
        for place, (rows, objects) in enumerate(self._rows):
            if not (count := weights[self._home[objects]] @ self._counted[objects, size]):
                continue
            rows = rows[self._scores[rows] >= min_score]
            times = weights[self._picture[rows], None]
            right, heeded = (
                (x[rows, size] * times).cumsum(axis=0) for x in (self._right, self._heeded)
            )
            # Each recall gets the best precision that is reached at it or beyond.
            best = np.maximum.accumulate((right / np.maximum(heeded, 1))[::-1])[::-1]
            for threshold, (hits, precision) in enumerate(zip(right.T, best.T, strict=True)):
                found[place, threshold] = np.append(precision, 0)[
                    np.searchsorted(hits / count, RECALLS)
                ].mean()
        return found


def mean_precision(precisions: Floats) -> float | None:
    """The mean over the classes that have objects, or None if there is none."""
    known = precisions[~np.isnan(precisions)]
    return float(known.mean()) if known.size else None


MistakeKind = Literal["missed", "background", "wrong_class", "badly_placed", "doubled"]
SAME_PLACE, NEAR = 0.5, 0.1  # as intersection over union


class BoxMistake(NamedTuple):
    """One mistake, with the rows of the detection and of the object that it concerns."""

    kind: MistakeKind
    detection: int | None
    object: int | None


def box_mistakes(detections: Floats, truth: Labelled, matches: Matches) -> list[BoxMistake]:
    """Lists a picture's mistakes. An object with a wrong or badly placed box is not also missed."""
    found = matches.objects[: len(detections), 0, 0]
    overlaps = overlap(detections[:, None, :4], truth.boxes) * ~truth.crowds
    mistakes = []
    for row in np.flatnonzero((found < 0) & ~matches.ignored[: len(detections), 0, 0]).tolist():
        is_same = truth.classes == detections[row, CLASS]
        own, others = overlaps[row] * is_same, overlaps[row] * ~is_same
        if own.max(initial=0) >= SAME_PLACE:
            mistakes.append(BoxMistake("doubled", row, int(own.argmax())))
        elif others.max(initial=0) >= SAME_PLACE:
            mistakes.append(BoxMistake("wrong_class", row, int(others.argmax())))
        elif own.max(initial=0) >= NEAR:
            mistakes.append(BoxMistake("badly_placed", row, int(own.argmax())))
        else:
            mistakes.append(BoxMistake("background", row, None))
    accounted = {*found.tolist(), *(mistake.object for mistake in mistakes)}
    wanted = np.flatnonzero(matches.counted[:, 0]).tolist()
    return mistakes + [BoxMistake("missed", None, row) for row in wanted if row not in accounted]


MissReason = Literal["too_many", "low_score", "other_class", "suppressed", "no_candidate"]


def why_missed(
    box: Floats, label: int, faint: Floats, min_score: float, detector: Detector
) -> MissReason:
    """Says why an object has no box, from all of the picture's boxes down to the faintest."""
    overlaps, is_own = overlap(faint[:, :4], box), faint[:, CLASS] == label
    is_strong, is_there = faint[:, SCORE] >= min_score, overlaps >= SAME_PLACE
    is_rival = is_strong & (is_own | detector.across_classes)
    if (is_there & is_own & ~is_strong).any():
        return "low_score"
    if detector.iou is not None and (overlaps[is_rival] > detector.iou).any():
        return "suppressed"
    if is_strong.sum() >= detector.most:
        return "too_many"
    if (is_there & ~is_own).any():
        return "other_class"
    # With the list full, whatever was there is fainter than its last box.
    return "low_score" if len(faint) >= detector.most else "no_candidate"
