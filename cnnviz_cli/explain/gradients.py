"""Methods that take a gradient through the whole network, to the pixels."""

import numpy as np

from cnnviz_cli.explain.cams import gradcam
from cnnviz_cli.explain.methods import SMOOTHGRAD_SAMPLES
from cnnviz_cli.explain.question import Question, summed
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
    detail = subject.blurred(np.abs(gradient).sum(axis=-1), GUIDED_BLUR)
    return detail * subject.on_input(cam / (cam.max() or 1), placement)


SMOOTHGRAD_NOISE = 0.1  # its deviation, as a share of the span of the image's values
NOISE_SHIFT = 10_007
SMOOTHGRAD_BLUR = 2  # pixels


def smoothgrad(question: Question) -> Floats:
    """Smilkov et al., 2017, "SmoothGrad", times the input: (X − B) × mean ∇f(X + noise).

    B is a blurred copy. The gradient's size alone would mark evidence against the class as well.
    The noise is seeded, so the map is repeatable, and a slight blur joins neighbouring pixels.
    """
    subject, pixels = question.subject, question.subject.pixels
    # Each copy reads one stream of noise from another start, as drawing it is slow for a volume.
    starts = range(0, SMOOTHGRAD_SAMPLES * NOISE_SHIFT, NOISE_SHIFT)
    noise = np.random.default_rng(0).standard_normal(pixels.size + starts[-1], np.float32)
    noise *= SMOOTHGRAD_NOISE * np.ptp(pixels)
    total, step = np.zeros_like(pixels), subject.probe.batch_size(subject.size)
    for done in range(0, SMOOTHGRAD_SAMPLES, step):
        parts = (noise[start : start + pixels.size] for start in starts[done : done + step])
        noisy = [pixels + part.reshape(pixels.shape) for part in parts]
        for gradient in subject.probe.pixel_gradient(
            noisy, [question.target] * len(noisy)
        ).at_pixels:
            total += gradient
    contrast = subject.pixels - subject.blurred(subject.pixels, BASELINE_BLUR)
    # With a border of zeros, or the blur would repeat the edge and make it the hottest part.
    framed = np.pad((total * contrast).sum(axis=-1) / SMOOTHGRAD_SAMPLES, 1)
    return blurred(framed, SMOOTHGRAD_BLUR, framed.ndim)[*[np.s_[1:-1]] * framed.ndim]


def integrated_gradients(question: Question) -> Floats:
    """`attributions`, summed over each pixel's neighbourhood."""
    share = INTEGRATED_BLUR[question.integrate_from]
    return question.subject.blurred(attributions(question), share)


def attributions(question: Question) -> Floats:
    """Sundararajan et al., 2017, "Axiomatic Attribution": (X − B) × ∫₀¹ ∇f(B + t(X − B)) dt.

    The baseline B is a blurred copy or, as in the paper, black, which favours bright pixels.
    The paper advises adding steps until the sum is within 5% of the logit's rise. That holds for
    each segment of the path too, so steps are added where the error is largest. That is mostly near
    B, where a thousand even steps can miss the point at which the network first sees something.
    """
    subject = question.subject
    baseline = np.zeros_like(subject.pixels)
    if question.integrate_from == "blur":
        baseline = subject.blurred(subject.pixels, BASELINE_BLUR)
    change = subject.pixels - baseline
    logit_at: dict[float, float] = {}
    slopes_at: dict[float, Floats] = {}
    fractions = np.linspace(0, 1, FIRST_STEPS + 1) ** 2
    # Rounds are counted, not points, since at a jump in the logit halving soon adds no new point.
    for _ in range(1 + (MOST_STEPS - FIRST_STEPS) // STEPS_PER_ROUND):
        batch = baseline + np.multiply.outer(fractions.astype(np.float32), change)
        gradient = subject.probe.pixel_gradient(batch, [question.target] * len(batch))
        slopes = np.einsum("n...c,...c->n...", gradient.at_pixels, change)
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
    shares = np.zeros(subject.size[::-1])
    for at, weight in zip(path, np.convolve(widths, [0.5, 0.5]), strict=True):  # the trapezoid rule
        shares += weight * slopes_at[at]
    return shares
