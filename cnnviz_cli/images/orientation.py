"""How a picture as stored lies against the same picture upright."""

from typing import Any, NamedTuple

from numpy.typing import NDArray
from PIL import ExifTags, Image

from cnnviz_cli.images.geometry import Box
from cnnviz_cli.support.arrays import Size


class Turn(NamedTuple):
    """What makes stored pixels upright: first the transposition, then the flips."""

    transposed: bool = False
    flipped_x: bool = False
    flipped_y: bool = False

    @classmethod
    def of(cls, image: Image.Image) -> "Turn":
        return BY_EXIF.get(image.getexif().get(ExifTags.Base.Orientation, 1), UPRIGHT)

    def apply(self, rows: NDArray[Any]) -> NDArray[Any]:
        """Pixels, or a map that covers them, turned upright."""
        rows = rows.swapaxes(0, 1) if self.transposed else rows
        return rows[:: -1 if self.flipped_y else 1, :: -1 if self.flipped_x else 1]

    def box(self, stored: Box, upright: Size) -> Box:
        """The same place on the upright picture, still with left < right and top < bottom."""
        left, top, right, bottom = stored
        if self.transposed:
            left, top, right, bottom = top, left, bottom, right
        if self.flipped_x:
            left, right = upright.width - right, upright.width - left
        if self.flipped_y:
            top, bottom = upright.height - bottom, upright.height - top
        return Box(left, top, right, bottom)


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
