"""Bringing a picture to a model's input size, by resizing, cropping and padding.

Each library's resizing is reproduced to the pixel, and gives height × width × channels.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cnnviz_cli.images.geometry import Box, Placement, within
from cnnviz_cli.support.arrays import Floats, Size
from cnnviz_cli.support.choices import Fit, Resampling

Resize = Callable[[Image.Image, Box, Size], NDArray[Any]]
OPENCV_ONE = 1 << 11  # 1.0 in OpenCV's fixed-point weights
BAND = 16  # output lines that are computed at once, from only the input lines near them


def _pillow(picture: Image.Image, part: Box, size: Size, using: Image.Resampling) -> NDArray[Any]:
    """Resize with Pillow, whose filter reads beyond `part`, as in `ImageOps.fit` and `load_img`."""
    return np.atleast_3d(np.asarray(picture.resize(size, using, part)))


def _timm(picture: Image.Image, part: Box, size: Size, using: Image.Resampling) -> NDArray[Any]:
    """Crop and then resize with Pillow, as timm does."""
    return np.atleast_3d(np.asarray(_cropped(picture, part).resize(size, using)))


def _torch(picture: Image.Image, part: Box, size: Size, cubic: bool) -> NDArray[Any]:
    """Resize as the processors of transformers do: Pillow's filters, with 16-bit weights."""
    values = np.atleast_3d(np.asarray(_cropped(picture, part)))
    for count in size:  # across, and then down
        values = values.swapaxes(0, 1)
        if count != len(values):
            values = _filtered(np.ascontiguousarray(values), count, cubic)
    return values


def _filtered(values: NDArray[Any], count: int, cubic: bool) -> NDArray[Any]:
    """Resizes bytes along their first axis, with PyTorch's weights and its rounding."""
    scale = len(values) / count
    stretch, centres = max(scale, 1), (np.arange(count)[:, None] + 0.5) * scale
    distances = np.abs((np.arange(len(values)) - centres + 0.5) * (1 / stretch))
    rows, columns = np.nonzero(distances < 1 + cubic)
    x, weights = distances[rows, columns], np.zeros(distances.shape)
    keys = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
    near = keys if cubic else 1 - x
    near /= np.bincount(rows, near)[rows]
    one = next(2.0**bits for bits in range(22, -1, -1) if near.max() * 2**bits + 0.5 < 1 << 15)
    weights[rows, columns] = np.trunc(near * one + np.copysign(0.5, near)) / one
    lines, resized = values.reshape(len(values), -1), np.empty((count, *values.shape[1:]), np.uint8)
    for start in range(0, count, BAND):
        band = np.s_[start : start + BAND]
        first, last = np.flatnonzero(weights[band].any(axis=0))[[0, -1]]
        sums = weights[band, first : last + 1] @ lines[first : last + 1].astype(float)
        resized[band] = (sums + 0.5).clip(0, 255).reshape(resized[band].shape)
    return resized


def _bilinear(picture: Image.Image, part: Box, size: Size) -> NDArray[Any]:
    """Resize as `tf.image.resize` does. Unlike Pillow, it does not antialias when shrinking."""
    values = np.atleast_3d(np.asarray(_cropped(picture, part)))
    for axis, count in enumerate((size.height, size.width)):
        if count != values.shape[axis]:
            before, after, share = _neighbours(values, axis, count, np.float64)
            values = before * (1 - share) + after * share
    return values


def _opencv(picture: Image.Image, part: Box, size: Size) -> NDArray[Any]:
    """Resize as `cv2.resize` does: bilinearly, in fixed-point arithmetic."""
    values = np.atleast_3d(np.asarray(_cropped(picture, part)))
    left, right, share = _neighbours(values, 1, size.width, np.float32)
    rows = (left * _fixed(1 - share) + right * _fixed(share)) >> 4
    above, below, share = _neighbours(rows, 0, size.height, np.float32)
    return np.asarray(((above * _fixed(1 - share) >> 16) + (below * _fixed(share) >> 16) + 2) >> 2)


def _fixed(weights: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(np.rint(weights * OPENCV_ONE), np.int32)


def _neighbours(
    values: NDArray[Any], axis: int, count: int, precision: type[np.floating[Any]]
) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """The values on either side of each new pixel's centre, and the second one's share."""
    length = values.shape[axis]
    centres = ((np.arange(count) + 0.5) * length / count - 0.5).astype(precision)
    before = np.floor(centres).astype(int)
    share = (centres - before).astype(np.float32).reshape(-1, *[1] * (2 - axis))
    return values.take(before, axis, mode="clip"), values.take(before + 1, axis, mode="clip"), share


def _cropped(picture: Image.Image, part: Box) -> Image.Image:
    return picture if part == (0, 0, *picture.size) else picture.crop(part)


RESIZERS: dict[Resampling, Resize] = {
    "bicubic": partial(_timm, using=Image.Resampling.BICUBIC),
    "antialiased": partial(_timm, using=Image.Resampling.BILINEAR),
    "bilinear": _bilinear,
    "opencv": _opencv,
    "nearest": partial(_pillow, using=Image.Resampling.NEAREST),
    "lanczos": partial(_pillow, using=Image.Resampling.LANCZOS),
    "torch-bilinear": partial(_torch, cubic=False),
    "torch-bicubic": partial(_torch, cubic=True),
}
# By the names that Pillow, timm and torchvision give them.
PILLOW_FILTERS: dict[str, Resampling] = {
    "bilinear": "antialiased",
    "bicubic": "bicubic",
    "nearest": "nearest",
    "lanczos": "lanczos",
}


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
