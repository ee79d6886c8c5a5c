"""Finds the last feature map of each branch that leads to a head. Grad-CAM uses these maps."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from cnnviz_cli.models.description import LayerInfo
from cnnviz_cli.models.heads import Head
from cnnviz_cli.runtime.survey.graph import RESHAPES, Graph, Node
from cnnviz_cli.runtime.survey.tokens import attending_layer, attentions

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
        attends_later=len(later) > 1,  # one only pools the map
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
    # A dense layer makes features of patches, but not of a picture's own pixels.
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
    grids = {layer.shape[:2] for layer in last}
    shared = [layer for layer in usable if head in layer.cuts and layer.shape[:2] in grids]
    if shared and len(last) > 1:
        source = graph.nodes[graph.layers[shared[-1].name]]
        since = graph.upstream((graph.layers[layer.name] for layer in last), source.__eq__)
        is_pyramid = all(node.kind == "pooling" or node == source for node in since.values())
        # In attention pooling one map only weighs another, and in a pyramid each is the same one
        # pooled. Their common source holds the evidence.
        if weighs or is_pyramid:
            last = [maker(source)]
    return tuple(sorted(layer.name for layer in last)), graph.input in tail
