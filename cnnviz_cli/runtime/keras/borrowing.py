"""Using Keras inside the caller's process without changing their model or settings."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from cnnviz_cli.runtime.keras.startup import random_state_kept

# Where Keras 3 and Keras 2 keep the losses of the last call, which the next one clears.
LOSSES = {"_losses": list, "_loss_ids": set, "_thread_local": threading.local}


def layers_of(model: Any) -> list[Any]:
    """The model and all of its layers, at any depth."""
    return list(model._flatten_layers())


@contextmanager
def borrowed(model: Any) -> Iterator[None]:
    """Make the model compute in float32, and afterwards undo what a call stored on its layers."""
    saved = [(layer, dict(vars(layer))) for layer in layers_of(model) if layer.built]
    try:
        for layer, before in saved:
            vars(layer).update({name: empty() for name, empty in LOSSES.items() if name in before})
            # Half precision underflows gradients. Under a mixed policy the weights are float32.
            if layer.dtype_policy.name.startswith("mixed_"):
                if hasattr(layer, "_set_dtype_policy"):
                    layer._set_dtype_policy("float32")
                else:
                    layer.dtype_policy = "float32"
        yield
    finally:
        for layer, before in saved:
            for added in vars(layer).keys() - before.keys():
                del vars(layer)[added]
            vars(layer).update(before)


@contextmanager
def state_kept(model: Any) -> Iterator[None]:
    """Afterwards restore what a call can change: seed generators, counters and metrics."""
    metrics = [variable for metric in model.metrics for variable in metric.variables]
    saved = [(v, tf.convert_to_tensor(v)) for v in (*model.non_trainable_variables, *metrics)]
    try:
        with random_state_kept():
            yield
    finally:
        for variable, value in saved:
            if not tf.reduce_all(tf.convert_to_tensor(variable) == value):
                variable.assign(value)
