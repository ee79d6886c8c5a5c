"""Run a Keras model once on a symbolic input, noting what every layer puts out.

Wrapping each layer's `call` reaches layers at any depth in both Keras 2 and Keras 3, where
building a second model on `layer.output` fails inside a nested backbone.
"""

import inspect
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import tensorflow as tf
from tensorflow.python.framework.smart_cond import smart_cond

from cnnviz_cli.models.source import Source
from cnnviz_cli.runtime.graph.frozen import FrozenGraph, freeze
from cnnviz_cli.runtime.jobs import UnsupportedSizeError
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.errors import CnnvizError, brief


@dataclass(frozen=True)
class Tap:
    name: str
    type: str
    is_group: bool
    channels_first: bool
    tensor: str


@dataclass(frozen=True)
class Trace:
    graph: FrozenGraph
    input: str  # batch × height × width × channels, whatever layout the model takes
    size: Size
    channels: int
    takes_bytes: bool
    taps: dict[str, Tap]  # in the order of execution
    outputs: dict[str, str]


@dataclass(frozen=True)
class _Input:
    width: int | None
    height: int | None
    channels: int
    has_channels: bool  # a grey model may take height × width alone
    channels_first: bool
    dtype: Any


def trace(model: Any, source: Source) -> Trace:
    declared = _declared_input(model, source)
    size = _input_size(declared.width, declared.height, source)
    try:
        found = _trace(model, declared, size)
    except Exception as error:
        raise CnnvizError(
            f"{source.name} does not run on a {size} picture: {brief(error)}."
        ) from error
    if impure := found.graph.impure_operation(found.outputs.values()):
        raise CnnvizError(
            f"{source.name} is not a pure function of the picture: it runs {impure} even when "
            "not training. Save it without that layer."
        )
    return found


def trace_again(model: Any, source: Source, size: Size, until: str | None) -> Trace:
    """At a size that the model was not built for, and no further than a layer if one is given.

    The first trace will not do: upsampling, dilation and crops freeze its size into constants.
    """
    try:
        return _trace(model, _declared_input(model, source), size, until)
    except Exception as error:
        raise UnsupportedSizeError(size, brief(error)) from error


def _trace(model: Any, declared: _Input, size: Size, until: str | None = None) -> Trace:
    recorder = _Recorder(declared.channels_first, until)
    output_names: list[str] = []

    def forward(images: Any) -> list[Any]:
        if declared.channels_first:
            images = tf.transpose(images, (0, 3, 1, 2))
        images = tf.cast(images if declared.has_channels else images[..., 0], declared.dtype)
        structure = getattr(model, "_inputs_struct", getattr(model, "_nested_inputs", None))
        try:
            result = model(tf.nest.map_structure(lambda _: images, structure), training=False)
        except _Reached:
            return recorder.tensors
        output_names.extend(_output_names(model, result))
        return [*recorder.tensors, *tf.nest.flatten(result)]

    with ExitStack() as patches:
        for layer in {id(layer): layer for layer in _parts(model)}.values():
            patches.enter_context(mock.patch.dict(vars(layer), call=recorder.wrap(layer)))
        # A model would refuse any size but its own, even where its layers do not mind.
        for group in (model, *_parts(model)):
            if hasattr(group, "layers"):
                patches.enter_context(mock.patch.dict(vars(group), _manual_input_spec=None))
        # Nested tf.functions run as plain Python, which leaves one flat graph.
        patches.callback(tf.config.run_functions_eagerly, tf.config.functions_run_eagerly())
        tf.config.run_functions_eagerly(True)
        # Keras 2's crops branch on sizes known here, with randomness in the dead branch.
        patches.enter_context(mock.patch.object(tf.compat.v2, "cond", smart_cond))
        function = tf.function(forward, autograph=False).get_concrete_function(
            tf.TensorSpec((None, size.height, size.width, declared.channels), tf.float32)
        )
    graph, input_name, tensors = freeze(function)
    taps = {
        tap.name: replace(tap, tensor=t) for tap, t in zip(recorder.taps, tensors, strict=False)
    }
    outputs = dict(zip(output_names, tensors[len(recorder.taps) :], strict=True))
    takes_bytes = declared.dtype == tf.uint8
    return Trace(graph, input_name, size, declared.channels, takes_bytes, taps, outputs)


class _Reached(BaseException):
    """Ends a trace at a layer. Keras would rewrap an Exception."""


class _Recorder:
    def __init__(self, channels_first: bool, until: str | None) -> None:
        self.taps: list[Tap] = []
        self.tensors: list[Any] = []
        self._path: list[str] = []
        self._calls: Counter[str] = Counter()
        self._channels_first, self._until = channels_first, until

    def wrap(self, layer: Any) -> Any:
        original = layer.call
        has_training = "training" in inspect.signature(original).parameters

        def call(*args: Any, **kwargs: Any) -> Any:
            # A model may have been built with training=True baked into a call.
            if has_training and (len(args) == 1 or "training" in kwargs):
                kwargs["training"] = False
            self._path.append(layer.name)
            output = original(*args, **kwargs)
            self._note(layer, "/".join(self._path), tf.nest.flatten(output))
            self._path.pop()
            return output

        return tf.autograph.experimental.do_not_convert(call)

    def _note(self, layer: Any, name: str, outputs: list[Any]) -> None:
        if type(layer).__name__.startswith(("Conv", "Separable", "Depthwise")):
            self._channels_first = getattr(layer, "data_format", None) == "channels_first"
        if len(outputs) != 1 or not tf.is_tensor(outputs[0]) or not outputs[0].dtype.is_floating:
            return
        self._calls[name] += 1
        if self._calls[name] > 1:
            name = f"{name}#{self._calls[name]}"
        is_group = hasattr(layer, "layers")
        self.taps.append(Tap(name, type(layer).__name__, is_group, self._channels_first, ""))
        self.tensors.append(outputs[0])
        if name == self._until:
            raise _Reached


def _parts(model: Any) -> Iterator[Any]:
    """Every layer and bare operation, at any depth."""
    for part in getattr(model, "operations", None) or getattr(model, "layers", ()):
        yield part
        yield from _parts(part)


def _declared_input(model: Any, source: Source) -> _Input:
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
    has_2d_layers = any(type(part).__name__.endswith("2D") for part in _parts(model))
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
    dtype = tf.uint8 if dtype.is_integer else dtype
    return _Input(width, height, channels, len(shape) == 3, channels_first, dtype)


def _input_size(width: int | None, height: int | None, source: Source) -> Size:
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


def _output_names(model: Any, result: Any) -> list[str]:
    if isinstance(result, dict) and len(result) == len(tf.nest.flatten(result)):
        return sorted(result)  # the order of tf.nest.flatten
    names = getattr(model, "output_names", None) or [model.layers[-1].name]
    count = len(tf.nest.flatten(result))
    if len(set(names)) == len(names) == count:
        return list(names)
    return [f"output_{index}" for index in range(count)]
