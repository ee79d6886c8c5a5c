"""Sorts a detector's mistakes into kinds, after Bolya et al., 2020, "TIDE"."""

from typing import Literal, NamedTuple

import numpy as np

from cnnviz_cli.engine.audit.precision import CLASS, Labelled, Matches
from cnnviz_cli.images.geometry import overlap
from cnnviz_cli.support.arrays import Floats

MistakeKind = Literal["missed", "background", "wrong_class", "badly_placed", "doubled"]
SAME_PLACE, NEAR = 0.5, 0.1  # as intersection over union


class BoxMistake(NamedTuple):
    """One mistake, with the rows of the detection and of the object that it concerns."""

    kind: MistakeKind
    detection: int | None
    object: int | None


def box_mistakes(detections: Floats, truth: Labelled, matches: Matches) -> list[BoxMistake]:
    """Lists a picture's mistakes. An object with a wrong or badly placed box is not also missed."""
    found = matches.objects[: len(detections), 0, 0]
    overlaps = overlap(detections[:, None, :4], truth.boxes) * ~truth.crowds
    mistakes = []
    for row in np.flatnonzero((found < 0) & ~matches.ignored[: len(detections), 0, 0]).tolist():
        is_same = truth.classes == detections[row, CLASS]
        own, others = overlaps[row] * is_same, overlaps[row] * ~is_same
        if own.max(initial=0) >= SAME_PLACE:
            mistakes.append(BoxMistake("doubled", row, int(own.argmax())))
        elif others.max(initial=0) >= SAME_PLACE:
            mistakes.append(BoxMistake("wrong_class", row, int(others.argmax())))
        elif own.max(initial=0) >= NEAR:
            mistakes.append(BoxMistake("badly_placed", row, int(own.argmax())))
        else:
            mistakes.append(BoxMistake("background", row, None))
    accounted = {*found.tolist(), *(mistake.object for mistake in mistakes)}
    wanted = np.flatnonzero(matches.counted[:, 0]).tolist()
    return mistakes + [BoxMistake("missed", None, row) for row in wanted if row not in accounted]
