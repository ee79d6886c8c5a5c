"""Replacements for TensorFlow's gradients, as tables for `Graph.gradient_override_map`."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from cnnviz_cli.runtime.jobs import Gates
from cnnviz_cli.runtime.scores import SOFTNESS

GATES: dict[Gates, dict[str, str]] = {"true": {}, "guided": {}, "soft": {}}
UNSATURATED: dict[str, str] = {}
UNSTOPPED = {"StopGradient": "Identity"}
HUGE = 1e30

Rule = Callable[[Any, Any], Any]


def rule(table: dict[str, str], *op_types: str) -> Callable[[Rule], Rule]:
    """Return a decorator that registers a gradient function and enters it in a table.

    Args:
        table: Maps each type of operation to the name of its gradient function.
        op_types: The types that get this gradient.
    """

    def register(function: Rule) -> Rule:
        name = f"Cnnviz{function.__name__}{'_'.join(op_types)}"
        tf.RegisterGradient(name)(function)
        table.update(dict.fromkeys(op_types, name))
        return function

    return register


def is_positive(magnitude: Any) -> Any:
    """Return 1 where a non-negative tensor is above 0. LiteRT does this quicker than `>`."""
    return tf.maximum(tf.minimum(magnitude * HUGE, 1.0), -1.0)


def relu(op: Any, gradient: Any) -> Any:
    """The true gradient of ReLU and ReLU6, in plain operations."""
    output = op.outputs[0]
    return gradient * is_positive(output if op.type == "Relu" else output * (6.0 - output))


@rule(GATES["guided"], "Relu", "Relu6")
def _guided_relu(op: Any, gradient: Any) -> Any:
    """Guided backpropagation (Springenberg et al., 2015): pass back only positive gradients."""
    return relu(op, tf.nn.relu(gradient))


@rule(GATES["soft"], "Relu", "Relu6")
def _soft_relu(op: Any, gradient: Any) -> Any:
    """Pass gradients through a sigmoid gate. Hard gates would make deep filters draw as noise."""
    values = op.inputs[0]
    if values.shape.rank != 4 or values.shape[1:3] == (1, 1):  # one cell has no deviation
        return relu(op, gradient)
    centred = values - tf.reduce_mean(values, (1, 2), keepdims=True)
    sharpness = 1 / (SOFTNESS * tf.reduce_mean(tf.abs(centred), (1, 2), keepdims=True) + 1e-20)
    gate = tf.sigmoid(values * sharpness)
    return gradient * (gate if op.type == "Relu" else gate - tf.sigmoid((values - 6) * sharpness))


@rule(UNSATURATED, "Sigmoid")
def _sigmoid(op: Any, gradient: Any) -> Any:
    """Use σ(x) σ(−x). TensorFlow's σ (1 − σ) is 0 once σ rounds to 1, in a confident model."""
    return gradient * op.outputs[0] * tf.sigmoid(-op.inputs[0])
