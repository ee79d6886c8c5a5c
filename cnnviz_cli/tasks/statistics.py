"""Intervals, tests and ranking measures."""

import math
from typing import TypedDict

import numpy as np
import scipy  # which loads each part when it is first used

from cnnviz_cli.support.arrays import Floats, Mask

SIGNIFICANCE = 0.05
CALIBRATION_BINS = 10


def wilson_interval(hits: int, count: int, alpha: float = SIGNIFICANCE) -> tuple[float, float]:
    """Wilson, 1927: an interval for a share, which stays sound near 0 and 1. By default 95%."""
    z = float(scipy.special.ndtri(1 - alpha / 2))
    centre = (hits + z**2 / 2) / (count + z**2)
    reach = z * math.sqrt(hits * (count - hits) / count + z**2 / 4) / (count + z**2)
    return max(0.0, centre - reach), min(1.0, centre + reach)


def mcnemar(first: Mask, second: Mask) -> float:
    """The exact two-sided p-value that paired outcomes differ only by chance."""
    wins, losses = int((first & ~second).sum()), int((second & ~first).sum())
    return min(1.0, 2 * float(scipy.special.bdtr(min(wins, losses), wins + losses, 0.5)))


def paired_p_value(higher: Floats, lower: Floats) -> float:
    """The one-sided p-value of a paired permutation test, by its normal approximation."""
    gaps = higher.astype(float) - lower
    return float(scipy.special.ndtr(-gaps.sum() / np.linalg.norm(gaps))) if gaps.any() else 1.0


def ranking(present: Mask, scores: Floats) -> tuple[float | None, float | None]:
    """The area under the ROC curve, and the average precision. Tied scores share a threshold."""
    if present.all() or not present.any():
        return None, None
    order = np.argsort(-scores, kind="stable")
    ends = np.flatnonzero(np.append(np.diff(scores[order]) != 0, True))
    hits = np.cumsum(present[order])[ends]
    recall, false_rate = np.append(0, hits / hits[-1]), np.append(0, ends + 1 - hits)
    area = np.trapezoid(recall, false_rate / false_rate[-1])
    return float(area), float(np.diff(recall) @ (hits / (ends + 1)))


class Bin(TypedDict):
    count: int
    confidence: float
    accuracy: float


def calibration(confidence: Floats, right: Mask) -> tuple[float, list[Bin]]:
    """Guo et al., 2017: the expected calibration error, and the bins that are not empty."""
    place = np.clip(np.ceil(confidence * CALIBRATION_BINS), 1, CALIBRATION_BINS)
    bins = [
        Bin(
            count=int(inside.sum()),
            confidence=float(confidence[inside].mean()),
            accuracy=float(right[inside].mean()),
        )
        for inside in (place == number for number in np.unique(place))
    ]
    gaps = (part["count"] * abs(part["confidence"] - part["accuracy"]) for part in bins)
    return sum(gaps) / right.size, bins
