"""Jobs as TensorFlow graphs. Both runtimes run these, so they cannot drift apart."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from cnnviz_cli.runtime.graph.gradients import GROUPED, GUIDED, PORTABLE
from cnnviz_cli.runtime.graph.heads import Logits
from cnnviz_cli.runtime.graph.trace import Trace
from cnnviz_cli.runtime.jobs import (
    Activations,
    InputGradient,
    LayerGradient,
    Scores,
)
from cnnviz_cli.support.errors import CnnvizError, brief


@dataclass(frozen=True)
class Stage:
    graph: Any
    inputs: list[Any]
    outputs: list[Any]

    @classmethod
    def of(cls, inputs: list[Any], outputs: list[Any]) -> "Stage":
        # The converter wants each output to have a node of its own.
        return cls(inputs[0].graph, inputs, [tf.identity(tensor) for tensor in outputs])


@dataclass(frozen=True)
class StageBuilder:
    trace: Trace
    logits: dict[str, Logits]
    portable: bool  # for one image, from operations that LiteRT has

    def build(self, job: Scores | Activations | LayerGradient | InputGradient) -> list[Stage]:
        if isinstance(job, LayerGradient):
            return self._layer_gradient(job)
        with tf.Graph().as_default():
            if isinstance(job, InputGradient):
                return [self._input_gradient(job)]
            images = self.images()
            if isinstance(job, Scores):
                (logits,) = self.run(images, [self.logits[job.head].tensor])
                return [Stage.of([images], [self.units(job.head, logits)])]
            maps = self.run(images, [self.trace.taps[name].tensor for name in job.layers])
            return [Stage.of([images], list(map(self.channels_last, job.layers, maps)))]

    def _layer_gradient(self, job: LayerGradient) -> list[Stage]:
        graph, head = self.trace.graph, self.logits[job.head].tensor
        layer = self.trace.taps[job.layer].tensor
        # The state at a layer is its output and whatever flows around it, such as a shortcut.
        around = graph.downstream(self.trace.input, False) - graph.downstream(layer)
        state = [layer, *graph.taken_from(around, [head], {layer})]
        with tf.Graph().as_default():
            images = self.images(single=True)
            logits, *values = self.run(images, [head, *state])
            outputs = [self.units(job.head, logits), self.channels_last(job.layer, values[0])]
            forward = Stage.of([images], [*outputs, *values])
        with tf.Graph().as_default():
            weights = placeholder((1, self.logits[job.head].units))
            feeds = [placeholder(value.shape, value.dtype) for value in values]
            (logits,) = graph.instantiate(dict(zip(state, feeds, strict=True)), [head], self._rules)
            gradient = gradient_of(self.units(job.head, logits), feeds[0], weights)
            backward = Stage.of([weights, *feeds], [self.channels_last(job.layer, gradient)])
        return [forward, backward]

    def _input_gradient(self, job: InputGradient) -> Stage:
        images = self.images()
        (logits,) = self.run(images, [self.logits[job.head].tensor], GUIDED if job.guided else {})
        units = self.units(job.head, logits)
        weights = placeholder(units.shape)
        return Stage.of([images, weights], [units, gradient_of(units, images, weights)])

    def images(self, single: bool = False) -> Any:
        batch, size = 1 if single or self.portable else None, self.trace.size
        return placeholder((batch, size.height, size.width, self.trace.channels))

    def run(self, images: Any, outputs: list[str], rules: Mapping[str, str] = {}) -> list[Any]:
        return self.trace.graph.instantiate(
            {self.trace.input: images}, outputs, self._rules | dict(rules)
        )

    @property
    def _rules(self) -> dict[str, str]:
        return PORTABLE if self.portable else GROUPED

    def units(self, head: str, tensor: Any) -> Any:
        logits = self.logits[head]
        units = tf.reshape(tensor, (-1, logits.units))
        return tf.math.log(units + 1e-30) if logits.take_log else units

    def channels_last(self, layer: str, maps: Any) -> Any:
        return tf.transpose(maps, (0, 2, 3, 1)) if self.trace.taps[layer].channels_first else maps


def placeholder(shape: Any, dtype: Any = tf.float32) -> Any:
    return tf.compat.v1.placeholder(dtype, shape)


def gradient_of(output: Any, source: Any, weights: Any) -> Any:
    try:
        (gradient,) = tf.gradients(output, source, weights)
    except LookupError as error:
        raise CnnvizError(f"The model cannot be differentiated: {brief(error)}.") from error
    if gradient is None:
        raise CnnvizError(
            "The model cannot be differentiated: an operation on the way has no gradient."
        )
    return tf.convert_to_tensor(gradient)
