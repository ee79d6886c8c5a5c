"""The numbers of an audit's record that follow from the logits alone."""

from collections.abc import Sequence

import numpy as np

from cnnviz_cli.audit.record import AgainstTruth, ClassRow, MistakeRow, SplitRow, Summary, ValueRow
from cnnviz_cli.datasets.dataset import Problem
from cnnviz_cli.models.predictions import prediction
from cnnviz_cli.store.records import ClassRecord
from cnnviz_cli.support.arrays import Mask
from cnnviz_cli.tasks.classes import measures
from cnnviz_cli.tasks.classes.evaluation import Scored, takes_threshold
from cnnviz_cli.tasks.classes.measures import Mistake
from cnnviz_cli.tasks.statistics import wilson_interval


def summarise(
    scored: Scored, everything: Scored, problems: Sequence[Problem], most: int
) -> tuple[Summary, list[Mistake]]:
    """Return the summary, and the `most` surest mistakes.

    Args:
        scored: The held-out pictures, which all figures are about but those of `splits`.
        everything: The pictures of every split.
        problems: What was left out.
        most: How many mistakes to list.
    """
    truth = scored.truth if scored.images else None
    mistakes, training = _mistakes(scored), scored.dataset.training()
    left_out = sum(problem.image not in training for problem in problems)
    summary: Summary = {
        "kind": scored.kind,
        "truth": scored.dataset.source,
        "images": len(scored.images),
        "copies": len(scored.images) - len(scored.shuffled),
        "accuracy": None if truth is None else float(scored.right.mean()),
        "threshold": scored.threshold,
        **(AgainstTruth() if truth is None else _against_truth(scored, truth, left_out)),
        "splits": _splits(everything),
        "classes": _classes(scored),
        "confusions": [] if truth is None else measures.confusions(scored.answers, truth),
        "values": _values(scored),
        "mistakes": [_mistake_row(scored, mistake) for mistake in mistakes[:most]],
        "problems": [{"cause": p.cause, "image": p.image, "message": p.message} for p in problems],
    }
    return summary, mistakes[:most]


def _against_truth(scored: Scored, truth: Mask, left_out: int) -> AgainstTruth:
    answers, known, right, count = scored.answers, scored.known, int(scored.right.sum()), len(truth)
    has_threshold = takes_threshold(scored.session.model)
    return {
        "interval": list(wilson_interval(right, count)),
        "accuracy_at_worst": right / (count + left_out),
        "commonest_accuracy": measures.commonest_answer(truth, known)[1] / count,
        "measures": measures.overall_measures(answers, truth, known),
        "calibration": measures.calibration_of(answers, truth, known),
        "thresholds": measures.at_thresholds(answers, truth, known) if has_threshold else [],
        "mistake_count": count - right,
    }


def _classes(scored: Scored) -> list[ClassRow]:
    if scored.kind == "regression":
        return []
    rows = measures.class_measures(scored.answers, scored.truth, scored.known)
    return [{"index": i, "label": scored.names[i], **row} for i, row in enumerate(rows)]


def _splits(scored: Scored) -> list[SplitRow]:
    training = scored.dataset.training()
    names = np.array([scored.dataset.splits.get(image, "") for image in scored.images])
    return [
        {
            "name": name,
            "images": int((rows := names == name).sum()),
            "accuracy": None if scored.truth is None else float(scored.right[rows].mean()),
            "held_out": scored.images[rows.argmax()] not in training,
        }
        for name in dict.fromkeys(names.tolist())
        if name
    ]


def _values(scored: Scored) -> list[ValueRow]:
    if scored.kind != "regression" or not scored.images:
        return []
    truth = scored.values
    return [
        {
            "index": index,
            "label": scored.names[index],
            "least": float(column.min()),
            "greatest": float(column.max()),
            **(
                measures.RegressionErrors()
                if truth is None
                else measures.regression_errors(column, truth[:, index])
            ),
        }
        for index, column in enumerate(scored.logits.T)
    ]


def _mistakes(scored: Scored) -> list[Mistake]:
    if scored.images and scored.truth is not None:
        return measures.mistakes(scored.answers, scored.truth, scored.known)
    if not scored.images or scored.values is None:
        return []
    # Against each output's own spread, as one may be in metres and another in degrees.
    spread = scored.values.std(0)
    errors = np.abs(scored.logits - scored.values) / np.where(spread > 0, spread, 1)
    worst = np.argsort(-errors.max(1), kind="stable").tolist()
    return [Mistake(row, None, int(errors[row].argmax())) for row in worst]


def _mistake_row(scored: Scored, mistake: Mistake) -> MistakeRow:
    def as_class(index: int | None) -> ClassRecord | None:
        logits = scored.logits[mistake.picture]
        return None if index is None else prediction(scored.session.model, logits, index).record

    row: MistakeRow = {
        "image": scored.images[mistake.picture],
        "truth": as_class(mistake.truth),
        "predicted": as_class(mistake.predicted),
    }
    if scored.values is None:
        return row
    return {**row, "expected": scored.values[mistake.picture].tolist()}
