"""Heatmaps measured against a mask, or against each other."""

import numpy as np

from cnnviz_cli.engine.explain import Heatmap
from cnnviz_cli.images.geometry import Placement, averaged, within
from cnnviz_cli.support.arrays import Floats, Size

MEASURING_SIDE = 512


def focus(heatmap: Heatmap, mask: Floats, size: Size, seen: Placement) -> float:
    """The share of the heat on the picture that falls on the mask."""
    small = within(size, MEASURING_SIDE)
    heat = heatmap.on(small, seen.rescaled(size, small))
    return float((heat * averaged(mask, small)).sum() / (heat.sum() or 1))


def shift(before: Floats, after: Floats) -> float:
    """The share of the heat that has to move to turn one map into the other: 0 to 1."""
    if not before.any() or not after.any():
        return float(before.any() != after.any())
    return float(np.abs(before / before.sum() - after / after.sum()).sum() / 2)
