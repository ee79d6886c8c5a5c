"""Array and size types that every package uses, and a few small array operations."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Bytes = NDArray[np.uint8]
Mask = NDArray[np.bool_]


class Size(NamedTuple):
    """A size in pixels, with the width first as in Pillow. Arrays have the height first."""

    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}×{self.height}"


def sigmoid(logits: Floats) -> Floats:
    """Turns log-odds into probabilities, without overflow."""
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))


def unit(vectors: Floats) -> Floats:
    """Scales vectors along the last axis to length 1. Zero stays zero."""
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.asarray(vectors / np.where(lengths > 0, lengths, 1))


def interpolated(values: NDArray[Any], positions: Floats, axis: int) -> Floats:
    """Interpolates linearly at fractional indices along an axis, and extrapolates past its ends."""
    last = values.shape[axis] - 1
    before = np.clip(np.floor(positions), 0, max(last - 1, 0)).astype(int)
    share = (positions - before).astype(np.float32).reshape(-1, *[1] * (values.ndim - axis - 1))
    start = values.take(before, axis).astype(np.float32, copy=False)
    result: Floats = values.take(np.minimum(before + 1, last), axis) - start
    result *= share
    result += start  # in this form, equal neighbours give exactly their value
    return result


def tied_ranks(values: Floats) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Returns, for each value, how many values are lower and how many are equal to it."""
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts)[which], counts[which]


def blurred(values: Floats, sigma: float) -> Floats:
    """Applies a Gaussian blur to the first two axes, repeating the edge values outwards."""
    offsets = np.arange(-int(3 * sigma), int(3 * sigma) + 1)
    kernel = np.exp(-((offsets / sigma) ** 2) / 2)
    for axis in (0, 1):
        cells = np.arange(values.shape[axis])[:, None]
        weights = np.zeros((len(cells), len(cells)), values.dtype)
        np.add.at(weights, (cells, np.clip(cells + offsets, 0, cells[-1])), kernel / kernel.sum())
        values = np.moveaxis(np.tensordot(weights, values, (1, axis)), 0, axis)
    return values
