"""The Keras tensors that are differentiated: a head's logits, or a layer's channel means."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from cnnviz_cli.models.heads import Head
from cnnviz_cli.runtime.candidates import candidates
from cnnviz_cli.runtime.jobs import PixelGradient
from cnnviz_cli.runtime.keras.gates import is_positive
from cnnviz_cli.runtime.keras.graph import COPIES, RESHAPES, before, sources, upstream
from cnnviz_cli.runtime.keras.network import Run
from cnnviz_cli.runtime.scores import LEAK, MARGIN, cell_shares, class_scores

ACTIVATIONS = ("Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Sigmoid", "Tanh", "Softplus")


def logits_of(head: Head, run: Run) -> Any:
    """Returns a head's logits from a traced call, in the shape that `class_scores` gives."""
    if head.detector:
        outputs = [tf.cast(run.outputs[name], tf.float32) for name in head.detector.outputs]
        return candidates(head, outputs, tf.experimental.numpy)
    output = run.outputs[head.name]
    if head.has_logits and head.final_activation != "bare":
        output = sources(before(output, RESHAPES))[0]  # what goes into that activation
    is_probability = head.has_probabilities and not head.has_logits
    return class_scores(head, tf.cast(output, tf.float32), is_probability, tf.experimental.numpy)


def channel_scores(job: PixelGradient, output: Any, channels_last: Callable[[Any], Any]) -> Any:
    """Returns the tensors with which a filter's picture is optimised.

    Returns:
        The maps to differentiate, each cell's weight in their gradient, each channel's mean output,
            and each channel's mean in those maps. With soft gates the maps are taken before the
            activation.
    """
    maps = objective = channels_last(output)
    spread = shares = cell_shares(job, maps.shape)
    if job.gates == "soft":
        objective = channels_last(_preactivation(output))
        threshold = MARGIN * tf.minimum(tf.reduce_mean(objective, (1, 2), keepdims=True), 0.0)
        spread = shares * (LEAK + (1 - LEAK) * is_positive(tf.nn.relu(objective - threshold)))
    return (
        objective,
        spread,
        *(tf.reduce_sum(values * shares, (1, 2)) for values in (maps, objective)),
    )


def _preactivation(output: Any) -> Any:
    """Returns the input of the activation that made this tensor, or the tensor if none did."""
    last = before(output, COPIES)
    if last.op.type in ACTIVATIONS:
        return sources(last)[0]
    if last.op.type == "Mul":  # swish: x × sigmoid(x), perhaps with a factor inside
        value, gate = sources(last)
        if gate.op.type == "Sigmoid":
            inside = upstream(sources(gate), lambda tensor: tensor.op.type != "Mul")
            return value if value.name in inside else output
    return output
