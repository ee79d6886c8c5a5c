"""The graphs that draw a filter or a class."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from cnnviz_cli.runtime.graph.frozen import FrozenGraph
from cnnviz_cli.runtime.graph.gradients import SOFT, is_positive
from cnnviz_cli.runtime.graph.stages import Stage, StageBuilder, gradient_of, placeholder
from cnnviz_cli.runtime.graph.trimming import trimmed
from cnnviz_cli.runtime.graph.windows import reframe
from cnnviz_cli.runtime.jobs import Ascent, UnsupportedSizeError
from cnnviz_cli.support.errors import brief

ACTIVATIONS = ("Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Sigmoid", "Tanh", "Softplus")
BORDER = 2
# The weight of cells that do not fire. Without the difference, an edge filter's mean is flat.
LEAK = 0.1
# A flat map equals its own mean, and rounding must not decide whether it fires.
MARGIN = 1.0001


def ascent_stages(builder: StageBuilder, job: Ascent) -> list[Stage]:
    with tf.Graph().as_default() as whole:
        images = builder.images()
        target, drive = _target_and_drive(builder, job, images)
        emphasis = None
        if job.layer and job.soft:
            threshold = MARGIN * tf.minimum(tf.reduce_mean(drive, (1, 2), keepdims=True), 0.0)
            target, drive = _interior(target), _interior(drive)
            emphasis = LEAK + (1 - LEAK) * is_positive(tf.nn.relu(drive - threshold))
        elif job.layer:
            # Soft gates average over whole maps, so only hard ones can do with a part.
            target = drive = _interior(target, trimmed if builder.portable else reframe)
        weights = placeholder(target.shape)
        gradient = gradient_of(drive, images, weights if emphasis is None else weights * emphasis)
    graph = FrozenGraph(whole.as_graph_def())
    steady = graph.downstream(weights.name) - graph.downstream(images.name)
    names = graph.taken_from(steady, [graph.origin(gradient.name)])
    state = [whole.get_tensor_by_name(name) for name in names]
    start = _cut(graph, [weights], state)
    if job.soft:
        return [start, _cut(graph, [images, *state], [gradient, target, drive])]
    return [start, _cut(graph, [images, *state], [gradient]), _cut(graph, [images], [target])]


def _target_and_drive(builder: StageBuilder, job: Ascent, images: Any) -> list[Any]:
    trace, head = builder.trace, str(job.head)
    name = trace.taps[job.layer].tensor if job.layer else builder.logits[head].tensor
    names = [name, _before_activation(trace.graph, name) if job.soft and job.layer else name]
    shape = _shape_for_one(builder, name, None if job.layer else builder.logits[head].units)
    tensors = builder.run(images, names, SOFT if job.soft else {})
    if not job.layer:
        return [builder.units(head, tensors[0])] * 2
    for tensor in tensors:  # a Dense layer on a map hides its size, while the batch's is unknown
        tensor.set_shape([None, *shape])
    return [builder.channels_last(job.layer, tensor) for tensor in tensors]


def _shape_for_one(builder: StageBuilder, tensor: str, units: int | None) -> Any:
    """Refuses a size that leaves nothing, or that a fixed Reshape folds into the batch."""
    try:
        with tf.Graph().as_default():
            (output,) = builder.run(builder.images(single=True), [tensor])
    except ValueError as error:
        raise UnsupportedSizeError(builder.trace.size, brief(error)) from error
    count = output.shape.num_elements()  # None where it is not known before running
    is_one_map = bool(count) and output.shape[0] == 1
    fits = count in (units, None) if units else is_one_map
    if not fits:
        raise UnsupportedSizeError(
            builder.trace.size, "its layers need the size that it was built for"
        )
    return output.shape[1:]


def _before_activation(graph: FrozenGraph, tensor: str) -> str:
    node = graph.node(tensor)
    if node.op in ACTIVATIONS:
        return str(node.input[0])
    if node.op == "Mul":  # swish: x × sigmoid(x), perhaps with a factor inside
        value, gate = node.input[0], graph.node(node.input[1])
        if gate.op == "Sigmoid" and value in (*gate.input, *graph.node(gate.input[0]).input):
            return str(value)
    return tensor


def _interior(maps: Any, take: Callable[[Any, Any, Any], Any] = reframe) -> Any:
    """Without the border that padding disturbs, as far as the map can spare it."""
    sides = maps.shape[1:3]
    start = [min(BORDER, (side - 1) // 2) for side in sides]
    return take(maps, start, [side - 2 * border for side, border in zip(sides, start, strict=True)])


def _cut(graph: FrozenGraph, inputs: list[Any], outputs: list[Any]) -> Stage:
    """The part of a graph between these of its tensors."""
    with tf.Graph().as_default():
        feeds = {tensor.name: placeholder(tensor.shape, tensor.dtype) for tensor in inputs}
        wanted = [graph.origin(tensor.name) for tensor in outputs]
        return Stage.of(list(feeds.values()), graph.instantiate(feeds, wanted))
