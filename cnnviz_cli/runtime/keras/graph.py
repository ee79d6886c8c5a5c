"""Walks over a traced call. They only propose: what they find is then tried on the model."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from cnnviz_cli.runtime.keras.network import Network
from cnnviz_cli.support.arrays import Floats

COPIES = ("Identity", "IdentityN", "StopGradient", "EnsureShape", "Cast")
RESHAPES = (*COPIES, "Reshape", "Squeeze", "ExpandDims")
CONVOLUTIONS = ("Conv2D", "DepthwiseConv2dNative", "Conv2DBackpropInput")
MATRIX_PRODUCTS = ("MatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum")
SHAPE_ONLY = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")


def sources(tensor: Any) -> list[Any]:
    """The tensors whose values this one is computed from."""
    op = tensor.op
    if op.type == "IdentityN":  # a custom gradient passes its arguments along beside its result
        return [op.inputs[tensor.value_index]]
    return [] if op.type in SHAPE_ONLY else list(op.inputs)


def upstream(
    tensors: Iterable[Any], stop: Callable[[Any], bool] = lambda tensor: False
) -> dict[str, Any]:
    """By name: these tensors and all that they are computed from, no further back than `stop`."""
    found, waiting = {}, list(tensors)
    while waiting:
        tensor = waiting.pop()
        if tensor.name not in found:
            found[tensor.name] = tensor
            waiting += [] if stop(tensor) else sources(tensor)
    return found


def before(tensor: Any, op_types: Collection[str]) -> Any:
    """Back along the first input, past any operations of these types."""
    while tensor.op.type in op_types:
        tensor = sources(tensor)[0]
    return tensor


@contextmanager
def flattened() -> Iterator[None]:
    """While tracing, nested tf.functions run as plain Python, which leaves one flat graph."""
    was = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(was)


class Graph:
    """A call on one image, of which any part can be run on any values."""

    def __init__(self, network: Network, shapes: Mapping[str, Any]) -> None:
        """`shapes` are the layers' own, which a trace can lose."""

        def call(images: Any) -> None:
            self.input = images
            self.run = network(images, lambda name, output: _with_shape(output, shapes[name]))

        with flattened():
            signature = [tf.TensorSpec(network.input.shape(1))]
            self._function = tf.compat.v1.wrap_function(call, signature)
        # By name and in order, all that depends on the image's values.
        self.dependent = {self.input.name: self.input}
        for op in self._function.graph.get_operations():
            self.dependent |= {t.name: t for t in op.outputs if self.dependent_sources(t)}

    def dependent_sources(self, tensor: Any) -> list[Any]:
        return list({t.name: t for t in sources(tensor) if t.name in self.dependent}.values())

    def part(self, given: list[Any], wanted: list[Any]) -> Callable[..., list[Floats]]:
        """A function from values for some tensors to those of others, for a black image."""
        image = [] if any(tensor is self.input for tensor in given) else [self.input]
        function = self._function.prune([*given, *image], wanted)

        def run(*values: Floats) -> list[Floats]:
            fed = [tf.cast(value, t.dtype) for value, t in zip(values, given, strict=True)]
            outputs = function(*fed, *(tf.zeros(tensor.shape) for tensor in image))
            return [tf.cast(output, tf.float32).numpy() for output in outputs]

        return run

    def shape(self, tensor: Any) -> tuple[int, ...]:
        if not tensor.shape.is_fully_defined():
            return self.part([], [tensor])()[0].shape
        return tuple(tensor.shape)


def _with_shape(tensor: Any, shape: Any) -> Any:
    tensor.set_shape(shape)
    return tensor
