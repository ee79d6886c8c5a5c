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
from cnnviz_cli.runtime.candidates import candidates
from cnnviz_cli.runtime.jobs import (
    AttentionGradient,
    Forward,
    Gates,
    Job,
    LayerGradient,
    PixelGradient,
    UnsupportedSizeError,
)
from cnnviz_cli.runtime.keras.convolutions import first_maximum, portable_convolutions, standing_in
from cnnviz_cli.runtime.keras.graph import COPIES, RESHAPES, before, sources, upstream
from cnnviz_cli.runtime.keras.network import KerasNetwork, Run, full_precision, placed
from cnnviz_cli.runtime.scores import (
    LEAK,
    MARGIN,
    SOFTNESS,
    cell_axes,
    cell_shares,
    class_scores,
    on_cells,
)
from cnnviz_cli.runtime.survey.tokens import is_attention
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.support.errors import CnnvizError, brief

GATES: dict[Gates, dict[str, str]] = {"true": {}, "guided": {}, "soft": {}}
UNSATURATED: dict[str, str] = {}
UNSTOPPED = {"StopGradient": "Identity"}
HUGE = 1e30

Rule = Callable[[Any, Any], Any]


def rule(table: dict[str, str], *op_types: str) -> Callable[[Rule], Rule]:
    """Return a decorator that registers a gradient function and enters it in a table.

    Args:
        table: Maps each type of operation to the name of its gradient function.
        op_types: The types that get this gradient.
    """

    def register(function: Rule) -> Rule:
        name = f"Cnnviz{function.__name__}{'_'.join(op_types)}"
        tf.RegisterGradient(name)(function)
        table.update(dict.fromkeys(op_types, name))
        return function

    return register


def is_positive(magnitude: Any) -> Any:
    """Return 1 where a non-negative tensor is above 0. LiteRT does this quicker than `>`."""
    return tf.maximum(tf.minimum(magnitude * HUGE, 1.0), -1.0)


def relu(op: Any, gradient: Any) -> Any:
    """The true gradient of ReLU and ReLU6, in plain operations."""
    output = op.outputs[0]
    return gradient * is_positive(output if op.type == "Relu" else output * (6.0 - output))


@rule(GATES["guided"], "Relu", "Relu6")
def _guided_relu(op: Any, gradient: Any) -> Any:
    """Guided backpropagation (Springenberg et al., 2015): pass back only positive gradients."""
    return relu(op, tf.nn.relu(gradient))


@rule(GATES["soft"], "Relu", "Relu6")
def _soft_relu(op: Any, gradient: Any) -> Any:
    """Pass gradients through a sigmoid gate. Hard gates would make deep filters draw as noise."""
    values = op.inputs[0]
    axes = cell_axes(values)
    if len(axes) < 2 or all(side == 1 for side in values.shape[1:-1]):  # one cell has no deviation
        return relu(op, gradient)
    centred = values - tf.reduce_mean(values, axes, keepdims=True)
    sharpness = 1 / (SOFTNESS * tf.reduce_mean(tf.abs(centred), axes, keepdims=True) + 1e-20)
    gate = tf.sigmoid(values * sharpness)
    return gradient * (gate if op.type == "Relu" else gate - tf.sigmoid((values - 6) * sharpness))


@rule(UNSATURATED, "Sigmoid")
def _sigmoid(op: Any, gradient: Any) -> Any:
    """Use σ(x) σ(−x). TensorFlow's σ (1 − σ) is 0 once σ rounds to 1, in a confident model."""
    return gradient * op.outputs[0] * tf.sigmoid(-op.inputs[0])


ACTIVATIONS = ("Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Sigmoid", "Tanh", "Softplus")


def logits_of(head: Head, run: Run) -> Any:
    """Returns a head's logits from a traced call, in the shape that `class_scores` gives."""
    if head.detector:
        outputs = [tf.cast(run.outputs[name], tf.float32) for name in head.detector.outputs]
        return candidates(head, outputs, tf.experimental.numpy)
    output = run.outputs[head.name]
    if head.has_logits and head.final_activation != "bare":
        output = sources(before(output, RESHAPES))[0]  # what goes into that activation
    is_probability = head.has_probabilities and not head.has_logits
    return class_scores(head, tf.cast(output, tf.float32), is_probability, tf.experimental.numpy)


def channel_scores(job: PixelGradient, output: Any, channels_last: Callable[[Any], Any]) -> Any:
    """Returns the tensors with which a filter's picture is optimised.

    Returns:
        The maps to differentiate, each cell's weight in their gradient, each channel's mean output,
            and each channel's mean in those maps. With soft gates the maps are taken before the
            activation.
    """
    maps = objective = channels_last(output)
    spread = shares = cell_shares(job, maps.shape)
    axes = cell_axes(maps)
    if job.gates == "soft":
        objective = channels_last(_preactivation(output))
        threshold = MARGIN * tf.minimum(tf.reduce_mean(objective, axes, keepdims=True), 0.0)
        spread = shares * (LEAK + (1 - LEAK) * is_positive(tf.nn.relu(objective - threshold)))
    return (
        objective,
        spread,
        *(tf.reduce_sum(values * shares, axes) for values in (maps, objective)),
    )


def _preactivation(output: Any) -> Any:
    """Returns the input of the activation that made this tensor, or the tensor if none did."""
    last = before(output, COPIES)
    if last.op.type in ACTIVATIONS:
        return sources(last)[0]
    if last.op.type == "Mul":  # swish: x × sigmoid(x), perhaps with a factor inside
        value, gate = sources(last)
        if gate.op.type == "Sigmoid":
            inside = upstream(sources(gate), lambda tensor: tensor.op.type != "Mul")
            return value if value.name in inside else output
    return output


# Gives the gradient of Σ weights × output at each source.
Differentiate = Callable[[Any, list[Any], Any], list[Any]]


class _NoGradientError(Exception):
    """The output does not depend differentiably on what the gradient was asked for."""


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
                standing_in({"MaxPool3D": first_maximum}),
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
            weights = on_cells(weights, spread)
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
