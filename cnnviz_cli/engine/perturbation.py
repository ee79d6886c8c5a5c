"""Methods that alter the picture and watch the logit, with no gradient."""

import itertools

import numpy as np
from numpy.typing import NDArray

from cnnviz_cli.engine.activations import strongest
from cnnviz_cli.engine.cams import weighted_sum
from cnnviz_cli.engine.question import Question, Subject
from cnnviz_cli.images.geometry import Box
from cnnviz_cli.support.arrays import Floats, Mask

GRID_CELLS = 12
WINDOW_CELLS = 3
GREY = 127.5


def scorecam(question: Question) -> Floats:
    """Wang et al., 2020, Algorithm 1, on the strongest channels.

    Each channel, enlarged and stretched to 0–1, masks the picture. The weights are the softmax
    over channels of the class's logit, in which the paper's baseline term cancels.
    """
    subject, activation = question.subject, question.activation
    varying = np.flatnonzero(np.ptp(activation, axis=(0, 1)))
    if not varying.size:
        return np.zeros(activation.shape[:2])
    channels = strongest(activation, varying.tolist(), subject.scorecam_channels)

    def masked(channel: int) -> Floats:
        mask = subject.on_input(activation[..., channel] - activation[..., channel].min())
        mask -= mask.min()
        return subject.pixels * (mask / (mask.max() or 1))[..., None]

    logits = subject.logits_of(map(masked, channels), "scorecam")[:, question.index]
    weights = np.exp(logits.astype(np.float64) - logits.max())
    return weighted_sum(activation[..., channels], weights / weights.sum())


def occlusion(question: Question) -> Floats:
    """Zeiler and Fergus, 2014: the logit's mean fall under the grey windows that hide a cell."""
    subject = question.subject
    cells = min(GRID_CELLS, *subject.size)
    span = max(1, cells * WINDOW_CELLS // GRID_CELLS)
    xs, ys = (np.linspace(0, side, cells + 1).round().astype(int) for side in subject.size)
    corners = list(itertools.product(range(cells - span + 1), repeat=2))

    def hidden(row: int, column: int) -> Floats:
        pixels = subject.pixels.copy()
        pixels[ys[row] : ys[row + span], xs[column] : xs[column + span]] = GREY
        return pixels

    # The whole picture goes the same way, so that rounding cannot pass for a fall.
    variants = itertools.chain([subject.pixels], itertools.starmap(hidden, corners))
    whole, *logits = subject.logits_of(variants, "occlusion")[:, question.index]
    falls, counts = np.zeros((cells, cells)), np.zeros((cells, cells))
    for (row, column), logit in zip(corners, logits, strict=True):
        falls[row : row + span, column : column + span] += whole - logit
        counts[row : row + span, column : column + span] += 1
    return falls / counts * _seen(subject, xs, ys)


def _seen(subject: Subject, xs: NDArray[np.int_], ys: NDArray[np.int_]) -> Mask:
    """The cells that outlast a crop inside the model. Windows that straddle it blame the rest."""
    box = Box.around(subject.size).part(subject.probe.model.description.stem.view)
    left, top, right, bottom = box.pixels_within(subject.size)
    seen = np.outer((ys[1:] > top) & (ys[:-1] < bottom), (xs[1:] > left) & (xs[:-1] < right))
    if seen.all():
        return seen
    # The view is one branch's, and another may read what that leaves out.
    kept = seen.repeat(np.diff(ys), 0).repeat(np.diff(xs), 1)[..., None]
    variants = [subject.pixels, np.where(kept, subject.pixels, GREY)]
    whole, cropped = subject.logits_of(variants, "crop")
    return seen | (not np.allclose(whole, cropped, rtol=1e-5, atol=0))
