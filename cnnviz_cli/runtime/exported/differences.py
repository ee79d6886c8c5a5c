"""Gradients by central differences, for a network that cannot be given a backward pass.

Grad-CAM needs the change in a logit when a whole channel is raised a little. HiResCAM needs the
change when one cell is scaled a little.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cnnviz_cli.models.description import LayerInfo
from cnnviz_cli.models.heads import Head
from cnnviz_cli.runtime.jobs import LayerGradient, Program
from cnnviz_cli.runtime.scores import class_scores
from cnnviz_cli.runtime.survey.graph import RESHAPES
from cnnviz_cli.runtime.survey.heads import scores_node
from cnnviz_cli.support.arrays import Floats

if TYPE_CHECKING:
    from cnnviz_cli.runtime.exported.graph import ExportedGraph

# As shares of the layer's typical value. The larger is for where the smaller is lost in rounding.
STEPS = (0.01, 0.1)
# As shares of a cell. A small one seldom changes which cell wins a later max pooling.
CELL_STEPS = (0.002, 0.05)
ROUNDING = 64 * np.finfo(np.float32).eps
MOST_ROWS, MOST_VALUES = 512, 1 << 24  # in one batch through the head


class Cut(NamedTuple):
    """Describes the part of a network that comes after some layers."""

    around: list[str]  # its other inputs, which are never perturbed
    rows: int  # how many perturbed copies it takes at once


def logits_of(head: Head, values: Floats) -> Floats:
    """Turns the values of the head's `scores_node` into a logit for each class (and cell)."""
    if head.has_probabilities and not head.has_logits:
        with np.errstate(invalid="ignore"):  # the Probe reports any NaN
            return np.asarray(class_scores(head, values.astype(np.float64), True))
    return np.asarray(class_scores(head, values, False))


def is_averaged(graph: "ExportedGraph", layer: LayerInfo) -> bool:
    """Whether the outputs see the layer only through each channel's mean."""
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
        return False
    maps = np.random.default_rng(0).random(graph.shape(start), np.float32)
    means = layer.maps(maps).reshape(-1, layer.channels).mean(0, float)
    return np.allclose(graph.part([start], [found])(maps)[0].ravel(), means, 1e-4)


def tail_of(
    graph: "ExportedGraph", starts: Sequence[str], ends: Sequence[str]
) -> tuple[int, list[str]]:
    """Returns how many values lie between these nodes, and the other nodes that feed them."""
    moved = set(starts)
    for name, node in graph.nodes.items():
        if moved.intersection(node.sources):
            moved.add(name)
    tail = graph.upstream(ends, lambda node: node.name in starts or node.name not in moved)
    values = sum(math.prod(graph.shape(name)) for name in tail)
    return values, [name for name in tail if name not in moved]


def cut_after(graph: "ExportedGraph", head: Head, layers: Sequence[LayerInfo]) -> tuple[Cut, bytes]:
    """Builds the network from these layers to the head's scores, and tests how it can be run.

    Returns:
        What the tests found, and that network as a file.
    """
    starts = [graph.layers[layer.name] for layer in layers]
    end = scores_node(graph, head)
    values, around = tail_of(graph, starts, [end])
    file = graph.build([*starts, *around], [end])
    program, rng = graph.load(file), np.random.default_rng(0)
    pairs = [rng.normal(0, 9, (2, *graph.shape(n))).astype(np.float32) for n in (*starts, *around)]

    def scores(pick: Callable[[Floats], Floats]) -> Floats:
        return program.run(list(map(pick, pairs)))[0].reshape(-1, head.units)

    a, b = scores(lambda pair: pair[0]), scores(lambda pair: pair[1])
    tolerance, rows = 1e-4 * np.abs([a, b]).max(), 1
    with suppress(Exception):  # if a batch fails, run one row at a time
        if np.abs(scores(np.concatenate) - np.concatenate([a, b])).max() <= tolerance:
            rows = max(1, min(MOST_ROWS, MOST_VALUES // values))
    return Cut(around, rows), file


class Differences:
    """Runs a LayerGradient job by central differences.

    Each cell gets its channel's mean gradient. If the job is `per_cell`, it gets the gradient along
    its own values instead.
    """

    batches = False

    def __init__(
        self,
        job: LayerGradient,
        layers: Sequence[LayerInfo],
        cut: Cut,
        program: Program,
        around: Callable[[Floats], list[Floats]],
    ) -> None:
        self._head, self._per_cell, self._layers, self._cut = job.head, job.per_cell, layers, cut
        self._program, self._around = program, around

    def run(self, inputs: Sequence[Floats]) -> list[Floats]:
        image, weights, *maps = inputs
        given = [x.holding(values, None) for x, values in zip(self._layers, maps, strict=True)]
        given += self._around(image)
        gradients = []
        for which, (layer, values) in enumerate(zip(self._layers, maps, strict=True)):
            if self._per_cell and not layer.averaged:
                gradients.append(self._cell_gradient(given, which, values, weights[0]))
                continue
            typical = float(np.sqrt(np.mean(np.square(values)))) or 1
            steps = [share * typical for share in STEPS]
            slopes = self._slopes(partial(self._perturbed, given, which), steps, weights[0])
            gradients.append(np.broadcast_to(slopes / math.prod(layer.shape[:-1]), values.shape))
        return gradients

    def _cell_gradient(
        self, given: list[Floats], which: int, maps: Floats, weights: Floats
    ) -> Floats:
        """Returns the gradient G along each cell's values A. Scaling A moves the score by A · G."""
        squares, layer = np.square(maps[0], dtype=float).sum(axis=-1), self._layers[which]
        cells = np.nonzero(squares)  # an all-zero cell contributes nothing

        def scaled(step: float) -> Iterator[Floats]:
            for batch, chosen in self._batches(given, len(cells[0])):
                at = (np.arange(len(chosen)), *(along[chosen] for along in cells))
                layer.maps(batch[which])[at] *= 1 + step
                yield self._program.run(batch)[0].reshape(len(chosen), -1)

        shares = np.zeros(squares.shape)
        shares[cells] = self._slopes(scaled, CELL_STEPS, weights) / squares[cells]
        return np.asarray(maps * shares[..., None])

    def _slopes(
        self,
        perturbed: Callable[[float], Iterator[Floats]],
        steps: Sequence[float],
        weights: Floats,
    ) -> Floats:
        """Returns the target's central differences, at the first step that exceeds rounding."""
        head = self._head
        for step in steps:
            rises, resolved = [], False
            for up, down in zip(perturbed(step), perturbed(-step), strict=True):
                scale = np.abs(up) if head.final_activation == "probabilities" else np.abs(up).max()
                resolved |= not (np.abs(up - down) <= ROUNDING * scale).all()
                rise = logits_of(head, up) - logits_of(head, down)
                rises.append(np.tensordot(rise, weights, weights.ndim))
            if resolved:
                return np.concatenate(rises) / (2 * step)
        return np.zeros(1)

    def _perturbed(self, given: list[Floats], which: int, step: float) -> Iterator[Floats]:
        """Yields, in batches, the scores with each channel in turn raised by `step`."""
        layer = self._layers[which]
        for batch, channels in self._batches(given, layer.channels):
            layer.maps(batch[which])[np.arange(len(channels)), ..., channels] += step
            yield self._program.run(batch)[0].reshape(len(channels), -1)

    def _batches(
        self, given: list[Floats], count: int
    ) -> Iterator[tuple[list[Floats], NDArray[np.intp]]]:
        """Yields `count` copies of the inputs in batches, each with the indices of its copies."""
        for first in range(0, count, self._cut.rows):
            chosen = np.arange(first, min(first + self._cut.rows, count))
            yield [np.concatenate([x] * len(chosen), dtype=np.float32) for x in given], chosen
