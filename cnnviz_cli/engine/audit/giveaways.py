"""How well a simple property of the pictures tells their classes, in cross-validation."""

import warnings
from dataclasses import dataclass

import numpy as np
import scipy  # which loads each part when it is first used

from cnnviz_cli.engine.audit.measures import Indices
from cnnviz_cli.support.arrays import Floats

FOLDS = 5
MOST_CELLS = 24
# Folds share their training pictures, which can double the variance of a plain sample's.
DEPENDENCE = 2


@dataclass(frozen=True)
class Guess:
    accuracy: float  # the mean of the classes' recalls
    chance: float
    p_value: float

    @property
    def strength(self) -> float:
        """From 0 at chance to 1 where the property alone gives every class."""
        return (self.accuracy - self.chance) / (1 - self.chance)


def cells_of(values: Floats) -> Indices:
    """Group pictures by a number, in quantiles that keep ties together, or by a vector."""
    count = int(np.clip(len(values) ** 0.5, 2, MOST_CELLS))
    if values.ndim == 2:
        return clusters(values, count)
    edges = np.unique(np.quantile(values, np.linspace(0, 1, count + 1), method="nearest"))
    # A value that many pictures share gets a cell to itself.
    common = np.array([edge for edge in edges if (values == edge).mean() > 1 / count])
    return np.asarray(
        np.searchsorted(edges[1:-1], values, "right") + np.searchsorted(common, values)
    )


def clusters(vectors: Floats, count: int) -> Indices:
    """Seeded k-means."""
    count = min(count, len(np.unique(vectors, axis=0)))
    with warnings.catch_warnings(action="ignore"):  # an empty cluster does no harm
        _, labels = scipy.cluster.vq.kmeans2(vectors.astype(float), count, minit="++", seed=0)
    return np.asarray(labels, np.intp)


def guess(cells: Indices, classes: Indices) -> Guess:
    """Give each picture the class that most favours its cell in the other folds.

    Args:
        cells: Each picture's cell, from `cells_of`.
        classes: Each picture's class, numbered from 0 without gaps. The order must be random.
    """
    sizes, folds = np.bincount(classes), np.empty(len(classes), int)
    folds[np.argsort(classes, kind="stable")] = np.arange(len(classes)) % FOLDS
    credit = np.empty(len(classes))
    for fold in range(FOLDS):
        counts, tested = np.zeros((cells.max() + 1, len(sizes))), folds == fold
        np.add.at(counts, (cells[~tested], classes[~tested]), 1)
        shares = counts / np.maximum(counts.sum(0), 1)
        best = np.isclose(shares, shares.max(1, keepdims=True))
        credit[tested] = (best / best.sum(1, keepdims=True))[cells[tested], classes[tested]]
    accuracy, chance = float(np.mean(np.bincount(classes, credit) / sizes)), 1 / len(sizes)
    spread = np.sqrt(DEPENDENCE * chance * (1 - chance) * (1 / sizes).sum()) / len(sizes)
    return Guess(accuracy, chance, float(scipy.special.ndtr((chance - accuracy) / spread)))
