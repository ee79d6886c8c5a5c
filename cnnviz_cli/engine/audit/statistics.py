"""Intervals, tests and ranking measures."""

import math
from dataclasses import dataclass

import numpy as np

from cnnviz_cli.support.arrays import Floats, Mask

Z_95 = 1.959964
CALIBRATION_BINS = 10


def wilson_interval(hits: int, count: int) -> tuple[float, float]:
    """Wilson, 1927: a 95% interval for a share, which stays sound near 0 and 1."""
    centre = (hits + Z_95**2 / 2) / (count + Z_95**2)
    reach = Z_95 * math.sqrt(hits * (count - hits) / count + Z_95**2 / 4) / (count + Z_95**2)
    return max(0.0, centre - reach), min(1.0, centre + reach)


def mcnemar(first: Mask, second: Mask) -> float:
    """The exact two-sided p-value that paired outcomes differ only by chance."""
    wins, losses = int((first & ~second).sum()), int((second & ~first).sum())
    fewer, count = min(wins, losses), wins + losses
    steps = np.arange(1, fewer + 1)
    log_ways = np.cumsum([0, *np.log((count - steps + 1) / steps)])
    return min(1.0, 2 * float(np.exp(log_ways - count * math.log(2)).sum()))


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


@dataclass(frozen=True)
class Bin:
    count: int
    confidence: float
    accuracy: float


def calibration(confidence: Floats, right: Mask) -> tuple[float, list[Bin]]:
    """Guo et al., 2017: the expected calibration error, and the bins that are not empty."""
    place = np.clip(np.ceil(confidence * CALIBRATION_BINS), 1, CALIBRATION_BINS)
    bins = [
        Bin(int(inside.sum()), float(confidence[inside].mean()), float(right[inside].mean()))
        for inside in (place == one for one in np.unique(place))
    ]
    return sum(one.count * abs(one.confidence - one.accuracy) for one in bins) / right.size, bins
