"""Which layers stand between the image and a head, and which of them Grad-CAM takes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from cnnviz_cli.models.description import Tap
from cnnviz_cli.models.heads import Head
from cnnviz_cli.runtime.survey.graph import RESHAPES, Graph, Node
from cnnviz_cli.runtime.survey.tokens import attending_layer, attentions

# They rearrange a map and lose none of it, so the layer that made the map gives it its name.
# So does the power with which generalised-mean pooling starts.
LOSSLESS = (*RESHAPES, "rearrange", "power")


def cuts(graph: Graph, output: str) -> set[str]:
    """The nodes that, held fixed, leave the output independent of the image."""
    passed: dict[str, int] = {}  # as a bit for each node on every way from the image
    for bit, (name, node) in enumerate(graph.nodes.items()):
        ways = [passed[source] for source in node.sources]
        passed[name] = 1 << bit | (reduce(int.__and__, ways) if ways else 0)
    return {name for bit, name in enumerate(passed) if passed.get(output, 0) >> bit & 1}


def with_branches(head: Head, graph: Graph, taps: Sequence[Tap]) -> Head:
    layers, bypassed = last_maps(graph, taps, head.name)
    feeding = graph.upstream([graph.outputs[head.name]]).values()
    has_relu = any(node.kind == "relu" for node in feeding)
    attending = None if head.grid else attending_layer(graph, taps, head.name)
    before = graph.upstream(graph.layers[name] for name in layers)
    later = [name for name in attentions(graph, graph.outputs[head.name]) if name not in before]
    return replace(
        head,
        default_layers=layers,
        bypassed=bypassed,
        attends_later=len(later) > 1,  # one only pools the map
        has_relu=has_relu,
        attending=attending,
    )


def last_maps(graph: Graph, taps: Sequence[Tap], head: str) -> tuple[tuple[str, ...], bool]:
    """The last placed map of each branch, and whether some branch has none."""
    usable = [tap for tap in taps if tap.placement and tap.is_spatial and tap.role != "group"]
    usable = [tap for tap in usable if head in tap.heads]
    by_node = {graph.layers[tap.name]: tap for tap in reversed(usable)}

    def maker(node: Node) -> Tap:
        tap = by_node[node.name]
        while node.kind in LOSSLESS:
            node = graph.nodes[node.sources[0]]
            tap = by_node.get(node.name, tap)
        return tap

    tail = graph.upstream([graph.outputs[head]], lambda node: node.name in by_node)
    reached = {maker(node) for name, node in tail.items() if name in by_node}
    last = [tap for tap in usable if tap in reached]
    feeding = graph.upstream(graph.layers[tap.name] for tap in last)
    # A dense layer makes features of patches, but not of a picture's own pixels.
    makers = ("convolution", *["product"] * any(tap.set_aside for tap in last))
    if not any(node.kind in makers for node in feeding.values()):
        return (), True
    attending = [name for name in attentions(graph, graph.outputs[head]) if name in tail]
    if attending and len(last) > 1 and all(tap.set_aside and any(tap.set_aside) for tap in last):
        # A class token learns of the grid through attention, so the map is what that last reads.
        passed = cuts(graph, attending[-1])
        alike = (tap for tap in usable if tap.shape == last[0].shape)  # not yet queries and keys
        if read := [tap for tap in alike if graph.layers[tap.name] in passed]:
            return (maker(graph.nodes[graph.layers[read[-1].name]]).name,), True
    weighs = any(
        node.kind in ("multiply", "product") and len(node.sources) > 1
        for name, node in tail.items()
        if name not in by_node
    )
    grids = {tap.shape[:2] for tap in last}
    shared = [tap for tap in usable if head in tap.cuts and tap.shape[:2] in grids]
    if shared and len(last) > 1:
        source = graph.nodes[graph.layers[shared[-1].name]]
        since = graph.upstream((graph.layers[tap.name] for tap in last), source.__eq__)
        is_pyramid = all(node.kind == "pooling" or node == source for node in since.values())
        # In attention pooling one map only weighs another, and in a pyramid each is the same one
        # pooled. Their common source holds the evidence.
        if weighs or is_pyramid:
            last = [maker(source)]
    return tuple(sorted(tap.name for tap in last)), graph.input in tail
