"""Computes the class scores and channel means that are differentiated, in any framework."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from cnnviz_cli.models.heads import ROUNDING, TINY, Head
from cnnviz_cli.runtime.jobs import PixelGradient
from cnnviz_cli.support.arrays import Floats

BORDER = 2
# The weight of inactive cells. With equal weights, an edge filter's mean has no gradient.
LEAK = 0.1
# A constant map equals its own mean, so a margin keeps rounding from deciding which cells count.
MARGIN = 1.0001
SOFTNESS = 0.5  # the width of a soft gate, in mean deviations of its channel


def class_scores(head: Head, values: Any, are_probabilities: bool, library: Any = np) -> Any:
    """Turns a head's raw values into logits, as `Head.probabilities` takes them.

    Args:
        head: The head that the values come from.
        values: A batch of its logits or, if it computes none, of its outputs.
        are_probabilities: Whether to take their logarithm or log-odds.
        library: A module with NumPy's function names for this type of tensor.

    Returns:
        Batch × classes, or for a segmenter batch × rows × columns × classes.
    """
    shape, axis = [-1, *head.grid], head.channel_axis if head.grid else 1
    scores = library.reshape(values, (*shape[:axis], head.units, *shape[axis:]))
    if axis < len(shape):
        scores = library.moveaxis(scores, axis, len(shape))
    if are_probabilities and head.kind == "softmax":
        # Write the top class as 1 minus the others, so its gradient survives rounding to 1.
        rest = 1 - library.sum(scores, -1)[..., None]
        scores = library.log(library.where(scores > 0.5, scores + rest, scores) + TINY)
    elif are_probabilities:
        scores = library.log(scores + TINY) - library.log(1 - scores + ROUNDING)
    # A single unit is the logit of class 1, and its negation that of class 0.
    return library.concatenate([-scores, scores], -1) if head.kind == "binary" else scores


def cell_shares(job: PixelGradient, shape: Sequence[int]) -> Floats:
    """Returns each cell's weight in a channel's mean, for a batch of maps of this shape."""
    # Padding disturbs the border, which is left out as far as the map can spare it.
    lines = (
        np.arange(side) == side // 2
        if job.centre_only
        else np.abs(np.arange(side) - (side - 1) / 2) < side / 2 - min(BORDER, (side - 1) // 2)
        for side in shape[1:-1]
    )
    cells = reduce(np.multiply.outer, lines).astype(np.float32)[None, ..., None]
    shares: Floats = cells / cells.sum()
    return shares


def cell_axes(maps: Any) -> tuple[int, ...]:
    """The axes of a batch of maps that lie between the batch's and the channels'."""
    return tuple(range(1, len(maps.shape) - 1))


def on_cells(weights: Any, spread: Any) -> Any:
    """Multiplies a batch of weights on the channels by each cell's weight."""
    return weights[:, *[None] * len(cell_axes(spread))] * spread
