"""The inputs that a model says it takes."""

from dataclasses import dataclass
from itertools import count
from typing import Any

import tensorflow as tf

from cnnviz_cli.models.source import Source
from cnnviz_cli.support.errors import CnnvizError


@dataclass(frozen=True)
class Declared:
    name: str
    shape: tuple[int | None, ...]  # without the batch
    dtype: Any

    def __str__(self) -> str:
        sides = "×".join(str(side or "any") for side in self.shape) or "1"
        return f"{self.name} ({sides} {self.dtype.name})"


def declared_inputs(model: Any, source: Source) -> Any:
    """In the list or dict that the model wants them in, if any."""
    if inputs := getattr(model, "inputs", None):
        # A Sequential takes its input bare, and a Keras 2 subclass may keep a list.
        structure = inputs[0] if hasattr(model, "add") else getattr(model, "input", inputs[0])
        if isinstance(structure, dict) and not any(map(tf.nest.is_nested, structure.values())):
            return {key: _of_tensor(tensor, key) for key, tensor in structure.items()}
        return tf.nest.map_structure(lambda one: _of_tensor(one, one.name), structure)
    # A subclassed model knows only the shapes of its first call.
    config = model.get_build_config() or {}
    shapes = config.get("input_shape")
    if shapes is None and not source.input_size:
        raise CnnvizError(
            f"{source.name} does not say what input it takes. Give the size of its RGB pictures "
            "with --input-size, or start it with keras.Input((height, width, channels))."
        )
    numbers = count(1)

    def of_shapes(shapes: Any, name: str | None = None) -> Any:
        if isinstance(shapes, dict):
            return {key: of_shapes(inner, key) for key, inner in shapes.items()}
        if not all(side is None or isinstance(side, int) for side in shapes):
            return [of_shapes(inner) for inner in shapes]
        shape = tuple(shapes[1:])
        if source.input_size and len(shape) == 3:  # that call's size need not be the only one
            shape = tuple(side if side in (1, 3) else None for side in shape)
        return Declared(name or f"input_{next(numbers)}", shape, tf.float32)

    return of_shapes((None, None, None, 3) if shapes is None else shapes)


def _of_tensor(tensor: Any, name: str) -> Declared:
    return Declared(name.partition(":")[0], tuple(tensor.shape[1:]), tf.as_dtype(tensor.dtype))
