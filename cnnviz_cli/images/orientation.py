"""EXIF orientation: how a picture's stored pixels are turned to make it upright."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from cnnviz_cli.images.geometry import Box, Placement
from cnnviz_cli.support.arrays import Size


class Turn(NamedTuple):
    """The steps that make stored pixels upright: first the transposition, then the flips."""

    transposed: bool = False
    flipped_x: bool = False
    flipped_y: bool = False

    @classmethod
    def of(cls, image: Image.Image) -> "Turn":
        """Reads the turn from a picture's EXIF data."""
        return BY_EXIF.get(image.getexif().get(ExifTags.Base.Orientation, 1), UPRIGHT)

    def apply(self, rows: NDArray[Any]) -> NDArray[Any]:
        """Turns an array of stored pixels upright."""
        rows = rows.swapaxes(0, 1) if self.transposed else rows
        return rows[:: -1 if self.flipped_y else 1, :: -1 if self.flipped_x else 1]

    def placement(self, upright: Size) -> Placement:
        """Returns the affine map from the stored picture to the upright one."""
        x, y = np.eye(2, 3)[:: -1 if self.transposed else 1]
        x = upright.width * ([0, 0, 1] - x if self.flipped_x else x)
        y = upright.height * ([0, 0, 1] - y if self.flipped_y else y)
        return Placement((*x.tolist(), *y.tolist()), Box.around(upright))


UPRIGHT = Turn()
BY_EXIF = {
    2: Turn(flipped_x=True),
    3: Turn(flipped_x=True, flipped_y=True),
    4: Turn(flipped_y=True),
    5: Turn(transposed=True),
    6: Turn(transposed=True, flipped_x=True),
    7: Turn(transposed=True, flipped_x=True, flipped_y=True),
    8: Turn(transposed=True, flipped_y=True),
}
