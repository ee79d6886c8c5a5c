"""Scores a map by whether the pixels that it ranks first move the class's probability.

These are the insertion and deletion scores of Petsiuk et al., 2018, "RISE". Pixels are inserted or
deleted in the map's order, and each score is the area under the probability's curve. A good map has
high insertion and low deletion. Here a missing pixel comes from a blurred copy, for both.

For a detector, only the box and its margin are changed. A tenth of the whole picture would hide
most boxes in the first step, whatever the map says. A missing pixel then takes the colour of the
margin's rim, since a detector still finds a blurred object.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from cnnviz_cli.explain.explain import Heatmap
from cnnviz_cli.explain.question import Question
from cnnviz_cli.images.geometry import Box
from cnnviz_cli.support.arrays import Floats, Size, blurred, tied_ranks

STEPS = 10
BOX_MARGIN = 0.25  # on each side, as a share of the box
BLUR_SHARE = 10 / 224
TIE_LEVELS = 1 << 16  # values closer than one of these levels count as tied
PASSES = 2 * (STEPS - 1)


@dataclass(frozen=True)
class Curves:
    """The class's probability with 0, 10, … 100% of the pixels changed."""

    insertion: Floats
    deletion: Floats

    @property
    def areas(self) -> tuple[float, float]:
        """The insertion score and the deletion score."""
        insertion, deletion = (
            np.trapezoid(curve, dx=1 / STEPS) for curve in (self.insertion, self.deletion)
        )
        return round(float(insertion), 4), round(float(deletion), 4)


def map_curves(question: Question, heatmap: Heatmap) -> Curves:
    """Measures the insertion and deletion curves of a heatmap."""
    return _curves(question, question.subject.on_input(heatmap.values, heatmap.placement))


def centre_curves(question: Question) -> Curves:
    """Measures the curves of a baseline map, which ranks pixels by nearness to the centre.

    For a detector that is the middle of the box, and the map has the box's proportions.
    """
    focus = question.subject.probe.focus
    size = question.subject.size
    box = (focus and focus.box) or Box.around(size.unit)
    squares = [
        (((np.arange(side) + 0.5) / side - (start + end) / 2) / max(end - start, 1 / side)) ** 2
        for side, start, end in zip(size, box.starts, box.ends, strict=True)
    ]
    return _curves(question, -reduce(np.add.outer, squares[::-1]), shared_as="centre")


def _curves(question: Question, priority: Floats, shared_as: str | None = None) -> Curves:
    """Measures both curves for an order of pixels. `shared_as` lets classes share the passes."""
    subject = question.subject
    sharp = subject.pixels
    part, blank = _blanked(question)
    shares = [np.zeros(priority.shape) for _ in range(STEPS - 1)]
    for share, changed in zip(shares, _changed_shares(priority[part]), strict=True):
        share[part] = changed
    variants = (
        old + share[..., None] * (new - old)
        for new, old in ((sharp, blank), (blank, sharp))
        for share in shares
    )
    logits = np.concatenate(
        [subject.logits_of([blank, sharp], "ends"), subject.logits_of(variants, shared_as)]
    )
    probabilities = question.target.probability(subject.probe.model.head, logits)
    assert probabilities is not None
    none, whole, *between = probabilities
    return Curves(
        np.array([none, *between[: STEPS - 1], whole]),
        np.array([whole, *between[STEPS - 1 :], none]),
    )


def _blanked(question: Question) -> tuple[tuple[slice, slice], Floats]:
    """Returns the rows and columns that are changed, and the picture with all of them deleted."""
    focus, size, sharp = (
        question.subject.probe.focus,
        question.subject.size,
        question.subject.pixels,
    )
    if not (focus and (box := focus.box)):
        side = math.prod(size) ** (1 / len(size))
        return np.s_[:, :], blurred(sharp, BLUR_SHARE * side, len(size))
    x, y = BOX_MARGIN * box.width, BOX_MARGIN * box.height
    around = Box(box.left - x, box.top - y, box.right + x, box.bottom + y)
    left, top, right, bottom = around.rescaled(Size(1, 1), size).pixels_within(size)
    part, blank = np.s_[top:bottom, left:right], sharp.astype(np.float32)
    rim = np.concatenate([*sharp[part][[0, -1]], *sharp[part].swapaxes(0, 1)[[0, -1]]])
    blank[part] = np.median(rim, axis=0)
    return part, blank


def _changed_shares(priority: Floats) -> Iterator[Floats]:
    """Yields how far each pixel has changed at each step. Tied pixels all change equally."""
    levels = np.round(priority * (TIE_LEVELS / (np.abs(priority).max() or 1)))
    ahead, tied = tied_ranks(-levels)
    for step in range(1, STEPS):
        yield np.clip((priority.size * step / STEPS - ahead) / tied, 0, 1)


TOO_CLOSE = 0.01  # a smaller lead does not show in two decimals, and is no win


def gain(scores: Mapping[str, Any], prefix: str = "") -> float | None:
    """Returns insertion minus deletion, or None for an empty map."""
    insertion, deletion = scores[f"{prefix}insertion"], scores[f"{prefix}deletion"]
    return None if insertion is None else round(insertion - deletion, 4)


def verdict(scores: Mapping[str, Any]) -> str:
    """Says whether the map scores better than one that simply favours the centre."""
    own, centre = gain(scores), gain(scores, "centre_")
    if own is None or centre is None:
        return "not scored: the map is empty"
    words = "beats" if own - centre >= TOO_CLOSE else "does not beat"
    return (
        f"insertion {scores['insertion']:.2f}, deletion {scores['deletion']:.2f}: "
        f"{words} the centre ({own:.2f} against {centre:.2f})"
    )
