"""The region that a user names, as a part of the model's input."""

from collections.abc import Sequence

import numpy as np

from cnnviz_cli.images.fit import Photo
from cnnviz_cli.images.geometry import Box, Placement
from cnnviz_cli.support.errors import ImageError


def on_input(region: Sequence[float] | None, photo: Photo) -> Box | None:
    """From pixels of the upright picture to fractions of the model's input."""
    if region is None:
        return None
    box = Box(*region)
    if not overlaps(box, Box.around(photo.size)):
        raise ImageError(f"--region lies outside the picture, which is {photo.size}.")
    back = Placement(tuple(np.linalg.inv(photo.seen.matrix)[:2].ravel().tolist()))
    box = Box(*np.clip(box, 0, [*photo.size, *photo.size]).tolist())
    return Placement.over(box).inside(back).view


def overlaps(box: Box, other: Box) -> bool:
    across = min(box.right, other.right) > max(box.left, other.left)
    return across and min(box.bottom, other.bottom) > max(box.top, other.top)
