"""Compares a heatmap with a mask, or with another heatmap."""

import numpy as np

from cnnviz_cli.explain.explain import Heatmap
from cnnviz_cli.images.geometry import Placement, averaged, within
from cnnviz_cli.support.arrays import Floats, Size

MEASURING_SIDE = 512


def focus(heatmap: Heatmap, mask: Floats, size: Size, seen: Placement) -> float:
    """Returns the share of a map's heat that falls on a mask.

    Args:
        heatmap: The map.
        mask: Values from 0 to 1 that cover the whole picture.
        size: The picture's size.
        seen: Where the model's input lies on the picture.
    """
    small = within(size, MEASURING_SIDE)
    heat = heatmap.on(small, seen.rescaled(size, small))
    return float((heat * averaged(mask, small)).sum() / (heat.sum() or 1))


def shift(before: Floats, after: Floats) -> float:
    """Returns the share of the heat, from 0 to 1, that must move to turn one map into the other."""
    if not before.any() or not after.any():
        return float(before.any() != after.any())
    return float(np.abs(before / before.sum() - after / after.sum()).sum() / 2)
