"""Methods that alter the picture and watch the score, with no gradient."""

import itertools

import numpy as np
from numpy.typing import NDArray

from cnnviz_cli.explain.activations import strongest
from cnnviz_cli.explain.cams import weighted_sum
from cnnviz_cli.explain.question import Question, Subject
from cnnviz_cli.support.arrays import Floats, Mask, Size

GRID_CELLS = 12
WINDOW_CELLS = 3
GREY = 127.5


def scorecam(question: Question) -> Floats:
    """Wang et al., 2020, "Score-CAM", as in the authors' code: w = p(X ∘ M).

    M is one of the strongest channels, enlarged and stretched to 0–1, and X the network's own
    input. With no probability p, the paper's rise in the score over a blank input stands in.
    """
    subject, activation = question.subject, question.activation
    varying = np.flatnonzero(np.ptp(activation, axis=(0, 1)))
    if not varying.size:
        return np.zeros(activation.shape[:2])
    channels = strongest(activation, varying.tolist(), question.scorecam_channels)
    model, target = subject.probe.model, question.target
    blank = np.broadcast_to(np.array(model.normalization.mean, np.float32), subject.pixels.shape)

    def masked(channel: int) -> Floats:
        cells = activation[..., channel] - activation[..., channel].min()
        mask = subject.on_input(cells / cells.max(), question.placement)
        mask -= mask.min()
        return np.asarray(blank + (subject.pixels - blank) * (mask / (mask.max() or 1))[..., None])

    logits = subject.logits_of(map(masked, channels), ("scorecam", question.branch, len(channels)))
    weights = target.probability(model.head, logits)
    if weights is None:
        weights = target.score(logits - subject.logits_of([blank], "blank"))
    return weighted_sum(activation[..., channels], weights)


def occlusion(question: Question) -> Floats:
    """Zeiler and Fergus, 2014, "Visualizing and Understanding Convolutional Networks".

    A cell's value is the mean of f(X) − f(X under a grey window) over the windows that hide it.
    """
    subject = question.subject
    cells = min(GRID_CELLS, *subject.size)
    span = max(1, cells * WINDOW_CELLS // GRID_CELLS)
    xs, ys = (np.linspace(0, side, cells + 1).round().astype(int) for side in subject.size)
    corners = list(itertools.product(range(cells - span + 1), repeat=2))

    def hidden(row: int, column: int) -> Floats:
        pixels = subject.pixels.copy()
        pixels[ys[row] : ys[row + span], xs[column] : xs[column + span]] = GREY
        return pixels

    # The unchanged picture is run in the same batches, so rounding cannot look like a drop.
    variants = itertools.chain([subject.pixels], itertools.starmap(hidden, corners))
    whole, *logits = question.target.score(subject.logits_of(variants, "occlusion"))
    drops, counts = np.zeros((cells, cells)), np.zeros((cells, cells))
    for (row, column), logit in zip(corners, logits, strict=True):
        drops[row : row + span, column : column + span] += whole - logit
        counts[row : row + span, column : column + span] += 1
    return drops / counts * _seen(subject, xs, ys)


def _seen(subject: Subject, xs: NDArray[np.int_], ys: NDArray[np.int_]) -> Mask:
    """Marks the cells left by any crop inside the model. Others get heat only from overlap."""
    model = subject.probe.model
    seen = np.full((len(ys) - 1, len(xs) - 1), model.head.bypassed)
    for layer in map(model.description.layer, model.head.last_layers):
        assert layer.placement
        box = layer.placement.view.rescaled(Size(1, 1), subject.size)
        left, top, right, bottom = box.pixels_within(subject.size)
        seen |= np.outer((ys[1:] > top) & (ys[:-1] < bottom), (xs[1:] > left) & (xs[:-1] < right))
    return seen
