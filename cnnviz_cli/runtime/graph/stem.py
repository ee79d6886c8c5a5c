"""Measuring what a network does to its input before the first convolution.

Measuring beats looking for layer types: it covers Rescaling, Normalization and bare arithmetic at
any depth, and it tells a model that scales 0–255 from one whose arithmetic expects 0–1.
"""

import numpy as np
import tensorflow as tf

from cnnviz_cli.arrays import Floats
from cnnviz_cli.models.description import Stem
from cnnviz_cli.runtime.graph.frozen import open_session
from cnnviz_cli.runtime.graph.trace import Trace

CONVOLUTIONS = ("Conv2D", "DepthwiseConv2dNative", "Conv2DBackpropInput")
# Unscaled pixels reach 255. Subtracting a mean, the mildest scaling in use, leaves less than this.
LARGEST_SCALED_VALUE = 240


def measure_stem(trace: Trace) -> Stem:
    names = _first_inputs(trace, CONVOLUTIONS) or _first_inputs(trace, ("MatMul",))
    if not names:
        return Stem(scales_pixels=trace.takes_bytes)
    shape = (1, trace.size.height, trace.size.width, trace.channels)
    # Blocks, not single pixels, so that a Resizing layer cannot average the extremes away.
    blocks = np.random.default_rng(0).uniform(0, 255, shape)
    blocks[:, : shape[1] // 2, : shape[2] // 2] = 255
    blocks[:, shape[1] // 2 :, shape[2] // 2 :] = 0
    with tf.Graph().as_default() as graph, open_session(graph, runs_once=True) as session:
        images = tf.compat.v1.placeholder(tf.float32, shape)
        stems = trace.graph.instantiate({trace.input: images}, names)
        largest = max(np.abs(values).max() for values in session.run(stems, {images: blocks}))
        black, white = (
            _middle(session.run(stems[0], {images: np.full(shape, value)})) for value in (0, 255)
        )
        view = Stem.view
        if all(stem.shape.rank == 4 for stem in stems):
            (reach,) = tf.gradients([tf.square(stem + 0.123) for stem in stems], images)
            if reach is not None:
                view = _view(session.run(reach, {images: blocks})[0], min(stems[0].shape[1:3]))
    scales = trace.takes_bytes or bool(largest < LARGEST_SCALED_VALUE)
    return Stem(scales, (white - black) / 255, black, view)


def _first_inputs(trace: Trace, op_types: tuple[str, ...]) -> list[str]:
    """What is fed to the operations of these types that have none of them upstream."""
    graph = trace.graph
    depends = graph.downstream(trace.input)
    used = graph.upstream(trace.outputs.values())
    behind: set[str] = set()
    found = []
    for node in graph.nodes.values():
        if node.op in op_types and node.name in depends - behind and f"{node.name}:0" in used:
            found.append(node.input[2 if node.op == "Conv2DBackpropInput" else 0])
            behind |= graph.downstream(node.name)
    return list(dict.fromkeys(found))


def _middle(values: Floats) -> float:
    """The value at the centre, clear of any padding."""
    if values.ndim == 4:
        values = values[:, values.shape[1] // 2, values.shape[2] // 2]
    return float(values.mean())


def _view(reach: Floats, stem_side: int) -> tuple[float, float, float, float]:
    def span(axes: tuple[int, int]) -> tuple[float, float]:
        seen = np.flatnonzero(used := reach.any(axis=axes))
        if not seen.size:
            return 0, 1
        start, end = seen[0] / used.size, (seen[-1] + 1) / used.size
        # Shrinking skips the outermost pixels too, but by less than one of its own.
        return (0, 1) if max(start, 1 - end) < 1 / stem_side else (float(start), float(end))

    (left, right), (top, bottom) = span((0, 2)), span((1, 2))
    return left, top, right, bottom
