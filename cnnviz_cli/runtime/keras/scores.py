"""The numbers that are differentiated: a head's logits, or a layer's channel means."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from cnnviz_cli.models.heads import ROUNDING, TINY, Head
from cnnviz_cli.runtime.jobs import PixelGradient
from cnnviz_cli.runtime.keras.gates import is_positive
from cnnviz_cli.runtime.keras.graph import COPIES, before, sources, upstream
from cnnviz_cli.runtime.keras.heads import unsquashed
from cnnviz_cli.runtime.keras.network import Run
from cnnviz_cli.runtime.scores import LEAK, MARGIN, cell_shares

ACTIVATIONS = ("Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Sigmoid", "Tanh", "Softplus")


def logits_of(head: Head, run: Run) -> Any:
    """One for each class, which `Head.probabilities` turns into the model's own; or the values.

    A segmenter's are batch × rows × columns × classes.
    """
    output = run.outputs[head.name]
    if head.has_logits and head.ending != "bare":
        output = unsquashed(output)
    shape, axis = [-1, *head.grid], head.channel_axis if head.grid else 1
    scores = tf.cast(tf.reshape(output, (*shape[:axis], head.units, *shape[axis:])), tf.float32)
    if axis < len(shape):
        scores = tf.experimental.numpy.moveaxis(scores, axis, 3)
    if head.kind == "softmax" and not head.has_logits:
        # The winner as 1 less the others, whose gradients do not vanish when it rounds to 1.
        rest = 1 - tf.reduce_sum(scores, -1, keepdims=True)
        scores = tf.math.log(scores + tf.cast(scores > 0.5, tf.float32) * rest + TINY)
    elif head.has_probabilities and not head.has_logits:
        scores = tf.math.log(scores + TINY) - tf.math.log(1 - scores + ROUNDING)
    # A lone unit speaks for class 1, and its negation for class 0.
    return tf.concat([-scores, scores], -1) if head.kind == "binary" else scores


def channel_scores(job: PixelGradient, output: Any, channels_last: Callable[[Any], Any]) -> Any:
    """The maps to differentiate, the weight of each of their cells, and the two kinds of mean."""
    maps = climbed = channels_last(output)
    spread = shares = cell_shares(job, maps.shape)
    if job.gates == "soft":
        climbed = channels_last(_preactivation(output))
        threshold = MARGIN * tf.minimum(tf.reduce_mean(climbed, (1, 2), keepdims=True), 0.0)
        spread = shares * (LEAK + (1 - LEAK) * is_positive(tf.nn.relu(climbed - threshold)))
    return climbed, spread, *(tf.reduce_sum(one * shares, (1, 2)) for one in (maps, climbed))


def _preactivation(output: Any) -> Any:
    last = before(output, COPIES)
    if last.op.type in ACTIVATIONS:
        return sources(last)[0]
    if last.op.type == "Mul":  # swish: x × sigmoid(x), perhaps with a factor inside
        value, gate = sources(last)
        if gate.op.type == "Sigmoid":
            inside = upstream(sources(gate), lambda tensor: tensor.op.type != "Mul")
            return value if value.name in inside else output
    return output
