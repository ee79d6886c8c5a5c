"""Surveying a Keras model, by presenting a traced call as the survey's framework-free Graph."""

import json
import math
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from cnnviz_cli.models.description import Description, Role
from cnnviz_cli.runtime.keras import graph as traced
from cnnviz_cli.runtime.keras.graph import Trace
from cnnviz_cli.runtime.keras.network import KerasNetwork, is_group, is_per_frame
from cnnviz_cli.runtime.survey import driver
from cnnviz_cli.runtime.survey.graph import Graph, Node, Window, by_operation
from cnnviz_cli.runtime.survey.layers import TracedLayer
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.support.errors import CnnvizError, brief

KINDS = by_operation(
    {
        "convolution": traced.CONVOLUTIONS,
        "pooling": ("MaxPool", "AvgPool", "MaxPool3D", "AvgPool3D"),
        "reduce": ("Mean", "Max"),
        "product": traced.MATRIX_PRODUCTS,
        "copy": traced.COPIES,
        "reshape": ("Reshape", "Squeeze", "ExpandDims"),
        "rearrange": ("Transpose", "ReverseV2", "Pad"),
        "concat": ("ConcatV2",),
        "stack": ("Pack",),
        "move": (
            *("Roll", "Tile", "BroadcastTo", "PadV2", "MirrorPad", "ExtractImagePatches"),
            *("Slice", "StridedSlice", "Split", "SplitV", "Unpack", "GatherV2", "GatherNd"),
            *("SpaceToBatchND", "BatchToSpaceND", "SpaceToDepth", "DepthToSpace"),
            *("ResizeBilinear", "ResizeNearestNeighbor", "ResizeBicubic", "ResizeArea"),
            *("ScaleAndTranslate", "CropAndResize", "ImageProjectiveTransformV3"),
            *("If", "StatelessIf"),  # Keras 2's crops
        ),
        "add": ("BiasAdd", "AddV2"),
        "multiply": ("Mul",),
        "power": ("Pow",),
        "relu": ("Relu", "Relu6"),
        "softmax": ("Softmax",),
        "log-softmax": ("LogSoftmax",),
        "sigmoid": ("Sigmoid",),
    }
)


class KerasWindow(Window):
    """The geometry of a TensorFlow convolution or pooling."""

    def __init__(self, op: Any, source: Sequence[int], result: Sequence[int]) -> None:
        """Read the geometry from an operation.

        Args:
            op: The convolution or pooling.
            source: The shape of its input.
            result: The shape of its output.
        """
        channel_axis = 1 if op.get_attr("data_format").startswith(b"NC") else len(source) - 1
        axes = [axis for axis in range(1, len(source)) if axis != channel_axis]

        def spatial(attribute: str, step: int = 1) -> list[int]:
            return [op.get_attr(attribute)[step * axis] for axis in axes]

        is_pooling = "Pool" in op.type
        super().__init__(
            (source, result),
            channel_axis,
            spatial("ksize") if is_pooling else op.inputs[1].shape[:-2],
            spatial("strides"),
            None if is_pooling else spatial("dilations"),
            spatial("explicit_paddings", 2) if op.get_attr("padding") == b"EXPLICIT" else None,
            transposed="Backprop" in op.type,
        )


class RecurrentWindow(Window):
    """The geometry of a ConvLSTM2D. Each output frame lies at the last frame that it has read."""

    is_recurrent = True

    def __init__(self, layer: Any, shapes: tuple[Sequence[int], Sequence[int]]) -> None:
        kernel, strides = (1, *layer.kernel_size), (1, *layer.strides)
        axis = 2 if layer.data_format == "channels_first" else 4
        super().__init__(shapes, axis, kernel, strides, (1, *layer.dilation_rate))


class KerasGraph(Graph):
    """The tensors of a trace that depend on the image."""

    def __init__(self, trace: traced.Trace) -> None:
        self._trace, self._tensors = trace, trace.dependent
        self.input = trace.input.name
        self.nodes = {name: self._node(tensor) for name, tensor in self._tensors.items()}
        self.layers = {name: tensor.name for name, tensor in trace.run.tensors.items()}
        self.outputs = {name: tensor.name for name, tensor in trace.run.outputs.items()}
        # A ConvLSTM's loop mixes all frames, so the whole layer counts as one convolution.
        self._recurrent = {}
        for name, given in trace.run.recurrent_inputs.items():
            if (node := self.layers[name]) in self.nodes:
                self._recurrent[node] = trace.run.layers[name]
                self.nodes[node] = Node(node, "convolution", (given.name,))
        if self._recurrent:
            used = self.upstream([*self.layers.values(), *self.outputs.values(), self.input])
            self.nodes = {name: node for name, node in self.nodes.items() if name in used}

    def shape(self, name: str) -> tuple[int, ...]:
        return self._trace.shape(self._tensors[name])

    def part(self, given: list[str], wanted: list[str]) -> Callable[..., list[Floats]]:
        return self._trace.part(*([self._tensors[n] for n in names] for names in (given, wanted)))

    def window(self, name: str) -> Window | None:
        shapes = self.shape(self.nodes[name].sources[0]), self.shape(name)
        if (layer := self._recurrent.get(name)) is None:
            return KerasWindow(self._tensors[name].op, *shapes)
        keeps_frames = layer.return_sequences and not layer.go_backwards
        return RecurrentWindow(layer, shapes) if keeps_frames else None

    def _node(self, tensor: Any) -> Node:
        dtype = tensor.dtype
        return Node(
            tensor.name,
            KINDS.get(tensor.op.type, "other"),
            tuple(source.name for source in self._trace.dependent_sources(tensor)),
            "floats" if dtype.is_floating else "integers" if dtype.is_numeric else "other",
        )


ROLES: dict[Role, str] = {
    "convolution": r"(Separable|Depthwise)?Conv[23]D(Transpose)?|LocallyConnected2D|ConvLSTM2D",
    "pooling": r"(Adaptive)?(Max|Average)Pooling[23]D",
}


def survey(network: KerasNetwork) -> Description:
    first_image = 255 * driver.noise_image(network.input.size, network.input.channels)
    try:
        # A trace can lose a layer's shape, so one eager call comes first.
        first = network(tf.constant(first_image))
        trace = Trace(network, {name: tensor.shape for name, tensor in first.tensors.items()})
    except Exception as error:  # Keras raises every kind
        raise CnnvizError(
            f"{network.name} does not run on a {network.input.size} picture: {brief(error)}."
        ) from error
    unused = [driver.Sample(first.tensors, first.outputs)]
    del first

    def run(images: Floats, layers: Collection[str]) -> driver.Sample:
        if unused and np.array_equal(images, first_image) and (unused[0].layers or not layers):
            return unused.pop()
        unused[:] = [sample._replace(layers={}) for sample in unused]  # hundreds of megabytes
        found = network(tf.constant(images), keep=bool(layers))
        return driver.Sample(found.tensors, found.outputs)

    return driver.survey(
        driver.TracedModel(
            network.name,
            KerasGraph(trace),
            _layers(trace, network),
            run,
            sum(4 * math.prod(weight.shape) for weight in network.model.weights),
            takes_bytes=network.input.dtype.is_integer,
            losses={
                name: _loss_of(network.loss, name, n) for n, name in enumerate(trace.run.outputs)
            },
        )
    )


def _loss_of(loss: Any, name: str, position: int) -> str:
    """Return the loss that `compile` was given for one output, as lower-case text."""
    if isinstance(loss, dict) and loss.get("class_name") == "__tuple__":
        loss = loss["config"]["value"]
    if isinstance(loss, dict) and "class_name" not in loss:
        loss = loss.get(name)
    elif isinstance(loss, list):
        loss = loss[position] if position < len(loss) else None
    return json.dumps(loss).lower()


def _layers(trace: Trace, network: KerasNetwork) -> Iterator[TracedLayer]:
    usual_axis = network.input.channel_axis or 3
    for name, layer in trace.run.layers.items():
        layer = layer.layer if is_per_frame(layer) else layer
        if hasattr(layer, "kernel_size") and hasattr(layer, "data_format"):
            usual_axis = 1 if layer.data_format == "channels_first" else 3
        yield TracedLayer(name, type(layer).__name__, _role(layer), usual_axis)


def _role(layer: Any) -> Role:
    matching = (role for role, types in ROLES.items() if re.fullmatch(types, type(layer).__name__))
    return "group" if is_group(layer) else next(matching, "other")
