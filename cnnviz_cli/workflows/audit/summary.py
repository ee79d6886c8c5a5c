"""The numbers of an audit's record."""

from collections.abc import Sequence

import numpy as np

from cnnviz_cli.engine.audit import measures
from cnnviz_cli.engine.audit.measures import Mistake
from cnnviz_cli.models.predictions import prediction
from cnnviz_cli.output.records import ClassRecord
from cnnviz_cli.output.stored import Record
from cnnviz_cli.workflows.audit.scoring import Scored
from cnnviz_cli.workflows.audit.truth import Problem
from cnnviz_cli.workflows.audit.viewer import kind_of

LEAST_REORDERING_GAIN = 0.3


def summarise(
    scored: Scored, problems: Sequence[Problem], most: int
) -> tuple[Record, list[Mistake]]:
    """Every `image` in the record is still a `Found`."""
    model, kind, count = scored.session.model, kind_of(scored.session), len(scored.images)
    record: Record = {
        "kind": kind,
        "truth": scored.known.source,
        "images": count,
        "accuracy": None,
        "classes": [],
        "confusions": [],
    }
    names, mistakes = model.labels.names, list[Mistake]()
    if kind == "regression":
        record["values"], mistakes = _regression(scored)
    else:
        answers, truth = scored.answers, scored.truth
        rows = enumerate(measures.class_measures(answers, truth))
        record["classes"] = [{"index": i, "label": names[i], **row} for i, row in rows]
        if truth is not None and count:
            record |= measures.overall_measures(answers, truth)
            record["confusions"] = measures.confusions(answers, truth)
            mistakes = measures.mistakes(answers, truth)
            record["mistake_count"] = len(mistakes)
            record["accuracy_at_worst"] = (count - len(mistakes)) / (count + len(problems))
            record["better_order"] = _better_order(record)

    def as_class(row: int, index: int | None) -> ClassRecord | None:
        return None if index is None else prediction(model, scored.logits[row], index).record

    record["mistakes"] = [
        {
            "image": scored.images[one.picture],
            "truth": as_class(one.picture, one.truth),
            "predicted": as_class(one.picture, one.predicted),
            **(
                {"expected": scored.known.answers[scored.images[one.picture]]}
                if kind == "regression"
                else {}
            ),
        }
        for one in mistakes[:most]
    ]
    record["copies"] = count - len(scored.shuffled)
    record["problems"] = [
        {"cause": one.cause, "image": one.image, "message": one.message} for one in problems
    ]
    return record, mistakes[:most]


def _regression(scored: Scored) -> tuple[list[Record], list[Mistake]]:
    if not scored.images:
        return [], []
    outputs = [
        {
            "index": index,
            "label": label,
            "least": float(column.min()),
            "greatest": float(column.max()),
        }
        for index, (label, column) in enumerate(
            zip(scored.session.model.labels.names, scored.logits.T, strict=True)
        )
    ]
    if not scored.known.source:
        return outputs, []
    truth = np.array([scored.known.answers[image] for image in scored.images])
    for output, values, true in zip(outputs, scored.logits.T, truth.T, strict=True):
        output |= measures.regression_errors(values, true)
    # Against each output's own spread, as one may be in metres and another in degrees.
    errors = np.abs(scored.logits - truth) / np.where(truth.std(0) > 0, truth.std(0), 1)
    worst = np.argsort(-errors.max(1), kind="stable").tolist()
    return outputs, [Mistake(row, None, int(errors[row].argmax())) for row in worst]


def _better_order(record: Record) -> Record | None:
    """Whether each class is mostly called one other class, as happens with shuffled labels."""
    called = {c["truth"]: c for c in sorted(record["confusions"], key=lambda c: c["count"])}
    accuracy = sum(one["count"] for one in called.values()) / record["images"]
    distinct = len({one["predicted"] for one in called.values()}) == len(called) > 1
    if (
        not distinct
        or record["images"] < 10
        or accuracy < record["accuracy"] + LEAST_REORDERING_GAIN
    ):
        return None
    swaps = [
        [true, one["predicted"]] for true, one in sorted(called.items()) if true != one["predicted"]
    ]
    return {"called": swaps, "accuracy": accuracy}
