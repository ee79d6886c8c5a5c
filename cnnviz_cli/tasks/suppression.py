"""Picks a picture's boxes from a detector's candidates."""

from typing import NamedTuple

import numpy as np

from cnnviz_cli.images.geometry import overlap
from cnnviz_cli.models.detectors import ANY_CLASS, FIRST_SCORE, OWN_CLASS, Detector
from cnnviz_cli.support.arrays import Floats, Mask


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
    with np.errstate(divide="ignore"):
        return float(np.log(probability) - np.log1p(-probability))


def picked(raw: Floats, detector: Detector, min_score: float) -> list[Candidate]:
    """Returns the boxes that score enough and outlast non-maximum suppression, best first."""
    scores = raw[:, FIRST_SCORE:]
    rows, labels = np.nonzero(stands_for(raw) & (scores >= log_odds(min_score)))
    waiting = np.argsort(-scores[rows, labels], kind="stable")
    kept: list[Candidate] = []
    while len(waiting) and len(kept) < detector.most:
        best, waiting = waiting[0], waiting[1:]
        kept.append(Candidate(int(rows[best]), int(labels[best])))
        if detector.iou is not None:
            covered = overlap(raw[rows[waiting], :4], raw[rows[best], :4]) > detector.iou
            waiting = waiting[
                ~(covered & (detector.across_classes | (labels[waiting] == labels[best])))
            ]
    return kept
