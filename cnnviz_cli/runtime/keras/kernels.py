"""Keeps large kernels away from the converter, which would hold about fifteen copies of each.

They become inputs of the graph, and are written into the converted file as constants.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema

from cnnviz_cli.runtime.keras.graph import upstream
from cnnviz_cli.runtime.keras.litert_gradients import is_constant
from cnnviz_cli.runtime.litert.writing import packed
from cnnviz_cli.support.arrays import Floats

LARGE = 1 << 15  # values
STEPS = ("BiasAdd", "AddV2", "Mul", "FusedBatchNormV3")


def take_out(function: Any) -> tuple[list[Any], list[Floats], dict[str, Any]]:
    """Gives each large convolution of a traced function its kernel as an input.

    The converter can fold a batch norm only into a constant kernel, so that is done here.

    Returns:
        The new inputs, their values, and by its name what stands in for each operation replaced.
    """
    graph, inputs, kernels, stand_ins = function.graph, [], [], {}
    needed = upstream(function.outputs, inputs=lambda tensor: tensor.op.inputs)
    used = {tensor.op.name for tensor in needed.values()}
    with graph.as_default():
        for op in graph.get_operations():
            if op.name not in used or not _is_large(op):
                continue
            last, scale, shift = _folded(op.outputs[0], used)
            kernels.append(tf.transpose(op.inputs[1] * scale, (3, 0, 1, 2)))  # as LiteRT has it
            inputs.append(tf.compat.v1.placeholder(tf.float32, kernels[-1].shape))
            names = ("strides", "padding", "explicit_paddings", "dilations")
            plain = tf.raw_ops.Conv2D(
                input=op.inputs[0],
                filter=tf.transpose(inputs[-1], (1, 2, 3, 0)),
                **{name: op.get_attr(name) for name in names},
            )
            stand_ins[last.op.name] = plain + shift
    return inputs, _values(graph, kernels) if kernels else [], stand_ins


def put_back(flatbuffer: bytes, kernels: list[Floats]) -> bytes:
    """Makes the last inputs of a converted file constants. It empties the list, to save memory."""
    if not kernels:
        return flatbuffer
    model = schema.ModelT.InitFromPackedBuf(flatbuffer)
    graph = model.subgraphs[0]
    graph.inputs = list(graph.inputs)
    while kernels:
        graph.tensors[graph.inputs.pop()].buffer = len(model.buffers)
        model.buffers.append(schema.BufferT(kernels.pop().reshape(-1).view(np.uint8)))
    return packed(model)


def _is_large(op: Any) -> bool:
    if op.type != "Conv2D" or op.get_attr("data_format") != b"NHWC":
        return False
    maps, kernel = op.inputs
    is_plain = kernel.dtype == tf.float32 and kernel.shape[2] == maps.shape[3]
    return is_plain and (kernel.shape.num_elements() or 0) >= LARGE and is_constant(kernel)


def _folded(maps: Any, used: Collection[str]) -> tuple[Any, Any, Any]:
    """Follows the steps that only scale and shift each channel. Returns the last, and their sum."""
    scale, shift = tf.ones(maps.shape[3:]), tf.zeros(maps.shape[3:])
    while len(users := [op for op in maps.consumers() if op.name in used]) == 1:
        (op,) = users
        others = [tensor for tensor in op.inputs if tensor is not maps]
        if op.type not in STEPS or not others or not all(map(_is_per_channel, others)):
            break
        first, *rest = (tf.reshape(tensor, [-1]) for tensor in others)
        if op.type == "Mul":
            scale, shift = scale * first, shift * first
        elif op.type != "FusedBatchNormV3":
            shift += first
        elif op.get_attr("is_training"):
            break
        else:
            offset, mean, variance = rest
            factor = first * tf.math.rsqrt(variance + op.get_attr("epsilon"))
            scale, shift = scale * factor, (shift - mean) * factor + offset
        maps = op.outputs[0]
    return maps, scale, shift


def _is_per_channel(tensor: Any) -> bool:
    count = tensor.shape.num_elements()
    return bool(count and count == tensor.shape[-1:].num_elements() and is_constant(tensor))


def _values(graph: Any, tensors: list[Any]) -> list[Floats]:
    """Computes tensors of a function's graph that depend only on its weights."""
    needed = {x.op.name for x in upstream(tensors, inputs=lambda x: x.op.inputs).values()}
    definition = tf.compat.v1.GraphDef()
    for op in graph.get_operations():
        if op.name in needed:
            node = definition.node.add()
            node.CopyFrom(op.node_def)
            node.attr.pop("_class", None)  # it names operations that are left out
            node.input[:] = [tensor.name for tensor in op.inputs]  # without the control edges

    def compute() -> Any:
        weights = {x.name: tf.identity(outer) for outer, x in graph.captures if x.op.name in needed}
        return tf.graph_util.import_graph_def(definition, weights, [x.name for x in tensors])

    return [np.asarray(x) for x in tf.function(compute, autograph=False)()]
