"""`labels`: which labels are probably wrong?"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cnnviz_cli.checks.context import Context
from cnnviz_cli.checks.features import features_of
from cnnviz_cli.checks.finding import Finding
from cnnviz_cli.checks.scored import Scored
from cnnviz_cli.engine import label_errors
from cnnviz_cli.engine.label_errors import LEAST_IN_CLASS, Indices
from cnnviz_cli.images.find import Found
from cnnviz_cli.models.predictions import ClassRecord, prediction
from cnnviz_cli.output.audit import pictures
from cnnviz_cli.output.audit.exhibits import Strip, Thumbnail
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.support.text import counted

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
    scored, nothing = context.scored, {"suspect_labels": list[object]()}
    if scored.kind == "regression":
        return Finding("not_run", "It needs classes, and this model gives values.", fields=nothing)
    if scored.truth is None:
        advice = "Put the pictures in class folders, or give --truth."
        return Finding("not_run", "The pictures have no labels.", advice, nothing)
    sample = scored.shuffled[: max(SAMPLE, SAMPLE_OF_A_CLASS * int(scored.truth.any(0).sum()))]
    # Only a picture that the model gets wrong can be named, so no others are needed.
    rows = np.array([*sample, *np.setdiff1d(np.flatnonzero(~scored.right), sample)], np.intp)
    choices = list(_choices(scored, rows, len(sample)))
    if not choices:
        summary = f"It needs {LEAST_IN_CLASS} different pictures in each of two classes."
        return Finding("not_run", summary, "Add pictures.", nothing)

    has_maps = bool(scored.session.model.head.default_layers)
    found = features_of(context, rows.tolist()) if has_maps else scored.logits[rows]
    features, doubts, shares = dict(zip(rows.tolist(), found, strict=True)), [], []
    for choice in choices:
        own = np.array([features[row] for row in choice.rows.tolist()])
        near = label_errors.nearest_neighbours(own, choice.logits, choice.sampled)
        doubts += [
            Doubt(
                suspect.probability,
                int(choice.rows[suspect.row]),
                choice.classes[choice.labels[suspect.row]],
                choice.classes[suspect.suggested],
            )
            for suspect in label_errors.suspect_labels(
                choice.logits, choice.labels, near, choice.sampled
            )
        ]
        fair = slice(choice.sampled)
        shares.append(
            label_errors.share_found(choice.logits[fair], choice.labels[fair], near[fair])
        )
    return _finding(
        scored, sorted(doubts, key=lambda doubt: -doubt.probability), float(np.mean(shares))
    )


def _choices(scored: Scored, rows: Indices, sampled: int) -> Iterator[Choice]:
    """Yield each choice in which two classes or more have enough pictures."""
    truth = scored.groups
    for label in np.flatnonzero(truth.any(0)).tolist() if scored.kind == "multilabel" else [None]:
        classes: Sequence[int | None]
        if label is None:
            usable, present = np.asarray(truth[rows].any(1)), np.flatnonzero(truth.any(0))
            kept = np.ix_(rows[usable], present)
            classes, logits, labels = present.tolist(), scored.logits[kept], truth[kept].argmax(1)
        else:
            usable = scored.known[rows, label]
            classes, labels = [None, label], truth[rows[usable], label].astype(np.intp)
            logits = scored.logits[rows[usable], label, None] * np.arange(2)
        fair = int(usable[:sampled].sum())
        if np.count_nonzero(np.bincount(labels[:fair]) >= LEAST_IN_CLASS) >= 2:
            yield Choice(classes, rows[usable], fair, logits, labels)


def _finding(scored: Scored, doubts: list[Doubt], share_found: float) -> Finding:
    def record(row: int, index: int | None) -> ClassRecord | None:
        if index is None:
            return None
        return prediction(scored.session.model, scored.logits[row], index).record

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
    flagged: dict[Found, str] = {}
    for doubt in doubts:
        image, words = scored.images[doubt.row], _words(scored, doubt)
        flagged[image] = f"{flagged[image]}; {words}" if image in flagged else words
    shown = [
        Thumbnail(
            pictures.plain(scored.photo(doubt.row)),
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


def _words(scored: Scored, doubt: Doubt) -> str:
    truth, suggested = (None if index is None else scored.names[index] for index in doubt[2:])
    if truth is None:
        return f"probably also {suggested}"
    return f"labelled {truth}, but probably {'not' if suggested is None else suggested}"
