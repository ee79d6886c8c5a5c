"""The image that a model declares as its input."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from cnnviz_cli.models.source import Source
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.errors import CnnvizError


@dataclass(frozen=True)
class ImageInput:
    size: Size
    channels: int
    channel_axis: int | None  # a grey model may take height × width alone
    dtype: Any
    structure: Any  # the list or dict that the model wants its one input in, if any

    def shape(self, batch: int | None, size: Size | None = None) -> tuple[int | None, ...]:
        return (batch, *(size or self.size)[::-1], self.channels)

    def feed(self, images: Any) -> Any:
        """From floats with channels last to what the model takes."""
        if self.channel_axis != 3:
            images = tf.transpose(images, (0, 3, 1, 2)) if self.channel_axis else images[..., 0]
        if self.dtype.is_integer:
            images = tf.clip_by_value(tf.round(images), 0, 255)
        return tf.nest.map_structure(lambda _: tf.cast(images, self.dtype), self.structure)


def image_input(model: Any, layers: Iterable[Any], source: Source) -> ImageInput:
    inputs = getattr(model, "inputs", None)
    if not inputs:
        raise CnnvizError(
            f"{source.name} does not say what input it takes. "
            "Start it with keras.Input((height, width, channels)) and save it again."
        )
    if len(inputs) > 1:
        raise CnnvizError(
            f"{source.name} takes {len(inputs)} inputs, and cnnviz can feed only one image. "
            "Save a model whose only input is the image."
        )
    shape, dtype = tuple(inputs[0].shape[1:]), tf.as_dtype(inputs[0].dtype)
    has_2d_layers = any(type(layer).__name__.endswith("2D") for layer in layers)
    if dtype == tf.string or not (len(shape) == 3 or (len(shape) == 2 and has_2d_layers)):
        raise CnnvizError(
            f"{source.name} takes no image: its input is {dtype.name} of shape {shape}, "
            "and cnnviz needs (height, width, channels)."
        )
    channels_first = len(shape) == 3 and shape[0] in (1, 3) and shape[2] not in (1, 3)
    height, width, channels = (*shape[1:], shape[0]) if channels_first else (*shape, 1)[:3]
    if channels not in (1, 3):
        raise CnnvizError(
            f"{source.name} takes {channels} channels; cnnviz feeds grey (1) or RGB (3) pictures."
        )
    axis = 1 if channels_first else 3 if len(shape) == 3 else None
    structure = None if hasattr(model, "add") else model.input  # a Sequential takes it bare
    return ImageInput(_size(width, height, source), channels, axis, dtype, structure)


def _size(width: int | None, height: int | None, source: Source) -> Size:
    asked = source.input_size
    if asked is None:
        if width is None or height is None:
            raise CnnvizError(
                f"{source.name} takes pictures of any size. "
                "Say which it was trained on with --input-size N or WxH."
            )
        return Size(width, height)
    if width not in (None, asked.width) or height not in (None, asked.height):
        raise CnnvizError(
            f"{source.name} takes {width or 'any'}×{height or 'any'} pictures (width×height), "
            f"not {asked}. Leave out --input-size."
        )
    return asked
