"""Surveying a Keras model, by presenting a traced call as the survey's framework-free Graph."""

import json
import math
import re
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from cnnviz_cli.models.description import Description, Role
from cnnviz_cli.runtime.keras.graph import Trace
from cnnviz_cli.runtime.keras.network import KerasNetwork, is_group
from cnnviz_cli.runtime.keras.nodes import KerasGraph
from cnnviz_cli.runtime.survey import driver
from cnnviz_cli.runtime.survey.layers import TracedLayer
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.support.errors import CnnvizError, brief

ROLES: dict[Role, str] = {
    "convolution": r"(Separable|Depthwise)?Conv2D(Transpose)?|LocallyConnected2D",
    "pooling": r"(Adaptive)?(Max|Average)Pooling2D",
}


def survey(network: KerasNetwork) -> Description:
    first_image = 255 * driver.noise_image(network.input.size, network.input.channels)
    try:
        # A trace can lose a layer's shape, so one eager call comes first.
        first = network(tf.constant(first_image))
        trace = Trace(network, {name: tensor.shape for name, tensor in first.tensors.items()})
    except Exception as error:  # Keras raises every kind
        raise CnnvizError(
            f"{network.name} does not run on a {network.input.size} picture: {brief(error)}."
        ) from error
    unused = [driver.Sample(first.tensors, first.outputs)]
    del first

    def run(images: Floats, layers: Collection[str]) -> driver.Sample:
        if unused and np.array_equal(images, first_image) and (unused[0].layers or not layers):
            return unused.pop()
        unused[:] = [sample._replace(layers={}) for sample in unused]  # hundreds of megabytes
        found = network(tf.constant(images), keep=bool(layers))
        return driver.Sample(found.tensors, found.outputs)

    return driver.survey(
        driver.Specimen(
            network.name,
            KerasGraph(trace),
            _layers(trace, network),
            run,
            sum(4 * math.prod(weight.shape) for weight in network.model.weights),
            takes_bytes=network.input.dtype.is_integer,
            losses={
                name: _loss_of(network.loss, name, n) for n, name in enumerate(trace.run.outputs)
            },
        )
    )


def _loss_of(loss: Any, name: str, position: int) -> str:
    """Return the loss that `compile` was given for one output, as lower-case text."""
    if isinstance(loss, dict) and loss.get("class_name") == "__tuple__":
        loss = loss["config"]["value"]
    if isinstance(loss, dict) and "class_name" not in loss:
        loss = loss.get(name)
    elif isinstance(loss, list):
        loss = loss[position] if position < len(loss) else None
    return json.dumps(loss).lower()


def _layers(trace: Trace, network: KerasNetwork) -> Iterator[TracedLayer]:
    usual_axis = network.input.channel_axis or 3
    for name, layer in trace.run.layers.items():
        if hasattr(layer, "kernel_size") and hasattr(layer, "data_format"):
            usual_axis = 1 if layer.data_format == "channels_first" else 3
        yield TracedLayer(name, type(layer).__name__, _role(layer), usual_axis)


def _role(layer: Any) -> Role:
    matching = (role for role, types in ROLES.items() if re.fullmatch(types, type(layer).__name__))
    return "group" if is_group(layer) else next(matching, "other")
