"""The backward pass that is added to a .tflite file, against TensorFlow's tape."""

import numpy as np
import pytest
import tensorflow as tf

from cnnviz_cli.runtime.exported.backward import Backward, checked
from cnnviz_cli.runtime.litert.program import CompiledProgram
from cnnviz_cli.runtime.tflite.tape import TfliteTape


def kernel(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def convolutions(x):
    yield tf.nn.relu6(tf.nn.conv2d(x, kernel(3, 3, 4, 5), 2, "SAME"))
    yield tf.nn.relu(tf.nn.atrous_conv2d(x, kernel(3, 2, 4, 5), 2, "SAME"))
    yield tf.nn.conv2d(x, kernel(1, 1, 4, 5), 2, "VALID")
    yield tf.nn.conv2d(x, kernel(2, 3, 4, 6), (1, 2), "VALID")
    yield tf.nn.depthwise_conv2d(x, kernel(3, 3, 4, 1), (1, 2, 2, 1), "SAME")
    yield tf.nn.depthwise_conv2d(x, kernel(3, 3, 4, 2), (1, 1, 1, 1), "VALID")
    yield tf.nn.conv2d_transpose(x, kernel(3, 3, 2, 4), (1, 18, 16, 2), 2)
    yield tf.nn.conv3d(
        tf.reshape(x, (1, 3, 6, 4, 4)), kernel(2, 3, 3, 4, 2), (1, 1, 2, 2, 1), "SAME"
    )


def poolings(x):
    yield tf.nn.max_pool2d(x, 3, 2, "SAME")
    yield tf.nn.max_pool2d(x, (5, 2), 1, "VALID")
    yield tf.nn.avg_pool2d(x, 3, 2, "SAME")
    yield tf.reduce_mean(x, (1, 2)) * tf.reduce_max(x, (1, 2)) + tf.reduce_sum(x, 2, True)
    yield tf.image.resize(x, (13, 5))
    yield tf.image.resize(x, (18, 16), "nearest")


def moves(x):
    yield tf.pad(x, [(0, 0), (1, 2), (0, 1), (0, 0)], constant_values=3)
    yield tf.pad(x, [(0, 0), (2, 2), (1, 1), (0, 0)], "REFLECT")
    yield tf.concat([x[:, 1::2, ::2], tf.split(x, 2, 3)[1][:, :4, 4:]], -1)
    yield tf.stack(tf.unstack(tf.transpose(x, (0, 3, 1, 2)), axis=1)[:2], 2)
    yield tf.nn.depth_to_space(x[:, ::-1], 2)


def functions(x):
    yield x * tf.sigmoid(x) - tf.nn.leaky_relu(x) / (2 + tf.tanh(x[..., :1]))
    yield x * tf.nn.relu6(x + 3) / 6 + tf.nn.gelu(x) + tf.nn.elu(x) + tf.maximum(x, 0.3)
    mean, variance = tf.nn.moments(x, [3], keepdims=True)
    yield (x - mean) * tf.math.rsqrt(variance + 0.01) + tf.math.l2_normalize(x, -1)
    yield tf.nn.softmax(x @ tf.transpose(x, (0, 1, 3, 2))) @ x
    yield tf.nn.log_softmax(tf.matmul(x, x[..., :2], transpose_a=True))
    yield tf.nn.relu(tf.reshape(x, (1, -1)) @ kernel(288, 7) + kernel(7))


@pytest.mark.parametrize("parts", [convolutions, poolings, moves, functions])
def test_each_kind_of_operation(parts):
    def network(x):
        return tf.concat([tf.reshape(part, [-1]) for part in parts(x)], 0)

    def load(file):
        return CompiledProgram(file, lambda: 1)

    rng = np.random.default_rng(0)
    sample, image = rng.standard_normal((2, 1, 9, 8, 4), np.float32)
    traced = tf.function(network, autograph=False).get_concrete_function(tf.constant(image))
    file = tf.lite.TFLiteConverter.from_concrete_functions([traced], tf.Module()).convert()
    files = checked(TfliteTape(file, [sample], load), 1, [[sample]])
    pull_back = Backward(load(files.forwards), load(files.backwards), files.kept)([image])[1]
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x := tf.constant(image))
        outputs = list(parts(x))
    for number, output in enumerate(outputs):
        weights = [rng.standard_normal(y.shape, np.float32) * (y is output) for y in outputs]
        expected = tf.convert_to_tensor(tape.gradient(output, x, tf.constant(weights[number])))
        (found,) = pull_back([np.concatenate(weights, None)])
        assert np.linalg.norm(found - expected) < 0.005 * np.linalg.norm(expected), number
