"""Methods that give a value for every pixel."""

import math

import numpy as np

from cnnviz_cli.engine.cams import gradcam
from cnnviz_cli.engine.question import Question
from cnnviz_cli.support.arrays import Floats

FIRST_STEPS = 32
STEPS_PER_ROUND = 8
MOST_STEPS = 512
COMPLETENESS = 0.05
# Blur, as a share of the input's side. Single pixels vanish over a photo, and the two sides of an
# edge get integrated gradients of opposite sign, which only a neighbourhood's sum resolves.
GUIDED_BLUR = 1 / 224
INTEGRATED_BLUR = 1 / 64


def guided_gradcam(question: Question) -> Floats:
    """Selvaraju et al., 2017: the size of guided backpropagation, times the enlarged Grad-CAM."""
    subject = question.subject
    guided = subject.probe.pixel_gradient(guided=True)
    direction = subject.probe.model.head.direction(question.index)
    gradient = guided.run(subject.pixels[None], direction[None]).gradient[0]
    cam = np.maximum(gradcam(question), 0)
    detail = _blurred(np.abs(gradient).sum(axis=2), GUIDED_BLUR)
    return detail * subject.on_input(cam / (cam.max() or 1))


def integrated_gradients(question: Question) -> Floats:
    return _blurred(attributions(question), INTEGRATED_BLUR)


def attributions(question: Question) -> Floats:
    """Sundararajan et al., 2017: pixels × the mean gradient on the straight path from black.

    The paper advises adding steps until the sum is within 5% of the logit's rise. That holds for
    each stretch of the path too, so steps go where it is furthest off: mostly close to black,
    where a thousand even steps can miss the point at which the network first sees something.
    """
    subject = question.subject
    gradient = subject.probe.pixel_gradient()
    direction = subject.probe.model.head.direction(question.index)
    logit_at: dict[float, float] = {}
    slopes_at: dict[float, Floats] = {}
    fractions = np.linspace(0, 1, FIRST_STEPS + 1) ** 2
    # Rounds, not points: at a jump in the logit, halving soon finds no new point.
    for _ in range(1 + (MOST_STEPS - FIRST_STEPS) // STEPS_PER_ROUND):
        for part in np.array_split(fractions, math.ceil(len(fractions) / gradient.batch_size)):
            batch = part[:, None, None, None].astype(np.float32) * subject.pixels
            slope = gradient.run(batch, np.tile(direction, (len(part), 1)))
            logit_at.update(zip(part, slope.units @ direction, strict=True))
            slopes_at.update(zip(part, (slope.gradient * subject.pixels).sum(axis=3), strict=True))
        path = np.array(sorted(logit_at))
        rises, widths = np.diff([logit_at[at] for at in path]), np.diff(path)
        totals = np.array([slopes_at[at].sum(dtype=np.float64) for at in path])
        errors = widths * (totals[:-1] + totals[1:]) / 2 - rises
        if abs(errors.sum()) <= COMPLETENESS * abs(rises.sum()):
            break
        worst = np.argsort(-np.abs(errors))[:STEPS_PER_ROUND]
        fractions = path[worst] + widths[worst] / 2
    else:
        subject.doubts.append(
            f"after {MOST_STEPS} steps, the integrated gradients of class {question.index} sum to "
            f"{rises.sum() + errors.sum():.3g}, but its logit rises by {rises.sum():.3g}."
        )
    shares = np.zeros(subject.pixels.shape[:2])
    for at, weight in zip(path, np.convolve(widths, [0.5, 0.5]), strict=True):  # the trapezoid rule
        shares += weight * slopes_at[at]
    return shares


def _blurred(values: Floats, share: float) -> Floats:
    sigma = share * max(values.shape)

    def gaussian(length: int) -> Floats:
        distance = np.subtract.outer(np.arange(length), np.arange(length)) / sigma
        weights: Floats = np.exp(-(distance**2) / 2) * (np.abs(distance) <= 3)
        return weights / weights.sum(axis=1, keepdims=True)  # type: ignore[no-any-return]

    return gaussian(values.shape[0]) @ values @ gaussian(values.shape[1]).T
