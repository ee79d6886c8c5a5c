"""Describes each layer: its shape, its place on the input, and the heads that it feeds."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from cnnviz_cli.models.description import LayerInfo, Role
from cnnviz_cli.runtime.survey.branches import cuts
from cnnviz_cli.runtime.survey.graph import Graph
from cnnviz_cli.runtime.survey.layouts import fit_layout, fit_tokens
from cnnviz_cli.runtime.survey.places import follow
from cnnviz_cli.runtime.survey.tokens import without_unread


class TracedLayer(NamedTuple):
    """A layer as its runtime lists it, before the survey has measured anything."""

    name: str
    type: str
    role: Role
    usual_axis: int  # where the channels are, unless the places of its values say otherwise


def propose_layers(graph: Graph, layers: Iterable[TracedLayer]) -> list[LayerInfo]:
    """Describes the layers from the graph. `layouts.confirmed` then tests their placements."""
    infos = list(_described(graph, layers))
    for head in graph.outputs:
        infos = without_unread(graph, infos, head)
    return infos


def _described(graph: Graph, layers: Iterable[TracedLayer]) -> Iterator[LayerInfo]:
    """Yields a LayerInfo for each layer that depends on the image."""
    places, outputs = follow(graph), graph.outputs
    residuals = {
        name
        for name, node in graph.nodes.items()
        if node.kind == "add" and name in places and len(graph.shape(name)) == 3
        if [graph.shape(source) for source in node.sources] == [graph.shape(name)] * 2
    }
    for name in residuals:  # what attention adds to a token lies where that token does
        places = dict.fromkeys(graph.nodes[name].sources, places[name]) | places
    feeding = {head: graph.upstream([output]) for head, output in outputs.items()}
    cutting = {head: cuts(graph, output) for head, output in outputs.items()}
    for layer in layers:
        node = graph.layers[layer.name]
        if node not in graph.nodes or len(whole := graph.shape(node)) < 2:
            continue
        (batch, *shape), axis, placement = whole, 3, None
        if len(shape) == 3:
            place = places.get(node) if batch == 1 else None
            axis, placement = fit_layout(place, whole, layer.usual_axis)
            shape.append(shape.pop(axis - 1))
        info = LayerInfo(
            layer.name,
            layer.type,
            tuple(shape),
            layer.role,
            axis,
            placement,
            tuple(head for head in outputs if node in feeding[head]),
            tuple(head for head in outputs if node in cutting[head]),
        )
        if len(shape) == 2 and batch == 1 and node in places:
            info = fit_tokens(info, places[node])
        elif len(shape) == 2 and shape[0] == 1 and node in places:
            swapped = replace(places[node], points=places[node].points.swapaxes(1, 2))
            tokens = fit_tokens(replace(info, shape=(batch, shape[1]), batch_axis=1), swapped)
            info = tokens if tokens.set_aside else info
        if info.set_aside and node in residuals:
            residuals.remove(node)  # the innermost layer that puts it out
            info = replace(info, role="block")
        yield info
