"""A model that the user's function or a JSON file builds, filled with the weights in a file."""

import math
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import tensorflow as tf

from cnnviz_cli.models.inspection import ModelFile, weights_in
from cnnviz_cli.models.source import Source
from cnnviz_cli.runtime.keras.inputs import image_input
from cnnviz_cli.runtime.keras.network import parts_of
from cnnviz_cli.runtime.keras.saved_graph import read_checkpoint
from cnnviz_cli.support.errors import CnnvizError, brief

TRAINING_STATE = re.compile("optimizer|metric")


def built_with_weights(builder: Callable[[], Any], source: Source, file: ModelFile) -> Any:
    """Build a model with the user's function, and load a file's weights into it.

    Args:
        builder: The function or class of `--code FILE.py:FUNCTION`.
        source: Names the file.
        file: What the file was found to be.
    """
    name = f"{builder.__name__}()"
    try:
        model = builder()
    except Exception as error:
        raise CnnvizError(
            f"--code's {name} failed with {type(error).__name__}: {brief(error)}. "
            "It is called with no arguments; --debug shows where."
        ) from error
    if not hasattr(model, "load_weights"):
        raise CnnvizError(f"--code's {name} must return a Keras model, not {type(model).__name__}.")
    return with_weights(model, f"the model that {name} builds", source, file)


def with_weights(model: Any, described: str, source: Source, file: ModelFile) -> Any:
    """Load a file's weights into a model, which errors call `described`."""
    assert source.path
    image = image_input(model, parts_of(model), source)
    try:
        model(image.feed(tf.zeros(image.shape(1))))  # a subclass makes its weights when called
        _fill(model, source.path, file)
    except Exception as error:  # Keras raises every kind
        raise CnnvizError(f"{source.path} does not fit {described}: {brief(error)}.") from error
    return model


def _fill(model: Any, path: Path, file: ModelFile) -> None:
    """Load the weights, and refuse a file that has more of them than the model."""
    if file.format == "checkpoint":
        prefix = path.absolute().with_suffix("")
        saved = read_checkpoint(prefix).get_variable_to_shape_map()
        model.load_weights(str(prefix)).expect_partial().assert_existing_objects_matched()
        shapes = {name: shape for name, shape in saved.items() if "OPTIMIZER" not in name}
    else:
        with weights_in(path, file) as weights, tempfile.TemporaryDirectory() as scratch:
            with h5py.File(weights, "r") as stored:
                shapes = {}
                stored.visititems(lambda name, item: shapes.update({name: _shape(item)}))
                by_order = "layer_names" in stored.attrs or "model_weights" in stored
            # Keras tells the layout by the name.
            named = Path(scratch, "old.h5" if by_order else "new.weights.h5")
            with named.open("wb") as copy:
                weights.seek(0)
                shutil.copyfileobj(weights, copy)
            model.load_weights(str(named))
    # Keras says nothing where the file has layers that the model lacks.
    sizes = [
        math.prod(shape)
        for name, shape in shapes.items()
        if shape and not TRAINING_STATE.search(name)
    ]
    if sum(sizes) > sum(math.prod(variable.shape) for variable in model.variables):
        raise ValueError("it holds more weights than the model has")


def _shape(item: Any) -> tuple[int, ...]:
    return getattr(item, "shape", None) or ()
