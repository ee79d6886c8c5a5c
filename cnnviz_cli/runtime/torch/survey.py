"""Describing a PyTorch model: a trace of it proposes, and running it decides."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from cnnviz_cli.models.description import Description, LayerInfo, Role
from cnnviz_cli.models.heads import Head
from cnnviz_cli.runtime.survey.branches import with_branches
from cnnviz_cli.runtime.survey.heads import read_head
from cnnviz_cli.runtime.survey.layers import TracedLayer, propose_layers
from cnnviz_cli.runtime.survey.layouts import confirmed
from cnnviz_cli.runtime.survey.masks import read_mask
from cnnviz_cli.runtime.survey.stem import measure_stem
from cnnviz_cli.runtime.torch.activations import function_in
from cnnviz_cli.runtime.torch.configs import Config
from cnnviz_cli.runtime.torch.network import TorchNetwork, as_array
from cnnviz_cli.runtime.torch.trace import TorchGraph
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.support.errors import CnnvizError, brief

CONVOLUTIONS = (nn.Conv2d, nn.ConvTranspose2d)
PASSING = (nn.Identity, nn.Dropout, nn.Dropout2d)
POOLINGS = (nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveMaxPool2d, nn.AdaptiveAvgPool2d)


@torch.inference_mode(False)  # type: ignore[untyped-decorator]
@torch.no_grad()  # type: ignore[untyped-decorator]
def survey(network: TorchNetwork, config: Config) -> Description:
    graph, noise = _traced(network, config)
    stem, layers = measure_stem(graph, False), propose_layers(graph, _layers(graph, network))
    placed = {layer.name for layer in layers if layer.placement}
    samples: list[dict[str, Floats]] = []

    def run(images: Floats) -> dict[str, Floats]:
        tensors: dict[str, Floats] = {}
        outputs = network(
            torch.tensor(images), lambda n, x: tensors.update({n: as_array(x)}), placed
        )
        samples.append({name: as_array(output) for name, output in outputs.items()})
        return tensors

    image = noise * (255 if stem.scales_pixels else 1)
    plain = run(image)
    layers = confirmed(layers, image, plain, run)
    run(1000 * (noise - 0.5))  # far out of range, where only a true probability stays within 0–1
    heads = []
    for name in graph.outputs:
        values = np.array([np.atleast_1d(sample[name]) for sample in samples], np.float64)
        if head := read_head(graph, name, values):
            heads.append(
                _named_by_stage(with_branches(_told(head, config), graph, layers), graph, layers)
            )
        elif head := read_mask(graph, layers, name, values):
            heads.append(head)
    assert config.size
    return Description(
        config.size,
        noise.shape[3],
        sum(4 * weight.numel() for weight in network.module.parameters()),
        _batches(network, image, samples[0]),
        stem,
        tuple(layers),
        tuple(heads),
        config=config.model_config,
    )


def _traced(network: TorchNetwork, config: Config) -> tuple[TorchGraph, Floats]:
    if not config.size:
        raise CnnvizError(
            f"{network.name} does not say what size of picture it takes. "
            "Say which it was trained on with --input-size N or WxH."
        )
    if config.channels not in (None, 1, 3):
        raise CnnvizError(
            f"{network.name} takes {config.channels} channels; cnnviz feeds grey (1) or RGB (3)."
        )
    errors = []
    for channels in [config.channels] if config.channels else [3, 1]:
        noise = np.random.default_rng(0).random((1, *config.size[::-1], channels), np.float32)
        try:
            graph = TorchGraph(network, noise)
        except Exception as error:  # a module raises every kind
            errors.append(error)
            continue
        if graph.is_random:
            raise CnnvizError(
                f"{network.name} is not a pure function of the picture: it draws random numbers "
                "even in evaluation mode. Pass training=self.training to its dropout."
            )
        return graph, noise
    raise CnnvizError(
        f"{network.name} does not run on a {config.size} picture: {brief(errors[0])}."
    ) from errors[0]


def _layers(graph: TorchGraph, network: TorchNetwork) -> Iterator[TracedLayer]:
    of_modules = {
        node
        for name, node in graph.layers.items()
        if not function_in(name) and _computes(network.part(name))
    }
    parts = {
        name: None if function_in(name) else network.part(name)
        for name, node in graph.layers.items()
        if node and not (function_in(name) and node in of_modules)  # as nn.ReLU calls F.relu
    }
    grids = {
        name: graph.shape(graph.layers[name])[2:]
        for name, part in parts.items()
        if isinstance(part, CONVOLUTIONS)
    }
    for name, part in parts.items():
        # A stage changes the resolution once at most.
        inside = {grid for inner, grid in grids.items() if inner.startswith(f"{name}.")} - {(1, 1)}
        role: Role = "group" if len(inside) > 2 else "other"
        role = "convolution" if name in grids else "pooling" if isinstance(part, POOLINGS) else role
        yield TracedLayer(name, function_in(name) or type(part).__name__, role, 1)


def _computes(part: nn.Module) -> bool:
    """Others put out what they were given, or what their parts made."""
    return not any(True for _ in part.children()) and not isinstance(part, PASSING)


def _told(head: Head, config: Config) -> Head:
    if config.kind is None or head.final_activation != "bare":
        return head
    return replace(head, kind=config.kind, trained_as_classifier=True)


def _named_by_stage(head: Head, graph: TorchGraph, layers: Sequence[LayerInfo]) -> Head:
    """People know the last map as `layer4`, not as the activation inside that puts it out."""

    def outermost(layer: str) -> str:
        same = (
            t for t in layers if t.role != "group" and graph.layers[t.name] == graph.layers[layer]
        )
        return [layer, *(info.name for info in same if layer.startswith(f"{info.name}."))][-1]

    return replace(head, default_layers=tuple(map(outermost, head.default_layers)))


def _batches(network: TorchNetwork, image: Floats, alone: Mapping[str, Floats]) -> bool:
    def agrees(pair: Tensor, own: Floats) -> bool:
        first = as_array(pair[:-1])
        return first.shape == own.shape and np.allclose(first, own, 0, 1e-3 * np.abs(own).max())

    with suppress(Exception):  # whatever it is, one image at a time works
        outputs = network(torch.tensor(np.concatenate([image, image[:, ::-1] / 2])))
        return all(agrees(outputs[name], own) for name, own in alone.items())
    return False
