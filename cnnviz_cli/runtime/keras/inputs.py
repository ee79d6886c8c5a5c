"""What a model takes: which input is the image, in what layout, and what the others are fed."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from cnnviz_cli.models.fixed_inputs import FixedInput
from cnnviz_cli.models.source import Source
from cnnviz_cli.runtime.keras.declared import Declared, declared_inputs
from cnnviz_cli.runtime.survey.inputs import SMALLEST_SIDE, input_size
from cnnviz_cli.support.arrays import Floats, Size
from cnnviz_cli.support.errors import CnnvizError, did_you_mean

Shape = tuple[int | None, ...]


@dataclass(frozen=True)
class ImageInput:
    size: Size
    channels: int
    channel_axis: int | None  # a grey model may take height × width alone
    is_flat: bool
    structure: Any  # the Declared inputs, in the list or dict that the model wants
    image: Declared
    numbers: dict[str, Floats]  # for other inputs, by name
    pictures: dict[str, Floats]  # likewise; each a batch of one, scaled as the image is

    @property
    def dtype(self) -> Any:
        return self.image.dtype

    def shape(self, batch: int | None, size: Size | None = None) -> tuple[int | None, ...]:
        return (batch, *(size or self.size)[::-1], self.channels)

    def feed(self, images: Any) -> Any:
        """From floats with channels last to what the model takes."""

        def value(one: Declared) -> Any:
            if one is self.image:
                return tf.cast(self._laid_out(images), one.dtype)
            fixed = self.numbers.get(one.name)
            if fixed is None:
                with tf.init_scope():
                    fixed = self._laid_out(tf.constant(self.pictures[one.name])).numpy()[0]
            batch = images.shape[0] or tf.shape(images)[0]
            row = tf.constant(np.asarray(fixed, one.dtype.as_numpy_dtype)[None])
            return row if images.shape[0] == 1 else tf.tile(row, [batch, *[1] * np.ndim(fixed)])

        return tf.nest.map_structure(value, self.structure)

    def _laid_out(self, images: Any) -> Any:
        if self.channel_axis != 3:
            images = tf.transpose(images, (0, 3, 1, 2)) if self.channel_axis else images[..., 0]
        if self.is_flat:
            images = tf.reshape(images, (-1, math.prod(images.shape[1:])))
        return tf.clip_by_value(tf.round(images), 0, 255) if self.dtype.is_integer else images

    def with_pictures(self, pictures: dict[str, Floats]) -> "ImageInput":
        return replace(self, pictures=self.pictures | pictures)


def image_input(model: Any, layers: Iterable[Any], source: Source) -> ImageInput:
    structure, layers = declared_inputs(model, source), list(layers)
    inputs = {one.name: one for one in tf.nest.flatten(structure)}
    image = _image(inputs, layers, source)
    shape = _picture_shape(image, layers, source.input_size)
    assert shape
    channels_first = len(shape) == 3 and shape[0] in (1, 3) and shape[2] not in (1, 3)
    height, width, channels = (*shape[1:], shape[0]) if channels_first else (*shape, 1)[:3]
    if channels not in (1, 3):
        raise CnnvizError(
            f"{source.name} takes {channels} channels; cnnviz feeds grey (1) or RGB (3) pictures, "
            "not volumes or video."
        )
    assert channels
    size, numbers, pictures = input_size(width, height, source), {}, {}
    for fixed in source.inputs:
        one = inputs[fixed.name]
        if not fixed.picture:
            numbers[one.name] = _shaped(fixed, one)
        elif one.shape == image.shape:
            # Noise stands in while the model is measured, as the scaling is settled only then.
            noise = np.random.default_rng(1).random((1, *size[::-1], channels), np.float32)
            pictures[one.name] = noise
        else:
            raise CnnvizError(
                f"--input {one.name} is a picture, but {one} is not shaped like the image, "
                f"{image}. Give numbers or a .npy file."
            )
    axis = 1 if channels_first else 3 if len(shape) == 3 else None
    is_flat = len(image.shape) == 1
    return ImageInput(size, channels, axis, is_flat, structure, image, numbers, pictures)


def _image(inputs: dict[str, Declared], layers: Sequence[Any], source: Source) -> Declared:
    """The one input that `--input` leaves free."""
    listed = ", ".join(map(str, inputs.values()))
    given = [one.name for one in source.inputs]
    if unknown := [name for name in given if name not in inputs]:
        raise CnnvizError(
            f"{source.name} has no input '{unknown[0]}'.{did_you_mean(unknown[0], inputs)} "
            f"It takes {listed}."
        )
    pictures = [one for one in inputs.values() if _picture_shape(one, layers, source.input_size)]
    if not any(len(one.shape) == 3 for one in pictures) and any(
        len(one.shape) > 3 for one in inputs.values()
    ):
        raise CnnvizError(
            f"{source.name} takes volumes or video, {listed}, and cnnviz explains only models of "
            "single pictures."
        )
    if not pictures:
        raise CnnvizError(
            f"{source.name} takes no image: it takes {listed}, and cnnviz needs (height, width, "
            "channels). If that is a flattened picture, give its size with --input-size WxH."
        )
    rank = max(len(one.shape) for one in pictures)
    pictures = [one for one in pictures if len(one.shape) == rank]
    pictures.sort(key=lambda one: {1, 3}.isdisjoint(one.shape))
    image = next((one for one in pictures if one.name not in given), None)
    if image is None:
        raise CnnvizError(
            f"--input leaves {source.name} no input for the pictures. Leave out "
            f"--input {pictures[0].name}."
        )
    if missing := [one for one in inputs.values() if one is not image and one.name not in given]:
        options = " ".join(
            f"--input {one.name}={'PICTURE' if one.shape == image.shape else 'NUMBERS'}"
            for one in missing
        )
        raise CnnvizError(
            f"{source.name} takes {len(inputs)} inputs: {listed}. The pictures go to "
            f"{image.name}; fix the rest with {options}."
        )
    return image


def _picture_shape(one: Declared, layers: Sequence[Any], size: Size | None) -> Shape | None:
    """Before any flattening. None if the input is no picture."""
    shape = one.shape
    if not (one.dtype.is_floating or one.dtype.is_integer):
        return None
    if len(shape) == 1 and shape[0]:
        return _unflattened(shape[0], layers, size)
    if len(shape) == 2:
        has_2d_layers = any(type(layer).__name__.endswith("2D") for layer in layers)
        is_large = all(side and side >= SMALLEST_SIDE for side in shape)
        return shape if has_2d_layers or is_large or size else None
    return shape if len(shape) == 3 else None


def _unflattened(count: int, layers: Sequence[Any], size: Size | None) -> Shape | None:
    """As the model's own Reshape has it, or else row by row with the channels last."""
    for layer in layers:
        if shape := tuple(getattr(layer, "target_shape", ())):
            known = abs(math.prod(shape))
            shape = tuple(count // known if side == -1 else side for side in shape)
            is_picture = sum(side > 3 for side in shape) == 2 and len(shape) in (2, 3)
            if is_picture and math.prod(shape) == count:
                return shape
        if getattr(layer, "trainable_weights", None) and not hasattr(layer, "layers"):
            break  # a later Reshape is of something else
    for channels in (1, 3):
        side = math.isqrt(count // channels)
        width, height = size or (side, side)
        if width * height * channels == count and (size or side >= SMALLEST_SIDE):
            return height, width, channels
    return None


def _shaped(fixed: FixedInput, one: Declared) -> Floats:
    values = np.array(fixed.numbers)
    is_array = len(fixed.shape) > 1
    try:
        values = values.reshape([-1 if side is None else side for side in one.shape])
        fits = not is_array or values.squeeze().shape == fixed.shape
    except ValueError:
        fits = False
    if not fits:
        found = f"shape {fixed.shape}" if is_array else f"{values.size} number(s)"
        raise CnnvizError(f"--input {one.name} has {found}, but the model takes {one}.")
    is_whole = one.dtype.is_integer or one.dtype.is_bool
    if not one.dtype.is_floating and not (
        is_whole and (values.astype(one.dtype.as_numpy_dtype) == values).all()
    ):
        raise CnnvizError(f"--input {one.name} has numbers that do not fit {one}.")
    return values
