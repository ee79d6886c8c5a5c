"""Three-dimensional convolutions and pooling, written as two-dimensional ones for LiteRT.

LiteRT has no 3-D pooling, and no quick 3-D convolution or gradient. Here the slices go into the
batch's axis, where its usual kernels and our gradient rules work on them.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

import numpy as np
import tensorflow as tf

from cnnviz_cli.runtime.keras.convolutions import STAND_INS
from cnnviz_cli.runtime.keras.programs import is_positive

LOWEST = -1e30
TIED = 1e-5  # TensorFlow takes a value this near to the maximum as equal to it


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
    pool = tf.nn.max_pool2d if is_maximum else tf.nn.avg_pool2d
    slices = tf.reshape(input, input.shape[1:])
    maps = _sample(pool(slices, ksize[2:4], strides[2:4], tf.compat.as_str(padding)))
    taps = _taps(maps, ksize[1], strides[1], 1, padding, LOWEST if is_maximum else 0)
    if is_maximum:
        return _sample(reduce(tf.maximum, taps))
    with tf.init_scope():  # padding does not count towards the mean
        ones = np.ones((1, maps.shape[1], 1, 1, 1), np.float32)
        counts = sum(x.numpy() for x in _taps(ones, ksize[1], strides[1], 1, padding, 0))
    return _sample(sum(taps[1:], taps[0]) / counts)


def _max_pooling(input: Any, ksize: Sequence[int], strides: Sequence[int], **more: Any) -> Any:
    """Unlike its 2-D pooling, TensorFlow's gives a window's gradient to all of its maxima."""
    if list(ksize) != list(strides):  # the check against the live model finds any such ties
        return _pooled(True, input, ksize, strides, **more)

    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def pooling(maps: Any) -> Any:
        maxima = _pooled(True, maps, ksize, strides, **more)

        def backwards(gradient: Any) -> Any:
            slices, sides = tf.reshape(maps, maps.shape[1:]), ksize[1:4]
            is_below = is_positive(
                tf.nn.relu(_repeated(maxima, sides, maps, more["padding"]) - slices - TIED)
            )
            return _sample(_repeated(gradient, sides, maps, more["padding"]) * (1 - is_below))

        return maxima, backwards

    return pooling(input)


def _repeated(pooled: Any, sides: Sequence[int], like: Any, padding: Any) -> Any:
    """Gives each cell of `like` the value of the window that holds it, as a batch of slices."""
    _, depth, rows, columns, channels = pooled.shape
    whole = np.multiply((depth, rows, columns), sides).tolist()
    wide = tf.image.resize(tf.reshape(pooled, pooled.shape[1:]), whole[1:], "nearest")
    deep = tf.reshape(tf.concat([wide] * sides[0], 1), (*whole, channels))
    spare = np.subtract(whole, like.shape[1:4])
    if tf.compat.as_str(padding) == "SAME":
        return tf.slice(deep, (*spare // 2, 0), like.shape[1:])
    return tf.pad(deep, [*((0, -cells) for cells in spare), (0, 0)])


@contextmanager
def in_two_dimensions() -> Iterator[None]:
    """Makes this thread's trace of one sample use the forms above."""
    pools = {"MaxPool3D": _max_pooling, "AvgPool3D": partial(_pooled, False)}
    forms: dict[str, Any] = {"Conv3D": _convolution, **pools}
    token = STAND_INS.set(forms)
    try:
        yield
    finally:
        STAND_INS.reset(token)
