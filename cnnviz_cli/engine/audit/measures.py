"""A model's answers against the truth."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cnnviz_cli.engine.audit.statistics import calibration, ranking, wilson_interval
from cnnviz_cli.support.arrays import Floats, Mask

Indices = NDArray[np.intp]
PRESENT = 0.5  # the probability above which one of several independent labels counts as predicted


@dataclass(frozen=True)
class Answers:
    """Pictures × classes."""

    logits: Floats
    probabilities: Floats | None
    several: bool  # a picture may have any number of labels

    @cached_property
    def top(self) -> Indices:
        return np.asarray(self.logits.argmax(1))

    @cached_property
    def called(self) -> Mask:
        if self.several and self.probabilities is not None:
            return self.probabilities > PRESENT
        return np.asarray(self.top[:, None] == np.arange(self.logits.shape[1]))

    def lead(self, index: int) -> Floats:
        """How far a class is ahead: above zero exactly where it is the answer."""
        rival = 0 if self.several else np.delete(self.logits, index, 1).max(1)
        size = np.maximum(np.abs(self.logits[:, index] - rival), 1e-6)
        return np.where(self.called[:, index], size, -size)

    def right(self, truth: Mask) -> Mask:
        return np.asarray((self.called == truth).all(1))


def share(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None


def class_measures(answers: Answers, truth: Mask | None) -> list[dict[str, Any]]:
    called = answers.called.sum(0).tolist()
    if truth is None:
        return [{"count": n, "predicted": n, "recall": None, "precision": None} for n in called]
    rows = []
    counts = zip(truth.sum(0).tolist(), called, (truth & answers.called).sum(0), strict=True)
    for index, (count, predicted, hits) in enumerate(counts):
        row = {
            "count": count,
            "predicted": predicted,
            "recall": share(hits, count),
            "precision": share(hits, predicted),
            "f1": share(2 * hits, count + predicted),
        }
        if answers.several:
            row["roc_auc"], row["average_precision"] = ranking(
                truth[:, index], answers.logits[:, index]
            )
        rows.append(row)
    return rows


def overall_measures(answers: Answers, truth: Mask) -> dict[str, Any]:
    """The accuracy, and under `measures` those that are usual for this kind of head."""
    right, classes = answers.right(truth), class_measures(answers, truth)
    hits = (truth & answers.called).sum()

    def mean_of(name: str) -> float | None:
        """Over the classes that have pictures."""
        values = [row[name] for row in classes if row["count"] and row[name] is not None]
        return share(sum(values), len(values))

    if answers.several:
        measures = {
            "micro_f1": share(2 * hits, truth.sum() + answers.called.sum()),
            "macro_f1": mean_of("f1"),
            "mean_average_precision": mean_of("average_precision"),
            "label_accuracy": float(np.mean(answers.called == truth)),
        }
    else:
        measures = {"balanced_accuracy": mean_of("recall"), "macro_f1": mean_of("f1")}
        if len(classes) == 2:
            area, precision = ranking(truth[:, 1], answers.logits[:, 1] - answers.logits[:, 0])
            measures |= {
                "sensitivity": classes[1]["recall"],
                "specificity": classes[0]["recall"],
                "roc_auc": area,
                "average_precision": precision,
            }
        elif len(classes) > 10:
            ahead = (answers.logits > answers.logits[truth][:, None]).sum(1)
            measures["top_5_accuracy"] = float(np.mean(ahead < 5))
    return {
        "accuracy": float(right.mean()),
        "interval": list(wilson_interval(int(right.sum()), len(right))),
        "measures": measures,
        "calibration": _calibration(answers, truth),
    }


def _calibration(answers: Answers, truth: Mask) -> dict[str, Any] | None:
    if answers.probabilities is None:
        return None
    if answers.several:  # every yes or no is an answer
        confidence = np.maximum(answers.probabilities, 1 - answers.probabilities)
        error, bins = calibration(confidence, answers.called == truth)
    else:
        error, bins = calibration(answers.probabilities.max(1), answers.right(truth))
    return {"error": error, "bins": [asdict(one) for one in bins]}


def confusions(answers: Answers, truth: Mask) -> list[dict[str, int]]:
    """Independent labels are never confused with each other, so they have none."""
    if answers.several:
        return []
    pairs, counts = np.unique(np.c_[truth.argmax(1), answers.top], axis=0, return_counts=True)
    return [
        {"truth": true, "predicted": said, "count": count}
        for (true, said), count in zip(pairs.tolist(), counts.tolist(), strict=True)
    ]


@dataclass(frozen=True)
class Mistake:
    """Of several labels: the one most surely missed, and the one most surely added."""

    picture: int
    truth: int | None
    predicted: int | None


def mistakes(answers: Answers, truth: Mask) -> list[Mistake]:
    """The surest first."""
    wrong = np.flatnonzero(~answers.right(truth))
    logits, called, true = answers.logits[wrong], answers.called[wrong], truth[wrong]
    missed = np.where(true & ~called, logits, np.inf)
    added = np.where(called & ~true, logits, -np.inf)
    if answers.several:
        keys = [np.maximum(-missed.min(1), added.max(1))]
    else:  # the gap between the logits still orders those whose probability has rounded to 1
        scores = answers.logits if answers.probabilities is None else answers.probabilities
        keys = [added.max(1) - missed.min(1), scores[wrong].max(1)]
    return [
        Mistake(
            int(wrong[at]),
            int(missed[at].argmin()) if np.isfinite(missed[at].min()) else None,
            int(added[at].argmax()) if np.isfinite(added[at].max()) else None,
        )
        for at in np.lexsort(-np.array(keys))
    ]


def regression_errors(values: Floats, truth: Floats) -> dict[str, float | None]:
    """Of one output."""
    errors = values.astype(np.float64) - truth
    unexplained = share(float(np.mean(errors**2)), float(truth.var()))
    return {
        "mean_absolute_error": float(np.abs(errors).mean()),
        "root_mean_squared_error": float(np.sqrt(np.mean(errors**2))),
        "bias": float(errors.mean()),
        "r2": None if unexplained is None else 1 - unexplained,
    }
