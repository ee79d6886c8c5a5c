"""Each job as a TensorFlow function of the live model. LiteRT programs are converted from these.

The tables of gradient rules here are for `Graph.gradient_override_map`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from cnnviz_cli.models.description import Description
from cnnviz_cli.models.heads import Head
from cnnviz_cli.runtime.jobs import (
    AttentionGradient,
    Forward,
    Job,
    LayerGradient,
    PixelGradient,
    UnsupportedSizeError,
)
from cnnviz_cli.runtime.keras.convolutions import portable_convolutions
from cnnviz_cli.runtime.keras.gates import GATES, UNSATURATED, UNSTOPPED
from cnnviz_cli.runtime.keras.graph import upstream
from cnnviz_cli.runtime.keras.network import KerasNetwork, full_precision, placed
from cnnviz_cli.runtime.keras.scores import channel_scores, logits_of
from cnnviz_cli.runtime.survey.tokens import is_attention
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.support.errors import CnnvizError, brief

# Gives the gradient of Σ weights × output at each source.
Differentiate = Callable[[Any, list[Any], Any], list[Any]]


class _NoGradientError(Exception):
    pass


@dataclass(frozen=True)
class KerasProgram:
    """A traced job that runs on TensorFlow."""

    function: Any
    batches: bool
    on_cpu: bool

    def run(self, inputs: Sequence[Floats]) -> list[Floats]:
        try:
            with full_precision, placed(self.on_cpu):
                return [output.numpy() for output in self.function(*map(tf.constant, inputs))]
        except tf.errors.ResourceExhaustedError as error:
            raise MemoryError from error
        except tf.errors.OpError as error:
            raise CnnvizError(
                f"TensorFlow could not run the model: {type(error).__name__}. --debug shows more."
            ) from error


@dataclass(frozen=True)
class JobTracer:
    """Traces jobs on one model."""

    network: KerasNetwork
    description: Description
    on_cpu: bool = False

    def program(self, job: Job) -> KerasProgram:
        """Return the job as a program, or say why the model cannot do it."""
        if isinstance(job, PixelGradient) and job.size != self.description.input_size:
            self._require_size(job)
        batches = self.description.batches
        try:
            return KerasProgram(self.trace(job, None if batches else 1), batches, self.on_cpu)
        except (LookupError, _NoGradientError) as error:
            raise CnnvizError(
                f"The model cannot be differentiated: {brief(error)}. "
                "--method occlusion and scorecam need no gradient."
            ) from error

    def trace(self, job: Job, batch: int | None, rules: Mapping[str, str] = {}) -> Any:
        """Return the job as a concrete function.

        Args:
            job: What to compute.
            batch: The number of images, or None for any.
            rules: The names of registered gradients to use, by type of operation.
        """
        head = job.of if isinstance(job, PixelGradient) else job.head
        if isinstance(job, PixelGradient):
            rules = {**rules, **GATES[job.gates]}
        if isinstance(head, Head) and not head.has_logits:
            rules = {**rules, **UNSATURATED}
        try:
            return self._trace(job, batch, rules)
        except _NoGradientError:
            # A stop_gradient that blocks every path is there to freeze a backbone, so ignore it.
            return self._trace(job, batch, {**rules, **UNSTOPPED})

    def _trace(self, job: Job, batch: int | None, rules: Mapping[str, str]) -> Any:
        def function(*inputs: Any) -> list[Any]:
            if isinstance(job, Forward):
                return self._forward(job, *inputs)
            with (
                portable_convolutions,
                tf.compat.v1.get_default_graph().gradient_override_map(dict(rules)),
                tf.GradientTape(watch_accessed_variables=False) as tape,
            ):

                def differentiate(output: Any, sources: list[Any], weights: Any) -> list[Any]:
                    # GradientTape ignores gradient overrides, and cannot watch an integer input.
                    symbolic = rules or not self.network.input.dtype.is_floating
                    with tape.stop_recording():
                        found = (tf.gradients if symbolic else tape.gradient)(
                            output, sources, weights
                        )
                    if any(gradient is None for gradient in found):
                        raise _NoGradientError("an operation on the way has no gradient")
                    return list(map(tf.convert_to_tensor, found))

                if isinstance(job, LayerGradient):
                    tape.watch(inputs[2:])
                    return self._layer_gradient(job, differentiate, *inputs)
                tape.watch(inputs[0])
                if isinstance(job, AttentionGradient):
                    return self._attention_gradient(job, *inputs)
                return self._pixel_gradient(job, differentiate, *inputs)

        specs = [tf.TensorSpec((batch, *shape)) for shape in self.input_shapes(job)]
        return tf.function(function, autograph=False).get_concrete_function(*specs)

    def input_shapes(self, job: Job) -> list[tuple[int, ...]]:
        """The shapes of the job's inputs for one image."""
        layer, channels = self.description.layer, self.description.channels
        if isinstance(job, PixelGradient):
            scores = (layer(job.of).channels,) if isinstance(job.of, str) else job.of.shape
            return [(*job.size[::-1], channels), scores]
        image = (*self.description.input_size[::-1], channels)
        if isinstance(job, Forward):
            return [image]
        held = job.layers if isinstance(job, LayerGradient) else ()
        return [image, job.head.shape, *(layer(name).shape for name in held)]

    def _forward(self, job: Forward, images: Any) -> list[Any]:
        run = self.network(images)
        maps = [self._channels_last(name, run.tensors[name]) for name in job.layers]
        return [*maps, logits_of(job.head, run)] if job.head else maps

    def _layer_gradient(
        self,
        job: LayerGradient,
        differentiate: Differentiate,
        images: Any,
        weights: Any,
        *maps: Any,
    ) -> list[Any]:
        held = dict(zip(job.layers, maps, strict=True))

        def hold(name: str, output: Any) -> Any:
            if name not in held:
                return output
            values = tf.cast(held[name], output.dtype)  # a SavedModel keeps its half precision
            return self.description.layer(name).holding(values, output, tf.experimental.numpy)

        return differentiate(logits_of(job.head, self.network(images, hold)), [*maps], weights)

    def _attention_gradient(self, job: AttentionGradient, images: Any, weights: Any) -> list[Any]:
        logits = logits_of(job.head, self.network(images))
        feeding = upstream([logits])
        made = [op.outputs[0] for op in images.graph.get_operations() if op.type == "Softmax"]
        blocks = [
            tensor for tensor in made if tensor.name in feeding and is_attention(tensor.shape)
        ]
        gradients = tf.gradients(logits, blocks, weights) if blocks else [None]
        if any(gradient is None for gradient in gradients):
            raise _NoGradientError("its attention has no gradient")
        shape = (tf.shape(images)[0], -1, *blocks[0].shape[-2:])
        weighted = (a * g for a, g in zip(blocks, gradients, strict=True))
        return [tf.stack([tf.reduce_mean(tf.reshape(tensor, shape), 1) for tensor in weighted], 1)]

    def _pixel_gradient(
        self, job: PixelGradient, differentiate: Differentiate, images: Any, weights: Any
    ) -> list[Any]:
        if isinstance(job.of, str):
            layer = job.of
            output = self.network(images, until=layer).tensors[layer]
            objective, spread, *scores = channel_scores(
                job, output, lambda maps: self._channels_last(layer, maps)
            )
            weights = weights[:, None, None] * spread
        else:
            objective = logits_of(job.of, self.network(images))
            scores = [objective, objective]
        return [sum(differentiate(objective, self._floats(images), weights)), *scores]

    def _floats(self, images: Any) -> list[Any]:
        """Return the tensors to differentiate at: the images or, for bytes, their float casts."""
        if self.network.input.dtype.is_floating:
            return [images]
        casts = [op for op in images.graph.get_operations() if op.type == "Cast"]
        made = next(op.outputs[0] for op in casts if op.outputs[0].dtype.is_integer)
        floats = [op.outputs[0] for op in made.consumers()]
        if made.shape[1:] != images.shape[1:] or any(op not in casts for op in made.consumers()):
            raise _NoGradientError("it works on bytes before it turns them into floats")
        return floats

    def _channels_last(self, layer: str, maps: Any) -> Any:
        return self.description.layer(layer).maps(maps, tf.experimental.numpy)

    def _require_size(self, job: PixelGradient) -> None:
        """Refuse a size that leaves no cells, or that a fixed Reshape would fold into the batch."""
        layer = job.of if isinstance(job.of, str) else None
        try:
            run = self.network(tf.zeros(self.network.input.shape(1, job.size)), until=layer)
        except Exception as error:  # Keras raises every kind
            raise UnsupportedSizeError(job.size, brief(error)) from error
        if isinstance(job.of, str):
            fits = self.description.layer(job.of).fits(run.tensors[job.of].shape)
        else:
            fits = np.size(run.outputs[job.of.name]) == job.of.units * np.prod(job.of.grid)
        if not fits:
            raise UnsupportedSizeError(job.size, "its layers need the size that it was built for")
