"""Each layer's output as a Tap: its shape, its place on the input, and the heads that it feeds."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from cnnviz_cli.models.description import Role, Tap
from cnnviz_cli.runtime.survey.branches import cuts
from cnnviz_cli.runtime.survey.graph import Graph
from cnnviz_cli.runtime.survey.layouts import fit_layout
from cnnviz_cli.runtime.survey.places import follow


class Layer(NamedTuple):
    name: str
    type: str
    role: Role
    usual_axis: int  # where the channels are, unless the places of its values say otherwise


def propose_taps(graph: Graph, layers: Iterable[Layer]) -> Iterator[Tap]:
    """`layouts.confirmed` then tries their placements on the model."""
    places, outputs = follow(graph), graph.outputs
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
        yield Tap(
            layer.name,
            layer.type,
            tuple(shape),
            layer.role,
            axis,
            placement,
            tuple(head for head in outputs if node in feeding[head]),
            tuple(head for head in outputs if node in cutting[head]),
        )
