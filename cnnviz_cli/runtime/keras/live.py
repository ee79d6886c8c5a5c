"""A Keras model that belongs to the caller, who may go on training it between calls.

Using it leaves the model's layers, variables and settings as they were.
"""

import re
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from cnnviz_cli.models.description import Description
from cnnviz_cli.models.source import Source
from cnnviz_cli.runtime.jobs import Job, Preprocessing, Program
from cnnviz_cli.runtime.keras.backend import KerasBackend
from cnnviz_cli.runtime.keras.inputs import image_input
from cnnviz_cli.runtime.keras.network import KerasNetwork, Run, parts_of
from cnnviz_cli.runtime.keras.programs import KerasProgram
from cnnviz_cli.runtime.keras.startup import import_keras, random_state_kept
from cnnviz_cli.support.arrays import Floats, Size
from cnnviz_cli.support.choices import Runtime
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.files import digest_of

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


# Private names, and the flags and functions that `fit` keeps on a model.
NO_SETTING = re.compile("^(_|stop_|compiled)|^(train|train_tf|test|predict)_function$")


def live_source(model: Any, weights: str | None, input_size: Size | None) -> Source:
    """Return the Source for a Keras model in memory, or say why it cannot be used.

    Args:
        model: What the caller passed as a model.
        weights: The `weights` option, which such a model does not take.
        input_size: The `input_size` option.
    """
    if isinstance(model, type) or not hasattr(model, "fit") or not hasattr(model, "layers"):
        raise CnnvizError(
            f"A {type(model).__name__} is no model. Give a Keras model, a path or a name."
        )
    if isinstance(model, keras.Model):
        import_keras()  # refuses another backend
    if not model.built:
        raise CnnvizError(
            f"{model.name} has no weights yet. Start it with keras.Input, or call it once."
        )
    if weights:
        raise CnnvizError(f"--weights is for named models; {model.name} holds its own weights.")
    return Source(model.name, None, None, input_size, live=model)


class LiveBackend(KerasBackend):
    """Runs the caller's model. Its traces read the model's variables, so they follow training."""

    def __init__(self, source: Source, runtime: Runtime, notify: Callable[[str], None]) -> None:
        super().__init__(source, "tensorflow", notify)
        self._model, self._has_learnt = source.live, False
        self._settings: list[Any] = []
        self.refresh()

    def refresh(self) -> None:
        """Trace the model anew if its layers have changed, and digest its present weights."""
        weights = self._model.weights
        settings = [*weights, *_settings(self._model)]
        if list(map(id, settings)) != list(map(id, self._settings)):
            self._forget("description", "_network")
            self._programs, self._low_precision_programs = {}, {}
            self._fingerprints = _fingerprinter(weights)
            self._settings, self.digest = settings, ""  # keep them alive, so no id is reused
        digest = digest_of(self._fingerprints().numpy().tobytes().hex())
        if self.digest not in ("", digest) and not self._has_learnt:
            # Untrained weights can mislead the survey: an all-zero head gives outputs within 0-1
            # that no input changes. So survey again after the first update.
            self._has_learnt, before = True, vars(self).get("description")
            self._forget("description")
            if self.description != before:
                self._programs, self._low_precision_programs = {}, {}
        self.digest = digest

    def _forget(self, *cached: str) -> None:
        for name in cached:
            vars(self).pop(name, None)

    def _describe(self) -> Description:
        with state_kept(self._model):
            return super()._describe()

    def _program(self, job: Job, preprocess: Preprocessing) -> Program:
        with state_kept(self._model):
            program = super()._program(job, preprocess)
        assert isinstance(program, KerasProgram)
        return _Kept(program, self._model) if _may_write(program.function.graph) else program

    @cached_property
    def _network(self) -> KerasNetwork:
        model, loss = self._model, None
        # A loss of the user's own says nothing about the head, and need not serialise.
        with suppress(TypeError, ValueError), warnings.catch_warnings(action="ignore"):
            loss = keras.saving.serialize_keras_object(getattr(model, "loss", None))
        return _Borrowed(
            model, self.source.name, image_input(model, parts_of(model), self.source), loss
        )


class _Borrowed(KerasNetwork):
    """A network whose every call leaves the caller's layers as they were."""

    def __call__(self, *args: Any, **kwargs: Any) -> Run:
        with borrowed(self.model):
            return super().__call__(*args, **kwargs)


@dataclass(frozen=True)
class _Kept:
    """A program that restores the variables of a model that changes them even at inference."""

    program: Program
    model: Any

    @property
    def batches(self) -> bool:
        return self.program.batches

    def run(self, inputs: Sequence[Floats]) -> list[Floats]:
        with state_kept(self.model):
            return self.program.run(inputs)


def _may_write(graph: Any) -> bool:
    """Whether a traced graph does anything to a variable but read it."""
    return any(
        op.type != "ReadVariableOp" and any(tensor.dtype == tf.resource for tensor in op.inputs)
        for op in graph.get_operations()
    )


def _settings(model: Any) -> list[Any]:
    """The values that a trace takes as fixed, such as an activation or the mean from `adapt`."""
    kinds: Any = (float, int, str, tuple, np.ndarray, tf.__internal__.EagerTensor, Callable)
    found = []
    for layer in layers_of(model):
        own = (value for name, value in vars(layer).items() if not NO_SETTING.search(name))
        found += [layer, *(value for value in own if isinstance(value, kinds))]
    return [getattr(model, "loss", None), *found]


def _fingerprinter(weights: Sequence[Any]) -> Any:
    """Return a function that hashes the weights. SHA-256 would take longer than a Grad-CAM."""

    def fingerprints() -> Any:
        rows = [tf.reshape(tf.convert_to_tensor(weight), (1, -1)) for weight in weights]
        return tf.concat([tf.zeros((1, 8), tf.uint8), *map(tf.fingerprint, rows)], 0)

    return tf.function(fingerprints, autograph=False).get_concrete_function()
