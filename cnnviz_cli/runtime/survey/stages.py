"""Recognises a detector's outputs, and chooses the layers at which its boxes are explained.

Each known layout is tried on what the model gives. There is one layer for each scale: the last map
of that size that every path through the backbone passes. It lies before the feature pyramid, and
far enough from the scores for a box to draw on more than one cell.
"""

from collections.abc import Sequence
from dataclasses import replace

from cnnviz_cli.models.description import LayerInfo
from cnnviz_cli.models.heads import Head
from cnnviz_cli.runtime.survey.graph import Graph, is_weighing
from cnnviz_cli.runtime.survey.tokens import attentions

LARGEST_CELL = 40  # in pixels; a coarser map cannot tell neighbours apart
# Steps that mix places between the layer and the scores: windows of 3×3 or more, or attention.
FEWEST_MIXINGS = 2


def with_stages(head: Head, graph: Graph, layers: Sequence[LayerInfo]) -> Head:
    """Returns the head with its default layers filled in."""
    assert head.detector
    outputs = [graph.outputs[name] for name in head.detector.outputs]
    size = graph.size
    maps = {
        graph.layers[layer.name]: layer
        for layer in reversed(layers)
        if layer.placement and layer.is_spatial and layer.role != "group"
        if not set(layer.heads).isdisjoint(head.detector.outputs)
    }
    backbone = _backbone(graph, maps)
    fine = [
        name
        for name in backbone
        if (place := maps[name].placement)
        and (place.cell_size(maps[name].shape) * size).max() < LARGEST_CELL
    ]
    deep = _deep_enough(graph, outputs) - _late_tokens(graph, maps, outputs)
    candidates = [name for name in fine if name in deep] or fine or backbone
    gates: dict[tuple[int, ...], str] = {}
    for name in reversed(candidates):
        if (grid := maps[name].shape[:2]) not in gates and _is_gate(graph, maps, name, outputs):
            gates[grid] = name
    tail = graph.upstream(outputs, lambda node: node.name in gates.values())
    names = tuple(maps[name].name for name in reversed(gates.values()) if name in tail)
    return replace(head, last_layers=names, default_layers=names, bypassed=graph.input in tail)


def _backbone(graph: Graph, maps: dict[str, LayerInfo]) -> list[str]:
    """Lists, in order, the learnt feature maps that no coarser map feeds."""
    fewest: dict[str, float] = {}  # the cells of the coarsest map before each node
    weighed: set[str] = set()
    found = []
    for name, node in graph.nodes.items():
        fewest[name] = min((fewest[source] for source in node.sources), default=float("inf"))
        if is_weighing(node) or weighed.intersection(node.sources):
            weighed.add(name)
        is_padding = node.kind == "rearrange"
        if name in maps and not is_padding:
            cells = maps[name].shape[0] * maps[name].shape[1]
            if cells <= fewest[name] and name in weighed:
                found.append(name)
            fewest[name] = min(fewest[name], cells)
    return found


def _deep_enough(graph: Graph, outputs: Sequence[str]) -> set[str]:
    """Returns the nodes from which every scoring convolution sees more than a few cells."""
    scoring = list(filter(is_weighing, graph.upstream(outputs, is_weighing).values()))
    deep = set(graph.upstream(source for last in scoring for source in last.sources))
    for last in scoring:
        if last.kind != "convolution":
            continue
        windows = {last.name: 0}  # the most that lie between each node and the scores
        for name, node in reversed(graph.nodes.items()):
            if name in windows:
                window = graph.window(name) if node.kind in ("convolution", "pooling") else None
                after = windows[name] + bool(window and max(window.kernel) > 1)
                windows |= {source: max(after, windows.get(source, 0)) for source in node.sources}
        deep -= {name for name, count in windows.items() if count < FEWEST_MIXINGS}
    return deep


def _late_tokens(graph: Graph, maps: dict[str, LayerInfo], outputs: Sequence[str]) -> set[str]:
    """Returns the token layers that are followed by too few layers of self-attention.

    A box is read from a few tokens, which by then have gathered its evidence from the whole object.
    """
    counts = {name: layer.token_count for name, layer in maps.items() if layer.token_count}
    mixing = [x for x in attentions(graph, outputs[0]) if graph.shape(x)[-1] in counts.values()]
    return set(counts) - set(graph.upstream(mixing[-FEWEST_MIXINGS:][:1])) if mixing else set()


def _is_gate(graph: Graph, maps: dict[str, LayerInfo], name: str, outputs: Sequence[str]) -> bool:
    """Whether every path from earlier maps of this size to the outputs passes this map."""
    around = graph.upstream(outputs, lambda node: node.name == name)
    earlier = graph.upstream(graph.nodes[name].sources)
    grid = maps[name].shape[:2]
    return not any(maps[n].shape[:2] == grid for n in maps if n in earlier and n in around)
