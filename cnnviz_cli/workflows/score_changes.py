"""How a model's numbers for a picture differ from those of a stored result."""

from collections.abc import Iterator, Sequence

import numpy as np

from cnnviz_cli.models.model import Model
from cnnviz_cli.models.predictions import Prediction, best, prediction
from cnnviz_cli.output.stored import Record
from cnnviz_cli.support.arrays import Floats

ROUNDING = 1e-5


def score_changes(result: Record, model: Model, logits: Floats, tolerance: float) -> Iterator[str]:
    """A sentence for each that has moved too far."""
    stored = [
        Prediction(**x) for x in (*result["predictions"], *result.get("further_predictions", ()))
    ]
    known = {one.index: one for one in [*stored, Prediction(**result["class"])]}
    if gone := [one.label for one in known.values() if one.index >= len(logits)]:
        yield f"The model no longer has the class {gone[0]}."
    old = [one for one in known.values() if one.index < len(logits)]
    new = [prediction(model, logits, one.index) for one in old]
    allowed = f"--probability-tolerance allows {tolerance:g}"
    for what, one, then, now, scale in _measures(model, old, new):
        if abs(now - then) > tolerance * scale + ROUNDING:
            yield f"The {what} of {one.label} moved from {then:.3f} to {now:.3f}; {allowed}."
    if (bound := stored[-1].probability) is None:
        return
    for one in best(model, logits, len(known) + 1):
        if one.index not in known and (one.probability or 0) > bound + tolerance + ROUNDING:
            yield (
                f"The probability of {one.label} moved from at most {bound:.3f} "
                f"to {one.probability:.3f}; {allowed}."
            )


def _measures(
    model: Model, old: Sequence[Prediction], new: Sequence[Prediction]
) -> Iterator[tuple[str, Prediction, float, float, float]]:
    """What is compared, of which class, then and now, and what the tolerance is a share of."""
    head, lacks_probabilities = model.head, False
    for then, now in zip(old, new, strict=True):
        if then.probability is not None and now.probability is not None:
            yield "probability", now, then.probability, now.probability, 1
            continue
        lacks_probabilities = True
        if not head.has_probabilities:
            peers = [then] if head.kind == "regression" else [old[0], then]
            yield "value", now, then.logit, now.logit, max(abs(one.logit) for one in peers)
    if lacks_probabilities and head.kind != "regression":
        # Bare scores are most often logits, where a small change can be a large one.
        as_logits = head if head.has_probabilities else head.read_as("logits")
        sides = (as_logits.probabilities(np.array([x.logit for x in xs])) for xs in (old, new))
        for one, *shares in zip(new, *map(np.asarray, sides), strict=True):
            yield "probability, from the scores as logits,", one, shares[0], shares[1], 1
