"""Describes a PyTorch model."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import torch
from torch import nn

from cnnviz_cli.models.description import Description, LayerInfo, Role
from cnnviz_cli.models.detectors import FIRST_SCORE
from cnnviz_cli.models.heads import Head
from cnnviz_cli.models.questions import size_is_missing
from cnnviz_cli.runtime.survey import driver
from cnnviz_cli.runtime.survey.layers import TracedLayer
from cnnviz_cli.runtime.survey.stages import with_stages
from cnnviz_cli.runtime.torch import detectors
from cnnviz_cli.runtime.torch.activations import function_in
from cnnviz_cli.runtime.torch.configs import Config
from cnnviz_cli.runtime.torch.network import TorchNetwork, as_array
from cnnviz_cli.runtime.torch.trace import TorchGraph
from cnnviz_cli.support.arrays import Floats, Size
from cnnviz_cli.support.errors import CnnvizError, brief

TRIAL_SIZE = Size(320, 256)  # for a detector that takes any size, since its own is slow
CONVOLUTIONS = (nn.Conv2d, nn.ConvTranspose2d)
PASSING = (nn.Identity, nn.Dropout, nn.Dropout2d)
POOLINGS = (nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveMaxPool2d, nn.AdaptiveAvgPool2d)


@torch.inference_mode(False)  # type: ignore[untyped-decorator]
@torch.no_grad()  # type: ignore[untyped-decorator]
def survey(network: TorchNetwork, config: Config) -> Description:
    def run(images: Floats, layers: Collection[str]) -> driver.Sample:
        maps: dict[str, Floats] = {}
        outputs = network(torch.tensor(images), lambda n, x: maps.update({n: as_array(x)}), layers)
        return driver.Sample(maps, {name: as_array(output) for name, output in outputs.items()})

    framing, detector = config.model_config.framing, detectors.detector_of(network.module)
    any_size = bool(framing and framing.keeps_shape)
    graph = _traced(network, replace(config, size=TRIAL_SIZE) if any_size else config)
    weight_bytes = sum(4 * weight.numel() for weight in network.module.parameters())
    specimen = driver.Specimen(network.name, graph, _layers(graph, network), run, weight_bytes)
    if detector:
        _, count, fields = graph.shape(graph.outputs[detectors.OUTPUT])
        head = Head.of_detector(detectors.OUTPUT, detector, count, fields - FIRST_SCORE)
        specimen = replace(specimen, may_batch=False, detector=head)
    found = driver.survey(specimen)
    specimen_layers = found.layers
    if found.heads and (head := found.heads[0]).detector:
        if any_size and config.size:
            found = _resized(found, config.size, network)
            head = with_stages(
                head, graph, [x for x in specimen_layers if found.layer(x.name).placement]
            )
        model_config = replace(config.model_config, framing=framing or found.config.framing)
        return replace(
            found, heads=(_named_by_stage(head, graph, found.layers),), config=model_config
        )
    heads = (
        head if head.grid else _named_by_stage(_told(head, config), graph, found.layers)
        for head in found.heads
    )
    calls = (*found.calls, "held gradient")
    return replace(found, heads=tuple(heads), calls=calls, config=config.model_config)


def _resized(found: Description, size: Size, network: TorchNetwork) -> Description:
    """Describes the layers at another size. Tokens that form no grid there are no maps."""
    shapes: dict[str, tuple[int, ...]] = {}
    image = torch.zeros(1, *size[::-1], found.channels)
    network(image, lambda name, output: shapes.update({name: tuple(output.shape)}), None)

    def resized(layer: LayerInfo) -> LayerInfo:
        shape = shapes.get(layer.name, ())
        if not layer.is_map or not shape:
            return layer
        if not layer.set_aside:
            sides = [side for axis, side in enumerate(shape) if axis not in (0, layer.channel_axis)]
            return layer.resized(found.input_size, size, sides)
        count = math.prod(shape) // layer.channels
        if grid := layer.token_grid(found.input_size, size, count):
            return layer.resized(found.input_size, size, grid)
        return replace(layer, shape=(count, layer.channels), placement=None, set_aside=None)

    return replace(found, input_size=size, layers=tuple(map(resized, found.layers)))


def _traced(network: TorchNetwork, config: Config) -> TorchGraph:
    if not config.size:
        raise size_is_missing(network.name)
    if config.channels not in (None, 1, 3):
        raise CnnvizError(
            f"{network.name} takes {config.channels} channels; cnnviz feeds grey (1) or RGB (3)."
        )
    errors = []
    for channels in [config.channels] if config.channels else [3, 1]:
        try:
            graph = TorchGraph(network, driver.noise_image(config.size, channels))
        except Exception as error:  # a module raises every kind
            errors.append(error)
            continue
        if graph.is_random:
            raise CnnvizError(
                f"{network.name} is not a pure function of the picture: it draws random numbers "
                "even in evaluation mode. Pass training=self.training to its dropout."
            )
        return graph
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

    last, default = (tuple(map(outermost, x)) for x in (head.last_layers, head.default_layers))
    return replace(head, last_layers=last, default_layers=default)
