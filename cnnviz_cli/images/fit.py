"""Bringing a picture to a model's input size."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from cnnviz_cli.images.geometry import Box, within
from cnnviz_cli.support.arrays import Floats, Size
from cnnviz_cli.support.choices import Fit, Resampling


@dataclass(frozen=True)
class Photo:
    picture: Image.Image  # upright RGB, at its own size
    pixels: Floats  # what the model is shown, 0–255
    box: Box  # where that lies on the picture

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
    width, height = picture.size
    source, inner, box = picture, size, Box(0, 0, width, height)
    if fit == "crop":
        kept = _largest_inside(size, Size(width, height))
        left, top = (width - kept.width) // 2, (height - kept.height) // 2
        box = Box(left, top, left + kept.width, top + kept.height)
        source = picture.crop(box)
    elif fit == "pad":
        inner = _largest_inside(Size(width, height), size)
    if channels == 1:
        source = source.convert("L")
    left, top = (size.width - inner.width) // 2, (size.height - inner.height) // 2
    if fit == "pad":
        padded = Box(-left, -top, size.width - left, size.height - top)
        box = padded.rescaled(inner, Size(width, height))
    pixels = np.zeros((size.height, size.width, channels), np.float32)
    resized = _bilinear(source, inner) if resampling == "bilinear" else _bicubic(source, inner)
    pixels[top : top + inner.height, left : left + inner.width] = resized
    return Photo(picture, pixels, box)


def _largest_inside(shape: Size, bounds: Size) -> Size:
    """Rounded down, as Keras's own crop to an aspect ratio is."""
    return Size(
        max(1, min(bounds.width, bounds.height * shape.width // shape.height)),
        max(1, min(bounds.height, bounds.width * shape.height // shape.width)),
    )


def _bicubic(picture: Image.Image, size: Size) -> Floats:
    return np.atleast_3d(np.asarray(picture.resize(size, Image.Resampling.BICUBIC), np.float32))


def _bilinear(picture: Image.Image, size: Size) -> Floats:
    """As tf.image.resize does it. Pillow's would blur when shrinking, which training never saw."""
    values = np.atleast_3d(np.asarray(picture))
    for axis, count in enumerate((size.height, size.width)):
        length = values.shape[axis]
        centres = np.clip((np.arange(count) + 0.5) * length / count - 0.5, 0, length - 1)
        before = centres.astype(int)
        share = (centres - before).astype(np.float32).reshape(-1, *[1] * (2 - axis))
        after = values.take(np.minimum(before + 1, length - 1), axis)
        values = values.take(before, axis) * (1 - share) + after * share
    return values
