"""Methods that give a value for every pixel."""

import math

import numpy as np

from cnnviz_cli.arrays import Floats
from cnnviz_cli.engine.cams import gradcam
from cnnviz_cli.engine.question import Question

FIRST_STEPS = 32
MOST_STEPS = 1024
COMPLETENESS = 0.05
# Blur, as a share of the input's side. Single pixels vanish over a photo, and the two sides of an
# edge get integrated gradients of opposite sign, which only a neighbourhood's sum resolves.
GUIDED_BLUR = 1 / 224
INTEGRATED_BLUR = 1 / 64


def guided_gradcam(question: Question) -> Floats:
    """Selvaraju et al., 2017: the size of guided backpropagation, times the enlarged Grad-CAM."""
    subject = question.subject
    guided = subject.probe.pixel_gradient(subject.size, guided=True)
    direction = subject.probe.model.head.direction(question.index)
    gradient = guided.run(subject.pixels[None], direction[None])[1][0]
    cam = np.maximum(gradcam(question), 0)
    detail = _blurred(np.abs(gradient).sum(axis=2), GUIDED_BLUR)
    return detail * subject.on_input(cam / (cam.max() or 1))


def integrated_gradients(question: Question) -> Floats:
    return _blurred(attributions(question).sum(axis=2), INTEGRATED_BLUR)


def attributions(question: Question) -> Floats:
    """Sundararajan et al., 2017: pixels × the mean gradient on the straight path from black.

    As the paper advises, steps are added until the sum is within 5% of the logit's rise.
    """
    subject = question.subject
    gradient = subject.probe.pixel_gradient(subject.size)
    direction = subject.probe.model.head.direction(question.index)

    def along(fractions: Floats) -> tuple[Floats, Floats]:
        """The logit at each fraction of the way, and the gradients' sum."""
        logits, total = [], np.zeros(subject.pixels.shape)
        for part in np.array_split(fractions, math.ceil(len(fractions) / gradient.batch_size)):
            batch = part[:, None, None, None].astype(np.float32) * subject.pixels
            units, slopes = gradient.run(batch, np.tile(direction, (len(part), 1)))
            logits.append(units @ direction)
            total += slopes.sum(axis=0)
        return np.concatenate(logits), total

    (start, end), ends = along(np.array([0.0, 1.0]))
    steps = FIRST_STEPS
    total = ends / 2 + along(np.arange(1, steps) / steps)[1]
    while True:
        shares = subject.pixels * total / steps
        if (
            abs(shares.sum() - (end - start)) <= COMPLETENESS * abs(end - start)
            or steps >= MOST_STEPS
        ):
            return shares
        total += along((np.arange(steps) + 0.5) / steps)[1]
        steps *= 2


def _blurred(values: Floats, share: float) -> Floats:
    sigma = share * max(values.shape)

    def gaussian(length: int) -> Floats:
        distance = np.subtract.outer(np.arange(length), np.arange(length)) / sigma
        weights: Floats = np.exp(-(distance**2) / 2) * (np.abs(distance) <= 3)
        return weights / weights.sum(axis=1, keepdims=True)  # type: ignore[no-any-return]

    return gaussian(values.shape[0]) @ values @ gaussian(values.shape[1]).T
