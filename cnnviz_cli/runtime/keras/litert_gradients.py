"""Gradients written in the plain operations that LiteRT has, and runs quickly.

TensorFlow's own are fused kernels (ReluGrad, MaxPoolGrad, …) that do not convert. These give the
same numbers for one image with channels last. The converter folds what they do to kernels.
"""

import itertools
import math
from typing import Any

import numpy as np
import tensorflow as tf

from cnnviz_cli.runtime.keras.graph import upstream
from cnnviz_cli.runtime.keras.programs import HUGE, UNSATURATED, is_positive, relu, rule
from cnnviz_cli.runtime.keras.survey import KerasWindow

PORTABLE = dict(UNSATURATED)
SELU_SCALE, SELU_ALPHA = 1.0507009873554805, 1.6732632423543772  # Klambauer et al., 2017

rule(PORTABLE, "Relu", "Relu6")(relu)


@rule(PORTABLE, "LeakyRelu")
def _leaky_relu(op: Any, gradient: Any) -> Any:
    slope = op.get_attr("alpha")
    return gradient * (slope + (1 - slope) * is_positive(tf.nn.relu(op.inputs[0])))


@rule(PORTABLE, "Elu")
def _elu(op: Any, gradient: Any) -> Any:
    return gradient * (tf.minimum(op.outputs[0], 0.0) + 1)


@rule(PORTABLE, "Selu")
def _selu(op: Any, gradient: Any) -> Any:
    below = is_positive(tf.nn.relu(-op.outputs[0]))
    return gradient * (SELU_SCALE + below * (op.outputs[0] + SELU_SCALE * (SELU_ALPHA - 1)))


@rule(PORTABLE, "Softplus")
def _softplus(op: Any, gradient: Any) -> Any:
    return gradient * tf.sigmoid(op.inputs[0])


@rule(PORTABLE, "Tanh")
def _tanh(op: Any, gradient: Any) -> Any:
    return gradient * (1 - op.outputs[0] * op.outputs[0])


@rule(PORTABLE, "Rsqrt")
def _rsqrt(op: Any, gradient: Any) -> Any:
    return gradient * -0.5 * op.outputs[0] * op.outputs[0] * op.outputs[0]


@rule(PORTABLE, "Sqrt")
def _sqrt(op: Any, gradient: Any) -> Any:
    return gradient * 0.5 / op.outputs[0]


@rule(PORTABLE, "FusedBatchNormV3")
def _batch_norm(op: Any, gradient: Any, *_statistics: Any) -> Any:
    _require(not op.get_attr("is_training"), op)
    _, scale, _, _, variance = op.inputs
    return [gradient * (scale * tf.math.rsqrt(variance + op.get_attr("epsilon"))), *[None] * 4]


@rule(PORTABLE, "MaxPool")
def _max_pool(op: Any, gradient: Any) -> Any:
    """Give each window's gradient to its first maximum, as TensorFlow does."""
    window = _window(op)
    stride, channels = window.strides[0], op.inputs[0].shape[3]
    rows, columns = op.outputs[0].shape[1:3]
    spare = [(side - 1) // stride for side in window.kernel]
    covered = (stride * (rows + spare[0]), stride * (columns + spare[1]))
    padded = _reframe(op.inputs[0], [-n for n in window.before], covered, fill=-HUGE)
    phases = tf.nn.space_to_depth(padded, stride) if stride > 1 else padded
    shares: list[list[Any]] = [[] for _ in range(stride * stride)]
    for y, x in itertools.product(*map(range, window.kernel)):
        (down, phase_y), (across, phase_x) = divmod(y, stride), divmod(x, stride)
        phase = phase_y * stride + phase_x
        share = gradient
        if [y + 1, x + 1] != window.kernel:  # the last cell takes what is left
            corner = (0, down, across, phase * channels)
            cell = tf.slice(phases, corner, (-1, rows, columns, channels))
            gradient = share * is_positive(op.outputs[0] - cell)
            share -= gradient
        shares[phase].append(_reframe(share, (-down, -across), phases.shape[1:3]))
    nothing = tf.zeros((*phases.shape[:3], channels))
    joined = tf.concat([sum(parts[1:], parts[0]) if parts else nothing for parts in shares], 3)
    return _reframe(_interleave(joined, stride), window.before, window.input)


@rule(PORTABLE, "AvgPool")
def _average_pool(op: Any, gradient: Any) -> Any:
    window = _window(op)
    inside = []  # padding does not count towards the mean
    for cells, side, before, length in zip(
        op.outputs[0].shape[1:3], window.kernel, window.before, window.input, strict=True
    ):
        starts = np.arange(cells) * window.strides[0] - before
        inside.append(np.minimum(starts + side, length) - np.maximum(starts, 0))
    share = (1 / np.outer(*inside)).astype(np.float32)[None, :, :, None]
    ones = np.ones((*window.kernel, op.inputs[0].shape[3], 1), np.float32)
    return _depthwise_transpose(gradient * share, ones, window)


@rule(PORTABLE, "DepthwiseConv2dNative")
def _depthwise(op: Any, gradient: Any) -> Any:
    window, (_, _, channels, multiplier) = _window(op), op.inputs[1].shape
    flat = tf.reshape(op.inputs[1], (*window.kernel, channels * multiplier, 1))
    spread = _depthwise_transpose(gradient, flat, window)
    if multiplier > 1:
        spread = tf.reduce_sum(tf.reshape(spread, (-1, *window.input, channels, multiplier)), 4)
    return [spread, None]


@rule(PORTABLE, "Conv2D")
def _convolution(op: Any, gradient: Any) -> Any:
    """The gradient at a convolution's input, in whichever form is quickest for its shape."""
    window = _window(op)
    gradient, kernel = _scale_moved_to_kernel(gradient, op.inputs[1])
    stride, (inputs, outputs) = window.strides[0], kernel.shape[2:]
    if (groups := op.inputs[0].shape[3] // inputs) > 1:
        by_group = tf.reshape(kernel, (*window.kernel, inputs, groups, outputs // groups))
        swapped = tf.transpose(by_group, (0, 1, 4, 3, 2))
        kernel = tf.reverse(tf.reshape(swapped, (*window.kernel, outputs // groups, -1)), (0, 1))
        return [tf.nn.conv2d(_framed_for_transpose(gradient, window), kernel, 1, "VALID"), None]
    if window.kernel == [1, 1]:
        mixed = tf.nn.conv2d(gradient, tf.transpose(kernel, (0, 1, 3, 2)), 1, "VALID")
        return [_reframe(_spread(mixed, stride), window.before, window.input), None]
    if stride > 1 and inputs > 4:
        return [_transpose_by_phase(gradient, kernel, window), None]
    # One plain convolution yields all stride² phases of the input, which fills the vector
    # registers that a convolution per phase onto three channels would leave idle.
    taps = [math.ceil(side / stride) for side in window.kernel]
    whole = tf.pad(kernel, [(0, -side % stride) for side in window.kernel] + [(0, 0)] * 2)
    phased = tf.reverse(tf.reshape(whole, (taps[0], stride, taps[1], stride, inputs, -1)), (0, 2))
    phased = tf.reshape(tf.transpose(phased, (0, 2, 5, 1, 3, 4)), (*taps, outputs, -1))
    offset = [before % stride for before in window.before]
    start = [before // stride - n + 1 for before, n in zip(window.before, taps, strict=True)]
    size = [math.ceil((offset[i] + window.input[i]) / stride) + taps[i] - 1 for i in (0, 1)]
    phases = tf.nn.conv2d(_reframe(gradient, start, size), phased, 1, "VALID")
    return [_reframe(_interleave(phases, stride), offset, window.input), None]


def _scale_moved_to_kernel(gradient: Any, kernel: Any) -> tuple[Any, Any]:
    """Fold a batch norm's factor on the gradient into the kernel, where it costs nothing."""
    if gradient.op.type == "Mul":
        scaled, factor = gradient.op.inputs
        per_channel = factor.shape.num_elements() == factor.shape[-1:].num_elements()
        if per_channel and scaled.shape == gradient.shape and is_constant(factor):
            return scaled, kernel * tf.reshape(factor, [-1])
    return gradient, kernel


def _transpose_by_phase(gradient: Any, kernel: Any, window: KerasWindow) -> Any:
    """Use one plain convolution for each phase. XNNPACK's transposed one is a third as quick."""
    stride = window.strides[0]
    cells = [math.ceil((window.before[i] + window.input[i]) / stride) for i in (0, 1)]
    phases = []
    for y, x in itertools.product(range(stride), repeat=2):
        if y >= window.kernel[0] or x >= window.kernel[1]:
            phases.append(tf.zeros((gradient.shape[0], *cells, kernel.shape[2])))
            continue
        taps = tf.transpose(tf.reverse(kernel[y::stride, x::stride], (0, 1)), (0, 1, 3, 2))
        reach = [side - 1 for side in taps.shape[:2]]
        framed = _reframe(gradient, [-n for n in reach], np.add(cells, reach).tolist())
        phases.append(tf.nn.conv2d(framed, taps, 1, "VALID"))
    return _reframe(_interleave(tf.concat(phases, 3), stride), window.before, window.input)


def _framed_for_transpose(gradient: Any, window: KerasWindow) -> Any:
    """Spread and pad a gradient, ready for a plain convolution with the flipped kernel."""
    start = [window.before[i] - window.kernel[i] + 1 for i in (0, 1)]
    size = [window.input[i] + window.kernel[i] - 1 for i in (0, 1)]
    return _reframe(_spread(gradient, window.strides[0]), start, size)


def _depthwise_transpose(gradient: Any, kernel: Any, window: KerasWindow) -> Any:
    framed = _framed_for_transpose(gradient, window)
    return tf.nn.depthwise_conv2d(framed, tf.reverse(kernel, (0, 1)), (1, 1, 1, 1), "VALID")


def _spread(maps: Any, stride: int) -> Any:
    """Put stride − 1 zeros after every cell, in both directions."""
    if stride == 1:
        return maps
    _, rows, columns, channels = maps.shape
    gaps = ((0, 0), (0, stride - 1), (0, 0), (0, (stride - 1) * channels))
    spread = tf.pad(tf.reshape(maps, (-1, 1, columns, channels)), gaps)
    return tf.reshape(spread, (-1, stride * rows, stride * columns, channels))


def _interleave(phases: Any, stride: int) -> Any:
    return tf.nn.depth_to_space(phases, stride) if stride > 1 else phases


def is_constant(tensor: Any) -> bool:
    fed = (source for source in upstream([tensor]).values() if source.op.type == "Placeholder")
    return all(source.dtype == tf.resource for source in fed)


def _window(op: Any) -> KerasWindow:
    window = KerasWindow(op, op.inputs[0].shape, op.outputs[0].shape)
    is_regular = window.span == window.kernel and len(set(window.strides)) == 1
    _require(is_regular and window.channel_axis == 3, op)
    return window


def _require(condition: bool, op: Any) -> None:
    if not condition:
        raise NotImplementedError(f"no portable gradient for this form of {op.type}")


def _reframe(maps: Any, start: Any, size: Any, fill: float = 0.0) -> Any:
    """Cut out the window of `size` at `start`, with `fill` where it reaches outside the maps."""
    padding = [(max(-start[i], 0), max(start[i] + size[i] - maps.shape[1 + i], 0)) for i in (0, 1)]
    if any(map(any, padding)):
        maps = tf.pad(maps, ((0, 0), *padding, (0, 0)), constant_values=fill)
    if tuple(maps.shape[1:3]) == tuple(size):
        return maps
    return tf.slice(maps, (0, max(start[0], 0), max(start[1], 0), 0), (-1, *size, -1))
