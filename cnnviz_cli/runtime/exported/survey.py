"""Runs the survey on an exported network, and adds what the file's metadata says."""

from collections.abc import Collection
from dataclasses import replace

from cnnviz_cli.models.description import Description, ModelConfig
from cnnviz_cli.models.heads import Head
from cnnviz_cli.runtime.exported.differences import averaged_at
from cnnviz_cli.runtime.exported.graph import ExportedGraph
from cnnviz_cli.runtime.exported.metadata import BOX_TASKS
from cnnviz_cli.runtime.jobs import Program
from cnnviz_cli.runtime.survey import driver
from cnnviz_cli.runtime.survey.boxes import Stated
from cnnviz_cli.runtime.survey.tokens import attentions
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.support.errors import CnnvizError


def survey(graph: ExportedGraph, name: str) -> Description:
    """Describes an exported network. `name` is for error messages."""
    programs: list[tuple[list[str], Program, int]] = []

    def run(image: Floats, layers: Collection[str]) -> driver.Sample:
        if not programs:  # the first call names every layer that any call will
            wanted = list(
                dict.fromkeys([*graph.outputs.values(), *map(graph.layers.__getitem__, layers)])
            )
            if not wanted:
                raise CnnvizError(f"{name} puts out no scores, and has no feature map.")
            file = graph.exact(wanted)
            programs.append((wanted, graph.load(file), len(file)))
        wanted, program, _ = programs[0]
        found = dict(zip(wanted, program.run([graph.feed(image)]), strict=True))
        return driver.Sample(
            {layer: found[graph.layers[layer]] for layer in layers},
            {output: found[tensor] for output, tensor in graph.outputs.items()},
        )

    metadata, detector = graph.network.metadata(), graph.network.detector
    stated = Stated(metadata.task, metadata.keypoint_fields, tuple(map(len, metadata.label_lists)))
    specimen = driver.Specimen(name, graph, graph.listed, run, 0, graph.feed.takes_pixels, False)
    found = driver.survey(replace(specimen, detector=detector, stated=stated))
    if found.heads and (detector := found.heads[0]).detector:
        return _of_detector(replace(found, weight_bytes=programs[0][2]), graph, detector)
    heads = tuple(head if head.grid else _past_patches(head, graph) for head in found.heads)
    layers = (
        replace(layer, averaged=bool(layer.placement and averaged_at(graph, layer)))
        for layer in found.layers
    )
    return replace(
        found,
        weight_bytes=programs[0][2],
        layers=tuple(layers),
        heads=heads,
        calls=("channel gradient", "cell gradient"),
        config=_config(graph, heads),
    )


def _of_detector(found: Description, graph: ExportedGraph, head: Head) -> Description:
    """Adds what the file says. A model that picks its own boxes or queries is a black box."""
    assert head.detector
    metadata, config = graph.network.metadata(), _config(graph, [head])
    counts = (head.units, head.units - 1) if head.detector.layout == "undecided" else (head.units,)
    fitting = (
        names
        for names in metadata.label_lists
        if len(head.detector.fitted_names(names, head.units)) in counts
    )
    config = replace(config, labels=next(fitting, ()), framing=found.config.framing)
    if not config.mean and head.detector.layout == "offsets" and graph.feed.dtype == "uint8":
        config = replace(config, mean=(0,), std=(1,))  # LiteRT's detectors take the bytes
    elif not config.mean and metadata.task in BOX_TASKS and found.stem.trial_white == 1:
        config = replace(config, mean=(0,), std=(255,))
    if head.detector.is_list or head.detector.layout == "queries":
        head = replace(head, default_layers=(), last_layers=())
        return replace(found, heads=(head,), calls=(), config=config)
    return replace(found, calls=("box gradient",), config=config)


def _config(graph: ExportedGraph, heads: Collection[Head]) -> ModelConfig:
    """Keeps those parts of the file's metadata that fit the network's heads and channels."""
    metadata, counts = graph.network.metadata(), {head.units for head in heads}
    counts |= {2} if 1 in counts else set()  # one unit may stand for two classes
    fits = len(metadata.mean) == len(metadata.std) in (1, graph.channels) and all(metadata.std)
    return ModelConfig(
        labels=next((names for names in metadata.label_lists if len(names) in counts), ()),
        # Channels come first in PyTorch, whose pictures are resized by Pillow.
        resampling="antialiased" if graph.feed.channels_first else "bilinear",
        mean=metadata.mean if fits else (),
        std=metadata.std if fits else (),
        bgr=metadata.bgr and graph.channels == 3,
    )


def _past_patches(head: Head, graph: ExportedGraph) -> Head:
    """Leaves a transformer without a default layer if its only map is the patch embedding.

    That map knows nothing about classes yet.
    """
    before = graph.upstream(graph.layers[name] for name in head.last_layers)
    early = [node.kind for node in before.values()]
    is_fused = any("Attention" in layer.type for layer in graph.listed)
    attends = is_fused or attentions(graph, graph.outputs[head.name])
    if attends and early.count("convolution") == 1 and "product" not in early:
        return replace(head, default_layers=(), last_layers=(), bypassed=True, keeps_places=False)
    return head
