"""Works out the image that an exported network takes, and converts pictures to it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cnnviz_cli.models.source import Source
from cnnviz_cli.runtime.exported.network import ExportedNetwork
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
    channel_axis: int  # in its batch; -1 if the channels come last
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
        return np.moveaxis(image, -1, self.channel_axis).reshape(self.shape)

    def resized(self, size: Size) -> "Feed":
        """Returns the feed for pictures of another size, which only a usual input can take."""
        if len(self.shape) != len(size) + 2:
            raise ValueError("its input has one shape")
        whole = [1, *size[::-1]]
        whole.insert(self.channel_axis % len(self.shape), self.shape[self.channel_axis])
        return self._replace(shape=tuple(whole))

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


def image_input(network: ExportedNetwork, source: Source) -> tuple[Feed, Size, int]:
    """Reads a network's declared inputs as one image, or raises if they are not one.

    Returns:
        The feed, the image's size, and its number of channels.
    """
    ports = network.inputs
    if len(ports) != 1:
        raise CnnvizError(
            f"{source.name} takes {len(ports)} inputs, and an exported model can be fed only an "
            "image. Export it with the others fixed."
        )
    (port,) = ports
    shape = port.shape[1:]
    grey = _bare_sides(shape)
    if np.dtype(port.dtype).kind not in "fiu" or not (grey or len(shape) in (3, 4)):
        raise CnnvizError(
            f"{source.name} takes no image: its input is {port.dtype} of shape {port.shape}."
        )
    sides = [*grey, 1] if grey else list(shape)
    axis = len(sides) if grey else _channel_axis(port.shape, network)
    channels = sides.pop(axis - 1) or (3 if len(sides) == 2 else None)
    if not channels:
        raise CnnvizError(f"{source.name} does not say how many channels it takes: {port.shape}.")
    size = input_size(sides, source)
    whole = list(size[::-1])
    whole.insert(axis - 1, channels)
    fed = [math.prod(size)] if len(shape) == 1 else whole[: len(shape)]
    axis = axis if axis < len(whole) else -1
    return Feed((1, *fed), axis, port.dtype, port.scale, port.zero), size, channels


def _channel_axis(shape: Sequence[int | None], network: ExportedNetwork) -> int:
    """The input's axis of channels: one of 1 or 3, or else the one that a convolution reads."""
    last = len(shape) - 1
    axes = [1, last] if network.channel_axis == 1 else [last, 1]
    first = next((op for op in network.ops if op.kind == "convolution"), None)
    before = network.needed([], first.inputs[:1]) if first else []
    is_moved = any(op.type.lower() == "transpose" for op in before)
    if last == 4 and not is_moved and any(op.kind == "reshape" for op in before):
        axes.insert(0, 2)  # a clip's frames go into the batch, and its channels come next
    fitting = [axis for sizes in ((1, 3), (None,)) for axis in axes if shape[axis] in sizes]
    is_known = all(shape[axis] for axis in axes) or any(shape[axis] in (1, 3) for axis in axes)
    by_graph = axes[-1] if is_moved else axes[0]
    return fitting[0] if fitting and (is_known or not shape[by_graph]) else by_graph


def _bare_sides(shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
    """Returns the height and width of a grey input that is flat or has no channel axis."""
    if len(shape) == 1 and shape[0] and math.isqrt(shape[0]) ** 2 == shape[0]:
        shape = (math.isqrt(shape[0]),) * 2
    return shape if len(shape) == 2 and min(n or 0 for n in shape) >= SMALLEST_SIDE else ()
