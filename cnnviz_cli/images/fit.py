"""Bringing a picture to a model's input size, by resizing, cropping and padding.

Each library's resizing is reproduced to the pixel, and gives height × width × channels. A `Framing`
is a resize followed by a centre crop, as torchvision, timm and transformers do it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cnnviz_cli.images.geometry import Box, Placement, within
from cnnviz_cli.support.arrays import Floats, Size
from cnnviz_cli.support.choices import Fit, Resampling
from cnnviz_cli.support.errors import ImageError

if TYPE_CHECKING:
    from cnnviz_cli.images.stacks import Stack

LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # the grey of RGB, as Pillow mixes it
Resize = Callable[[Image.Image, Box, Size], NDArray[Any]]
OPENCV_ONE = 1 << 11  # 1.0 in OpenCV's fixed-point weights
BAND = 16  # output lines that are computed at once, from only the input lines near them


def _pillow(picture: Image.Image, part: Box, size: Size, using: Image.Resampling) -> NDArray[Any]:
    """Resize with Pillow, whose filter reads beyond `part`, as in `ImageOps.fit` and `load_img`."""
    return np.atleast_3d(np.asarray(picture.resize(size.plane, using, part.edges)))


def _timm(picture: Image.Image, part: Box, size: Size, using: Image.Resampling) -> NDArray[Any]:
    """Crop and then resize with Pillow, as timm does."""
    return np.atleast_3d(np.asarray(_cropped(picture, part).resize(size.plane, using)))


def _torch(picture: Image.Image, part: Box, size: Size, cubic: bool) -> NDArray[Any]:
    """Resize as the processors of transformers do: Pillow's filters, with 16-bit weights."""
    if picture.mode == "F":  # floats are not rounded
        return _timm(
            picture, part, size, Image.Resampling.BICUBIC if cubic else Image.Resampling.BILINEAR
        )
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
    if picture.mode == "F":
        return _bilinear(picture, part, size)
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
    return picture if part == (0, 0, *picture.size) else picture.crop(part.edges)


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
    """A sample together with what the model is shown of it. It may be a volume or a clip."""

    picture: Image.Image  # upright RGB at its own size or, of a stack, the middle slice or frame
    levels: Levels  # what the model is shown
    seen: Placement  # where that lies on the sample; a loader may leave it sideways
    stack: "Stack | None" = None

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
        return self.stack.size if self.stack else Size(*self.picture.size)

    @property
    def notices(self) -> tuple[str, ...]:
        """What was assumed in reading it."""
        return self.stack.notices if self.stack else ()

    def fields(self) -> dict[str, Any]:
        """What a record says of how it was read."""
        return self.stack.fields() if self.stack else {}

    def point(self, at: tuple[int, ...]) -> dict[str, int]:
        """A position on the sample, as records name it."""
        return self.stack.point(at) if self.stack else {"x": at[0], "y": at[1]}

    def shrunk(self, longest: int) -> Image.Image:
        size = within(Size(*self.picture.size), longest)
        if size == self.picture.size:
            return self.picture
        return self.picture.resize(size.plane, Image.Resampling.LANCZOS, reducing_gap=2)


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


# How a picture is brought to `Framing.size`:
#   shortest  its shorter side becomes that long, and the other is rounded down, as in `Resize(256)`
#   cover     it keeps its proportions, and just covers that size
#   contain   it keeps its proportions, and just fits inside that size
#   corner    the same, with its sides rounded down, and in the top left corner, as in YOLOX
#   stretch   it becomes exactly that size
#   crop      it is not resized, only cropped
#   keep      it is neither resized nor cropped, so it must have the model's size already
# The last two are for detectors that take any size. `size` holds the shorter side and a limit on
# the longer, and the whole picture is fed. They round as transformers and torchvision do:
#   within, scaled
Rule = Literal[
    "shortest", "cover", "contain", "corner", "stretch", "crop", "keep", "within", "scaled"
]
MOST_RESIZED_PIXELS = 64_000_000
SHORTEST_SIDE = 16  # of an input that keeps its picture's proportions


@dataclass(frozen=True)
class Framing:
    """A resize, followed by a centre crop to the model's input size."""

    rule: Rule
    size: Size
    resampling: Resampling
    # How an odd margin is halved: transformers rounds down, torchvision to even.
    rounds_down: bool = False
    fill: tuple[int, ...] = (0,)  # the colour around a picture that is smaller than the input
    multiple: int = 1  # the sides of a picture that keeps its shape are rounded down to this

    @classmethod
    def of_crop(cls, share: float, size: Size, resampling: Resampling) -> "Framing":
        """The framing of `--crop`: for 0.875 and 224, `Resize(256)` and then `CenterCrop(224)`."""
        larger = Size(round(size.width / share), round(size.height / share))
        return cls("shortest" if size.width == size.height else "cover", larger, resampling)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Framing":
        tuples: dict[str, Any] = {"size": Size(*data["size"]), "fill": tuple(data["fill"])}
        return cls(**data | tuples)

    @property
    def keeps_shape(self) -> bool:
        """Whether the model is shown the whole picture in its own proportions, with no padding."""
        return self.rule in ("within", "scaled")

    def crops(self, size: Size) -> bool:
        """Whether a model with this input size may be shown less than the whole picture."""
        if self.rule in ("stretch", "contain", "corner"):
            return self.size != size
        return self.rule != "keep" and not self.keeps_shape

    def resized(self, picture: Size) -> Size:
        """The size that a picture has before it is cropped."""
        if self.rule in ("crop", "keep"):
            return picture
        if self.rule == "stretch":
            return self.size
        if self.keeps_shape:
            return Size(*(side - side % self.multiple for side in self._bounded(picture)))
        if self.rule == "shortest":
            return Size(*(int(self.size.width * side / min(picture)) for side in picture))
        ratios = (picture.width / self.size.width, picture.height / self.size.height)
        ratio = min(ratios) if self.rule == "cover" else max(ratios)
        if self.rule == "corner":
            return Size(*(max(1, int(side / ratio + 1e-9)) for side in picture))
        return Size(*(max(1, round(side / ratio)) for side in picture))

    def apply(self, picture: Image.Image, size: Size, channels: int) -> Photo:
        """Frame a picture for a model whose input has this size and number of channels."""
        original = Size(*picture.size)
        resized = self.resized(original)
        if self.rule == "keep" and original != size:
            raise ImageError(
                f"it is {original}, and the model's config says not to resize pictures. Give their "
                f"size with --input-size, or resize them to {size} with --fit stretch."
            )
        if resized != original and resized.width * resized.height > MOST_RESIZED_PIXELS:
            raise ImageError(f"{original} is too long and thin to crop. Pass --fit stretch.")
        if self.keeps_shape:
            size = resized
            if min(size) < SHORTEST_SIDE:
                raise ImageError(f"{original} is too long and thin. Pass --fit pad.")
        resize = RESIZERS[self.resampling]
        values = resize(with_channels(picture, channels), Box.around(original), resized)
        left = self._margin(resized.width - size.width)
        top = self._margin(resized.height - size.height)
        kept = values[max(top, 0) :, max(left, 0) :][: size.height, : size.width]
        pixels: Levels = np.full((size.height, size.width, channels), self.fill, level_type(kept))
        pixels[max(-top, 0) :, max(-left, 0) :][: kept.shape[0], : kept.shape[1]] = kept
        box = Box(left, top, left + size.width, top + size.height)
        return Photo(picture, pixels, Placement.over(box.rescaled(resized, original)))

    def _bounded(self, picture: Size) -> Size:
        (shortest, longest), short, long = self.size, min(picture), max(picture)
        if self.rule == "scaled":
            scale = min(shortest / short, longest / long)
            return Size(*(int(side * scale) for side in picture))
        exact = longest * short / long if long / short * shortest > longest else shortest
        if round(exact) == short:
            return picture
        return Size(
            *(round(exact) if side == short else int(exact * long / short) for side in picture)
        )

    def _margin(self, excess: int) -> int:
        """Where the crop starts along one axis. It is negative where the picture is padded."""
        if self.rule == "corner":
            return 0
        return int(excess / 2) if self.rounds_down or excess < 0 else round(excess / 2)
