"""Finds the few concepts that a class is recognised by, as clusters of hot cells' features."""

from dataclasses import dataclass

import numpy as np

from cnnviz_cli.audit.marks.regions import unit
from cnnviz_cli.support.arrays import Floats

MOST_CONCEPTS, ROUNDS = 4, 12
DISTINCT = 0.94  # clusters whose centres have a greater cosine are one concept
LEAST_SHARE = 0.08


@dataclass(frozen=True)
class Concept:
    share: float  # of the evidence in the hot cells
    cells: list[int]  # the most typical first


def concepts(features: Floats, evidence: Floats) -> list[Concept]:
    """Spherical k-means, weighted by evidence, with as many clusters as stay distinct."""
    directions = unit(features)
    weights = evidence / evidence.sum()
    for count in range(min(MOST_CONCEPTS, len(features)), 0, -1):
        centres = _centres(directions, weights, count)
        likeness = directions @ centres.T
        cluster = likeness.argmax(1)
        shares = np.bincount(cluster, weights, count)
        if np.triu(centres @ centres.T, 1).max() < DISTINCT and shares.min() >= LEAST_SHARE:
            break
    typical = np.argsort(-(likeness.max(1) ** 4) * evidence, kind="stable")
    return [
        Concept(float(shares[number]), typical[cluster[typical] == number].tolist())
        for number in np.argsort(-shares)
    ]


def _centres(directions: Floats, weights: Floats, count: int) -> Floats:
    """Runs k-means. Each seed is the cell with the most evidence, far from the earlier seeds."""
    centres = directions[[weights.argmax()]]
    while len(centres) < count:
        unexplained = weights * (1 - (directions @ centres.T).max(1))
        centres = np.vstack([centres, directions[unexplained.argmax()]])
    for _ in range(ROUNDS):
        belongs = (directions @ centres.T).argmax(1) == np.arange(count)[:, None]
        centres = unit((belongs * weights) @ directions)
    return centres
