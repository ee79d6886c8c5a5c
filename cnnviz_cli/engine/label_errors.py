"""Which labels are probably wrong, from a model's logits and from each picture's neighbours.

A confident mistake alone proves little, since a model can be wrong about a whole kind of picture.
But then the picture's neighbours in feature space carry its label too. So the true class is
estimated from both, with a mixture model of label noise (Bootkrajang and Kabán, 2012):

    q = softmax(a × logits + b × log(share of the neighbours in each class))
    P(label) = (1 − ε) q[label] + ε (1 − q[label]) / (classes − 1)

The weights a and b and the share of wrong labels ε are fitted to the labels. No picture is
its own neighbour, so its label never vouches for itself.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cnnviz_cli.support.arrays import Floats

Indices = NDArray[np.intp]

NEIGHBOURS, LEAST_IN_CLASS = 10, 5
LEAST_PROBABILITY = 0.5  # that a label is wrong, for it to be named
# Log-normal priors of a, b and ε. If every logit is far from zero, the labels alone cannot say
# whether they or the model are wrong, and then the model's own confidence decides.
USUAL, SPREAD, MOST_NOISE = (0.7, 0.5, 0.02), (1.0, 1.0, 1.5), 0.3
TRIAL_FLIPS, MOST_TRIALS = 60, 12
ROWS_AT_ONCE = 512


class SuspectLabel(NamedTuple):
    """A row whose label is probably wrong, its likeliest class, and the chance of that error."""

    row: int
    suggested: int
    probability: float


def nearest_neighbours(features: Floats, logits: Floats, known: int) -> Indices:
    """Return each row's nearest other rows by cosine similarity, the nearest first.

    Args:
        features: A row for each picture, from late in the network.
        logits: Its logits, which count as much as all of the features.
        known: Only this many first rows may be neighbours.
    """
    vectors = np.hstack([_standardised(features), _standardised(logits)])
    count, found = min(NEIGHBOURS, known - 1), []
    for start in range(0, len(vectors), ROWS_AT_ONCE):
        distances = -vectors[start : start + ROWS_AT_ONCE] @ vectors[:known].T
        own = np.arange(start, min(start + ROWS_AT_ONCE, known))
        distances[own - start, own] = np.inf
        nearest = np.argpartition(distances, count - 1, 1)[:, :count]
        order = np.take_along_axis(distances, nearest, 1).argsort(1)
        found.append(np.take_along_axis(nearest, order, 1))
    return np.concatenate(found)


def suspect_labels(
    logits: Floats, labels: Indices, neighbours: Indices, known: int
) -> list[SuspectLabel]:
    """Return the rows whose labels are probably wrong, the likeliest first.

    Args:
        logits: Pictures × classes.
        labels: Each picture's given class.
        neighbours: From `nearest_neighbours`.
        known: This many first rows are a fair sample, to which the weights are fitted.
    """
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    rows, classes = np.arange(len(labels)), logits.shape[1]
    votes = np.zeros(logits.shape)
    np.add.at(votes, (rows[:, None], labels[neighbours]), 1)
    centred = logits - logits.mean(1, np.float64, keepdims=True)
    clues = np.stack([centred, np.log(votes + 1 / classes)])

    def chances(parameters: Floats, count: int) -> tuple[Floats, Floats, Floats]:
        """Return log q, and the chances of each given label by being right and by being wrong."""
        *weights, noise = np.exp(parameters)
        log_q = log_softmax(np.tensordot(weights, clues[:, :count], 1), 1)
        given = np.exp(log_q[rows[:count], labels[:count]])
        return log_q, (1 - noise) * given, noise * (1 - given) / (classes - 1)

    def cost(parameters: Floats) -> float:
        _, right, wrong = chances(parameters, known)
        surprise = np.sum(((parameters - np.log(USUAL)) / SPREAD) ** 2) / 2
        return float(surprise - np.log(right + wrong).sum())

    bounds = [(-12, 8), (-8, 2), (-9, math.log(MOST_NOISE))]
    fitted = minimize(cost, np.log(USUAL), method="L-BFGS-B", bounds=bounds).x
    log_q, right, wrong = chances(fitted, len(labels))
    probability, suggested = wrong / (right + wrong), log_q.argmax(1)
    is_suspect = (
        (probability >= LEAST_PROBABILITY)
        & (logits[rows, suggested] > logits[rows, labels])
        & (votes[rows, suggested] > votes[rows, labels])
        & (np.bincount(labels[:known], minlength=classes)[labels] >= LEAST_IN_CLASS)
    )
    order = np.argsort(log_q[rows, labels], kind="stable")
    return [
        SuspectLabel(row, int(suggested[row]), float(probability[row]))
        for row in order[is_suspect[order]].tolist()
    ]


def share_found(logits: Floats, labels: Indices, neighbours: Indices) -> float:
    """The control: flip 5% of the labels at random, and return the share of those that are named.

    Args:
        logits: Pictures × classes.
        labels: Each picture's given class.
        neighbours: From `nearest_neighbours`, with every row known.
    """
    rng, (count, classes) = np.random.default_rng(0), logits.shape
    flips, found = math.ceil(0.05 * count), 0
    trials = min(math.ceil(TRIAL_FLIPS / flips), MOST_TRIALS)
    for _ in range(trials):
        rows, flipped = rng.permutation(count)[:flips], labels.copy()
        flipped[rows] = (labels[rows] + rng.integers(1, classes, flips)) % classes
        named = [suspect.row for suspect in suspect_labels(logits, flipped, neighbours, count)]
        found += int(np.isin(rows, named).sum())
    return float(found / (flips * trials))


def _standardised(values: Floats) -> Floats:
    """Give each column the same spread, and then each row a length of 1."""
    values = values.astype(np.float32) - values.mean(0, dtype=np.float32)
    spread = values.std(0)
    values /= spread + 0.1 * spread.mean() + 1e-12  # a channel that hardly fires stays small
    return np.asarray(values / (np.linalg.norm(values, axis=1, keepdims=True) + 1e-12))
