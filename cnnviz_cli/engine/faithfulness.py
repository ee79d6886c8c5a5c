"""Whether the pixels that a map ranks first are the ones that move the class's probability.

Deletion and insertion follow Petsiuk et al., 2018, with a blurred copy as the blank for both.
"""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageFilter

from cnnviz_cli.engine.explain import Heatmap
from cnnviz_cli.engine.question import Question
from cnnviz_cli.images.geometry import Box
from cnnviz_cli.support.arrays import Floats

STEPS = 10
BLUR_SHARE = 10 / 224
PASSES = 2 * (STEPS - 1)


@dataclass(frozen=True)
class Curves:
    """The class's probability with 0, 10, … 100% of the pixels changed."""

    insertion: Floats
    deletion: Floats

    @property
    def areas(self) -> tuple[float, float]:
        insertion, deletion = (
            np.trapezoid(curve, dx=1 / STEPS) for curve in (self.insertion, self.deletion)
        )
        return round(float(insertion), 4), round(float(deletion), 4)


def map_curves(question: Question, heatmap: Heatmap) -> Curves:
    size = question.subject.size
    return _curves(question, heatmap.on(size, Box.around(size)))


def centre_curves(question: Question) -> Curves:
    """For a map that knows only that objects tend to be in the middle."""
    xs, ys = ((np.arange(side) + 0.5) / side - 0.5 for side in question.subject.size)
    return _curves(question, -np.add.outer(ys**2, xs**2), shared_as="centre")


def _curves(question: Question, priority: Floats, shared_as: str | None = None) -> Curves:
    subject = question.subject
    sharp, blank = subject.pixels, _blurred(subject.pixels)
    rank = np.empty(priority.size, int)
    rank[np.argsort(-priority.ravel(), kind="stable")] = np.arange(priority.size)
    rank = rank.reshape(*priority.shape, 1)
    variants = (
        np.where(rank < round(rank.size * step / STEPS), new, old)
        for new, old in ((sharp, blank), (blank, sharp))
        for step in range(1, STEPS)
    )
    logits = np.concatenate(
        [subject.logits_of([blank, sharp], "ends"), subject.logits_of(variants, shared_as)]
    )
    probabilities = subject.probe.model.head.probabilities(logits)
    assert probabilities is not None
    none, whole, *between = probabilities[:, question.index]
    return Curves(
        np.array([none, *between[: STEPS - 1], whole]),
        np.array([whole, *between[STEPS - 1 :], none]),
    )


def _blurred(pixels: Floats) -> Floats:
    height, width, channels = pixels.shape
    whole = pixels.round().astype(np.uint8)
    picture = Image.fromarray(whole if channels == 3 else whole[..., 0])
    blur = ImageFilter.GaussianBlur(BLUR_SHARE * math.sqrt(height * width))
    return np.atleast_3d(np.asarray(picture.filter(blur), np.float32))
