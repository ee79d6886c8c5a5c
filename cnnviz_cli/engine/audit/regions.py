"""Growing, splitting and smoothing regions of a picture."""

from collections.abc import Iterator

import numpy as np

from cnnviz_cli.images.geometry import Box
from cnnviz_cli.support.arrays import Floats, Mask


def box_mean(values: Floats, radius: int) -> Floats:
    """Over the first two axes, and over as much of each window as lies inside."""
    for axis in (0, 1):
        length = values.shape[axis]
        near = np.abs(np.subtract.outer(np.arange(length), np.arange(length))) <= radius
        weights = (near / near.sum(1, keepdims=True)).astype(np.float32)
        values = np.moveaxis(np.tensordot(weights, values, (1, axis)), 0, axis)
    return values


def dilated(mask: Mask, radius: int) -> Mask:
    return box_mean(mask.astype(np.float32), radius) > 0


def closed(mask: Mask, radius: int) -> Mask:
    """With gaps of up to twice the radius filled."""
    padded = np.pad(mask, radius)
    return ~dilated(~dilated(padded, radius), radius)[radius:-radius, radius:-radius]


def connected(mask: Mask, start: Mask) -> Mask:
    """The parts of `mask` that touch `start`."""
    region = start & mask
    while (grown := dilated(region, 1) & mask).sum() > region.sum():
        region = grown
    return region


def parts(mask: Mask, strength: Floats) -> Iterator[Mask]:
    """The connected parts, by their strongest pixel."""
    while mask.any():
        left = np.where(mask, strength, -np.inf)
        start = np.zeros_like(mask)
        start.flat[left.argmax()] = True
        yield (part := connected(mask, start))
        mask = mask & ~part


def bounds(mask: Mask) -> Box:
    rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
    return Box(int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1)


def span(mask: Mask) -> Floats:
    """Its height and width, as shares of the picture's."""
    box = bounds(mask)
    return np.asarray(np.divide([box.height, box.width], mask.shape))


def unit(vectors: Floats) -> Floats:
    """Of length 1 along the last axis, or else zero."""
    return np.asarray(vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-12))


def filled(mask: Mask) -> Mask:
    """The rectangle around it."""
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
    """With the hole filled smoothly from what surrounds it."""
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
