"""Describes how a model's labels and scores differ from those of a stored result."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

import numpy as np

from cnnviz_cli.models.model import Model
from cnnviz_cli.models.predictions import Prediction, best, prediction
from cnnviz_cli.store.records import Record
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.support.digests import digest_of

ROUNDING = 1e-5
REMEDY = "Put the labels right, or renew the baseline."


class Relabelling:
    """Checks that the classes still have the names that a stored result was made with."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self._names, self._unnamed = names, _unnamed(enumerate(names))
        # Classes that were added at the end leave the earlier ones their names.
        self._starts_with = cache(
            lambda digest: any(digest_of(names[:n]) == digest for n in range(len(names), 0, -1))
        )

    def since(self, result: Record) -> str | None:
        """Returns a sentence if the names differ. Unnamed classes match any names."""
        then = {
            entry["index"]: entry["label"] for entry in [result["class"], *result["predictions"]]
        }
        if self._unnamed or _unnamed(then.items()):
            return None
        for index, old in then.items():
            if index < len(self._names) and self._names[index] != old:
                return (
                    f"The labels changed: class {index} was {old} in the baseline "
                    f"and is now {self._names[index]}. {REMEDY}"
                )
        # A record names only its likeliest classes; the digest covers the rest.
        if self._starts_with(result["settings"]["labels"]):
            return None
        return f"The labels of other classes changed since the baseline. {REMEDY}"


def _unnamed(names: Iterable[tuple[int, str]]) -> bool:
    """Whether all of the names are placeholders such as `class 3`."""
    return all(re.fullmatch(f"(class|output) {index}", name) for index, name in names)


def score_changes(result: Record, model: Model, logits: Floats, tolerance: float) -> Iterator[str]:
    """Yields a sentence for each class whose score has moved by more than the tolerance.

    Args:
        result: The stored result, which lists only the likeliest classes.
        model: The model that is being checked.
        logits: Its logits for the same picture.
        tolerance: How far a probability may move. A value may move by this share of itself.
    """
    stored = [
        Prediction(**x) for x in (*result["predictions"], *result.get("further_predictions", ()))
    ]
    known = {entry.index: entry for entry in [*stored, Prediction(**result["class"])]}
    if gone := [entry.label for entry in known.values() if entry.index >= len(logits)]:
        yield f"The model no longer has the class {gone[0]}."
    old = [entry for entry in known.values() if entry.index < len(logits)]
    new = [prediction(model, logits, entry.index) for entry in old]
    allowed = f"--probability-tolerance allows {tolerance:g}"
    for what, entry, then, now, scale in _measures(model, old, new):
        if abs(now - then) > tolerance * scale + ROUNDING:
            yield f"The {what} of {entry.label} moved from {then:.3f} to {now:.3f}; {allowed}."
    # A class that was not stored had at most the probability of the last one that was.
    if (bound := stored[-1].probability) is None:
        return
    for risen in best(model, logits, len(known) + 1):
        if risen.index not in known and (risen.probability or 0) > bound + tolerance + ROUNDING:
            yield (
                f"The probability of {risen.label} moved from at most {bound:.3f} "
                f"to {risen.probability:.3f}; {allowed}."
            )


def _measures(
    model: Model, old: Sequence[Prediction], new: Sequence[Prediction]
) -> Iterator[tuple[str, Prediction, float, float, float]]:
    """Yields each comparison: its name, the class, both numbers, and the tolerance's scale."""
    head, lacks_probabilities = model.head, False
    for then, now in zip(old, new, strict=True):
        if then.probability is not None and now.probability is not None:
            yield "probability", now, then.probability, now.probability, 1
            continue
        lacks_probabilities = True
        if not head.has_probabilities:
            peers = [then] if head.kind == "regression" else [old[0], then]
            yield "value", now, then.logit, now.logit, max(abs(entry.logit) for entry in peers)
    if lacks_probabilities and head.kind != "regression":
        # Bare scores are most often logits, where a small change can be a large one.
        as_logits = head if head.has_probabilities else head.read_as("logits")
        sides = (as_logits.probabilities(np.array([x.logit for x in xs])) for xs in (old, new))
        for entry, *shares in zip(new, *map(np.asarray, sides), strict=True):
            yield "probability, from the scores as logits,", entry, shares[0], shares[1], 1
