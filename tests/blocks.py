"""Random blocks for small models whose right answer is known.

Each works on a map of two channels, the redness and the blueness of the picture, and keeps the
evidence where it is: every kernel is symmetric and peaks in its middle.
"""

import keras
import numpy as np
from hypothesis import strategies as st
from keras import layers, ops

SMALLEST_MAP, COARSEST_STRIDE = 7, 6


def bump(side):
    line = 1 + np.minimum(np.arange(side), np.arange(side)[::-1])
    return np.outer(line, line) / line.sum() ** 2


def weighted(layer, x, kernel):
    y = layer(x)
    layer.set_weights([np.float32(kernel)])
    return y


def convolution(x, side, stride=1, padding="same", dilation=1, kind=layers.Conv2D):
    options = {"padding": padding, "dilation_rate": dilation, "use_bias": False}
    layer = kind(2, side, stride, activation="relu", **options)
    return weighted(layer, x, bump(side)[..., None, None] * np.eye(2))


def depthwise(x, side, stride, padding):
    layer = layers.DepthwiseConv2D(side, stride, padding, use_bias=False)
    return weighted(layer, x, bump(side)[..., None, None] * np.ones((2, 1)))


def nested(x):
    inner = keras.Input(x.shape[1:])
    return keras.Model(inner, convolution(layers.ZeroPadding2D(((2, 0), (0, 3)))(inner), 3))(x)


def excited(x):
    return x * ops.sigmoid(layers.GlobalAveragePooling2D(keepdims=True)(x))


def rounded(x):
    return x + ops.stop_gradient(ops.round(x * 64) / 64 - x)


def channels_first(x):
    turned = layers.Permute((3, 1, 2))(x)
    pool = layers.AveragePooling2D(3, 1, "same", data_format="channels_first")
    return layers.Permute((2, 3, 1))(pool(turned))


def joined(x):
    both = layers.Concatenate()([convolution(x, 2), convolution(x, 5)])
    return weighted(layers.Dense(2, use_bias=False), both, np.tile(np.eye(2), (2, 1)) / 2)


def cropped(x, *eighths):
    top, bottom, left, right = (x.shape[1 + i // 2] * n // 8 for i, n in enumerate(eighths))
    return layers.Cropping2D(((top, bottom), (left, right)))(x)


def padded(x, top, bottom, left, right):
    return layers.ZeroPadding2D(((top, bottom), (left, right)))(x)


strides, paddings = st.integers(1, 2), st.sampled_from(["same", "valid"])
# By name: the block, its arguments, and which of them is a stride.
LINEAR = {
    "convolution": (convolution, [st.integers(2, 5), strides, paddings], 1),
    "depthwise": (depthwise, [st.integers(2, 5), strides, paddings], 1),
    "dilated": (lambda x, padding: convolution(x, 3, 1, padding, 2), [paddings], None),
    "average": (
        lambda x, *window: layers.AveragePooling2D(*window)(x),
        [st.integers(2, 3), strides, paddings],
        1,
    ),
    "transposed": (
        lambda x, side, padding: convolution(x, side, 2, padding, kind=layers.Conv2DTranspose),
        [st.integers(3, 4), paddings],
        None,
    ),
    "crop": (cropped, [st.integers(0, 2)] * 4, None),
    "pad": (padded, [st.integers(0, 9)] * 4, None),
    "flip": (ops.flip, [st.integers(1, 2)], None),
    "reverse": (lambda x: x[:, ::-1, ::-1], [], None),
    "transpose": (lambda x: layers.Permute((2, 1, 3))(x), [], None),
    "residual": (lambda x: (x + convolution(x, 3)) / 2, [], None),
    "nested": (nested, [], None),
    "channels first": (channels_first, [], None),
    "joined": (joined, [], None),
}
BLOCKS = LINEAR | {
    "maximum": (
        lambda x, *window: layers.MaxPooling2D(*window)(x),
        [st.integers(2, 3), strides, paddings],
        1,
    ),
    "upsampled": (
        lambda x, how: layers.UpSampling2D(interpolation=how)(x),
        [st.sampled_from(["nearest", "bilinear"])],
        None,
    ),
    "resized": (lambda x: layers.Resizing(x.shape[1] + 3, x.shape[2] - 2)(x), [], None),
    "centre": (lambda x: layers.CenterCrop(x.shape[1] - 2, x.shape[2] - 3)(x), [], None),
    "excited": (excited, [], None),
    "rounded": (rounded, [], None),
    "normalised": (lambda x: layers.BatchNormalization()(x), [], None),
    "dropout": (lambda x: layers.SpatialDropout2D(0.5)(x), [], None),
}


def chains(table, most):
    steps = [st.tuples(st.just(name), *table[name][1]) for name in table]
    return st.lists(st.one_of(steps), max_size=most)


def build(x, chain, stride=1):
    """The map after these blocks, less any that leave too little of it; and its coarsest stride."""
    for name, *arguments in chain:
        block, _, position = BLOCKS[name]
        step = 1 if position is None else arguments[position]
        if stride * step <= COARSEST_STRIDE:
            y = block(x, *arguments)
            if SMALLEST_MAP <= min(y.shape[1:3]) <= max(y.shape[1:3]) <= 160:
                x, stride = y, stride * step
    return x, stride
