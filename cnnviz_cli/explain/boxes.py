"""Methods that explain one box of a detector."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from cnnviz_cli.explain.methods import DRISE_MASKS
from cnnviz_cli.explain.question import Question, Subject
from cnnviz_cli.images.geometry import Box, Placement, averaged, enlarge, overlap
from cnnviz_cli.models.detectors import FIRST_SCORE
from cnnviz_cli.support.arrays import Floats, Size, sigmoid

SMOOTHING, LEAST_SIGMA = 0.125, 0.75  # as a share of the box's side, and in cells
SATURATED, DIMMINGS = 12, (0.6, 0.3, 0.1, 0.03)  # log-odds, and factors for the activations
MASK_CELLS, MAP_SIZE = 12, Size(48, 48)
MOST_KEPT = 200  # the best pairs of candidate and class that are kept for each masked picture


def odam(question: Question) -> Floats:
    """Zhao and Chan, 2023, "ODAM": Σ relu(G·A) over the channels, for the box's class score.

    The gradient is not averaged over places, so two objects of one class get different maps. As in
    the paper, the smoothing grows with the box. Here it is a Gaussian mean of the square roots,
    squared, so that one outlier, such as a transformer's high-norm token, cannot take the peak.
    """
    roots = np.sqrt((question.activation * _gradient(question)).clip(min=0).sum(axis=-1))
    focus, to_input = question.subject.probe.focus, question.placement.centres(roots.shape)
    assert focus
    box = focus.box or Box(0, 0, 1, 1)
    sides = np.abs(np.linalg.inv(to_input[:, :2]) @ (box.width, box.height))  # in cells
    sigmas, shifts = np.maximum(SMOOTHING * sides, LEAST_SIGMA), np.zeros(2)
    if question.subject.forward.layers[question.branch].set_aside:
        # A token's position embedding points to the middle of its tile, while padding centres its
        # receptive field on the corner. On DETR, evidence was measured to lie halfway between.
        shifts = (0.5 - np.linalg.solve(to_input[:, :2], to_input[:, 2])) / 2
    across, down = map(_gaussian, roots.shape[::-1], sigmas, shifts)
    return np.asarray(np.square(down @ roots @ across.T))


def _gradient(question: Question) -> Floats:
    """Returns the gradient at the layer, scaling the activations down if the sigmoid saturates.

    A probability that has rounded to 1 has a zero gradient, and would give an empty map.
    """
    subject, target = question.subject, question.target
    forward, detector = subject.forward, subject.probe.model.detector
    if detector.layout == "table" or forward.logits[target.index] < SATURATED:
        return question.gradient
    if subject.shared.get("dimmed", [None])[0] != target:
        for share in DIMMINGS:
            dimmed = replace(forward, maps=[share * values for values in forward.maps])
            subject.shared["dimmed"] = target, subject.probe.layer_gradients(dimmed, target)
            if any(gradient.any() for gradient in subject.shared["dimmed"][1]):
                break
    return np.asarray(subject.shared["dimmed"][1][question.branch])


def _gaussian(count: int, sigma: float, shift: float) -> Floats:
    """Returns the weights that smooth and shift a row of cells, and give two values for each."""
    places = np.arange(2 * count) / 2 - 0.25 - shift
    weights = np.exp(-np.square((places[:, None] - np.arange(count)) / sigma) / 2)
    return np.asarray(weights / (sigma * np.sqrt(2 * np.pi)))


def drise(question: Question) -> Floats:
    """Petsiuk et al., 2021, "Black-box Explanation of Object Detectors via Saliency Maps".

    Each random mask is weighted by how well the box is still found: the highest product of a
    candidate's probability and its overlap with the box. The map is the covariance of the masks
    with those weights, which needs fewer masks than the paper's weighted sum.
    """
    subject, focus = question.subject, question.subject.probe.focus
    assert focus
    if "drise" not in subject.shared:
        subject.shared["drise"] = list(_masked_detections(subject))
    masks, weights = [], []
    for mask, boxes, labels, probabilities in subject.shared["drise"]:
        matches = probabilities * overlap(boxes, np.array(focus.box))
        signs = question.target.weights(subject.probe.model.head.class_count)[labels]
        masks.append(mask)
        weights.append((matches * (signs > 0)).max() - (matches * (signs < 0)).max())
    return np.asarray(np.tensordot(np.subtract(weights, np.mean(weights)), masks, 1) / len(masks))


def _masked_detections(subject: Subject) -> Iterator[tuple[Floats, ...]]:
    """Yields each mask, with the boxes, classes and probabilities that are found through it."""
    for mask in _masks(subject.size):
        raw = subject.probe.forward(subject.pixels * mask[..., None], subject.layers).raw
        scores = raw[:, FIRST_SCORE:].ravel()
        best = np.argpartition(-scores, min(MOST_KEPT, len(scores) - 1))[:MOST_KEPT]
        rows, labels = np.divmod(best, raw.shape[1] - FIRST_SCORE)
        yield averaged(mask, MAP_SIZE), raw[rows, :4], labels, sigmoid(scores[best])


def _masks(size: Size) -> Iterator[Floats]:
    """Yields smooth masks from coarse grids that are shifted at random, each with its opposite."""
    rng, cell = np.random.default_rng(0), np.divide(size, MASK_CELLS)
    for _ in range(DRISE_MASKS // 2):
        cells = rng.integers(0, 2, (MASK_CELLS + 1,) * 2).astype(np.float32)
        start = -rng.random(2) * cell
        mask = enlarge(cells, Placement.over(Box(*start, *(start + size + cell))), size)
        yield mask
        yield 1 - mask
