"""Chooses the feature maps at which a classifier's head is explained.

These are the last map of each branch that leads to the head. Some heads weigh each position
differently, as Flatten and Dense do. Grad-CAM averages the gradient over the positions, which is
wrong for those, so they get HiResCAM and perhaps a finer map.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from cnnviz_cli.models.description import LayerInfo
from cnnviz_cli.models.heads import Head
from cnnviz_cli.runtime.survey.graph import RESHAPES, Graph, Node
from cnnviz_cli.runtime.survey.heads import scores_node
from cnnviz_cli.runtime.survey.tokens import attending_layer, attentions
from cnnviz_cli.support.arrays import Floats

# Operations that pass a map on whole. "power" is the first step of generalised-mean pooling.
LOSSLESS = (*RESHAPES, "rearrange", "power")


def cuts(graph: Graph, output: str) -> set[str]:
    """Returns the nodes that lie on every path from the image to the output."""
    passed: dict[str, int] = {}  # for each node, a bit set of those on every path to it
    for bit, (name, node) in enumerate(graph.nodes.items()):
        ways = [passed[source] for source in node.sources]
        passed[name] = 1 << bit | (reduce(int.__and__, ways) if ways else 0)
    return {name for bit, name in enumerate(passed) if passed.get(output, 0) >> bit & 1}


def with_branches(head: Head, graph: Graph, infos: Sequence[LayerInfo]) -> Head:
    """Returns the head with its last maps filled in, and whether ReLUs or attention feed it."""
    layers, bypassed = last_maps(graph, infos, head.name)
    feeding = graph.upstream([graph.outputs[head.name]]).values()
    has_relu = any(node.kind == "relu" for node in feeding)
    attending = None if head.grid else attending_layer(graph, infos, head.name)
    before = graph.upstream(graph.layers[name] for name in layers)
    later = [name for name in attentions(graph, graph.outputs[head.name]) if name not in before]
    return replace(
        head,
        last_layers=layers,
        default_layers=layers,
        bypassed=bypassed,
        attends_later=len(later) > 1,  # a single attention layer is only pooling
        has_relu=has_relu,
        attending=attending,
    )


def last_maps(graph: Graph, layers: Sequence[LayerInfo], head: str) -> tuple[tuple[str, ...], bool]:
    """Finds the last map of each branch whose cells have a place on the picture.

    Returns:
        The maps' names, and whether some path from the image to the head avoids them all.
    """
    usable = [
        layer for layer in layers if layer.placement and layer.is_spatial and layer.role != "group"
    ]
    usable = [layer for layer in usable if head in layer.heads]
    by_node = {graph.layers[layer.name]: layer for layer in reversed(usable)}

    def maker(node: Node) -> LayerInfo:
        """Steps back over lossless operations, to the layer that computed the map."""
        layer = by_node[node.name]
        while node.kind in LOSSLESS:
            node = graph.nodes[node.sources[0]]
            layer = by_node.get(node.name, layer)
        return layer

    tail = graph.upstream([graph.outputs[head]], lambda node: node.name in by_node)
    reached = {maker(node) for name, node in tail.items() if name in by_node}
    last = [layer for layer in usable if layer in reached]
    feeding = graph.upstream(graph.layers[layer.name] for layer in last)
    # A dense layer counts as a feature extractor on patches, but not on raw pixels.
    has_tokens = any(layer.set_aside for layer in last)
    makers = ("convolution", "product") if has_tokens else ("convolution",)
    if not any(node.kind in makers for node in feeding.values()):
        return (), True
    attending = [name for name in attentions(graph, graph.outputs[head]) if name in tail]
    if (
        attending
        and len(last) > 1
        and all(layer.set_aside and any(layer.set_aside) for layer in last)
    ):
        # A class token sees the grid only through attention, so take the last attention's input.
        passed = cuts(graph, attending[-1])
        # Layers of another shape hold the queries and keys.
        alike = (layer for layer in usable if layer.shape == last[0].shape)
        if read := [layer for layer in alike if graph.layers[layer.name] in passed]:
            return (maker(graph.nodes[graph.layers[read[-1].name]]).name,), True
    weighs = any(
        node.kind in ("multiply", "product") and len(node.sources) > 1
        for name, node in tail.items()
        if name not in by_node
    )
    grids = {layer.grid for layer in last}
    shared = [layer for layer in usable if head in layer.cuts and layer.grid in grids]
    if shared and len(last) > 1:
        source = graph.nodes[graph.layers[shared[-1].name]]
        since = graph.upstream((graph.layers[layer.name] for layer in last), source.__eq__)
        is_pyramid = all(node.kind == "pooling" or node == source for node in since.values())
        # In attention pooling one map only weights another, and in a pooling pyramid all come from
        # one map. Either way, explain their common source.
        if weighs or is_pyramid:
            last = [maker(source)]
    return tuple(sorted(layer.name for layer in last)), graph.input in tail


# Shuffling a map's cells must change the scores by this share of what a new map does.
LEAST_CHANGE = 0.05
SCALES = (1, 0.03, 30)  # of the random maps; the later ones are for a head that saturates
# Map sides, in cells. Below the first, an earlier map is used, preferably as fine as the second.
COARSEST, FINE = 6, 14
# Limits on going back, as HiResCAM gets noisy: convolutions passed, and pixels in a cell.
MOST_CONVOLUTIONS, SMALLEST_CELL = 2, 4


def with_places(head: Head, graph: Graph, layers: Sequence[LayerInfo]) -> Head:
    """Marks a head that depends on position, and gives it finer layers if the last are coarse."""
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
        return False  # HiResCAM's guarantee does not cover transformers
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
    if last.fineness >= COARSEST:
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
        if layer.placement and layer.role != "group" and layer.fineness >= COARSEST
        if graph.layers[layer.name] in passed and convolutions_before(layer)
    ]
    fine = [
        layer
        for layer in candidates
        if layer.placement and layer.fineness >= FINE
        if np.sort(layer.placement.cell_size(layer.shape) * graph.size)[-2] > SMALLEST_CELL - 0.5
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
