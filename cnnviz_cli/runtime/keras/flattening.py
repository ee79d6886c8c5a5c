"""Three-dimensional convolutions and pooling, written as two-dimensional ones for LiteRT.

LiteRT has no 3-D pooling, and no quick 3-D convolution or gradient. Here the slices go into the
batch's axis, where its usual kernels and our gradient rules work on them.
"""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial, reduce
from typing import Any

import numpy as np
import tensorflow as tf

from cnnviz_cli.runtime.keras.convolutions import standing_in

LOWEST = -1e30


def _sample(slices: Any) -> Any:
    """A batch of slices as a batch of one volume."""
    return tf.reshape(slices, (1, *slices.shape))


def _taps(maps: Any, side: int, stride: int, gap: int, padding: Any, fill: float) -> list[Any]:
    """For each cell of a window along the depth: the slices that it meets, as a batch."""
    _, depth, *plane = maps.shape
    span = (side - 1) * gap + 1
    is_same = tf.compat.as_str(padding) == "SAME"
    count = math.ceil(depth / stride) if is_same else (depth - span) // stride + 1
    before = max((count - 1) * stride + span - depth, 0) // 2 if is_same else 0
    after = max(span - 1 + count * stride - depth - before, 0)
    slices = tf.reshape(maps, (depth, *plane))
    padded = tf.pad(slices, [(before, after), *[(0, 0)] * 3], constant_values=fill)
    taps = []
    for start in range(0, span, gap):
        # A slice with a step has a gradient that LiteRT lacks, so each step gets an axis.
        steps = tf.slice(padded, (start, 0, 0, 0), (count * stride, -1, -1, -1))
        first = tf.slice(tf.reshape(steps, (count, stride, -1)), (0, 0, 0), (-1, 1, -1))
        taps.append(tf.reshape(first, (count, *plane)))
    return taps


def _convolution(
    input: Any, filter: Any, strides: Sequence[int], padding: Any, dilations: Any = None, **_: Any
) -> Any:
    """The slices under the kernel become channels."""
    gaps, (side, height, width, inputs, outputs) = dilations or [1] * 5, filter.shape
    if input.shape[-1] != inputs:
        raise NotImplementedError("a grouped 3-D convolution")
    taps = tf.concat(_taps(input, side, strides[1], gaps[1], padding, 0), 3)
    kernel = tf.reshape(tf.transpose(filter, (1, 2, 0, 3, 4)), (height, width, -1, outputs))
    return _sample(
        tf.nn.conv2d(taps, kernel, strides[2:4], tf.compat.as_str(padding), dilations=gaps[2:4])
    )


def _pooled(
    is_maximum: bool,
    input: Any,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: Any,
    **_: Any,
) -> Any:
    """Each slice is pooled by itself, and then neighbouring slices are."""
    along_depth = partial(_along_depth, is_maximum, padding)
    if strides[2] == strides[3]:
        pool = tf.nn.max_pool2d if is_maximum else tf.nn.avg_pool2d
        slices = tf.reshape(input, input.shape[1:])
        maps = _sample(pool(slices, ksize[2:4], strides[2:4], tf.compat.as_str(padding)))
    else:  # our 2-D gradients need one stride, so each axis takes its turn as the depth
        maps = input
        for axis, swap in ((3, (0, 3, 2, 1, 4)), (2, (0, 2, 1, 3, 4))):
            pooled = along_depth(tf.transpose(maps, swap), ksize[axis], strides[axis])
            maps = tf.transpose(pooled, swap)
    return along_depth(maps, ksize[1], strides[1])


def _along_depth(is_maximum: bool, padding: Any, maps: Any, side: int, stride: int) -> Any:
    taps = _taps(maps, side, stride, 1, padding, LOWEST if is_maximum else 0)
    if is_maximum:
        return _sample(reduce(tf.maximum, taps))
    with tf.init_scope():  # padding does not count towards the mean
        ones = np.ones((1, maps.shape[1], 1, 1, 1), np.float32)
        counts = sum(x.numpy() for x in _taps(ones, side, stride, 1, padding, 0))
    return _sample(sum(taps[1:], taps[0]) / counts)


def in_two_dimensions() -> AbstractContextManager[None]:
    """Makes this thread's trace of one sample use the forms above."""
    pools = {"MaxPool3D": partial(_pooled, True), "AvgPool3D": partial(_pooled, False)}
    return standing_in({"Conv3D": _convolution, **pools})
