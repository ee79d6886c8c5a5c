"""Takes a region out of a picture, to test whether the model needs it."""

import numpy as np

from cnnviz_cli.audit.marks.regions import inpainted
from cnnviz_cli.support.arrays import Floats, Mask, interpolated

HOT = 0.4  # of the map's peak
LEAST_AREA, MOST_AREA = 0.04, 0.25
FILL_SIDE = 56  # a smooth fill needs no more pixels than this, and takes far longer with more
SHIFTS = 16


def hottest(heat: Floats) -> Mask:
    """Marks the hot part of a map, grown or cut to between 4% and a quarter of its area."""
    area = np.clip(np.mean(heat >= HOT * heat.max()), LEAST_AREA, MOST_AREA)
    region = np.zeros(heat.shape, bool)
    region.flat[np.argsort(-heat, axis=None, kind="stable")[: round(area * heat.size)]] = True
    return region


def erased(pixels: Floats, region: Mask) -> Floats:
    """Returns the picture with the region filled smoothly from what surrounds it."""
    step = max(1, min(region.shape) // FILL_SIDE)
    hole = region[::step, ::step]
    if hole.all():
        return alone(pixels, ~region)
    fill = inpainted(pixels[::step, ::step], hole)
    for axis, length in enumerate(region.shape):
        fill = interpolated(fill, (np.arange(length) / step).clip(max=hole.shape[axis] - 1), axis)
    return np.where(region[..., None], fill, pixels)


def alone(pixels: Floats, region: Mask) -> Floats:
    """Returns the region on plain grey."""
    return np.where(region[..., None], pixels, np.float32(128))


def elsewhere(region: Mask, random: np.random.Generator) -> Mask:
    """Returns a control: the region moved at random, around the edges, and clear of itself."""
    shifts = random.integers(0, region.shape, (SHIFTS, 2))
    moved = (np.roll(region, shift, (0, 1)) for shift in shifts)
    return min(moved, key=lambda control: int((control & region).sum()))
