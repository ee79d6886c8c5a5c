"""Convolutions and pooling in the forms that TensorFlow runs on every CPU.

Without oneDNN, TensorFlow's CPU kernels refuse channels-first maps, and the gradient of a grouped
or dilated convolution. Inside `portable_convolutions` those are rewritten with plain channels-last
operations. That happens on every machine, so a model has the same trace everywhere.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any
from unittest.mock import patch

import numpy as np
import tensorflow as tf
from tensorflow.python.ops import gen_array_ops, gen_nn_ops

from cnnviz_cli.support.overrides import SharedOverride

# By type of operation: the function that all of TensorFlow's Python calls to make it, and the
# argument that holds the maps.
OPERATIONS = {
    "Conv2D": (gen_nn_ops, "conv2d", "input"),
    "Conv3D": (gen_nn_ops, "conv3d", "input"),
    "Conv2DBackpropInput": (gen_nn_ops, "conv2d_backprop_input", "out_backprop"),
    "DepthwiseConv2dNative": (gen_nn_ops, "depthwise_conv2d_native", "input"),
    "MaxPool": (gen_nn_ops, "max_pool", "input"),
    "MaxPoolV2": (gen_nn_ops, "max_pool_v2", "input"),
    "MaxPool3D": (gen_nn_ops, "max_pool3d", "input"),
    "AvgPool": (gen_nn_ops, "avg_pool", "value"),
    "AvgPool3D": (gen_nn_ops, "avg_pool3d", "input"),
    "FusedBatchNormV3": (gen_nn_ops, "fused_batch_norm_v3", "x"),
    "DepthToSpace": (gen_array_ops, "depth_to_space", "input"),
    "SpaceToDepth": (gen_array_ops, "space_to_depth", "input"),
}
CHANNELS_LAST = {"NCHW": "NHWC", "NCDHW": "NDHWC"}
# Other forms of some of them, by type, for the trace that this thread is making.
STAND_INS: ContextVar[Mapping[str, Callable[..., Any]]] = ContextVar("stand_ins")
PER_AXIS_ARGUMENTS = ("strides", "dilations", "ksize", "input_sizes")


@contextmanager
def standing_in(forms: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Make this thread's trace use other forms of some operations. Those of an outer call win."""
    token = STAND_INS.set({**forms, **STAND_INS.get({})})
    try:
        yield
    finally:
        STAND_INS.reset(token)


def _portable(kind: str) -> Callable[..., Any]:
    """Return a stand-in for the function that makes this type of operation."""
    module, name, maps = OPERATIONS[kind]
    original = getattr(module, name)
    signature = inspect.signature(original)
    special = {"Conv2D": _convolution, "Conv2DBackpropInput": _transposed_convolution}

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        make = STAND_INS.get({}).get(kind) or special.get(kind, original)
        arguments = signature.bind(*args, **kwargs).arguments
        layout = tf.compat.as_str(arguments.get("data_format") or "")
        if layout not in CHANNELS_LAST:
            return make(**arguments)
        rank = len(layout)
        order = [0, *range(2, rank), 1]
        arguments["data_format"] = CHANNELS_LAST[layout]
        arguments[maps] = tf.transpose(arguments[maps], order)
        for key in PER_AXIS_ARGUMENTS:
            if arguments.get(key) is not None:
                arguments[key] = [arguments[key][axis] for axis in order]
        if paddings := arguments.get("explicit_paddings"):
            arguments["explicit_paddings"] = [paddings[2 * a + e] for a in order for e in (0, 1)]
        result = make(**arguments)
        output, *statistics = tf.nest.flatten(result)  # a batch norm has more than one
        output = tf.transpose(output, [0, rank - 1, *range(1, rank - 1)])
        return tf.nest.pack_sequence_as(result, [output, *statistics])

    return stand_in


def _convolution(**arguments: Any) -> Any:
    """A channels-last convolution, which may be grouped."""
    output = tf.raw_ops.Conv2D(**arguments)
    if np.shape(arguments["input"])[3] == np.shape(arguments["filter"])[2]:
        return output
    # The optimiser would fuse it with its bias, into a kernel that knows no groups.
    return tf.ensure_shape(output, output.shape)


def _transposed_convolution(**arguments: Any) -> Any:
    """The gradient of a channels-last convolution at its input.

    If it is grouped or dilated, it is computed as a forward convolution of the spread-out gradient
    with the flipped kernel.
    """
    sizes = tf.convert_to_tensor(arguments["input_sizes"])
    kernel, gradient = (tf.convert_to_tensor(arguments[key]) for key in ("filter", "out_backprop"))
    strides, dilations = arguments["strides"], arguments.get("dilations") or [1] * 4
    height, width, group_inputs, outputs = kernel.shape
    channels = _channel_count(sizes)
    groups = channels // group_inputs if channels and group_inputs else 1
    if groups == 1 and max(dilations) == 1:
        return tf.raw_ops.Conv2DBackpropInput(**arguments)
    padding = tf.compat.as_str(arguments["padding"])
    cells = tf.shape(gradient)
    spread = tf.pad(
        gradient[:, :, None, :, None],
        [(0, 0), (0, 0), (0, strides[1] - 1), (0, 0), (0, strides[2] - 1), (0, 0)],
    )
    spread = tf.reshape(spread, (cells[0], cells[1] * strides[1], cells[2] * strides[2], outputs))
    margins, starts, lengths = [], [], []
    for axis, side in ((1, height), (2, width)):
        reach = (side - 1) * dilations[axis]
        before = arguments["explicit_paddings"][2 * axis] if padding == "EXPLICIT" else 0
        if padding == "SAME":
            before = tf.maximum((cells[axis] - 1) * strides[axis] + reach + 1 - sizes[axis], 0) // 2
        margins.append((reach, 2 * reach))
        starts.append(before)
        lengths.append(sizes[axis] + reach)
    framed = tf.slice(
        tf.pad(spread, [(0, 0), *margins, (0, 0)]), [0, *starts, 0], [-1, *lengths, -1]
    )
    by_group = tf.reshape(kernel, (height, width, group_inputs, groups, outputs // groups))
    swapped = tf.transpose(by_group, (0, 1, 4, 3, 2))
    flipped = tf.reverse(tf.reshape(swapped, (height, width, outputs // groups, -1)), (0, 1))
    return tf.nn.conv2d(framed, flipped, 1, "VALID", dilations=dilations)


def first_maximum(input: Any, ksize: Any, strides: Any, padding: Any, **_: Any) -> Any:
    """A 3-D max pooling as two 2-D ones, which give a window's gradient to its first maximum.

    TensorFlow's own does that only with oneDNN. Without, each tied cell gets the whole gradient.
    """
    padding = tf.compat.as_str(padding)
    depth, *plane, channels = _sides(input)[1:]
    slices = tf.reshape(input, (-1, *plane, channels))
    slices = tf.nn.max_pool2d(slices, ksize[2:4], strides[2:4], padding)
    rows, columns = _sides(slices)[1:3]
    cells = tf.reshape(slices, (-1, depth, rows * columns, channels))
    cells = tf.nn.max_pool2d(cells, (ksize[1], 1), (strides[1], 1), padding)
    return tf.reshape(cells, (-1, _sides(cells)[1], rows, columns, channels))


def _sides(tensor: Any) -> list[Any]:
    """A tensor's shape, as numbers where they are known without running anything."""
    return [side or tf.shape(tensor)[axis] for axis, side in enumerate(tensor.shape)]


def _channel_count(sizes: Any) -> int | None:
    """The last number in a tensor that holds a shape, if it is known without running anything."""
    if not hasattr(sizes, "numpy") and sizes.op.type in ("Shape", "ShapeN"):
        count: int | None = sizes.op.inputs[sizes.value_index].shape[-1]
        return count
    known = tf.get_static_value(sizes, partial=True)
    return None if known is None else known[-1]


PORTABLE_OPERATIONS = {kind: _portable(kind) for kind in OPERATIONS}


@contextmanager
def _patched() -> Iterator[None]:
    with ExitStack() as undo:
        for kind, (module, name, _) in OPERATIONS.items():
            undo.enter_context(patch.object(module, name, PORTABLE_OPERATIONS[kind]))
        yield


portable_convolutions = SharedOverride(_patched)
