"""`labels`: which labels are probably wrong, by the model's logits and by similar pictures?

A confident mistake alone proves little, since a model can be wrong about a whole kind of picture.
But then the picture's neighbours in feature space carry its label too. So the true class is
estimated from both, with a mixture model of label noise (Bootkrajang and Kabán, 2012):

    q = softmax(a × logits + b × log(share of the neighbours in each class))
    P(label) = (1 − ε) q[label] + ε (1 − q[label]) / (classes − 1)

The weights a and b and the share of wrong labels ε are fitted to the labels. No picture is
its own neighbour, so its label never vouches for itself.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cnnviz_cli.audit.context import Context, Finding
from cnnviz_cli.images.find import InputFile
from cnnviz_cli.models.layers import cam_layers
from cnnviz_cli.models.predictions import ClassRecord, prediction
from cnnviz_cli.render import exhibits
from cnnviz_cli.render.exhibits import Strip, Thumbnail
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.support.text import counted
from cnnviz_cli.tasks.classes.evaluation import ClassEvaluation
from cnnviz_cli.tasks.evaluation import pooled_features


def features_of(context: Context, rows: Sequence[int]) -> Floats:
    """Return rows × features. The model runs only on pictures that have none yet."""
    scored, session, known = context.classified, context.classified.session, context.once(_known)
    layers = cam_layers(session.model, None)
    missing = [row for row in rows if scored.images[row] not in known]

    def work(row: int) -> Floats:
        return pooled_features(session.probe.forward(scored.photo(row).pixels, layers))

    for row, made in zip(
        missing, session.map("describing", work, missing, len(missing)), strict=True
    ):
        known[scored.images[row]] = made
    return np.stack([known[scored.images[row]] for row in rows])


def _known(context: Context) -> dict[InputFile, Floats]:
    return dict(context.classified.features)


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


SAMPLE, SAMPLE_OF_A_CLASS = 2000, 10  # pictures that serve as neighbours: whichever is more
# The share of the control's flipped labels that must be found, to name any label or to clear all.
LEAST_TO_NAME, LEAST_TO_CLEAR = 0.3, 0.5
MOST_SHOWN = 24


class Doubt(NamedTuple):
    """A picture's row, its label and the suggested one. With several labels, one is None."""

    probability: float
    row: int
    truth: int | None
    suggested: int | None


@dataclass(frozen=True)
class Choice:
    """One choice among classes: all of the model's, or one label of several against its absence.

    Attributes:
        classes: For each column of `logits`, the model's class, or None for an absent label.
        rows: The pictures whose truth is known. The first `sampled` of them are a fair sample.
    """

    classes: Sequence[int | None]
    rows: Indices
    sampled: int
    logits: Floats
    labels: Indices


def run(context: Context) -> Finding:
    scored = context.classified
    sample = scored.shuffled[: max(SAMPLE, SAMPLE_OF_A_CLASS * int(scored.truth.any(0).sum()))]
    # Only a picture that the model gets wrong can be named, so no others are needed.
    rows = np.array([*sample, *np.setdiff1d(np.flatnonzero(~scored.right), sample)], np.intp)
    choices = list(_choices(scored, rows, len(sample)))
    if not choices:
        summary = f"It needs {LEAST_IN_CLASS} different pictures in each of two classes."
        return Finding("not_run", summary, "Add pictures.")

    has_maps = bool(scored.session.model.head.default_layers)
    found = features_of(context, rows.tolist()) if has_maps else scored.outputs[rows]
    features, doubts, shares = dict(zip(rows.tolist(), found, strict=True)), [], []
    for choice in choices:
        own = np.array([features[row] for row in choice.rows.tolist()])
        near = nearest_neighbours(own, choice.logits, choice.sampled)
        doubts += [
            Doubt(
                suspect.probability,
                int(choice.rows[suspect.row]),
                choice.classes[choice.labels[suspect.row]],
                choice.classes[suspect.suggested],
            )
            for suspect in suspect_labels(choice.logits, choice.labels, near, choice.sampled)
        ]
        fair = slice(choice.sampled)
        shares.append(share_found(choice.logits[fair], choice.labels[fair], near[fair]))
    return _finding(
        scored, sorted(doubts, key=lambda doubt: -doubt.probability), float(np.mean(shares))
    )


def _choices(scored: ClassEvaluation, rows: Indices, sampled: int) -> Iterator[Choice]:
    """Yield each choice in which two classes or more have enough pictures."""
    truth = scored.truth
    for label in np.flatnonzero(truth.any(0)).tolist() if scored.kind == "multilabel" else [None]:
        classes: Sequence[int | None]
        if label is None:
            usable, present = np.asarray(truth[rows].any(1)), np.flatnonzero(truth.any(0))
            kept = np.ix_(rows[usable], present)
            classes, logits, labels = present.tolist(), scored.outputs[kept], truth[kept].argmax(1)
        else:
            usable = scored.known[rows, label]
            classes, labels = [None, label], truth[rows[usable], label].astype(np.intp)
            logits = scored.outputs[rows[usable], label, None] * np.arange(2)
        fair = int(usable[:sampled].sum())
        if np.count_nonzero(np.bincount(labels[:fair]) >= LEAST_IN_CLASS) >= 2:
            yield Choice(classes, rows[usable], fair, logits, labels)


def _finding(scored: ClassEvaluation, doubts: list[Doubt], share_found: float) -> Finding:
    def record(row: int, index: int | None) -> ClassRecord | None:
        if index is None:
            return None
        return prediction(scored.session.model, scored.outputs[row], index).record

    if share_found < LEAST_TO_NAME:  # most of its doubts would be the model's own mistakes
        doubts = []
    fields = {
        "suspect_labels": [
            {
                "image": scored.images[row],
                "truth": record(row, truth),
                "suggested": record(row, other),
            }
            for _, row, truth, other in doubts
        ]
    }
    control = f"When 5% of the labels were flipped as a trial, it found {share_found:.0%} of those."
    if not doubts and share_found < LEAST_TO_CLEAR:
        summary = f"The model is too unsure of these pictures to judge their labels. {control}"
        return Finding("not_run", summary, "Use a more accurate model, or more pictures.", fields)
    if not doubts:
        return Finding("clear", f"This check found no label to be wrong. {control}", fields=fields)
    flagged: dict[InputFile, str] = {}
    for doubt in doubts:
        image, words = scored.images[doubt.row], _words(scored, doubt)
        flagged[image] = f"{flagged[image]}; {words}" if image in flagged else words
    shown = [
        Thumbnail(
            exhibits.plain(scored.photo(doubt.row)),
            f"{_words(scored, doubt)}: {scored.caption(doubt.row)}",
        )
        for doubt in doubts[:MOST_SHOWN]
    ]
    note = f"The likeliest {len(shown):,} of {len(doubts):,}. The record and the CSV list them all."
    return Finding(
        "caution",
        f"This check doubts {counted(len(doubts), 'label')}: the model and the most similar "
        f"pictures agree on another. {control}",
        "Look at those pictures, and correct the labels that are wrong.",
        fields,
        flagged,
        [Strip("Labels that are probably wrong", shown, note if len(doubts) > MOST_SHOWN else "")],
    )


def _words(scored: ClassEvaluation, doubt: Doubt) -> str:
    truth, suggested = (None if index is None else scored.names[index] for index in doubt[2:])
    if truth is None:
        return f"probably also {suggested}"
    return f"labelled {truth}, but probably {'not' if suggested is None else suggested}"
