"""The gradient of one box's score, from an exported detector.

It comes from a backward pass where the file can be given one, and else from finite differences:
some values of a layer are scaled down a little, and the score's change is their Σ G·A. A small
model is perturbed one value at a time. In a larger one, the channels that raise the score are found
first, and then perturbed together in each cell or block, so that the others do not cancel them.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from cnnviz_cli.models.description import LayerInfo
from cnnviz_cli.models.detectors import FIRST_SCORE
from cnnviz_cli.models.heads import Head
from cnnviz_cli.runtime.candidates import by_candidate, candidates, class_scores
from cnnviz_cli.runtime.exported.differences import Cut, tail_of
from cnnviz_cli.runtime.jobs import Program
from cnnviz_cli.support.arrays import Floats

if TYPE_CHECKING:
    from cnnviz_cli.runtime.exported.graph import ExportedGraph

# Downwards, since a probability near 1 has no room to rise in single precision.
STEP = -0.05
# The budget for one box, and the overhead of one call, both counted in values computed.
WORK, CALL_COST = 200_000_000, 60_000
SHARED_ROWS = 128  # the best candidates, which share one perturbation of each channel
# Where the blocks meet along a side, in the box's own width from its middle.
BLOCK_EDGES = np.array([-1.2, -0.7, -0.42, -0.25, -0.08, 0.08, 0.25, 0.42, 0.7, 1.2])

# Some values in one layer: its number, and their indices among its rows, columns and channels.
Part = tuple[int, tuple[Any, Any, Any]]


def cut_after(graph: "ExportedGraph", head: Head, layers: Sequence[LayerInfo]) -> tuple[Cut, bytes]:
    """Builds the network from these layers to the detector's outputs.

    Returns:
        Its description, in which `rows` is how many passes one box may take, and the file.
    """
    assert head.detector
    starts = [graph.layers[layer.name] for layer in layers]
    ends = [graph.outputs[name] for name in head.detector.outputs]
    values, around = tail_of(graph, starts, ends)
    cut = Cut(list(map(graph.shape, starts)), around, WORK // (values + CALL_COST), affine=False)
    return cut, graph.build([*starts, *around], ends)


class _Tail:
    """The network after the layers, with one image's values at its inputs."""

    def __init__(
        self,
        head: Head,
        program: Program,
        layers: Sequence[LayerInfo],
        maps: Sequence[Floats],
        around: Sequence[Floats],
    ) -> None:
        self._head, self._program, self.maps = head, program, maps
        own = [
            np.array(np.moveaxis(values[None], 3, layer.channel_axis), np.float32, order="C")
            for layer, values in zip(layers, maps, strict=True)
        ]
        self._views = [
            np.moveaxis(x, at.channel_axis, 3)[0] for at, x in zip(layers, own, strict=True)
        ]
        self._inputs = [*own, *around]
        self.plain = self._table(slice(None))

    def slopes(self, group: Sequence[Part], rows: list[int]) -> Floats:
        """Returns Σ G·A over the group, for every field of these candidates."""
        if not any(self.maps[layer][at].any() for layer, at in group):
            return np.zeros_like(self.plain[rows])
        for layer, at in group:
            self._views[layer][at] *= 1 + STEP
        perturbed = self._table(rows)
        for layer, at in group:
            self._views[layer][at] = self.maps[layer][at]
        return np.asarray((perturbed - self.plain[rows]) / STEP)

    def _table(self, rows: slice | list[int]) -> Floats:
        return np.asarray(candidates(self._head, self._program.run(self._inputs), rows=rows)[0])


class BoxDifferences:
    """Runs a LayerGradient job for one candidate. Each group gets the gradient along its values."""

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
        self._last = threading.local()

    def run(self, inputs: Sequence[Floats]) -> list[Floats]:
        image, (weights,), *batches = inputs
        maps, row = [batch[0] for batch in batches], int(np.abs(weights).sum(axis=1).argmax())
        tail = _Tail(self._head, self._program, self._layers, maps, self._around(image))
        by_channel = [slopes @ weights[row] for slopes in self._channel_slopes(tail, row)]

        if not any(slopes.any() for slopes in by_channel):
            return [np.zeros_like(batch) for batch in batches]

        def measured(groups: Sequence[list[Part]]) -> list[tuple[list[Part], float]]:
            slopes = (float(tail.slopes(group, [row])[0] @ weights[row]) for group in groups)
            return [(group, slope) for group, slope in zip(groups, slopes, strict=True) if slope]

        found = measured(self._blocks(tail.plain[row, :4], by_channel))
        found = measured(self._finer([group for group, _ in found], maps, by_channel)) or found
        gradients = [np.zeros(values.shape, np.float32) for values in maps]
        for group, slope in found:
            squares = sum(np.square(maps[layer][at], dtype=float).sum() for layer, at in group)
            for layer, at in group:
                gradients[layer][at] = maps[layer][at] * (slope / squares)
        return [gradient[None] for gradient in gradients]

    def _channel_slopes(self, tail: _Tail, row: int) -> list[Floats]:
        """Returns channels × fields for each layer. They are kept for the image's other boxes."""
        seen, rows, slopes = getattr(self._last, "found", (tail.maps, [], []))
        if row not in rows or not all(map(np.array_equal, seen, tail.maps)):
            best = np.argsort(-tail.plain[:, FIRST_SCORE:].max(axis=1))[:SHARED_ROWS]
            rows, everywhere = [row, *best.tolist()], slice(None)
            slopes = [
                np.array(
                    [
                        tail.slopes([(n, (everywhere, everywhere, k))], rows)
                        for k in range(layer.channels)
                    ]
                )
                for n, layer in enumerate(self._layers)
            ]
            self._last.found = tail.maps, rows, slopes
        return [values[:, rows.index(row)] for values in slopes]

    def _blocks(self, box: Floats, by_channel: Sequence[Floats]) -> list[list[Part]]:
        """Groups the channels that raise the box's score by blocks of cells, finest on the box."""
        middle, sides = (box[:2] + box[2:]) / 2, box[2:] - box[:2]
        blocks: dict[int, list[Part]] = {}
        for number, (layer, slopes) in enumerate(zip(self._layers, by_channel, strict=True)):
            assert layer.placement
            points = np.moveaxis(layer.placement.points(layer.shape), 0, -1)
            units = np.maximum(sides, 4 * layer.placement.cell_size(layer.shape))
            places = np.digitize((points - middle) / units, BLOCK_EDGES) @ (1, len(BLOCK_EDGES) + 1)
            for place in np.unique(places).tolist():
                rows, columns = np.nonzero(places == place)
                at = (rows[:, None], columns[:, None], np.flatnonzero(slopes > 0))
                blocks.setdefault(place, []).append((number, at))
        return list(blocks.values())

    def _finer(
        self, blocks: Sequence[list[Part]], maps: Sequence[Floats], by_channel: Sequence[Floats]
    ) -> list[list[Part]]:
        """Splits the blocks by cells and channels, or returns nothing if that is too much work."""
        cells = [
            (layer, int(row), int(column))
            for block in blocks
            for layer, (rows, columns, channels) in block
            for row, column in zip(np.ravel(rows), np.ravel(columns), strict=True)
            if np.size(channels)
        ]
        share, groups = self._cut.rows // max(len(cells), 1), list[list[Part]]()
        for layer, row, column in cells if share else ():
            ranked = np.argsort(-by_channel[layer], kind="stable")
            ranked = ranked[maps[layer][row, column, ranked] != 0]
            if share < len(ranked):
                ranked = ranked[by_channel[layer][ranked] > 0]
            chunks = np.array_split(ranked, min(share, max(len(ranked), 1)))
            groups += [[(layer, (row, column, chunk))] for chunk in chunks]
        return groups


# In doubles, and downwards, since a probability of 1 has no room to rise.
FIELD_STEP = -1e-9


@dataclass(frozen=True)
class BoxGradient:
    """Runs a LayerGradient job for one candidate."""

    head: Head
    layers: Sequence[LayerInfo]
    forwards: Program  # from the layers, and what goes around them, to the outputs
    backwards: Program  # from those and weights on the last, to each layer's gradient
    around: Callable[[Floats], list[Floats]]
    batches = False

    def run(self, inputs: Sequence[Floats]) -> list[Floats]:
        image, (weights,), *maps = inputs
        axes = [layer.channel_axis for layer in self.layers]
        given = [np.moveaxis(values, 3, axis) for values, axis in zip(maps, axes, strict=True)]
        given = [*map(np.ascontiguousarray, given), *self.around(image)]
        output = self.forwards.run(given)[-1]
        gradients = self.backwards.run([*given, self._at_output(output, weights)])
        return [np.moveaxis(g, axis, 3) for g, axis in zip(gradients, axes, strict=True)]

    def _at_output(self, output: Floats, weights: Floats) -> Floats:
        """Turns weights on one row of the table of candidates into weights on the output."""
        row = int(np.abs(weights).sum(axis=1).argmax())
        fields = by_candidate(self.head, output)[0, row].astype(float).clip(min=1e-8)
        # A batch of the row alone: as it is, and then with each field perturbed in turn.
        rows = fields * (1 + FIELD_STEP * np.eye(len(fields) + 1, len(fields), -1))
        scores = class_scores(self.head, rows) @ weights[row, FIRST_SCORE:]
        spread = np.zeros_like(output)
        by_candidate(self.head, spread)[0, row] = (scores[1:] - scores[0]) / (FIELD_STEP * fields)
        return spread
