"""A model's answers against the truth.

`truth` and `known` are masks of pictures × classes. A label that is not `known` counts nowhere.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray

from cnnviz_cli.support.arrays import Floats, Mask
from cnnviz_cli.tasks.statistics import Bin, calibration, ranking

Indices = NDArray[np.intp]
DEFAULT_THRESHOLD = 0.5
THRESHOLDS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)


@dataclass(frozen=True)
class Answers:
    """A model's outputs, as pictures × classes.

    `threshold` is the probability above which a label, or the second of two classes, is predicted.
    """

    logits: Floats
    probabilities: Floats | None
    multilabel: bool
    threshold: float | None = None

    @cached_property
    def top(self) -> Indices:
        if self.multilabel or self.threshold is None or self.probabilities is None:
            return np.asarray(self.logits.argmax(1))
        return (self.probabilities[:, 1] > self.threshold).astype(np.intp)

    @cached_property
    def predicted(self) -> Mask:
        if self.multilabel and self.probabilities is not None:
            threshold = DEFAULT_THRESHOLD if self.threshold is None else self.threshold
            return self.probabilities > threshold
        return np.asarray(self.top[:, None] == np.arange(self.logits.shape[1]))

    def margin(self, index: int) -> Floats:
        """How far a class's logit is ahead. It is above zero exactly where that is predicted."""
        rival = 0 if self.multilabel else np.delete(self.logits, index, 1).max(1)
        size = np.maximum(np.abs(self.logits[:, index] - rival), 1e-6)
        return np.where(self.predicted[:, index], size, -size)

    def right(self, truth: Mask, known: Mask | bool = True) -> Mask:
        return np.asarray(((self.predicted == truth) | np.logical_not(known)).all(1))


class ClassMeasures(TypedDict):
    count: int
    predicted: int
    recall: float | None
    precision: float | None
    f1: NotRequired[float | None]
    roc_auc: NotRequired[float | None]
    average_precision: NotRequired[float | None]


class Calibration(TypedDict):
    error: float
    bins: list[Bin]


class Confusion(TypedDict):
    truth: int
    predicted: int
    count: int


class AtThreshold(TypedDict):
    threshold: float
    accuracy: float
    recall: float | None
    specificity: float | None
    precision: float | None


def share(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None


def class_measures(answers: Answers, truth: Mask | None, known: Mask) -> list[ClassMeasures]:
    """Each class's count, recall and precision. With no truth, the count is of its predictions."""
    predictions = (answers.predicted & known).sum(0).tolist()
    if truth is None:
        return [
            {"count": n, "predicted": n, "recall": None, "precision": None} for n in predictions
        ]
    rows = []
    counts = zip(
        truth.sum(0).tolist(), predictions, (truth & answers.predicted).sum(0), strict=True
    )
    for index, (count, predicted, hits) in enumerate(counts):
        row: ClassMeasures = {
            "count": count,
            "predicted": predicted,
            "recall": share(hits, count),
            "precision": share(hits, predicted),
            "f1": share(2 * hits, count + predicted),
        }
        if answers.multilabel:
            sure = known[:, index]
            area, precision = ranking(truth[sure, index], answers.logits[sure, index])
            row = {**row, "roc_auc": area, "average_precision": precision}
        rows.append(row)
    return rows


def overall_measures(answers: Answers, truth: Mask, known: Mask) -> dict[str, float | None]:
    """The measures that are usual for this kind of head, by name."""
    classes = class_measures(answers, truth, known)
    present = [row for row in classes if row["count"]]

    def mean(values: list[float | None]) -> float | None:
        numbers = [value for value in values if value is not None]
        return share(sum(numbers), len(numbers))

    macro_f1 = mean([row["f1"] for row in present])
    if answers.multilabel:
        hits = (truth & answers.predicted).sum()
        return {
            "micro_f1": share(2 * hits, truth.sum() + (answers.predicted & known).sum()),
            "macro_f1": macro_f1,
            "mean_average_precision": mean([row["average_precision"] for row in present]),
            "label_accuracy": share((answers.predicted == truth)[known].sum(), known.sum()),
        }
    measures = {"balanced_accuracy": mean([row["recall"] for row in present]), "macro_f1": macro_f1}
    if len(classes) == 2:
        area, precision = ranking(truth[:, 1], answers.logits[:, 1] - answers.logits[:, 0])
        rates = {"sensitivity": classes[1]["recall"], "specificity": classes[0]["recall"]}
        return measures | rates | {"roc_auc": area, "average_precision": precision}
    if len(classes) > 10:
        # Ties go to the lower index, as they do for the top class.
        true, columns = answers.logits[truth][:, None], np.arange(len(classes))
        earlier_ties = (answers.logits == true) & (columns < truth.argmax(1)[:, None])
        ahead = ((answers.logits > true) | earlier_ties).sum(1)
        return measures | {"top_5_accuracy": float(np.mean(ahead < 5))}
    return measures


def calibration_of(answers: Answers, truth: Mask, known: Mask) -> Calibration | None:
    """How well the probabilities match the share of right answers. It ignores any threshold."""
    if answers.probabilities is None or not known.any():
        return None
    plain = replace(answers, threshold=None)
    if answers.multilabel:  # every yes or no is an answer
        confidence = np.maximum(answers.probabilities, 1 - answers.probabilities)
        error, bins = calibration(confidence[known], (plain.predicted == truth)[known])
    else:
        error, bins = calibration(answers.probabilities.max(1), plain.right(truth))
    return {"error": error, "bins": bins}


def at_thresholds(answers: Answers, truth: Mask, known: Mask) -> list[AtThreshold]:
    """What other thresholds would give: for the second of two classes, or all labels pooled."""
    counted = known if answers.multilabel else known & np.array([False, True])
    rows = list[AtThreshold]()
    for threshold in sorted({*THRESHOLDS, answers.threshold or DEFAULT_THRESHOLD}):
        moved = replace(answers, threshold=threshold)
        predicted, true = moved.predicted[counted], truth[counted]
        rows.append(
            {
                "threshold": threshold,
                "accuracy": float(moved.right(truth, known).mean()),
                "recall": share((predicted & true).sum(), true.sum()),
                "specificity": share((~predicted & ~true).sum(), (~true).sum()),
                "precision": share((predicted & true).sum(), predicted.sum()),
            }
        )
    return rows


def confusions(answers: Answers, truth: Mask) -> list[Confusion]:
    """Count each pair of a true and a predicted class. Independent labels have no such pairs."""
    if answers.multilabel:
        return []
    pairs, counts = np.unique(np.c_[truth.argmax(1), answers.top], axis=0, return_counts=True)
    return [
        {"truth": true, "predicted": predicted, "count": count}
        for (true, predicted), count in zip(pairs.tolist(), counts.tolist(), strict=True)
    ]


def class_ids(truth: Mask) -> Indices:
    """A number for each picture that is the same for the same class, or set of labels."""
    return np.unique(np.packbits(truth, axis=1), axis=0, return_inverse=True)[1].ravel()


def class_weights(truth: Mask) -> Floats:
    """A weight for each picture, so that every class counts alike. They sum to 1."""
    sizes = np.bincount(ids := class_ids(truth))
    return np.asarray(1 / sizes[ids] / len(sizes))


def commonest_answer(truth: Mask, known: Mask) -> tuple[Mask, int]:
    """The one answer that is right most often, and for how many pictures."""
    ids = class_ids(truth)
    answer = truth[np.argmax(ids == np.bincount(ids).argmax())]
    return answer, int(((truth == answer) | ~known).all(1).sum())


@dataclass(frozen=True)
class WrongAnswer:
    """A wrong answer. With several labels, it names those most surely missed and added."""

    picture: int
    truth: int | None
    predicted: int | None


def wrong_answers(answers: Answers, truth: Mask, known: Mask) -> list[WrongAnswer]:
    """The wrong answers, the surest first."""
    wrong = np.flatnonzero(~answers.right(truth, known))
    logits, true = answers.logits[wrong], truth[wrong]
    predicted = answers.predicted[wrong] & known[wrong]
    missed = np.where(true & ~predicted, logits, np.inf)
    added = np.where(predicted & ~true, logits, -np.inf)
    if answers.multilabel:
        keys = [np.maximum(-missed.min(1), added.max(1))]
    else:  # the gap between the logits still orders those whose probability has rounded to 1
        scores = answers.logits if answers.probabilities is None else answers.probabilities
        keys = [added.max(1) - missed.min(1), scores[wrong, answers.top[wrong]]]
    return [
        WrongAnswer(
            int(wrong[at]),
            int(missed[at].argmin()) if np.isfinite(missed[at].min()) else None,
            int(added[at].argmax()) if np.isfinite(added[at].max()) else None,
        )
        for at in np.lexsort(-np.array(keys))
    ]
