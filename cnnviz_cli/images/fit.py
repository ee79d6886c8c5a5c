"""Bringing a picture to a model's input size, by resizing, cropping and padding.

Each library's resizing is reproduced to the pixel. A `Framing` is a resize followed by a centre
crop, as torchvision, timm and transformers do it.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cnnviz_cli.images.geometry import Box, Placement, within
from cnnviz_cli.images.resizing import RESIZERS
from cnnviz_cli.support.arrays import Floats, Size
from cnnviz_cli.support.choices import Fit, Resampling

Levels = NDArray[Any]  # pixels from 0 to 255: bytes, unless the resizing gave fractions


@dataclass(frozen=True)
class Photo:
    """A picture together with what the model is shown of it."""

    picture: Image.Image  # upright RGB, at its own size
    levels: Levels  # what the model is shown
    seen: Placement  # where that lies on the picture; a loader may leave it sideways

    @classmethod
    def of_levels(cls, levels: Levels) -> "Photo":
        """A picture that the model is shown just as it is: height × width × 1 or 3 bytes."""
        picture = Image.fromarray(levels.repeat(3, 2) if levels.shape[2] == 1 else levels)
        return cls(picture, levels, Placement.over(Box(0, 0, *picture.size)))

    @property
    def pixels(self) -> Floats:
        """What the model is shown, as floats from 0 to 255."""
        return np.asarray(self.levels, np.float32)

    @property
    def size(self) -> Size:
        return Size(*self.picture.size)

    def shrunk(self, longest: int) -> Image.Image:
        size = within(self.size, longest)
        if size == self.size:
            return self.picture
        return self.picture.resize(size, Image.Resampling.LANCZOS, reducing_gap=2)


def fit_photo(
    picture: Image.Image, size: Size, channels: int, fit: Fit, resampling: Resampling
) -> Photo:
    """Stretch, crop or pad a picture to a model's input size and number of channels."""
    width, height = picture.size
    inner = _largest_inside(Size(width, height), size) if fit == "pad" else size
    box = part = Box(0, 0, width, height)
    if fit == "crop":
        box = part = _middle(Size(width, height), size, whole_pixels=resampling != "lanczos")
    left, top = (size.width - inner.width) // 2, (size.height - inner.height) // 2
    if fit == "pad":
        padded = Box(-left, -top, size.width - left, size.height - top)
        box = padded.rescaled(inner, Size(width, height))
    resized = RESIZERS[resampling](with_channels(picture, channels), part, inner)
    pixels: Levels = np.zeros((size.height, size.width, channels), level_type(resized))
    pixels[top : top + inner.height, left : left + inner.width] = resized
    return Photo(picture, pixels, Placement.over(box))


def level_type(resized: NDArray[Any]) -> type:
    """The type in which to keep resized pixels."""
    return np.uint8 if resized.dtype == np.uint8 else np.float32


def with_channels(picture: Image.Image, channels: int) -> Image.Image:
    """The picture in grey, if the model takes one channel."""
    return picture.convert("L") if channels == 1 and picture.mode == "RGB" else picture


def _middle(bounds: Size, shape: Size, whole_pixels: bool) -> Box:
    """Return the centre crop. Keras crops to whole pixels, and Teachable Machine to fractions."""
    if whole_pixels:
        kept = _largest_inside(shape, bounds)
        left, top = (bounds.width - kept.width) // 2, (bounds.height - kept.height) // 2
        return Box(left, top, left + kept.width, top + kept.height)
    width = min(bounds.width, shape.width / shape.height * bounds.height)
    height = min(bounds.height, bounds.width / (shape.width / shape.height))
    x, y = (bounds.width - width) / 2, (bounds.height - height) / 2
    return Box(x, y, x + width, y + height)


def _largest_inside(shape: Size, bounds: Size) -> Size:
    """Return the largest size of this shape within the bounds, rounded down as in Keras."""
    return Size(
        max(1, min(bounds.width, bounds.height * shape.width // shape.height)),
        max(1, min(bounds.height, bounds.width * shape.height // shape.width)),
    )
