"""Works out the image that an exported network takes, and converts pictures to it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cnnviz_cli.models.source import Source
from cnnviz_cli.runtime.exported.network import Port
from cnnviz_cli.runtime.jobs import Preprocessing
from cnnviz_cli.runtime.survey.inputs import SMALLEST_SIDE, input_size
from cnnviz_cli.support.arrays import Floats, Size
from cnnviz_cli.support.errors import CnnvizError

# A quantised input whose range ends below the first takes scaled values. Above the second, it takes
# raw pixels.
SCALED_CEILING, PIXEL_CEILING = 16, 200
MOST_CLIPPED = 1 / 3  # calibrating on low-contrast pictures narrows the quantised range


class Feed(NamedTuple):
    """Converts one channels-last image to the network's own layout, type and quantisation."""

    shape: Sequence[int]
    channels_first: bool
    dtype: str
    scale: float
    zero: int

    @property
    def limits(self) -> Floats:
        """The lowest and highest real number that an integer input can hold."""
        integers = np.iinfo(self.dtype)
        return np.array(
            [(n - self.zero) * (self.scale or 1.0) for n in (integers.min, integers.max)]
        )

    @property
    def takes_pixels(self) -> bool:
        """Whether the input is made for unscaled pixels, from 0 to 255."""
        if not self.scale:
            return np.dtype(self.dtype).kind in "iu"
        return bool(self.limits[0] > -1 and self.limits[1] > PIXEL_CEILING)

    def arranged(self, image: NDArray[Any]) -> NDArray[Any]:
        """Puts an image in the network's layout, without changing its type."""
        return (image.transpose(0, 3, 1, 2) if self.channels_first else image).reshape(self.shape)

    def resized(self, size: Size) -> "Feed":
        """Returns the feed for pictures of another size, which only a usual input can take."""
        if len(self.shape) != len(size) + 2:
            raise ValueError("its input has one shape")
        sides = size[::-1]
        whole = (self.shape[1], *sides) if self.channels_first else (*sides, self.shape[-1])
        return self._replace(shape=(1, *whole))

    def __call__(self, image: Floats) -> NDArray[Any]:
        values = self.arranged(image)
        if np.dtype(self.dtype).kind in "iu":
            values = np.rint(values.clip(*self.limits) / (self.scale or 1)) + self.zero
        return np.ascontiguousarray(values, self.dtype)

    def fed_by(self, preprocess: Preprocessing, channels: int, name: str) -> "Feed":
        """Returns the feed for this pixel scaling, or raises if a quantised input would clip it."""
        if not self.scale:
            return self
        ends = preprocess(np.repeat([0.0, 255.0], channels).reshape(1, 1, 2, channels))
        low, high = self.limits
        if ends.max() == 255 and high < SCALED_CEILING:  # raw pixels are the levels themselves
            integers = np.iinfo(self.dtype)
            return self._replace(scale=255 / (integers.max - integers.min), zero=integers.min)
        kept = np.ptp(ends.clip(low, high))
        if kept < (1 - MOST_CLIPPED) * np.ptp(ends) or kept < (high - low) / SCALED_CEILING:
            raise CnnvizError(
                f"{name} was quantised for values from {low:.3g} to {high:.3g}, and would be fed "
                f"{ends.min():.3g} to {ends.max():.3g}. Check --preprocess."
            )
        return self


def image_input(ports: Sequence[Port], usual_axis: int, source: Source) -> tuple[Feed, Size, int]:
    """Reads a network's declared inputs as one image, or raises if they are not one.

    Args:
        ports: The inputs that the file declares.
        usual_axis: The format's channel axis, which is tried first.
        source: The model's name and any `--input-size`.

    Returns:
        The feed, the image's size, and its number of channels.
    """
    if len(ports) != 1:
        raise CnnvizError(
            f"{source.name} takes {len(ports)} inputs, and an exported model can be fed only an "
            "image. Export it with the others fixed."
        )
    (port,) = ports
    shape = port.shape[1:]
    if len(shape) == 4:
        raise CnnvizError(f"{source.name} takes volumes or video, which cnnviz cannot explain.")
    grey = _bare_sides(shape)
    if np.dtype(port.dtype).kind not in "fiu" or not (grey or len(shape) == 3):
        raise CnnvizError(
            f"{source.name} takes no image: its input is {port.dtype} of shape {port.shape}."
        )
    dims, first = (*grey, 1) if grey else shape, False
    if not grey:
        fitting = [
            axis
            for sizes in ((1, 3), (None,))
            for axis in (usual_axis, 4 - usual_axis)
            if port.shape[axis] in sizes
        ]
        first = (fitting or [1 if (dims[0] or 0) < (dims[2] or 0) else 3])[0] == 1
    height, width, channels = (*dims[1:], dims[0]) if first else dims
    if (channels := channels or 3) not in (1, 3):
        raise CnnvizError(
            f"{source.name} takes {channels} channels; cnnviz feeds grey (1) or RGB (3) pictures."
        )
    size = input_size(width, height, source)
    whole = (channels, *size[::-1]) if first else (*size[::-1], channels)
    fed = (math.prod(size),) if len(shape) == 1 else whole[: len(shape)]
    return Feed((1, *fed), first, port.dtype, port.scale, port.zero), size, channels


def _bare_sides(shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
    """Returns the height and width of a grey input that is flat or has no channel axis."""
    if len(shape) == 1 and shape[0] and math.isqrt(shape[0]) ** 2 == shape[0]:
        shape = (math.isqrt(shape[0]),) * 2
    return shape if len(shape) == 2 and min(n or 0 for n in shape) >= SMALLEST_SIDE else ()
