"""The cells of a segmenter's output that a class is explained over (Vinogradova et al., 2020)."""

from collections.abc import Sequence

import numpy as np

from cnnviz_cli.images.fit import Photo
from cnnviz_cli.images.geometry import Box, Placement
from cnnviz_cli.models.heads import Head
from cnnviz_cli.support.arrays import Mask
from cnnviz_cli.support.errors import ImageError


def on_input(region: Sequence[float] | None, photo: Photo) -> Box | None:
    """From pixels of the upright picture to fractions of the model's input."""
    if region is None:
        return None
    box = Box(*region)
    if not _overlap(box, Box.around(photo.size)):
        raise ImageError(f"--region lies outside the picture, which is {photo.size}.")
    back = Placement(tuple(np.linalg.inv(photo.seen.matrix)[:2].ravel().tolist()))
    box = Box(*np.clip(box, 0, [*photo.size, *photo.size]).tolist())
    return Placement.over(box).inside(back).view


def cells_in(region: Box, head: Head) -> Mask:
    """Those whose centres it holds or, if it is too small for any, the nearest."""
    assert head.placement
    if not _overlap(region, head.placement.view):
        raise ImageError("--region lies outside the part of the picture that the model segments.")
    xs, ys = head.placement.points(head.grid)
    across = np.maximum(region.left - xs, xs - region.right).clip(0)
    down = np.maximum(region.top - ys, ys - region.bottom).clip(0)
    cells: Mask = across + down <= (across + down).min() + 1e-6
    return cells


def _overlap(one: Box, other: Box) -> bool:
    across = min(one.right, other.right) > max(one.left, other.left)
    return across and min(one.bottom, other.bottom) > max(one.top, other.top)
