"""Checks a network's input: its size, that it is a picture, and how the network scales it.

The scaling is measured, which covers Rescaling, Normalization and bare arithmetic at any depth. It
also tells a model that scales 0–255 from one whose arithmetic expects 0–1, or 16-bit values.
"""

import math
from collections.abc import Sequence

import numpy as np

from cnnviz_cli.models.description import Stem
from cnnviz_cli.models.questions import size_is_missing
from cnnviz_cli.models.source import Source
from cnnviz_cli.runtime.survey.graph import Graph, Kind, Window
from cnnviz_cli.support.arrays import Floats, Size
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.parsing import LARGEST_SIDE, MOST_VOXELS

# Unscaled pixels reach 255. Subtracting a mean, the mildest scaling in use, leaves less than this.
LARGEST_SCALED_VALUE = 240
# Dividing by 255, the strongest scaling of 8 bits in use, leaves black and white 1 apart.
SMALLEST_SCALED_SPAN = 0.75
TO_16_BITS = 257


def measure_stem(graph: Graph, takes_bytes: bool) -> Stem:
    """Finds whether the network scales its own pixels, and by what gain and offset.

    Args:
        graph: The network.
        takes_bytes: Whether its input is integers from 0 to 255, which need no scaling.
    """
    firsts = first_inputs(graph, "convolution") or first_inputs(graph, "product")
    if not firsts:
        return Stem(scales_pixels=takes_bytes)
    respond, shape = graph.part([graph.input], firsts), graph.shape(graph.input)
    # Blocks, not single pixels, so that a Resizing layer cannot average the extremes away.
    blocks = np.random.default_rng(0).uniform(0, 255, shape)
    blocks[:, : shape[1] // 2, : shape[2] // 2] = 255
    blocks[:, shape[1] // 2 :, shape[2] // 2 :] = 0
    largest = max(np.abs(values).max() for values in respond(blocks))
    black, white = (_middle(respond(np.full(shape, level))[0]) for level in (0.0, 255.0))
    gain = (white - black) / 255

    def span(factor: int) -> float:
        # Pooling would average the blocks away, so plain white is set against plain black too.
        return max(
            float(np.abs(np.subtract(*pair, dtype=float)).max())
            for light in (blocks, np.full(shape, 255.0))
            for pair in zip(respond(factor * light), respond(factor * (255 - light)), strict=True)
        )

    # A model that normalises each picture also leaves a small span, but at any bit depth.
    if 0 < (narrow := span(1)) < SMALLEST_SCALED_SPAN and span(TO_16_BITS) > 2 * narrow:
        return Stem(False, gain, black, deep_span=255 / narrow)
    return Stem(takes_bytes or bool(largest < LARGEST_SCALED_VALUE), gain, black)


def first_inputs(graph: Graph, kind: Kind) -> list[str]:
    """Returns the input of the first node of this kind on each path from the image."""
    used, behind, found = graph.upstream(graph.outputs.values()), set(), []
    for name, node in graph.nodes.items():
        if any(source in behind for source in node.sources):
            behind.add(name)
        elif node.kind == kind and name in used:
            behind.add(name)
            found.append(node.sources[0])
    return list(dict.fromkeys(found))


def _middle(values: Floats) -> float:
    """Returns the mean value at the centre of a map, where padding has no effect."""
    if values.ndim == 4:
        if values.shape[1] < values.shape[3]:  # channels first
            values = np.moveaxis(values, 1, 3)
        values = values[:, values.shape[1] // 2, values.shape[2] // 2]
    return float(values.mean())


# Without a channel axis, anything smaller is a table or a series. scikit-learn's digits are 8×8.
SMALLEST_SIDE = 8
SIGNAL = "so it is a model of a one-dimensional signal, not of pictures."


def input_size(sides: Sequence[int | None], source: Source) -> Size:
    """Returns the size that the model declares, with `--input-size` for any side it leaves free.

    `sides` are in the order of the array's axes.
    """
    asked, is_stack = source.input_size, len(sides) == 3
    declared = "×".join(str(side or "any") for side in (sides if is_stack else sides[::-1]))
    what = "volumes or clips" if is_stack else "pictures"
    if asked is None:
        if None in sides:
            raise size_is_missing(source.name, f" It takes {declared}." * is_stack, sides)
        size = Size(*filter(None, reversed(sides)))
        if min(size.plane) < 2:
            raise CnnvizError(f"{source.name} takes a {size} input, {SIGNAL}")
        if math.prod(size) > (MOST_VOXELS if is_stack else LARGEST_SIDE**2):
            limit = (
                f"{MOST_VOXELS:,} voxels" if is_stack else f"{LARGEST_SIDE}×{LARGEST_SIDE} pixels"
            )
            raise CnnvizError(
                f"{source.name} takes {size} {what}, which is past the limit of {limit}. "
                + (
                    "Export it for smaller patches."
                    if is_stack
                    else "Export it at its training size."
                )
            )
        return size
    pairs = zip(reversed(sides), asked, strict=False)
    if len(asked) != len(sides) or any(own not in (None, side) for own, side in pairs):
        order = "" if is_stack else " (width×height)"
        remedy = "Give all of its sides with" if None in sides and is_stack else "Leave out"
        raise CnnvizError(
            f"{source.name} takes {declared} {what}{order}, not {asked}. {remedy} --input-size."
        )
    return asked


def reads_frames(graph: Graph) -> bool:
    """Whether a model of three axes begins with convolutions that take one frame at a time."""
    windows = _first_windows(graph)
    return bool(windows) and all(not w or len(w.axes) == 2 or w.is_recurrent for w in windows)


def _first_windows(graph: Graph) -> list[Window | None]:
    """The window of the first convolution on each path from the image."""
    convolutions = [node for node in graph.nodes.values() if node.kind == "convolution"]
    firsts = first_inputs(graph, "convolution")
    return [graph.window(next(n for n in convolutions if x in n.sources).name) for x in firsts]


def refuse_signals(graph: Graph, name: str) -> None:
    """Refuses rows of samples, such as an ECG's leads, which would pass for a grey picture.

    Their first convolution slides along one axis only. A square may be a picture read by rows.
    """
    *sides, channels = graph.shape(graph.input)[1:]
    if channels != 1 or len(sides) != 2 or sides[0] == sides[1]:
        return
    if any(window is None or min(window.input) == 1 for window in _first_windows(graph)):
        raise CnnvizError(
            f"{name} convolves its {sides[0]}×{sides[1]} input along one axis, {SIGNAL}"
        )
