"""Filtering and sampling whole stacks of small pictures at once."""

from functools import cache

import numpy as np

from cnnviz_cli.support.arrays import Floats


@cache
def gaussian(side: int, sigma: float, order: int = 0, step: int = 1) -> Floats:
    """Return a matrix that filters a line of pixels with a Gaussian or a derivative of one.

    Args:
        side: The length of the line.
        sigma: The Gaussian's deviation, in the line's pixels.
        order: 0 to blur, and 1 or 2 for that derivative.
        step: Each this many results are averaged into one.
    """
    from scipy.ndimage import gaussian_filter1d

    matrix = gaussian_filter1d(np.eye(side), sigma, 0, order, mode="nearest", truncate=5)
    matrix[np.abs(matrix) < 1e-9] = 0  # tiny products would be slow denormals
    return np.asarray(matrix.reshape(-1, step, side).mean(1), np.float32)


def filtered(pictures: Floats, down: Floats, across: Floats) -> Floats:
    """Apply one matrix of `gaussian` to each picture's columns, and another to its rows."""
    count, height, width = pictures.shape
    rows = (pictures.reshape(-1, width) @ across.T).reshape(count, height, len(across))
    return down @ rows


def blurred(pictures: Floats, sigma: float, step: int = 1) -> Floats:
    """Blur square pictures, and shrink them by `step`."""
    matrix = gaussian(pictures.shape[1], sigma, 0, step)
    return filtered(pictures, matrix, matrix)


def sampled(pictures: Floats, x: Floats, y: Floats) -> Floats:
    """Interpolate square pictures bilinearly. Points outside get the value at the edge.

    Args:
        pictures: Count × side × side.
        x: Count × points, in pixels from the centre of the first column.
        y: The same, from the centre of the first row.
    """
    count, side, _ = pictures.shape
    x, y = x.clip(0, side - 1.001), y.clip(0, side - 1.001)
    left, top = np.floor(x), np.floor(y)
    x -= left
    y -= top
    index = (top * side + left).astype(np.intp)
    index += np.arange(count)[:, None] * side * side
    flat = pictures.ravel()
    upper, lower = flat.take(index), flat[side:].take(index)
    upper += x * (flat[1:].take(index) - upper)
    lower += x * (flat[side + 1 :].take(index) - lower)
    return np.asarray(upper + y * (lower - upper))
