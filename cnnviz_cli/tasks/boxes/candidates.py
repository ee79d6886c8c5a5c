"""Picks a picture's boxes from a detector's candidates, and says what became of the others."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from cnnviz_cli.images.geometry import Box, overlap
from cnnviz_cli.models.detectors import ANY_CLASS, FIRST_SCORE, NO_SCORE, OWN_CLASS, Detector
from cnnviz_cli.models.model import Model
from cnnviz_cli.support.arrays import Floats, Mask, sigmoid
from cnnviz_cli.support.text import score_text


class Candidate(NamedTuple):
    """One row of the raw output, taken as one class."""

    row: int
    label: int


def stands_for(raw: Floats) -> Mask:
    """Marks, for each candidate, the classes that it may be reported as."""
    own = raw[..., OWN_CLASS, None]
    marks: Mask = (own == ANY_CLASS) | (own == np.arange(raw.shape[-1] - FIRST_SCORE))
    return marks


def log_odds(probability: float) -> float:
    """A hair low, so that a quantised score of just that probability reaches it."""
    with np.errstate(divide="ignore"):
        return float(np.log(probability) - np.log1p(-probability)) - 1e-5


def picked(raw: Floats, detector: Detector, min_score: float) -> list[Candidate]:
    """Returns the boxes that score enough and outlast non-maximum suppression, best first."""
    scores, min_score = raw[:, FIRST_SCORE:], max(min_score, detector.least_score)
    rows, labels = np.nonzero(stands_for(raw) & (scores >= log_odds(min_score)))
    waiting = np.argsort(-scores[rows, labels], kind="stable")
    kept: list[Candidate] = []
    while len(waiting) and len(kept) < detector.most:
        best, waiting = waiting[0], waiting[1:]
        kept.append(Candidate(int(rows[best]), int(labels[best])))
        if detector.iou is not None:
            covered = detector.across_classes | (labels[waiting] == labels[best])
            rivals = raw[rows[waiting[covered]], :4]
            covered[covered] = overlap(rivals, raw[rows[best], :4]) > detector.iou
            waiting = waiting[~covered]
    return kept


Reason = Literal["found", "low_score", "other_class", "suppressed", "too_many", "no_candidate"]
SAME_PLACE, LEAST_OVERLAP = 0.5, 0.05  # of boxes, as intersection over union


class Fate(NamedTuple):
    """What became of a candidate, as a word for records and a sentence for people."""

    reason: Reason
    sentence: str


def best_in(raw: Floats, region: Box, label: int | None) -> Candidate | None:
    """Returns the candidate that best combines a high score with covering the region."""
    overlaps = overlap(raw[:, :4], np.array(region))
    overlaps[raw[:, FIRST_SCORE:].max(axis=1) <= NO_SCORE] = 0  # rows that only pad the table
    if overlaps.max() < LEAST_OVERLAP:
        return None
    (rows,) = np.nonzero(
        overlaps >= (SAME_PLACE if overlaps.max() > SAME_PLACE else overlaps.max() / 2)
    )
    # Where a candidate has a row for each class, the row of the class that is asked about wins.
    chances = sigmoid(raw[rows, FIRST_SCORE:]) * np.where(stands_for(raw[rows]), 1, 0.999)
    chances = chances if label is None else chances[:, label : label + 1]
    row, column = np.unravel_index((chances * overlaps[rows, None] ** 2).argmax(), chances.shape)
    return Candidate(int(rows[row]), int(column) if label is None else label)


def fate(model: Model, raw: Floats, candidate: Candidate, kept: Sequence[Candidate]) -> Fate:
    """Says whether the candidate is among the `kept` boxes, and if not, why not."""
    names, (row, label) = model.labels.names, candidate

    def chance(of: Candidate) -> float:
        return float(sigmoid(raw[of.row, FIRST_SCORE + of.label]))

    def box_text(of: Candidate) -> str:
        return f"box {kept.index(of) + 1} ({names[of.label]}, {score_text(chance(of), 0)})"

    if candidate in kept:
        return Fate("found", f"That was not missed: it is {box_text(candidate)}.")
    subject = f"The best candidate for {names[label]} there ({score_text(chance(candidate), 0)})"
    overlaps = dict(
        zip(kept, overlap(raw[[box.row for box in kept], :4], raw[row, :4]), strict=True)
    )
    nearest = sorted(kept, key=overlaps.__getitem__, reverse=True)
    least = max(model.min_score, model.detector.least_score)
    if chance(candidate) >= least and stands_for(raw[row])[label]:
        detector = model.detector
        for box in nearest:
            is_rival = detector.across_classes or box.label == label
            if is_rival and detector.iou is not None and overlaps[box] > detector.iou:
                return Fate(
                    "suppressed",
                    f"{subject} was suppressed by {box_text(box)}. They overlap by "
                    f"{overlaps[box]:.2f}, and --iou is {detector.iou:g}.",
                )
        return Fate("too_many", f"{subject} was dropped: only {detector.most} boxes are kept.")
    for box in nearest:
        if box.label != label and overlaps[box] >= SAME_PLACE:
            return Fate("other_class", f"{subject} took another class: it is {box_text(box)}.")
    best = Candidate(row, int(raw[row, FIRST_SCORE:].argmax()))
    if best.label != label and chance(best) >= least:
        other = f"{names[best.label]}, {score_text(chance(best), 0)}"
        return Fate("other_class", f"{subject} took another class: {other}.")
    limit = "--min-score" if least == model.min_score else "the model's own threshold"
    return Fate("low_score", f"{subject} scored too low: {limit} is {least:g}.")
