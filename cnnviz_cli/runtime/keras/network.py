"""A live Keras model, called so that every layer's output can be read or replaced.

Wrapping each layer's `call` reaches layers at any depth in both Keras 2 and Keras 3, where
building a second model on `layer.output` fails inside a nested backbone.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import tensorflow as tf

from cnnviz_cli.models.keras_files import KERAS_MODULE
from cnnviz_cli.runtime.keras.convolutions import STAND_INS, portable_convolutions
from cnnviz_cli.runtime.keras.inputs import ImageInput
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.overrides import SharedOverride

# Given a layer's name and output, gives what the rest of the model gets instead.
Hook = Callable[[str, Any], Any]
# For LiteRT, which has no gradient for a loop, a clip model's recurrent layers are unrolled.
UNROLLED = {"unroll": True, "_could_use_gpu_kernel": False}


def has_gpu() -> bool:
    return bool(tf.config.list_physical_devices("GPU"))


def placed(on_cpu: bool) -> Any:
    """A context in which TensorFlow keeps to the CPU, or else chooses as usual."""
    return tf.device("CPU") if on_cpu else nullcontext()


@contextmanager
def _functions_run_eagerly() -> Iterator[None]:
    was = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(was)


@contextmanager
def _without_tf32() -> Iterator[None]:
    was = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was)


# Nested tf.functions run as plain Python, which leaves one flat graph.
flattened = SharedOverride(_functions_run_eagerly)
# Recent GPUs otherwise round float32 products to ten bits.
full_precision = SharedOverride(_without_tf32)


@dataclass
class Run:
    """What one call gave: each layer, its output, and the model's outputs, in running order."""

    layers: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Any] = field(default_factory=dict)
    outputs: dict[str, Any] = field(default_factory=dict)
    recurrent_inputs: dict[str, Any] = field(default_factory=dict)  # of each ConvLSTM2D


class _Reached(BaseException):
    """Stops a call at a layer. It is not an Exception, because Keras would wrap that in its own."""


@dataclass(frozen=True)
class KerasNetwork:
    """A Keras model with the way to feed it."""

    model: Any
    name: str
    input: ImageInput
    loss: Any = None  # as given to model.compile, serialised

    def __call__(
        self,
        images: Any,
        hook: Hook = lambda name, output: output,
        until: str | None = None,
        keep: bool = True,
    ) -> Run:
        """Run the model in inference mode, eagerly or in a trace. One thread may do so at a time.

        Args:
            images: A batch with channels last, of any size.
            hook: Given a layer's name and output, returns what the rest of the model gets.
            until: The name of a layer after which to stop.
            keep: Whether to keep every layer's output, which can take hundreds of megabytes.
        """
        run = Run()
        is_unrolled = len(self.input.size) == 3 and "Conv3D" in STAND_INS.get({})
        path: list[str] = []
        calls: Counter[str] = Counter()

        def tapped(layer: Any, original: Any) -> Any:
            has_training = "training" in inspect.signature(original).parameters

            def call(*args: Any, **kwargs: Any) -> Any:
                # A model may have been built with training=True baked into a call.
                if has_training and (len(args) == 1 or "training" in kwargs):
                    kwargs["training"] = False
                path.append(layer.name)
                output, name = original(*args, **kwargs), "/".join(path)
                path.pop()
                flat = tf.nest.flatten(output)
                if len(flat) != 1 or not tf.is_tensor(flat[0]) or not flat[0].dtype.is_floating:
                    return output
                calls[name] += 1
                if calls[name] > 1:
                    name += f"#{calls[name]}"
                passed_on = hook(name, flat[0])
                if keep:
                    run.layers[name], run.tensors[name] = layer, passed_on
                    if type(layer).__name__ == "ConvLSTM2D":
                        given = args or [kwargs.get("sequences", kwargs.get("inputs"))]
                        run.recurrent_inputs[name] = tf.nest.flatten(given[0])[0]
                if name == until:
                    raise _Reached
                return tf.nest.pack_sequence_as(output, [passed_on])

            return tf.autograph.experimental.do_not_convert(call)

        # A tf.function in the user's code would hide its layers in a graph of its own.
        with (
            flattened,
            portable_convolutions,
            full_precision,
            ExitStack() as undo,
            suppress(_Reached),
        ):
            parts = {id(part): part for part in parts_of(self.model)}.values()
            for part in parts:
                method = "quantized_call" if getattr(part, "quantization_mode", None) else "call"
                own = vars(part)
                if method in own:
                    undo.callback(own.update, {method: own[method]})
                else:
                    undo.callback(own.pop, method)
                original = getattr(part, method)
                if len(self.input.size) == 3 and is_per_frame(part):
                    original = partial(_all_frames_at_once, part.layer)
                elif is_unrolled and getattr(part, "unroll", None) is False:
                    unrolled = {key: value for key, value in UNROLLED.items() if key in own}
                    undo.callback(own.update, {key: own[key] for key in unrolled})
                    own.update(unrolled)
                own[method] = tapped(part, original)
            if Size(*images.shape[-2:0:-1]) != self.input.size:
                # A model's input_spec refuses other sizes, even if its layers can take them.
                for group in filter(is_group, (self.model, *parts)):
                    undo.callback(setattr, group, "input_spec", group.input_spec)
                    group.input_spec = None
            result = self.model(self.input.feed(images), training=False)
            run.outputs.update(zip(self._names(result), tf.nest.flatten(result), strict=True))
        return run

    def _names(self, result: Any) -> list[str]:
        """Name the model's outputs, in the order of `tf.nest.flatten`."""
        count = len(tf.nest.flatten(result))
        if isinstance(result, dict) and len(result) == count:
            return sorted(result)  # the order of tf.nest.flatten
        names = getattr(self.model, "output_names", None) or [
            layer.name for layer in self.model.layers[-1:]
        ]
        if len(set(names)) == len(names) == count:
            return list(names)
        return [f"output_{index}" for index in range(count)]


def is_group(layer: Any) -> bool:
    """Whether a layer is a nested model."""
    return hasattr(layer, "layers")


def is_per_frame(layer: Any) -> bool:
    return type(layer).__name__ == "TimeDistributed"


def _all_frames_at_once(layer: Any, inputs: Any, training: Any = None, mask: Any = None) -> Any:
    """What TimeDistributed computes, in one call. Keras 3 calls its layer again for each frame."""
    frames, *shape = inputs.shape[1:]
    output = layer(tf.reshape(inputs, (-1, *shape)), training=training)
    return tf.reshape(output, (-1, frames, *output.shape[1:]))


def parts_of(model: Any) -> Iterator[Any]:
    """Yield every layer and bare operation at any depth, those inside custom layers included."""
    parts = getattr(model, "operations", None) or getattr(model, "layers", ())
    if hasattr(model, "_flatten_layers") and not KERAS_MODULE.fullmatch(type(model).__module__):
        inner = model._flatten_layers(include_self=False, recursive=False)
        parts = getattr(model, "operations", None) or inner
    if is_per_frame(model) and is_group(model.layer):
        parts = list(getattr(model.layer, "operations", None) or model.layer.layers)
    for part in parts:
        yield part
        yield from parts_of(part)
