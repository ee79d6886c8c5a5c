"""Growing, splitting and smoothing regions of a picture."""

from collections.abc import Iterator

import numpy as np
import scipy  # which loads each part when it is first used

from cnnviz_cli.images.geometry import Box
from cnnviz_cli.support.arrays import Floats, Mask

NEIGHBOURS = np.ones((3, 3), bool)


def box_mean(values: Floats, radius: int) -> Floats:
    """The mean over a square window in the first two axes, of as much as lies inside."""
    side = 2 * radius + 1
    means = scipy.ndimage.uniform_filter(
        values.astype(np.float32), side, mode="constant", axes=(0, 1)
    )
    inside = scipy.ndimage.uniform_filter(
        np.ones(values.shape[:2], np.float32), side, mode="constant"
    )
    return np.asarray(means / inside.reshape(inside.shape + (1,) * (values.ndim - 2)))


def dilated(mask: Mask, radius: int) -> Mask:
    return np.asarray(scipy.ndimage.maximum_filter(mask, 2 * radius + 1, mode="constant"))


def closed(mask: Mask, radius: int) -> Mask:
    """The mask with gaps of up to twice the radius filled."""
    padded = np.pad(mask, radius)
    return ~dilated(~dilated(padded, radius), radius)[radius:-radius, radius:-radius]


def connected(mask: Mask, start: Mask) -> Mask:
    """The parts of `mask` that overlap `start`."""
    labels, _ = scipy.ndimage.label(mask, NEIGHBOURS)
    return np.isin(labels, labels[start & mask])


def parts(mask: Mask, strength: Floats) -> Iterator[Mask]:
    """The connected parts, in the order of their strongest pixels."""
    labels, count = scipy.ndimage.label(mask, NEIGHBOURS)
    if count:
        strongest = np.asarray(scipy.ndimage.maximum(strength, labels, range(1, count + 1)))
        yield from (labels == number + 1 for number in np.argsort(-strongest, kind="stable"))


def bounds(mask: Mask) -> Box:
    rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
    return Box(int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1)


def span(mask: Mask) -> Floats:
    """The mask's height and width, as shares of the picture's."""
    box = bounds(mask)
    return np.asarray(np.divide([box.height, box.width], mask.shape))


def unit(vectors: Floats) -> Floats:
    """Scale vectors along the last axis to length 1. Zero stays zero."""
    return np.asarray(vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-12))


def filled(mask: Mask) -> Mask:
    """The smallest rectangle that covers the mask."""
    left, top, right, bottom = map(int, bounds(mask))
    box = np.zeros_like(mask)
    box[top:bottom, left:right] = True
    return box


def depth(mask: Mask) -> float:
    """The mean distance from the nearest edge, as a share of the side: 0.5 at the centre."""
    down, across = ((np.arange(length) + 0.5) / length for length in mask.shape)
    from_edge = np.minimum.outer(np.minimum(down, 1 - down), np.minimum(across, 1 - across))
    return float(from_edge[mask].mean())


def inpainted(pixels: Floats, hole: Mask) -> Floats:
    """The picture with the hole filled smoothly from what surrounds it."""
    result, missing, radius = pixels.astype(np.float32), hole.copy(), 2
    known = np.dstack([pixels, np.ones(hole.shape)]).astype(np.float32) * ~hole[..., None]
    while missing.any() and radius < 2 * max(hole.shape):
        near = box_mean(known, radius)
        reached = missing & (near[..., -1] > 0.05)
        result[reached] = near[reached, :-1] / near[reached, -1:]
        missing &= ~reached
        radius *= 2
    result[hole] = box_mean(result, 2)[hole]
    return result
