"""Grad-CAM, refined against the model for one picture."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from cnnviz_cli.explain.cams import gradcam
from cnnviz_cli.explain.question import Question, Subject, summed
from cnnviz_cli.models.targets import Target
from cnnviz_cli.support.arrays import Floats, blurred, rank_shares

STEPS, RATE, MOMENTUM, DECAY = 60, 0.12, 0.8, 0.15
# Added to Adam's second moment, or an empty background would move as fast as the object.
ADAM_FLOOR = 0.3
GRID = 28  # Gaussian bumps along each side make up the correction
BLURS, JITTER = (10 / 224, 40 / 224), 6 / 224  # as shares of the input's side
EDGE = 0.05  # the width of the mask's soft threshold, in ranks
FIRST_SHARE, SHARES, SHARE_STEP = 0.25, (0.08, 0.6), 0.3
MARGIN = 1.0  # the lead in logits by which the class should win when kept, and lose when removed
# The coldest pixels move only this share as far as the hottest, which suppresses stray spots.
LEAST_FREEDOM = 0.3
# Ranks saturate at CEILING, so that Grad-CAM's own order decides among the hottest pixels.
CEILING, PEAK = 1.1, 0.6
CONTRAST = 1.5
FAINT = 0.02  # a little heat for the pixels that Grad-CAM leaves at zero, to keep their order


def refined(question: Question) -> Floats:
    """A smooth mask, optimised as in Fong et al., 2019, "Extremal Perturbations", from Grad-CAM.

    The map is rank(Grad-CAM) + C. Adam moves C so that the best-ranked pixels alone give the class,
    and the rest alone do not, with a blurred copy in place of what is left out. The result is then
    given Grad-CAM's own levels of heat, with more contrast.
    """
    start = _steady_gradcam(question)
    if start.max() <= 0:
        return start
    heat, ranks = np.maximum(start, 0) / start.max(), rank_shares(start)
    freedom, peak = LEAST_FREEDOM + (1 - LEAST_FREEDOM) * ranks, PEAK * heat**2
    down, across = map(_bumps, start.shape)
    correction, mean, square = np.zeros((3, down.shape[1], across.shape[1]), np.float32)

    def priority() -> Floats:
        moved = ranks + freedom * (down @ correction @ across.T)
        return np.asarray(peak + CEILING - np.logaddexp(0, 10 * (CEILING - moved)) / 10)

    rng, side = np.random.default_rng(0), math.sqrt(start.size)
    blanks = [blurred(question.subject.pixels, share * side) for share in BLURS]
    pairs = [[_Trial(question, blank, keeps) for keeps in (True, False)] for blank in blanks]
    for step in range(STEPS):
        current, ascent = priority(), np.zeros_like(correction)
        trials = pairs[step % len(pairs)]
        images = [trial.image(current, rng) for trial in trials]
        # The true gradient changes completely with a shift of one pixel. Smoothed ReLUs steady it.
        found = question.subject.probe.pixel_gradient(
            images, [trial.target for trial in trials], "soft", low_precision=True
        )
        for trial, logits, at_pixels in zip(trials, found.outputs, found.at_pixels, strict=True):
            gradient, weight = trial.learn(logits, at_pixels)
            slope = down.T @ gradient @ across
            ascent += weight * slope / (np.sqrt(np.square(slope).mean()) + 1e-30)
        mean += (1 - MOMENTUM) * (ascent - mean)
        square += (np.square(ascent) - square) / (step + 1)
        rate = RATE * min(1, 3 * (1 - step / STEPS))
        correction += rate * mean / np.sqrt(square + ADAM_FLOOR * square.mean() + 1e-30)
        correction *= 1 - DECAY * rate
    final = rank_shares(priority())
    levels = np.sort(heat, None)[(final * (final.size - 1)).astype(int)]
    return np.asarray(levels**CONTRAST + FAINT * final**2)


class _Trial:
    """Keeps, or removes, a share of the picture. The share adapts until the class barely flips."""

    def __init__(self, question: Question, blank: Floats, keeps: bool) -> None:
        self._question, self._blank, self._keeps = question, blank, keeps
        self._detail = question.subject.pixels - blank
        self._share = FIRST_SHARE
        self.target = self._against_rival(question.subject.forward.logits)

    def image(self, priority: Floats, rng: np.random.Generator) -> Floats:
        """The picture to try next, with about this trial's share of the best pixels changed."""
        share = np.clip(self._share * np.exp(SHARE_STEP * rng.standard_normal()), SHARES[0], 0.9)
        mask = (1 + np.tanh((priority - np.quantile(priority, 1 - share)) / (2 * EDGE))) / 2
        image = self._blank + (mask if self._keeps else 1 - mask)[..., None] * self._detail
        reach = round(JITTER * math.sqrt(mask.size))
        self._mask, self._shift = mask, rng.integers(-reach, reach + 1, 2)
        return _shifted(image, self._shift)

    def learn(self, logits: Floats, at_pixels: Floats) -> tuple[Floats, float]:
        """Adapts the share, and returns the gradient for the priorities with its weight."""
        mask, shift = self._mask, self._shift
        self.target = self._against_rival(logits)
        margin = float(self.target.score(logits))
        surplus = (margin if self._keeps else -margin) - MARGIN
        self._share = np.clip(self._share * np.exp(-SHARE_STEP * np.tanh(surplus / 2)), *SHARES)
        gradient = np.einsum("hwc,hwc->hw", _shifted(at_pixels, -shift), self._detail)
        edge = mask * (1 - mask)
        # The mask's area is fixed, so the part of the gradient that would change it is removed.
        gradient = edge * (gradient - (gradient * edge).sum() / edge.sum())
        return gradient, 1 / (1 + (margin / 4) ** 2)

    def _against_rival(self, logits: Floats) -> Target:
        target, head = self._question.target, self._question.subject.probe.model.head
        if target.versus is not None or head.kind != "softmax" or len(logits) == 1:
            return target
        rival = next(int(index) for index in np.argsort(-logits) if index != target.index)
        return replace(target, versus=rival)


def _steady_gradcam(question: Question) -> Floats:
    """Sums the Grad-CAMs of four copies half a cell apart, which evens out the layer's grid."""
    subject, layers = question.subject, question.subject.forward.layers
    reach = (question.placement.cell_size(layers[0].shape) * subject.size / 4).round()[::-1]
    total = np.zeros(subject.pixels.shape[:2], np.float32)
    for shift in (reach * [(1, 1), (1, -1), (-1, 1), (-1, -1)]).astype(int):
        moved = Subject(subject.probe, _shifted(subject.pixels, shift), layers)
        cells, placement = summed(gradcam, replace(question, subject=moved))
        total += _shifted(subject.on_input(cells, placement), -shift)
    return total


def _shifted(values: Floats, by: NDArray[np.int_]) -> Floats:
    for axis in (0, 1):
        values = values.take(np.arange(values.shape[axis]) - by[axis], axis, mode="clip")
    return values


def _bumps(length: int) -> Floats:
    """Returns the Gaussian basis of the correction along one side, as pixels × bumps."""
    count = min(GRID, length)
    distance = np.subtract.outer((np.arange(length) + 0.5) * count / length, np.arange(count) + 0.5)
    weights = np.exp(-(distance**2) / 2)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), np.float32)
