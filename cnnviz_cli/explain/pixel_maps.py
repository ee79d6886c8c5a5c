"""Methods that give a value for every pixel."""

import numpy as np

from cnnviz_cli.explain.branches import summed
from cnnviz_cli.explain.cams import gradcam
from cnnviz_cli.explain.question import Question
from cnnviz_cli.support.arrays import Floats, blurred

FIRST_STEPS = 32
STEPS_PER_ROUND = 8
MOST_STEPS = 512
COMPLETENESS = 0.05
# Blur, as a share of the input's side. Single pixels vanish over a photo, and the two sides of an
# edge get integrated gradients of opposite sign, which only a neighbourhood's sum resolves.
GUIDED_BLUR = 1 / 224
INTEGRATED_BLUR = {"blur": 1 / 16, "black": 1 / 64}
BASELINE_BLUR = 1 / 14


def guided_gradcam(question: Question) -> Floats:
    """Selvaraju et al., 2017, "Grad-CAM", section 3.2: |guided gradient| × relu(Grad-CAM)."""
    subject = question.subject
    (gradient,) = subject.probe.pixel_gradient(
        [subject.pixels], [question.target], "guided"
    ).at_pixels
    cam, placement = summed(gradcam, question)
    cam = np.maximum(cam, 0)
    detail = blurred(np.abs(gradient).sum(axis=2), GUIDED_BLUR * max(subject.size))
    return detail * subject.on_input(cam / (cam.max() or 1), placement)


def integrated_gradients(question: Question) -> Floats:
    """`attributions`, summed over each pixel's neighbourhood."""
    share = INTEGRATED_BLUR[question.integrate_from]
    return blurred(attributions(question), share * max(question.subject.size))


def attributions(question: Question) -> Floats:
    """Sundararajan et al., 2017, "Axiomatic Attribution": (X − B) × ∫₀¹ ∇f(B + t(X − B)) dt.

    The baseline B is a blurred copy or, as in the paper, black, which favours bright pixels.
    The paper advises adding steps until the sum is within 5% of the logit's rise. That holds for
    each stretch of the path too, so steps go where it is furthest off: mostly close to B,
    where a thousand even steps can miss the point at which the network first sees something.
    """
    subject = question.subject
    baseline = np.zeros_like(subject.pixels)
    if question.integrate_from == "blur":
        baseline = blurred(subject.pixels, BASELINE_BLUR * max(subject.size))
    change = subject.pixels - baseline
    logit_at: dict[float, float] = {}
    slopes_at: dict[float, Floats] = {}
    fractions = np.linspace(0, 1, FIRST_STEPS + 1) ** 2
    # Rounds, not points: at a jump in the logit, halving soon finds no new point.
    for _ in range(1 + (MOST_STEPS - FIRST_STEPS) // STEPS_PER_ROUND):
        batch = baseline + fractions[:, None, None, None].astype(np.float32) * change
        gradient = subject.probe.pixel_gradient(batch, [question.target] * len(batch))
        slopes = np.einsum("nhwc,hwc->nhw", gradient.at_pixels, change)
        logit_at.update(zip(fractions, gradient.scores, strict=True))
        slopes_at.update(zip(fractions, slopes, strict=True))
        path = np.array(sorted(logit_at))
        rises, widths = np.diff([logit_at[at] for at in path]), np.diff(path)
        totals = np.array([slopes_at[at].sum(dtype=np.float64) for at in path])
        errors = widths * (totals[:-1] + totals[1:]) / 2 - rises
        if abs(errors.sum()) <= COMPLETENESS * abs(rises.sum()):
            break
        worst = np.argsort(-np.abs(errors))[:STEPS_PER_ROUND]
        fractions = path[worst] + widths[worst] / 2
    else:
        question.notices.append(
            f"After {MOST_STEPS} steps, the integrated gradients sum to "
            f"{rises.sum() + errors.sum():.3g}, but the logit rises by {rises.sum():.3g}."
        )
    shares = np.zeros(subject.pixels.shape[:2])
    for at, weight in zip(path, np.convolve(widths, [0.5, 0.5]), strict=True):  # the trapezoid rule
        shares += weight * slopes_at[at]
    return shares
