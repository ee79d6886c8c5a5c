"""Methods that alter the picture and watch the score, with no gradient."""

import itertools
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from cnnviz_cli.explain.activations import by_cell, strongest
from cnnviz_cli.explain.cams import weighted_sum
from cnnviz_cli.explain.question import Question, Subject
from cnnviz_cli.support.arrays import Floats, Mask

# By rank: the cells along each side, and how many of them a window spans.
GRIDS = {2: (12, 3), 3: (6, 2)}
GREY = 127.5


def scorecam(question: Question) -> Floats:
    """Wang et al., 2020, "Score-CAM", as in the authors' code: w = p(X ∘ M).

    M is one of the strongest channels, enlarged and stretched to 0–1, and X the network's own
    input. With no probability p, the paper's rise in the score over a blank input stands in.
    """
    subject, activation = question.subject, question.activation
    varying = np.flatnonzero(np.ptp(by_cell(activation), axis=0))
    if not varying.size:
        return np.zeros(activation.shape[:-1])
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
    model, (most, widest) = subject.probe.model, GRIDS[len(subject.size)]
    cells = [min(most, sorted(subject.size)[-2], side) for side in subject.size[::-1]]
    spans = [max(1, count * widest // most) for count in cells]
    edges = [
        np.linspace(0, n, c + 1).round().astype(int)
        for n, c in zip(subject.size[::-1], cells, strict=True)
    ]
    along = (
        [slice(n, n + span) for n in range(count - span + 1)]
        for count, span in zip(cells, spans, strict=True)
    )
    windows = list(itertools.product(*along))
    # Values that are fed as they are may lie anywhere.
    grey = subject.pixels.min() + np.ptp(subject.pixels) / 2 if model.takes_values else GREY

    def hidden(window: tuple[slice, ...]) -> Floats:
        pixels = subject.pixels.copy()
        pixels[*(slice(at[s.start], at[s.stop]) for at, s in zip(edges, window, strict=True))] = (
            grey
        )
        return pixels

    # The unchanged picture is run in the same batches, so rounding cannot look like a drop.
    variants = itertools.chain([subject.pixels], map(hidden, windows))
    whole, *logits = question.target.score(subject.logits_of(variants, "occlusion"))
    drops, counts = np.zeros(cells), np.zeros(cells)
    for window, logit in zip(windows, logits, strict=True):
        drops[window] += whole - logit
        counts[window] += 1
    return drops / counts * _seen(subject, edges)


def _seen(subject: Subject, edges: list[NDArray[np.int_]]) -> Mask:
    """Marks the cells left by any crop inside the model. Others get heat only from overlap."""
    model, size = subject.probe.model, subject.size
    seen = np.full([len(at) - 1 for at in edges], model.head.bypassed)
    for layer in map(model.description.layer, model.head.last_layers):
        assert layer.placement
        spans = layer.placement.view.rescaled(size.unit, size).spans_within(size)[::-1]
        lines = [(at[1:] > a) & (at[:-1] < b) for at, (a, b) in zip(edges, spans, strict=True)]
        seen |= reduce(np.multiply.outer, lines)
    return seen
