"""Describing a model: a trace of it proposes, and running it decides."""

import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from cnnviz_cli.models.description import Description, Role
from cnnviz_cli.models.heads import DETECTION
from cnnviz_cli.runtime.keras.graph import Trace
from cnnviz_cli.runtime.keras.heads import loss_of
from cnnviz_cli.runtime.keras.network import KerasNetwork, Run, is_group
from cnnviz_cli.runtime.keras.nodes import KerasGraph
from cnnviz_cli.runtime.survey.branches import with_branches
from cnnviz_cli.runtime.survey.heads import read_head
from cnnviz_cli.runtime.survey.layers import TracedLayer, propose_layers
from cnnviz_cli.runtime.survey.layouts import confirmed
from cnnviz_cli.runtime.survey.masks import read_mask
from cnnviz_cli.runtime.survey.stem import measure_stem
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.support.errors import CnnvizError, brief

ROLES: dict[Role, str] = {
    "convolution": r"(Separable|Depthwise)?Conv2D(Transpose)?|LocallyConnected2D",
    "pooling": r"(Adaptive)?(Max|Average)Pooling2D",
}


def survey(network: KerasNetwork) -> Description:
    shape = (1, *network.input.size[::-1], network.input.channels)
    noise = np.random.default_rng(0).random(shape, np.float32)
    samples: list[dict[str, Any]] = []

    def run(images: Floats, keep: bool = True) -> Run:
        found = network(tf.constant(images), keep=keep)
        samples.append(found.outputs)
        if any(one.shape != samples[0][name].shape for name, one in found.outputs.items()):
            raise CnnvizError(f"{network.name} {DETECTION}")  # as many rows as it finds things
        return found

    try:
        plain = run(image := 255 * noise)
        graph = Trace(network, {name: tensor.shape for name, tensor in plain.tensors.items()})
    except Exception as error:  # Keras raises every kind
        raise CnnvizError(
            f"{network.name} does not run on a {network.input.size} picture: {brief(error)}."
        ) from error
    nodes = KerasGraph(graph)
    stem = measure_stem(nodes, network.input.dtype.is_integer)
    if not stem.scales_pixels:
        del plain  # a deep model's maps take hundreds of megabytes
        plain = run(image := noise)
    layers = propose_layers(nodes, _layers(graph, network))
    batches = _batches(network, image, plain)
    if not batches and not _same(network(tf.constant(image)).outputs, plain.outputs, 1e-5):
        raise CnnvizError(
            f"{network.name} is not a pure function of the picture: it gives other numbers each "
            "time, even when not training. Save it without its random layer."
        )
    layers = confirmed(layers, image, plain.tensors, lambda copy: run(copy).tensors)
    # Far out of range, where only a true probability stays within 0–1.
    run(1000 * (noise - 0.5), keep=False)
    heads = []
    for position, name in enumerate(graph.run.outputs):
        values = np.array([np.atleast_1d(sample[name]) for sample in samples], np.float64)
        loss = loss_of(network.loss, name, position)
        if head := read_head(nodes, name, values, loss):
            heads.append(with_branches(head, nodes, layers))
        elif head := read_mask(nodes, layers, name, values, loss):
            heads.append(head)
    return Description(
        network.input.size,
        network.input.channels,
        sum(4 * math.prod(weight.shape) for weight in network.model.weights),
        batches,
        stem,
        tuple(layers),
        tuple(heads),
    )


def _layers(graph: Trace, network: KerasNetwork) -> Iterator[TracedLayer]:
    usual_axis = network.input.channel_axis or 3
    for name, layer in graph.run.layers.items():
        if hasattr(layer, "kernel_size") and hasattr(layer, "data_format"):
            usual_axis = 1 if layer.data_format == "channels_first" else 3
        yield TracedLayer(name, type(layer).__name__, _role(layer), usual_axis)


def _role(layer: Any) -> Role:
    matching = (role for role, types in ROLES.items() if re.fullmatch(types, type(layer).__name__))
    return "group" if is_group(layer) else next(matching, "other")


def _batches(network: KerasNetwork, image: Floats, alone: Run) -> bool:
    try:
        pair = np.concatenate([image, image[:, ::-1] / 2])
        outputs = network(tf.constant(pair), keep=False).outputs
        return _same({name: output[:-1] for name, output in outputs.items()}, alone.outputs, 1e-3)
    except Exception:  # whatever it is, one image at a time works
        return False


def _same(ours: dict[str, Any], theirs: dict[str, Any], share: float) -> bool:
    return all(
        ours[name].shape == output.shape
        and np.allclose(
            ours[name], output, 0, share * np.abs(np.nan_to_num(output)).max(), equal_nan=True
        )
        for name, output in theirs.items()
    )
