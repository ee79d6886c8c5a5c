"""Surveys transformers: their attention, and which layers of tokens the head depends on."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cnnviz_cli.models.description import LayerInfo
from cnnviz_cli.runtime.survey.graph import Graph


def attentions(graph: Graph, output: str) -> list[str]:
    """Lists the attention softmaxes that the output depends on, in the order that they run."""
    feeding = graph.upstream([output])
    return [
        name
        for name, node in graph.nodes.items()
        if node.kind == "softmax" and name in feeding and is_attention(graph.shape(name))
    ]


def is_attention(shape: Sequence[int | None]) -> bool:
    """Whether a softmax of this shape is self-attention, with as many queries as keys."""
    return len(shape) > 2 and shape[-1] == shape[-2] != 1


def attending_layer(graph: Graph, layers: Sequence[LayerInfo], head: str) -> str | None:
    """Names a layer that holds the tokens which all attention works on.

    Returns None if attention works within windows, or at several sizes.
    """
    found = attentions(graph, graph.outputs[head])
    feeding = graph.upstream(found[:1])
    placed = [layer for layer in layers if layer.placement]
    fed = [layer for layer in placed if graph.layers[layer.name] in feeding][-1:]
    if fed and not fed[0].set_aside:  # patches can become tokens between layers
        fed = [layer for layer in placed if layer.set_aside and layer.shape[:2] == fed[0].shape[:2]]
    earlier = [name for name, node in graph.upstream(found[-1:]).items() if node.kind == "softmax"]
    if fed and {graph.shape(name)[-2:] for name in earlier} == {(fed[0].token_count,) * 2}:
        return fed[0].name
    return None


def without_unread(graph: Graph, layers: list[LayerInfo], head: str) -> list[LayerInfo]:
    """Unlinks a head from the token layers after the last attention, if it ignores their grid.

    A head that reads only the class token gets nothing from the other tokens after that point.
    """
    output = graph.outputs[head]
    last = next(
        (layer for layer in reversed(layers) if layer.set_aside and head in layer.heads), None
    )
    if not last or not last.set_aside or not any(last.set_aside):
        return layers
    node = graph.layers[last.name]
    respond = graph.part([node], [output])
    tokens = np.random.default_rng(0).standard_normal(graph.shape(node))
    changed = last.holding(2 * last.maps(tokens) + 1, tokens)
    if not np.allclose(respond(tokens), respond(changed), 1e-6, 0):
        return layers
    feeding = graph.upstream([node])
    mixing = [
        name
        for name, product in graph.nodes.items()
        if product.kind == "product" and len(product.sources) > 1 and name in feeding
    ]
    read = graph.upstream(mixing[-1:])
    return [
        replace(layer, heads=tuple(name for name in layer.heads if name != head))
        if mixing and layer.set_aside and graph.layers[layer.name] not in read
        else layer
        for layer in layers
    ]
