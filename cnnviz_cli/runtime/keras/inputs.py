"""A Keras model's inputs: which is the image, in what layout, and what the others are fed."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np
import tensorflow as tf

from cnnviz_cli.models.fixed_inputs import FixedInput
from cnnviz_cli.models.questions import size_is_missing
from cnnviz_cli.models.source import Source
from cnnviz_cli.runtime.survey.inputs import SMALLEST_SIDE, input_size
from cnnviz_cli.support.arrays import Floats, Size
from cnnviz_cli.support.errors import CnnvizError, did_you_mean

Shape = tuple[int | None, ...]


@dataclass(frozen=True)
class DeclaredInput:
    """One input, as the model describes it."""

    name: str
    shape: tuple[int | None, ...]  # without the batch
    dtype: Any

    def __str__(self) -> str:
        sides = "×".join(str(side or "any") for side in self.shape) or "1"
        return f"{self.name} ({sides} {self.dtype.name})"


@dataclass(frozen=True)
class ImageInput:
    """How to feed pictures to a model."""

    size: Size
    channels: int
    channel_axis: int | None  # a grey model may take height × width alone
    is_flat: bool
    structure: Any  # the DeclaredInput inputs, in the list or dict that the model wants
    image: DeclaredInput
    numbers: dict[str, Floats]  # the values of `--input` for the other inputs, by name
    # The same for pictures: each a batch of one, scaled as the image is.
    pictures: dict[str, Floats]

    @property
    def dtype(self) -> Any:
        return self.image.dtype

    def shape(self, batch: int | None, size: Size | None = None) -> tuple[int | None, ...]:
        """The shape of a batch of channels-last pictures, by default at the model's own size."""
        return (batch, *(size or self.size)[::-1], self.channels)

    def feed(self, images: Any) -> Any:
        """Return all of the model's inputs for a batch of float, channels-last images."""

        def value(declared: DeclaredInput) -> Any:
            if declared is self.image:
                return tf.cast(self._laid_out(images), declared.dtype)
            fixed = self.numbers.get(declared.name)
            if fixed is None:
                with tf.init_scope():
                    fixed = self._laid_out(tf.constant(self.pictures[declared.name])).numpy()[0]
            batch = images.shape[0] or tf.shape(images)[0]
            row = tf.constant(np.asarray(fixed, declared.dtype.as_numpy_dtype)[None])
            return row if images.shape[0] == 1 else tf.tile(row, [batch, *[1] * np.ndim(fixed)])

        return tf.nest.map_structure(value, self.structure)

    def _laid_out(self, images: Any) -> Any:
        """Put channels-last images into the layout and range of the model's input."""
        if not self.channel_axis:
            images = images[..., 0]
        elif self.channel_axis <= len(self.size):
            images = tf.experimental.numpy.moveaxis(images, -1, self.channel_axis)
        if self.is_flat:
            images = tf.reshape(images, (-1, math.prod(images.shape[1:])))
        if self.dtype.is_integer:
            return tf.clip_by_value(tf.round(images), 0, float(self.dtype.max))
        return images

    def with_pictures(self, pictures: dict[str, Floats]) -> "ImageInput":
        """Return a copy that feeds these fixed pictures to the inputs of the same names."""
        return replace(self, pictures=self.pictures | pictures)


def image_input(model: Any, layers: Iterable[Any], source: Source) -> ImageInput:
    """Work out how to feed pictures to a model, or say what is missing.

    Args:
        model: A Keras model.
        layers: All of its layers, at any depth.
        source: Holds the user's `--input-size` and `--input`.
    """
    structure, layers = _declared_inputs(model, source), list(layers)
    inputs = {declared.name: declared for declared in tf.nest.flatten(structure)}
    image = _image(inputs, layers, source)
    shape = _picture_shape(image, layers, source.input_size)
    assert shape
    axis = _channel_axis(shape, layers)
    sides = [side for other, side in enumerate(shape, 1) if other != axis]
    if not (channels := shape[axis - 1] if axis else 1):
        raise CnnvizError(f"{source.name} does not say how many channels it takes: {image}.")
    size, numbers, pictures = input_size(sides, source), {}, {}
    for fixed in source.inputs:
        declared = inputs[fixed.name]
        if not fixed.picture:
            numbers[declared.name] = _shaped(fixed, declared)
        elif declared.shape == image.shape:
            # The pixel scaling is not known until the model has been surveyed, so use noise.
            noise = np.random.default_rng(1).random((1, *size[::-1], channels), np.float32)
            pictures[declared.name] = noise
        else:
            raise CnnvizError(
                f"--input {declared.name} is a picture, but {declared} is not shaped like the "
                f"image, {image}. Give numbers or a .npy file."
            )
    is_flat = len(image.shape) == 1
    return ImageInput(size, channels, axis, is_flat, structure, image, numbers, pictures)


def _channel_axis(shape: Shape, layers: Sequence[Any]) -> int | None:
    """The axis of a batch that holds the channels, or None if a grey model has no such axis."""
    names = [type(layer).__name__ for layer in layers]
    if len(shape) == 2 or (
        len(shape) == 3 and "Conv3D" in names and "Conv2D" not in names and shape[2] not in (1, 3)
    ):
        return None
    earlier = [axis for axis in range(1, len(shape) - 1) if shape[axis - 1] in (1, 3)]
    if shape[-1] in (1, 3):
        return len(shape)
    first = next((layer for layer in layers if hasattr(layer, "kernel_size")), None)
    if getattr(first, "data_format", None) == "channels_first":
        return 1 if type(first).__name__ == "Conv3D" else len(shape) - 2
    # A converted model moves its channels itself, and its first kernel says how many there are.
    count = getattr(first, "kernel", np.empty((0, 0))).shape[-2]
    return earlier[0] if earlier and count != shape[-1] else len(shape)


def _declared_inputs(model: Any, source: Source) -> Any:
    """Return the model's inputs, in the list or dict that it wants them in, if any."""
    if inputs := getattr(model, "inputs", None):
        # A Sequential takes its input bare, and a Keras 2 subclass may keep a list.
        structure = inputs[0] if hasattr(model, "add") else getattr(model, "input", inputs[0])
        if isinstance(structure, dict) and not any(map(tf.nest.is_nested, structure.values())):
            return {key: _of_tensor(tensor, key) for key, tensor in structure.items()}
        return tf.nest.map_structure(lambda tensor: _of_tensor(tensor, tensor.name), structure)
    # A subclassed model knows only the shapes of its first call.
    config = model.get_build_config() or {}
    shapes = config.get("input_shape")
    if shapes is None and not source.input_size:
        raise size_is_missing(source.name)
    numbers = count(1)

    def of_shapes(shapes: Any, name: str | None = None) -> Any:
        if isinstance(shapes, dict):
            return {key: of_shapes(inner, key) for key, inner in shapes.items()}
        if not all(side is None or isinstance(side, int) for side in shapes):
            return [of_shapes(inner) for inner in shapes]
        shape = tuple(shapes[1:])
        if source.input_size and len(shape) > 2:  # that call's size need not be the only one
            shape = tuple(side if side in (1, 3) else None for side in shape)
        return DeclaredInput(name or f"input_{next(numbers)}", shape, tf.float32)

    return of_shapes(
        (None, *[None] * len(source.input_size or ()), 3) if shapes is None else shapes
    )


def _of_tensor(tensor: Any, name: str) -> DeclaredInput:
    return DeclaredInput(name.partition(":")[0], tuple(tensor.shape[1:]), tf.as_dtype(tensor.dtype))


def _image(
    inputs: dict[str, DeclaredInput], layers: Sequence[Any], source: Source
) -> DeclaredInput:
    """Return the input that gets the pictures. `--input` must fix all the others."""
    listed = ", ".join(map(str, inputs.values()))
    given = [item.name for item in source.inputs]
    if unknown := [name for name in given if name not in inputs]:
        raise CnnvizError(
            f"{source.name} has no input '{unknown[0]}'.{did_you_mean(unknown[0], inputs)} "
            f"It takes {listed}."
        )
    pictures = [item for item in inputs.values() if _picture_shape(item, layers, source.input_size)]
    if not pictures:
        raise CnnvizError(
            f"{source.name} takes no image: it takes {listed}, and cnnviz needs (height, width, "
            "channels). If that is a flattened picture, give its size with --input-size WxH."
        )
    rank = max(len(item.shape) for item in pictures)
    pictures = [item for item in pictures if len(item.shape) == rank]
    pictures.sort(key=lambda item: {1, 3}.isdisjoint(item.shape))
    image = next((item for item in pictures if item.name not in given), None)
    if image is None:
        raise CnnvizError(
            f"--input leaves {source.name} no input for the pictures. Leave out "
            f"--input {pictures[0].name}."
        )
    if missing := [
        item for item in inputs.values() if item is not image and item.name not in given
    ]:
        options = " ".join(
            f"--input {item.name}={'PICTURE' if item.shape == image.shape else 'NUMBERS'}"
            for item in missing
        )
        raise CnnvizError(
            f"{source.name} takes {len(inputs)} inputs: {listed}. The pictures go to "
            f"{image.name}; fix the rest with {options}."
        )
    return image


def _picture_shape(
    declared: DeclaredInput, layers: Sequence[Any], size: Size | None
) -> Shape | None:
    """Return an input's shape before any flattening, or None if it cannot be a picture."""
    shape = declared.shape
    if not (declared.dtype.is_floating or declared.dtype.is_integer):
        return None
    if len(shape) == 1 and shape[0]:
        return _unflattened(shape[0], layers, size)
    if len(shape) == 2:
        has_2d_layers = any(type(layer).__name__.endswith("2D") for layer in layers)
        is_large = all(side and side >= SMALLEST_SIDE for side in shape)
        return shape if has_2d_layers or is_large or size else None
    return shape if len(shape) in (3, 4) else None


def _unflattened(length: int, layers: Sequence[Any], size: Size | None) -> Shape | None:
    """Return a flat input's shape: that of the model's own Reshape, or else a channels-last one."""
    for layer in layers:
        if shape := tuple(getattr(layer, "target_shape", ())):
            known = abs(math.prod(shape))
            shape = tuple(length // known if side == -1 else side for side in shape)
            is_picture = sum(side > 3 for side in shape) == 2 and len(shape) in (2, 3)
            if is_picture and math.prod(shape) == length:
                return shape
        if getattr(layer, "trainable_weights", None) and not hasattr(layer, "layers"):
            break  # a later Reshape is of something else
    for channels in (1, 3):
        side = math.isqrt(length // channels)
        width, height = size.plane if size else (side, side)
        if width * height * channels == length and (size or side >= SMALLEST_SIDE):
            return height, width, channels
    return None


def _shaped(fixed: FixedInput, declared: DeclaredInput) -> Floats:
    """Return the numbers of `--input` in the input's shape, or refuse them."""
    values = np.array(fixed.numbers)
    is_array = len(fixed.shape) > 1
    try:
        values = values.reshape([-1 if side is None else side for side in declared.shape])
        fits = not is_array or values.squeeze().shape == fixed.shape
    except ValueError:
        fits = False
    if not fits:
        found = f"shape {fixed.shape}" if is_array else f"{values.size} number(s)"
        raise CnnvizError(f"--input {declared.name} has {found}, but the model takes {declared}.")
    is_whole = declared.dtype.is_integer or declared.dtype.is_bool
    if not declared.dtype.is_floating and not (
        is_whole and (values.astype(declared.dtype.as_numpy_dtype) == values).all()
    ):
        raise CnnvizError(f"--input {declared.name} has numbers that do not fit {declared}.")
    return values
