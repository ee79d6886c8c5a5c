"""Tracing one call of a Keras model, and walking over the traced graph."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import tensorflow as tf

from cnnviz_cli.runtime.keras.network import KerasNetwork, full_precision
from cnnviz_cli.support.arrays import Floats

COPIES = ("Identity", "IdentityN", "StopGradient", "EnsureShape", "Cast")
RESHAPES = (*COPIES, "Reshape", "Squeeze", "ExpandDims")
CONVOLUTIONS = (
    *("Conv2D", "DepthwiseConv2dNative", "Conv2DBackpropInput"),
    *("Conv3D", "Conv3DBackpropInputV2"),
)
MATRIX_PRODUCTS = ("MatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum")
SHAPE_ONLY = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")


def sources(tensor: Any) -> list[Any]:
    """Return the tensors whose values this one is computed from."""
    op = tensor.op
    if op.type == "IdentityN":  # a custom gradient passes its arguments along beside its result
        return [op.inputs[tensor.value_index]]
    return [] if op.type in SHAPE_ONLY else list(op.inputs)


def upstream(
    tensors: Iterable[Any],
    stop: Callable[[Any], bool] = lambda tensor: False,
    inputs: Callable[[Any], Iterable[Any]] = sources,
) -> dict[str, Any]:
    """Return these tensors and all that they are computed from, by name.

    Args:
        tensors: Where the walk starts.
        stop: True for a tensor whose own inputs are not wanted.
        inputs: Gives the tensors that a tensor is computed from.
    """
    found, waiting = {}, list(tensors)
    while waiting:
        tensor = waiting.pop()
        if tensor.name not in found:
            found[tensor.name] = tensor
            waiting += [] if stop(tensor) else inputs(tensor)
    return found


def before(tensor: Any, op_types: Collection[str]) -> Any:
    """Follow the first input back past any operations of these types, and return that tensor."""
    while tensor.op.type in op_types:
        tensor = sources(tensor)[0]
    return tensor


class Trace:
    """The graph of a call on one image. Any part of it can be run on any values."""

    def __init__(self, network: KerasNetwork, shapes: Mapping[str, Any]) -> None:
        """Trace the network.

        Args:
            network: The model to call.
            shapes: Each layer's output shape in an eager call, since a trace can lose them.
        """

        def call(images: Any) -> None:
            self.input = images
            self.run = network(images, lambda name, output: _with_shape(output, shapes[name]))

        signature = [tf.TensorSpec(network.input.shape(1))]
        self._graph = tf.compat.v1.wrap_function(call, signature).graph
        self._captures = {inner.name: outer for outer, inner in self._graph.captures}
        # Every tensor that depends on the image's values, by name and in execution order.
        self.dependent = {self.input.name: self.input}
        for op in self._graph.get_operations():
            self.dependent |= {t.name: t for t in op.outputs if self.dependent_sources(t)}

    def dependent_sources(self, tensor: Any) -> list[Any]:
        """Return those of a tensor's sources that depend on the image."""
        return list({t.name: t for t in sources(tensor) if t.name in self.dependent}.values())

    def part(self, given: list[Any], wanted: list[Any]) -> Callable[..., list[Floats]]:
        """Return a function that computes some tensors from values for others.

        Args:
            given: The tensors whose values the function takes. The image is otherwise black.
            wanted: The tensors whose values it returns.
        """
        names = [tensor.name for tensor in given]
        outside = {*names, self.input.name, *self._captures}
        needed = upstream(wanted, lambda t: t.name in outside, lambda t: t.op.inputs)
        nodes = {t.op.name: t.op.node_def for name, t in needed.items() if name not in outside}
        # The function's own `prune` would copy every variable of the model each time.
        definition = tf.compat.v1.GraphDef(node=nodes.values())
        if any(value.HasField("func") for node in nodes.values() for value in node.attr.values()):
            definition.library.CopyFrom(self._graph.as_graph_def().library)

        @tf.function(autograph=False)  # type: ignore[untyped-decorator]
        def part(*values: Any) -> list[Any]:
            fed = {self.input.name: tf.zeros(self.input.shape), **self._captures}
            fed |= {t.name: tf.cast(value, t.dtype) for t, value in zip(given, values, strict=True)}
            fed = {name: tf.identity(value) for name, value in fed.items() if name in needed}
            if computed := [tensor.name for tensor in wanted if tensor.name not in fed]:
                fed |= zip(computed, tf.import_graph_def(definition, fed, computed), strict=True)
            return [tf.cast(fed[tensor.name], tf.float32) for tensor in wanted]

        def run(*values: Floats) -> list[Floats]:
            fed = [tf.constant(value, tf.float32) for value in values]
            # A plain call would count as retracing, which TensorFlow warns a notebook about.
            with full_precision:
                return [output.numpy() for output in part.get_concrete_function(*fed)(*fed)]

        return run

    def shape(self, tensor: Any) -> tuple[int, ...]:
        """Return a tensor's shape, running the graph if the trace does not know it."""
        if not tensor.shape.is_fully_defined():
            return self.part([], [tensor])()[0].shape
        return tuple(tensor.shape)


def _with_shape(tensor: Any, shape: Any) -> Any:
    tensor.set_shape(shape)
    return tensor
