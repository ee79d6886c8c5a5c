"""Recognises a segmenter's output, and chooses the layer at which to explain it."""

import math
from collections.abc import Sequence
from dataclasses import replace

from cnnviz_cli.images.geometry import Placement
from cnnviz_cli.models.description import LayerInfo
from cnnviz_cli.models.heads import Head
from cnnviz_cli.runtime.survey.branches import with_branches
from cnnviz_cli.runtime.survey.graph import RESHAPES, Graph, is_weighing
from cnnviz_cli.runtime.survey.heads import lists_boxes, read_scores
from cnnviz_cli.runtime.survey.layers import fit_layout
from cnnviz_cli.runtime.survey.places import follow
from cnnviz_cli.support.arrays import Floats

# In pixels a cell. A coarser map of sigmoids or bare numbers is a detector's grid, or features.
COARSEST_MASK = 4
# A map of fewer cells, or coarser than this, is pooled context, as in PSPNet's pyramid.
FEWEST_CELLS, COARSEST_LAYER = 4, 32


def read_mask(
    graph: Graph, layers: Sequence[LayerInfo], name: str, samples: Floats, loss: str = ""
) -> Head | None:
    """Describes an output that scores each class at every place. Returns None for any other.

    The output may be flattened to a row for each pixel. `layers` are the network's, and the other
    arguments are those of `heads.read_head`.
    """
    if (output := graph.outputs[name]) not in graph.nodes or graph.nodes[output].holds != "floats":
        return None
    node = graph.nodes[output]
    if len(graph.outputs) > 1 and lists_boxes(graph, graph.shape(output)[1:2]):
        return None
    size = graph.shape(graph.input)[1:-1]
    while len(shape := graph.shape(node.name)) != len(size) + 2 or shape[0] != 1:
        if node.kind not in (*RESHAPES, "softmax", "log-softmax", "sigmoid"):
            return None
        node = graph.nodes[node.sources[0]]
    axis, placement = fit_layout(follow(graph).get(node.name), shape, len(shape) - 1)
    grid = tuple(side for other, side in enumerate(shape) if other not in (0, axis))
    # Positions cannot be tracked through attention, but a mask of the input's size covers it.
    placement = placement or (Placement.whole(len(size)) if grid == size else None)
    if not placement or 1 in grid:
        return None
    head = read_scores(graph, name, samples.reshape(-1, *shape[1:]), loss, axis)
    is_fine = (placement.cell_size(grid) * size[::-1]).max() < COARSEST_MASK + 0.5
    is_sure = head.kind in ("softmax", "binary") or head.trained_as_classifier
    if head.kind == "regression" or not (is_fine or is_sure):
        return None
    if not head.has_probabilities:
        if not is_weighing(graph.before(output, (*RESHAPES, "add", "move", "rearrange"))):
            return None
        head = replace(head, kind="features")  # until --output says that they are scores
    head = with_branches(
        replace(head, grid=grid, channel_axis=axis, placement=placement), graph, layers
    )
    if (layer := _bottleneck(graph, layers, output)) is None:
        return head
    return replace(
        head,
        last_layers=(layer.name,),
        default_layers=(layer.name,),
        bypassed=name not in layer.cuts,
    )


def _bottleneck(graph: Graph, layers: Sequence[LayerInfo], output: str) -> LayerInfo | None:
    """Returns the last of the coarsest maps before the scores.

    Vinogradova et al., 2020, advise this: later layers draw the mask itself, whatever the evidence
    for it was.
    """
    scoring = filter(is_weighing, graph.upstream([output], is_weighing).values())
    earlier = graph.upstream(source for node in scoring for source in node.sources)
    pixels: set[str] = set()  # the nodes before any convolution or matrix product
    for name, node in graph.nodes.items():
        if not is_weighing(node) and pixels.issuperset(node.sources):
            pixels.add(name)
    maps = [
        layer
        for layer in layers
        if layer.placement and layer.is_spatial and layer.role != "group"
        if graph.layers[layer.name] in earlier and graph.layers[layer.name] not in pixels
    ]
    fewest = max(FEWEST_CELLS, sorted(graph.size)[-2] // COARSEST_LAYER)
    maps = [layer for layer in maps if layer.fineness >= fewest] or maps
    return min(reversed(maps), key=lambda layer: math.prod(layer.grid), default=None)
