"""Describing an exported network."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cnnviz_cli.models.description import Call, Description, LayerInfo, ModelConfig
from cnnviz_cli.models.heads import Head
from cnnviz_cli.models.source import Source
from cnnviz_cli.runtime.exported.differences import averaged_at
from cnnviz_cli.runtime.exported.graph import ExportedGraph
from cnnviz_cli.runtime.survey.branches import with_branches
from cnnviz_cli.runtime.survey.heads import read_head
from cnnviz_cli.runtime.survey.layers import propose_layers
from cnnviz_cli.runtime.survey.layouts import confirmed
from cnnviz_cli.runtime.survey.masks import read_mask
from cnnviz_cli.runtime.survey.stem import measure_stem
from cnnviz_cli.runtime.survey.tokens import attentions
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.support.errors import CnnvizError


def survey(graph: ExportedGraph, source: Source, calls: tuple[Call, ...]) -> Description:
    stem, layers = (
        measure_stem(graph, graph.feed.takes_pixels),
        list(propose_layers(graph, graph.listed)),
    )
    placed = {layer.name: graph.layers[layer.name] for layer in layers if layer.placement}
    wanted = list(dict.fromkeys([*graph.outputs.values(), *placed.values()]))
    if not wanted:
        raise CnnvizError(f"{source.name} puts out no scores. Export it without its ArgMax.")
    file = graph.exact(wanted)
    program, samples = graph.load(file), []

    def run(image: Floats) -> dict[str, Floats]:
        found = dict(zip(wanted, program.run([graph.feed(image)]), strict=True))
        samples.append({name: found[tensor] for name, tensor in graph.outputs.items()})
        return {name: found[tensor] for name, tensor in placed.items()}

    image = graph.noise * (255 if stem.scales_pixels else 1)
    run(image)
    plain = run(image)
    if not all(
        np.allclose(samples[0][n], again, equal_nan=True) for n, again in samples[1].items()
    ):
        raise CnnvizError(
            f"{source.name} is not a pure function of the picture: it gives other numbers each "
            "time. Export it in evaluation mode."
        )
    layers = confirmed(layers, image, plain, run)
    run(255 * graph.noise)
    run(1000 * (graph.noise - 0.5))  # far out of range, where only a probability stays within 0–1
    heads = []
    for name in graph.outputs:
        values = np.array([np.atleast_1d(sample[name]) for sample in samples], np.float64)
        finite = [one for one in values if np.isfinite(one).all()]  # a softmax by hand overflows
        values = np.array(finite) if finite else values
        if head := read_head(graph, name, values):
            heads.append(_past_patches(with_branches(head, graph, layers), graph))
        elif head := read_mask(graph, layers, name, values):
            heads.append(head)
    layers = _with_averages(layers, graph) if calls else layers
    # Channels come first in PyTorch, whose pictures are resized by Pillow.
    config = ModelConfig(resampling="antialiased" if graph.feed.channels_first else "bilinear")
    return Description(
        graph.size,
        graph.channels,
        len(file),
        False,
        stem,
        tuple(layers),
        tuple(heads),
        calls,
        config,
    )


def _with_averages(layers: Sequence[LayerInfo], graph: ExportedGraph) -> list[LayerInfo]:
    return [replace(t, averaged=bool(t.placement and averaged_at(graph, t))) for t in layers]


def _past_patches(head: Head, graph: ExportedGraph) -> Head:
    """A transformer's patch embedding is a map, but one that knows nothing of classes yet."""
    before = graph.upstream(graph.layers[name] for name in head.default_layers)
    early = [node.kind for node in before.values()]
    is_fused = any("Attention" in layer.type for layer in graph.listed)
    attends = is_fused or attentions(graph, graph.outputs[head.name])
    if attends and early.count("convolution") == 1 and "product" not in early:
        return replace(head, default_layers=(), bypassed=True)
    return head
