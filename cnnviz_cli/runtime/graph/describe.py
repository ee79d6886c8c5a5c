"""From a trace to the model's description."""

import re
from typing import Any

import numpy as np
import tensorflow as tf

from cnnviz_cli.models.description import Description, Head, Layer, Role
from cnnviz_cli.runtime.graph.frozen import node_name, open_session
from cnnviz_cli.runtime.graph.heads import Logits, find_logits, loss_of
from cnnviz_cli.runtime.graph.stem import CONVOLUTIONS, measure_stem
from cnnviz_cli.runtime.graph.trace import Tap, Trace
from cnnviz_cli.support.arrays import Floats

ROLES: dict[Role, str] = {
    "convolution": r"(Separable|Depthwise)?Conv2D(Transpose)?|LocallyConnected2D",
    "pooling": r"(Adaptive)?(Max|Average)Pooling2D",
    "layout": r"ZeroPadding2D|Cropping2D|Reshape|Permute|Transpose|ExpandDims",
}


def describe(trace: Trace, loss: Any) -> tuple[Description, dict[str, Logits]]:
    shapes, samples = _shapes_and_samples(trace)
    logits = {
        name: found
        for position, (name, tensor) in enumerate(trace.outputs.items())
        if (found := find_logits(trace.graph, tensor, samples[name], loss_of(loss, name, position)))
    }
    feeding = {name: trace.graph.upstream([found.tensor]) for name, found in logits.items()}
    mirrored = _mirrored_nodes(trace)
    layers = tuple(
        Layer(
            name,
            trace.taps[name].type,
            shape,
            _role(trace.taps[name]),
            tuple(head for head in logits if trace.taps[name].tensor in feeding[head]),
            node_name(trace.taps[name].tensor) in mirrored,
        )
        for name, shape in shapes.items()
    )
    heads = []
    for name, found in logits.items():
        default = _default_layer(trace, [layer for layer in layers if name in layer.heads])
        heads.append(
            Head(
                name,
                found.kind,
                found.units,
                default,
                bypassed=default is not None and _is_bypassed(trace, default, found.tensor),
                has_relu=any(trace.graph.node(t).op in ("Relu", "Relu6") for t in feeding[name]),
                assumed=found.assumed,
            )
        )
    weight_bytes = sum(node.ByteSize() for node in trace.graph.nodes.values())
    stem = measure_stem(trace)
    description = Description(trace.size, trace.channels, weight_bytes, stem, layers, tuple(heads))
    return description, logits


def _shapes_and_samples(trace: Trace) -> tuple[dict[str, tuple[int, ...]], dict[str, Floats]]:
    """Each layer's shape and each output's value, for one image."""
    depends = trace.graph.downstream(trace.input, through_shapes=False)
    taps = [tap for tap in trace.taps.values() if node_name(tap.tensor) in depends]
    shape = (1, trace.size.height, trace.size.width, trace.channels)
    # Weights are fed: as constants they would be copied several times on their way in.
    given = {
        trace.input: np.random.default_rng(0).random(shape, np.float32),
        **trace.graph.large_constants(),
    }
    with tf.Graph().as_default() as graph, open_session(graph, runs_once=True) as session:
        feeds = {name: tf.compat.v1.placeholder(v.dtype, v.shape) for name, v in given.items()}
        names = [*(tap.tensor for tap in taps), *trace.outputs.values()]
        tensors = trace.graph.instantiate(feeds, names)
        sizes, values = session.run(
            ([tf.shape(tensor) for tensor in tensors[: len(taps)]], tensors[len(taps) :]),
            {feeds[name]: value for name, value in given.items()},
        )
    shapes = {
        tap.name: tuple(
            map(int, size[[2, 3, 1]] if tap.channels_first and len(size) == 4 else size[1:])
        )
        for tap, size in zip(taps, sizes, strict=True)
        if len(size) > 1
    }
    return shapes, {
        name: np.atleast_1d(v)[0] for name, v in zip(trace.outputs, values, strict=True)
    }


def _role(tap: Tap) -> Role:
    if tap.is_group:
        return "group"
    return next((role for role, types in ROLES.items() if re.fullmatch(types, tap.type)), "other")


def _default_layer(trace: Trace, feeding: list[Layer]) -> str | None:
    """The last map larger than 1×1, under the name of the layer that made it, not of a Dropout."""
    maps = [
        layer for layer in feeding if layer.is_spatial and layer.role not in ("group", "layout")
    ]
    maps = [layer for layer in maps if not layer.mirrored]
    if not maps or not any(x.role == "convolution" and not x.mirrored for x in feeding):
        return None
    last = trace.taps[maps[-1].name].tensor
    return next(layer.name for layer in maps if trace.taps[layer.name].tensor == last)


def _mirrored_nodes(trace: Trace) -> set[str]:
    """All that follows a flip or a quarter turn, as in test-time augmentation."""
    graph, found = trace.graph, set()

    def constant(tensor: str) -> list[int]:
        node = graph.node(tensor)
        return (
            np.ravel(tf.make_ndarray(node.attr["value"].tensor)).tolist()
            if node.op == "Const"
            else []
        )

    for name in graph.downstream(trace.input, through_shapes=False):
        node = graph.nodes[name]
        if node.op == "ReverseV2":
            flips = any(axis % 4 in (1, 2) for axis in constant(node.input[1]))
        elif node.op == "StridedSlice":
            steps = constant(node.input[3])
            flips = any(
                step < 0 for step in (steps[:-1] if node.attr["ellipsis_mask"].i else steps[:3])
            )
        else:
            flips = node.op == "Transpose" and constant(node.input[1]) == [0, 2, 1, 3]
        # Further in, the same operations shuffle attention heads rather than turn pictures.
        if flips and not any(graph.node(t).op in CONVOLUTIONS for t in graph.upstream(node.input)):
            found |= graph.downstream(name)
    return found


def _is_bypassed(trace: Trace, layer: str, logits: str) -> bool:
    values = trace.graph.downstream(trace.input, through_shapes=False)
    walls = {f"{name}:0" for name in trace.graph.nodes if name not in values}
    return trace.input in trace.graph.upstream([logits], {trace.taps[layer].tensor, *walls})
