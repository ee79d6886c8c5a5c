"""Runs the steps of the survey on a network, and returns its Description."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from cnnviz_cli.models.description import Description, ModelConfig
from cnnviz_cli.models.detectors import Axes
from cnnviz_cli.models.heads import SUPPRESSES, TINY, Head
from cnnviz_cli.runtime.survey import boxes
from cnnviz_cli.runtime.survey.branches import with_branches, with_places
from cnnviz_cli.runtime.survey.graph import Graph
from cnnviz_cli.runtime.survey.heads import read_head
from cnnviz_cli.runtime.survey.inputs import measure_stem, reads_frames, refuse_signals
from cnnviz_cli.runtime.survey.layers import TracedLayer, confirmed, propose_layers
from cnnviz_cli.runtime.survey.masks import read_mask
from cnnviz_cli.runtime.survey.stages import with_stages
from cnnviz_cli.support import machine
from cnnviz_cli.support.arrays import Floats, Size
from cnnviz_cli.support.errors import CnnvizError

# As shares of an output's largest value.
BATCH_TOLERANCE, REPEAT_TOLERANCE = 1e-3, 1e-5
HELD_AT_ONCE = 3  # copies of every layer's output
PROBABILITY_TOLERANCE = 3e-3  # as a share of each probability


class Sample(NamedTuple):
    """The layers' and the outputs' values from one call of the network, in its own layout."""

    layers: Mapping[str, Any]
    outputs: Mapping[str, Any]


@dataclass(frozen=True)
class TracedModel:
    """A traced network, with all that the survey needs from its runtime."""

    name: str
    graph: Graph
    layers: Iterable[TracedLayer]
    # Runs the real network on a batch, and keeps at least the layers that are named.
    run: Callable[[Floats, Collection[str]], Sample]
    weight_bytes: int
    takes_bytes: bool = False  # its input is integers from 0 to 255
    may_batch: bool = True
    losses: Mapping[str, str] = field(default_factory=dict)  # by output, as lower-case text
    detector: Head | None = None  # if the runtime knows that the network is one
    stated: boxes.Stated = boxes.Stated()  # noqa: RUF009 - a tuple


def noise_image(size: Size, channels: int) -> Floats:
    """Returns a batch of one seeded noise image, with values from 0 to 1."""
    return np.random.default_rng(0).random((1, *size[::-1], channels), np.float32)


def survey(traced: TracedModel) -> Description:
    """Finds the network's pixel scaling, layers and heads, and tries each on the network."""
    graph = traced.graph
    size, channels = graph.size, graph.shape(graph.input)[-1]
    refuse_signals(graph, traced.name)
    _require_memory(traced)
    noise = noise_image(size, channels)
    stem = measure_stem(graph, traced.takes_bytes)
    layers = propose_layers(graph, traced.layers)
    placed = [layer.name for layer in layers if layer.placement]
    samples: list[dict[str, Floats]] = []

    def run(images: Floats, kept: Collection[str] = placed) -> Mapping[str, Any]:
        sample = traced.run(images, kept)
        samples.append(outputs := {name: np.asarray(x) for name, x in sample.outputs.items()})
        if any(output.shape != samples[0][name].shape for name, output in outputs.items()):
            raise CnnvizError(f"{traced.name} {SUPPRESSES}")  # its shape depends on the picture
        return sample.layers

    image = stem.trial_white * noise
    plain = run(image)
    batches = traced.may_batch and _batches(traced, image, samples[0])
    if not batches and not _same(traced.run(image, placed).outputs, samples[0], REPEAT_TOLERANCE):
        raise CnnvizError(
            f"{traced.name} is not a pure function of the picture: it gives other numbers each "
            "time. Save it in evaluation mode, or without its random layer."
        )
    layers = confirmed(layers, image, plain, run)
    found = Description(size, channels, traced.weight_bytes, batches, stem, tuple(layers), ())
    detector, unread = traced.detector, boxes.varies_in_length(graph)
    if len(size) == 3:
        found, unread = replace(found, reads_frames=reads_frames(graph)), None
    elif not detector and boxes.may_list_boxes(graph):
        for scene in boxes.scenes(size, channels):
            run(stem.trial_white * scene, ())
        stacked = {
            name: np.concatenate([np.atleast_1d(x[name]) for x in samples]) for name in samples[0]
        }
        whites = dict.fromkeys([stem.trial_white, 255])

        def axes_of(head: Head) -> Axes | None:
            def outputs_for(picture: Floats) -> Mapping[str, Floats]:
                run(picture, ())
                return samples.pop()

            return boxes.axes_by_shifting(head, outputs_for, size, channels, list(whites))

        detector = boxes.read_detector(stacked, size, traced.stated, axes_of)
        unread = boxes.why_unread(stacked, size, traced.stated)
    if detector:
        return _of_detector(found, with_stages(detector, graph, layers))
    # Try inputs far out of range, for which only a true probability stays within 0–1.
    if not stem.scales_pixels:
        run(255 * image, ())
    run(1000 * max(stem.trial_white / 255, 1) * (noise - 0.5), ())
    heads: list[Head] = []
    for name in graph.outputs:
        values = _finite([np.atleast_1d(sample[name]) for sample in samples])
        loss = traced.losses.get(name, "")
        if head := read_head(graph, name, values, loss):
            heads.append(with_places(with_branches(head, graph, layers), graph, layers))
        elif head := read_mask(graph, layers, name, values, loss):
            heads.append(head)
    return replace(found, heads=tuple(heads), unread_boxes=unread)


def _require_memory(traced: TracedModel) -> None:
    """Refuses a 3-D model whose layers would not fit, before the system ends the process for it."""
    graph = traced.graph
    if len(graph.size) == 3:
        shapes = (graph.shape(node) for node in set(graph.layers.values()) if node in graph.nodes)
        if (needed := HELD_AT_ONCE * 4 * sum(map(math.prod, shapes))) > machine.available_memory():
            raise CnnvizError(
                f"{traced.name} needs about {needed / 1e9:.0f} GB to be examined at {graph.size}, "
                "which is more than is free. Use it on smaller patches."
            )


def _of_detector(found: Description, head: Head) -> Description:
    """Gives the description its one head, which stands for all the outputs that hold boxes."""
    assert head.detector
    outputs = set(head.detector.outputs)
    layers = (
        replace(
            layer,
            heads=(head.name,) if outputs.intersection(layer.heads) else (),
            cuts=(head.name,) if outputs.issubset(layer.cuts) else (),
        )
        for layer in found.layers
    )
    config = ModelConfig(framing=boxes.framing(head, found.input_size))
    return replace(found, layers=tuple(layers), heads=(head,), batches=False, config=config)


def _finite(samples: list[Floats]) -> Floats:
    """Drops the samples that overflowed, as a softmax written by hand does, unless all did."""
    return np.array([x for x in samples if np.isfinite(x).all()] or samples, np.float64)


def _batches(traced: TracedModel, image: Floats, alone: Mapping[str, Floats]) -> bool:
    """Whether each of two images gives the same outputs in a batch as alone."""
    # Give it other statistics, to expose a model that normalises over the whole batch.
    other = image[:, ::-1] / 4 + image.max() / 2
    with suppress(Exception):  # if a batch fails, run one image at a time
        second = traced.run(other, ()).outputs
        both = traced.run(np.concatenate([image, other]), ()).outputs
        apart = {name: np.concatenate([alone[name], second[name]]) for name in alone}
        # A saturated softmax or sigmoid shows a change only in its smallest values.
        return _same(both, apart, BATCH_TOLERANCE) and all(
            np.allclose(both[name], output, PROBABILITY_TOLERANCE, TINY)
            for name, output in apart.items()
            if ((output >= 0) & (output <= 1)).all()
        )
    return False


def _same(found: Mapping[str, Any], expected: Mapping[str, Floats], share: float) -> bool:
    """Whether all outputs agree to within this share of their largest value."""
    return all(
        np.shape(found[name]) == output.shape
        and np.allclose(
            found[name], output, 0, share * np.abs(np.nan_to_num(output)).max(initial=0), True
        )
        for name, output in expected.items()
    )
