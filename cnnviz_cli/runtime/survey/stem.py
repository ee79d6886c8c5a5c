"""Measures what a network does to the pixels' values before its first convolution.

Measuring covers Rescaling, Normalization and bare arithmetic at any depth, which a search for layer
types would not. It also tells a model that scales 0–255 from one whose arithmetic expects 0–1,
or the values of a 16-bit picture.
"""

import numpy as np

from cnnviz_cli.models.description import Stem
from cnnviz_cli.runtime.survey.graph import Graph, Kind
from cnnviz_cli.support.arrays import Floats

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
        pairs = zip(respond(factor * blocks), respond(factor * (255 - blocks)), strict=True)
        return max(float(np.abs(np.subtract(*pair, dtype=float)).max()) for pair in pairs)

    # One that divides by the picture's own norm leaves a small span too, whatever the depth.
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
