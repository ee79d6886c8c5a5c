"""Intervals, tests and ranking measures."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypedDict

import numpy as np
import scipy  # which loads each part when it is first used

from cnnviz_cli.support.arrays import Floats, Mask

SIGNIFICANCE = 0.05
CALIBRATION_BINS = 10


def wilson_interval(hits: float, count: float, alpha: float = SIGNIFICANCE) -> tuple[float, float]:
    """Wilson, 1927: an interval for a share, which stays sound near 0 and 1. By default 95%."""
    if not count:
        return 0.0, 1.0
    z = float(scipy.special.ndtri(1 - alpha / 2))
    centre = (hits + z**2 / 2) / (count + z**2)
    reach = z * math.sqrt(hits * max(count - hits, 0) / count + z**2 / 4) / (count + z**2)
    return max(0.0, centre - reach), min(1.0, centre + reach)


def cluster_interval(merits: Floats, clusters: Sequence[str]) -> tuple[float, float]:
    """A 95% interval for the mean of shares that come in clusters (Korn and Graubard, 1998).

    It is Wilson's, for the number of independent pictures that would give the same variance.
    """
    mean, ids = float(merits.mean()), np.unique(clusters, return_inverse=True)[1]
    count = int(ids.max()) + 1
    variance = (np.bincount(ids, merits - mean) ** 2).sum() / len(merits) ** 2
    variance *= count / max(count - 1, 1)
    size = np.clip(mean * (1 - mean) / variance, count, len(merits)) if variance > 1e-12 else count
    return wilson_interval(mean * float(size), float(size))


def mcnemar(first: Mask | Floats, second: Mask | Floats) -> float:
    """The exact two-sided p-value that paired outcomes differ by chance, from their signs alone."""
    wins, losses = int((first > second).sum()), int((second > first).sum())
    return min(1.0, 2 * float(scipy.special.bdtr(min(wins, losses), wins + losses, 0.5)))


def sign_flip_test(gaps: Floats) -> float:
    """The two-sided p-value that paired differences sum to zero, by a permutation test.

    Where all have one size, as between right and wrong answers, it is McNemar's exact test.
    """
    gaps = gaps[gaps != 0]
    if len(set(np.abs(gaps))) < 2:
        return mcnemar(gaps, np.zeros_like(gaps))
    return permutation_test(lambda swapped: float(gaps @ np.where(swapped, -1, 1)), len(gaps), 4000)


def permutation_test(gap: Callable[[Mask], float], count: int, tries: int) -> float:
    """The share of the ways to swap the sides of `count` pairs that give as large a `gap`.

    Every way is tried if there are at most `tries`, and otherwise that many random ones.
    """
    seen = abs(gap(np.zeros(count, bool))) * (1 - 1e-9)
    if 2**count <= tries:
        every = itertools.product([False, True], repeat=count)
        return float(np.mean([abs(gap(np.array(way, bool))) >= seen for way in every]))
    random = np.random.default_rng(0)
    as_large = sum(abs(gap(random.random(count) < 0.5)) >= seen for _ in range(tries))
    return (as_large + 1) / (tries + 1)


def p_text(p_value: float) -> str:
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.2g}"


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
