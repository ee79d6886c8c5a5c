"""Measuring what a network does to its input before the first convolution.

Measuring beats looking for layer types: it covers Rescaling, Normalization and bare arithmetic at
any depth, and it tells a model that scales 0–255 from one whose arithmetic expects 0–1.
"""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from cnnviz_cli.models.description import Stem
from cnnviz_cli.runtime.graph.frozen import open_session
from cnnviz_cli.runtime.graph.trace import Trace
from cnnviz_cli.support.arrays import Floats, Size

CONVOLUTIONS = ("Conv2D", "DepthwiseConv2dNative", "Conv2DBackpropInput")
# Unscaled pixels reach 255. Subtracting a mean, the mildest scaling in use, leaves less than this.
LARGEST_SCALED_VALUE = 240
USUAL_PADDING = 5.5  # cells; the first convolution uses that much up again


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

        def respond(shares: float | Floats) -> Floats:
            """To a picture that is so far from black towards white."""
            return np.asarray(session.run(stems[0], {images: np.broadcast_to(255 * shares, shape)}))

        black, white = _middle(respond(0)), _middle(respond(1))
        view = _view(respond, trace.size) if stems[0].shape.rank == 4 else Stem.view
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


def _view(
    respond: Callable[[float | Floats], Floats], size: Size
) -> tuple[float, float, float, float]:
    """In a ramp from black to white, each pixel's brightness tells where it came from."""
    black, white = (respond(share)[0, ..., 0] for share in (0, 1))
    span = np.where(white != black, white - black, np.nan)  # padding is NaN

    def shares(picture: float | Floats) -> Floats:
        return (respond(picture)[0, ..., 0] - black) / span

    row, column = (side // 2 for side in black.shape)
    if not np.isclose(shares(0.25)[row, column], 0.25, atol=0.01):  # brightness is not kept
        return Stem.view
    across, down = ((np.arange(side) + 0.5) / side for side in size)
    left, right = _edges(shares(across[:, None])[row])
    top, bottom = _edges(shares(down[:, None, None])[:, column])
    return left, top, right, bottom


def _edges(origins: Floats) -> tuple[float, float]:
    """Where a line of cells starts and ends, from where in the input each cell's centre was."""
    cells = np.flatnonzero(np.isfinite(origins))
    if len(cells) < 4:
        return 0, 1
    cells = cells[len(cells) // 4 : -(len(cells) // 4)]  # resizing repeats the outermost pixels
    cell, start = np.polyfit(cells + 0.5, origins[cells], 1)
    end = start + cell * len(origins)
    is_whole = -USUAL_PADDING * cell <= min(start, 1 - end) and max(start, 1 - end) < cell
    return (0, 1) if is_whole or cell < 1e-6 else (round(float(start), 5), round(float(end), 5))
