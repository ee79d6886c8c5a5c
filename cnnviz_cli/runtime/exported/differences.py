"""Grad-CAM's weights without gradients: how a logit changes when a whole channel is nudged."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from cnnviz_cli.models.description import LayerInfo
from cnnviz_cli.models.heads import Head
from cnnviz_cli.runtime.exported.scores import logits_of, scores_at
from cnnviz_cli.runtime.jobs import Program
from cnnviz_cli.runtime.survey.graph import RESHAPES
from cnnviz_cli.support.arrays import Floats

if TYPE_CHECKING:
    from cnnviz_cli.runtime.exported.graph import ExportedGraph

# As shares of the layer's typical value. The larger is for where the smaller is lost in rounding.
STEPS = (0.01, 0.1)
ROUNDING = 64 * np.finfo(np.float32).eps
MOST_ROWS, MOST_VALUES = 512, 1 << 24  # in one batch through the head


class Cut(NamedTuple):
    """The part of a network that comes after some layers."""

    shapes: list[Sequence[int]]  # of its input for each layer, which is the mean where `averaged`
    around: list[str]  # its other inputs, which no nudge changes
    rows: int  # how many nudges it takes at once
    affine: bool


def averaged_at(graph: "ExportedGraph", layer: LayerInfo) -> str | None:
    """The node with each channel's mean, if the outputs see no more of the layer than that."""
    start = name = graph.layers[layer.name]
    found = None
    while name not in graph.outputs.values():
        readers = [node for node in graph.nodes.values() if name in node.sources]
        if len(readers) != 1 or readers[0].kind not in (
            *RESHAPES,
            "rearrange",
            "reduce",
            "pooling",
        ):
            break
        name = readers[0].name
        found = name if math.prod(graph.shape(name)) == layer.channels else found
    if found is None or graph.input in graph.upstream([found], lambda node: node.name == start):
        return None
    maps = np.random.default_rng(0).random(graph.shape(start), np.float32)
    means = np.moveaxis(maps, layer.channel_axis, 3).mean((0, 1, 2), float)
    return (
        found if np.allclose(graph.part([start], [found])(maps)[0].ravel(), means, 1e-4) else None
    )


def cut_after(graph: "ExportedGraph", head: Head, layers: Sequence[LayerInfo]) -> tuple[Cut, bytes]:
    starts = [
        (layer.averaged and averaged_at(graph, layer)) or graph.layers[layer.name]
        for layer in layers
    ]
    end, moved = scores_at(graph, head), set(starts)
    for name, node in graph.nodes.items():
        if moved.intersection(node.sources):
            moved.add(name)
    tail = graph.upstream([end], lambda node: node.name in starts or node.name not in moved)
    around = [name for name in tail if name not in moved]
    file = graph.build([*starts, *around], [end])
    program, rng = graph.load(file), np.random.default_rng(0)
    pairs = [rng.normal(0, 9, (2, *graph.shape(n))).astype(np.float32) for n in (*starts, *around)]

    def scores(pick: Callable[[Floats], Floats]) -> Floats:
        return program.run(list(map(pick, pairs)))[0].reshape(-1, head.units)

    a, b = scores(lambda pair: pair[0]), scores(lambda pair: pair[1])
    tolerance, rows = 1e-4 * np.abs([a, b]).max(), 1
    with suppress(Exception):  # whatever a batch does wrong, one at a time works
        if np.abs(scores(np.concatenate) - np.concatenate([a, b])).max() <= tolerance:
            values = sum(math.prod(graph.shape(name)) for name in tail)
            rows = max(1, min(MOST_ROWS, MOST_VALUES // values))
    between = scores(lambda pair: 0.3 * pair[0] + 0.7 * pair[1])
    affine = (
        all(layer.averaged for layer in layers)
        and not around
        and head.final_activation != "probabilities"
        and np.abs(between - (0.3 * a + 0.7 * b)).max() < tolerance
    )
    return Cut(list(map(graph.shape, starts)), around, rows, bool(affine)), file


class Differences:
    """Runs a LayerGradient by central differences. Each cell gets its channel's mean gradient."""

    batches = False

    def __init__(
        self,
        head: Head,
        layers: Sequence[LayerInfo],
        cut: Cut,
        program: Program,
        around: Callable[[Floats], list[Floats]],
    ) -> None:
        self._head, self._layers, self._cut = head, layers, cut
        self._program, self._around = program, around

    def run(self, inputs: Sequence[Floats]) -> list[Floats]:
        image, weights, *maps = inputs
        given = [
            one.mean((1, 2)).reshape(shape)
            if layer.averaged
            else np.moveaxis(one, 3, layer.channel_axis)
            for layer, one, shape in zip(self._layers, maps, self._cut.shapes, strict=True)
        ]
        given += self._around(image)
        gradients = []
        for which, one in enumerate(maps):
            if self._cut.affine:
                slopes = self._fixed_slopes[which] @ weights[0]
            else:
                slopes = self._slopes(given, which, weights[0])
            each = slopes / math.prod(one.shape[1:3])
            gradients.append(np.broadcast_to(each, one.shape))
        return gradients

    @cached_property
    def _fixed_slopes(self) -> list[Floats]:
        """Channels × classes: the same for every picture, and exact at any step."""
        zeros = [np.zeros(shape, np.float32) for shape in self._cut.shapes]
        base = logits_of(self._head, self._program.run(zeros)[0])
        raised = (np.concatenate([*self._nudged(zeros, n, 1)]) for n in range(len(zeros)))
        return [logits_of(self._head, scores) - base for scores in raised]

    def _slopes(self, given: list[Floats], which: int, weights: Floats) -> Floats:
        """Of the weighted logits, for each channel."""
        head, typical = self._head, float(np.sqrt(np.mean(np.square(given[which])))) or 1
        for step in (share * typical for share in STEPS):
            rises, resolved = [], False
            for up, down in zip(
                *(self._nudged(given, which, s) for s in (step, -step)), strict=True
            ):
                scale = np.abs(up) if head.final_activation == "probabilities" else np.abs(up).max()
                resolved |= not (np.abs(up - down) <= ROUNDING * scale).all()
                rise = logits_of(head, up) - logits_of(head, down)
                rises.append(np.tensordot(rise, weights, weights.ndim))
            if resolved:
                return np.concatenate(rises) / (2 * step)
        return np.zeros(self._layers[which].channels)

    def _nudged(self, given: list[Floats], which: int, step: float) -> Iterator[Floats]:
        """In batches, the scores with each channel in turn raised by `step`."""
        layer = self._layers[which]
        for first in range(0, layer.channels, self._cut.rows):
            channels = np.arange(first, min(first + self._cut.rows, layer.channels))
            batch = [np.concatenate([one] * len(channels), dtype=np.float32) for one in given]
            own = batch[which]
            view = (
                own.reshape(-1, layer.channels)
                if layer.averaged
                else own.swapaxes(1, layer.channel_axis)
            )
            view[channels - first, channels] += step
            yield self._program.run(batch)[0].reshape(len(channels), -1)
