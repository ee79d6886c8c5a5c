"""Heads that weigh each place differently, as Flatten and Dense do, and the map to show for them.

Grad-CAM averages the gradient over the places, which is wrong for such a head. HiResCAM does not.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cnnviz_cli.models.description import LayerInfo
from cnnviz_cli.models.heads import Head
from cnnviz_cli.runtime.survey.branches import LOSSLESS, cuts
from cnnviz_cli.runtime.survey.graph import Graph
from cnnviz_cli.runtime.survey.heads import scores_node
from cnnviz_cli.runtime.survey.tokens import attentions
from cnnviz_cli.support.arrays import Floats

# Shuffling a map's cells must change the scores by this share of what a new map does.
LEAST_CHANGE = 0.05
SCALES = (1, 0.03, 30)  # of the random maps; the later ones are for a head that saturates
# In cells a side. A map under the first says little. The second is worth going further back for.
COARSEST, FINE = 6, 14
# But no further than this, since HiResCAM gets noisy: in convolutions, and in pixels a cell.
MOST_CONVOLUTIONS, SMALLEST_CELL = 2, 4


def with_places(head: Head, graph: Graph, layers: Sequence[LayerInfo]) -> Head:
    """Marks a head that keeps places, and gives it finer default layers if the last are coarse."""
    last = [layer for layer in layers if layer.name in head.last_layers]
    if not last or not _keeps_places(head, graph, last):
        return head
    finer = (_finer(graph, layers, layer, last).name for layer in last)
    return replace(head, keeps_places=True, default_layers=tuple(sorted(finer)))


def _keeps_places(head: Head, graph: Graph, last: Sequence[LayerInfo]) -> bool:
    """Whether the scores change when the cells of the last maps are shuffled."""
    nodes, scores = [graph.layers[layer.name] for layer in last], scores_node(graph, head)
    before = graph.upstream(nodes)
    if scores in before or any(name not in before for name in attentions(graph, scores)):
        return False  # a transformer is not what HiResCAM's guarantee is about
    respond, rng = graph.part(nodes, [scores]), np.random.default_rng(0)
    for scale in SCALES:
        maps, others = ([scale * rng.random(graph.shape(n)) for n in nodes] for _ in range(2))
        (plain,), (new,) = respond(*maps), respond(*others)
        if change := np.linalg.norm(np.nan_to_num(new - plain)):
            (shuffled,) = respond(*map(_shuffled, last, maps))
            return bool(np.linalg.norm(shuffled - plain) > LEAST_CHANGE * change)
    return False


def _shuffled(layer: LayerInfo, output: Floats) -> Floats:
    """Shuffles a map's cells. Maps of one size get the same order, since one may weigh another."""
    cells = layer.maps(output).reshape(-1, layer.channels)
    maps = np.random.default_rng(0).permutation(cells).reshape(1, *layer.shape)
    return np.asarray(layer.holding(maps, output))


def _finer(
    graph: Graph, layers: Sequence[LayerInfo], last: LayerInfo, branches: Sequence[LayerInfo]
) -> LayerInfo:
    """Returns a late map that is fine enough, and that all of this branch's evidence passes."""
    if min(last.shape[:2]) >= COARSEST:
        return last
    end = graph.layers[last.name]
    shared = graph.upstream(graph.layers[other.name] for other in branches if other != last)
    passed = cuts(graph, end) - shared.keys()

    def convolutions_before(layer: LayerInfo) -> int:
        feeding = graph.upstream([graph.layers[layer.name]]).values()
        return sum(node.kind == "convolution" for node in feeding)

    candidates = [
        layer
        for layer in layers
        if layer.placement and layer.role != "group" and min(layer.shape[:2]) >= COARSEST
        if graph.layers[layer.name] in passed and convolutions_before(layer)
    ]
    size = graph.shape(graph.input)[2:0:-1]
    fine = [
        layer
        for layer in candidates
        if layer.placement and min(layer.shape[:2]) >= FINE
        if (layer.placement.cell_size(layer.shape) * size).min() > SMALLEST_CELL - 0.5
        if convolutions_before(last) - convolutions_before(layer) <= MOST_CONVOLUTIONS
    ]
    chosen = (fine or candidates or [last])[-1]
    # Padding and dropout only pass a map on, so the layer that made it gives the name.
    by_node = {graph.layers[layer.name]: layer for layer in reversed(candidates)}
    node = graph.nodes[graph.layers[chosen.name]]
    chosen = by_node.get(node.name, chosen)
    while node.kind in LOSSLESS:
        node = graph.nodes[node.sources[0]]
        chosen = by_node.get(node.name, chosen)
    return chosen
