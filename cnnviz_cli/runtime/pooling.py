"""A segmenter's logits, one for each cell and class, as one number for each class."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from cnnviz_cli.models.heads import Head
from cnnviz_cli.runtime.jobs import Forward, Job, LayerGradient, PixelGradient
from cnnviz_cli.support.arrays import Floats

NO_SHARE = 1e-12  # keeps the logarithm finite
Run = Callable[[Sequence[Floats]], list[Floats]]


def pooled(run: Run, job: Job, cells: Floats | None, inputs: Sequence[Floats]) -> list[Floats]:
    """With cells, a class's number is its mean logit there. Without, it is the logit whose
    probability is the class's share of the picture; a gradient is then of the mean everywhere.

    A forward pass keeps each cell's logits too, just before the classes'.
    """
    head = job.of if isinstance(job, PixelGradient) else job.head
    if not isinstance(head, Head) or not head.grid:
        return run(inputs)
    counted = np.ones(head.grid, np.float32) if cells is None else cells
    mean = partial(mean_over, counted)
    if isinstance(job, Forward):
        *maps, logits = run(inputs)
        is_share = cells is None and head.has_probabilities
        return [*maps, logits, _shares(head, logits) if is_share else mean(logits)]
    images, weights, *held = inputs
    outputs = run([images, weights[:, None, None] * _spread(counted)[..., None], *held])
    return outputs if isinstance(job, LayerGradient) else [outputs[0], *map(mean, outputs[1:])]


def mean_over(cells: Floats, logits: Floats) -> Floats:
    """Of one image's logits, or of each of a batch."""
    return np.tensordot(logits, _spread(cells).astype(float), ((-3, -2), (0, 1))).astype(np.float32)


def _spread(cells: Floats) -> Floats:
    return np.asarray(cells / max(cells.sum(), 1))


def _shares(head: Head, logits: Floats) -> Floats:
    shares = head.predicted(logits).mean(axis=(1, 2))
    rest = 1 if head.kind == "softmax" else 1 - shares + NO_SHARE
    odds: Floats = np.log((shares + NO_SHARE) / rest)
    if head.kind == "binary":
        odds[:, 0] = -odds[:, 1]
    return odds if np.isfinite(logits).all() else odds * np.nan
