"""Tracks where on the input each value of a network lies: the centre of its receptive field.

Each tensor gets the x, y and any z of its elements. A convolution or a pooling takes them from the
middle of its window. An operation that only moves values is run on the coordinates themselves. Any
other operation leaves them as they are.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np

from cnnviz_cli.images.geometry import Box
from cnnviz_cli.runtime.survey.graph import Graph, Node, Window
from cnnviz_cli.support.arrays import Floats, interpolated

WINDOWS = ("convolution", "pooling")
JOINS = ("concat", "stack")
MOVES = (*JOINS, "reshape", "rearrange", "move")
# Branches that differ by less than this share of a cell, or of the input, are in one place.
# Strided "same" convolutions drift by almost a cell, as a feature pyramid's sums then show.
CELL_TOLERANCE, INPUT_TOLERANCE = 0.98, 1 / 16
ROUNDING = 1e-5


@dataclass(frozen=True)
class Place:
    """The position on the input of each element of one tensor."""

    # x and y as fractions of the input, then the tensor's axes, of length 1 where nothing varies.
    points: Floats  # NaN in padding
    cell: Floats  # along x and y, of the coarsest grid on the way here
    view: Box  # the part of the input that has not been cropped away
    mixed: bool = False  # each value combines several distant positions

    @property
    def tolerance(self) -> Floats:
        """How far apart two positions may be, along x and y, and still count as one place."""
        return (CELL_TOLERANCE * self.cell).clip(INPUT_TOLERANCE)

    def merged(self, axes: tuple[int, ...]) -> "Place":
        """Returns the positions after the tensor's values are combined along these axes."""
        along = tuple(axis + 1 for axis in axes)
        low, high = (f.reduce(self.points, along, keepdims=True) for f in (np.fmin, np.fmax))
        middle = (low + high) / 2
        place = replace(self, points=middle, cell=np.maximum(self.cell, _steps(middle)))
        # Cutting a picture into patches gathers each cell's pixels, which is not mixing.
        gathered = np.where(place.cell > self.cell + ROUNDING, place.cell, 0)
        apart = bool((np.maximum(place.tolerance, gathered) < (high - low).T).any())
        return replace(place, mixed=self.mixed or apart)


def follow(graph: Graph) -> dict[str, Place]:
    """Returns each tensor's Place, by name. A tensor that has lost all position is left out."""
    size = graph.size
    grid = np.meshgrid(*((np.arange(side) + 0.5) / side for side in size[::-1]), indexing="ij")
    points = np.array(grid[::-1])[:, None, ..., None]
    start = Place(points, np.zeros(len(size)), Box.around(size.unit))
    place: Place | None
    places = {graph.input: start}
    for name, node in graph.nodes.items():
        placed = [places[source] for source in node.sources if source in places]
        kind, alone = node.kind, len(node.sources) == 1
        if not placed or node.holds == "other":
            continue
        if kind == "concat" and all(_spans(place, graph.shape(name)) for place in placed):
            place = _combined(placed)  # channels, side by side
        elif kind in WINDOWS and alone:
            place = _windowed(window, placed[0]) if (window := graph.window(name)) else None
        elif kind in MOVES and (alone or kind in JOINS):
            place = _moved(graph, node, places)
        elif kind == "product" and not alone:
            place = _attended(graph, node, places)
        elif kind in (*WINDOWS, *MOVES) and not alone:
            continue  # the positions depend on the picture's content
        elif kind == "reduce" and len(graph.shape(name)) < placed[0].points.ndim - 1:
            place = _reduced(graph.shape(node.sources[0]), graph.shape(name), placed[0])
        else:
            place = _combined(list(_kept(graph.shape(name), placed)))
        if place and place.points.size > len(size) and np.isfinite(place.points).any():
            places[name] = place
    return places


def _attended(graph: Graph, node: Node, places: dict[str, Place]) -> Place | None:
    """Places a product of two matrices, as in attention: each result lies where its query does."""
    shape = graph.shape(node.name)
    for source, kept, summed in zip(node.sources, (-2, -1), (-1, -2), strict=False):
        own = graph.shape(source)
        is_matrix = len(own) == len(shape) > 2 and own[:-2] == shape[:-2]
        if source in places and is_matrix and own[kept] == shape[kept]:
            place = places[source].merged((len(own) + summed,))
            if not place.mixed and place.points.shape[kept] > 1:
                return place
    return None


def _reduced(before: tuple[int, ...], after: tuple[int, ...], place: Place) -> Place | None:
    """Places a mean or maximum that drops its axes, as when neighbouring tokens are pooled."""
    found = []
    for axes in combinations(range(1, len(before)), len(before) - len(after)):
        if tuple(side for axis, side in enumerate(before) if axis not in axes) == after:
            merged = place.merged(axes)
            found.append(replace(merged, points=merged.points.squeeze(tuple(np.add(axes, 1)))))
    return found[0] if len(found) == 1 and not found[0].mixed else None


def _spans(place: Place, shape: tuple[int, ...]) -> bool:
    """Whether the positions broadcast to this shape."""
    return all(n in (1, length) for n, length in zip(place.points.shape[1:], shape, strict=True))


def _windowed(window: Window, place: Place) -> Place:
    """Places a convolution or a pooling: each output cell lies at the middle of its window."""
    place = place.merged((window.channel_axis,))
    points = place.points
    for axis, centres in zip(window.axes, window.centres(), strict=True):
        length = points.shape[axis + 1]
        if length > 1 and not np.array_equal(centres, range(length)):
            nearest = points.take(centres.round().astype(int), axis + 1, mode="clip")
            between = interpolated(points, centres, axis + 1)
            points = np.where(np.isnan(between), nearest, between)  # beside padding
    return replace(place, points=points, cell=np.maximum(place.cell, _steps(points)))


def _moved(graph: Graph, node: Node, places: dict[str, Place]) -> Place | None:
    """Places an operation that only moves values, by running it on the coordinates."""
    given = list(node.sources)
    move, found = graph.part(given, [node.name]), list(map(places.get, given))

    def run(values: list[Any]) -> Floats:
        shaped = list(map(np.broadcast_to, values, map(graph.shape, given)))
        if graph.nodes[given[0]].holds == "floats":
            return move(*shaped)[0]
        # An 8-bit tensor cannot hold a coordinate, so pass it as two digits in base 127.
        high, low = zip(*(np.divmod(np.nan_to_num(v) * 127**2, 127) for v in shaped), strict=True)
        return (move(*high)[0] * 127 + move(*low)[0]) / 127**2

    padding = run([0.0] * len(given))
    share = run([float(place is not None) for place in found]) - padding
    rank = len(graph.size)
    moved = [run([x.points[i] if x else 0.0 for x in found]) - padding for i in range(rank)]
    points = _compact(np.array(moved) / np.where(share > 0.5, share, np.nan))
    known = [place for place in found if place]
    whole = _with_points(known, points)
    # The view shrinks on each side where the outermost cells were cut off.
    had, has = Box.union(_extent(place.points) for place in known), _extent(points)
    reach = np.tile(_steps(points), 2) / 2
    reach = np.where(reach, reach, np.tile(_steps(known[0].points), 2) / 2)
    outwards = np.repeat([-1, 1], rank)
    was_cut = np.subtract(had, has) * outwards > ROUNDING
    tighter = np.minimum(whole.view * outwards, has * outwards + reach) * outwards
    return replace(whole, view=Box(*np.where(was_cut, tighter, whole.view).tolist()))


def _kept(shape: tuple[int, ...], placed: list[Place]) -> Iterator[Place]:
    """Yields the inputs' places that survive an operation. Pooling over the picture leaves none."""
    for place in placed:
        lengths = place.points.shape[1:]
        if len(lengths) == len(shape):
            summed = tuple(i for i, length in enumerate(lengths) if length not in (1, shape[i]))
            if not summed:
                yield place
            elif not replace(place, mixed=False).merged(summed).mixed:
                yield place.merged(summed)


def _combined(places: list[Place]) -> Place | None:
    """Places an element-wise operation on several tensors, midway between their positions."""
    if len(places) < 2:
        return next(iter(places), None)
    stacked = np.stack(np.broadcast_arrays(*(place.points for place in places)), axis=1)
    place = _with_points(places, stacked).merged((0,))
    return replace(place, points=place.points[:, 0])


def _with_points(places: list[Place], points: Floats) -> Place:
    """Returns a Place with these points, and the coarsest cell and widest view of `places`."""
    cell = np.max([place.cell for place in places], axis=0)
    view = Box.union(place.view for place in places)
    return Place(points, cell, view, any(place.mixed for place in places))


def _compact(points: Floats) -> Floats:
    """Shrinks to length 1 each axis along which the points do not vary."""
    for axis in range(points.ndim - 1, 0, -1):
        first = points.take([0], axis)
        if np.allclose(points, first, 0, ROUNDING, equal_nan=True):
            points = first
    return points


def _extent(points: Floats) -> Box:
    flat = points.reshape(len(points), -1)
    return Box(*np.fmin.reduce(flat, 1).tolist(), *np.fmax.reduce(flat, 1).tolist())


def _steps(points: Floats) -> Floats:
    """Returns the least distance between neighbouring points along each coordinate, or 0."""
    least = np.full(len(points), np.inf)
    for axis in range(1, points.ndim):
        gaps = np.abs(np.diff(points, axis=axis)).reshape(len(points), -1)
        least = np.minimum(least, gaps.min(axis=1, where=gaps > ROUNDING, initial=np.inf))
    return np.where(np.isfinite(least), least, 0)
