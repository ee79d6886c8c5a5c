"""Describes each layer: its shape, channel axis, placement on the input, and the heads it feeds."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np

from cnnviz_cli.images.geometry import Placement
from cnnviz_cli.models.description import LayerInfo, Role
from cnnviz_cli.runtime.survey.branches import cuts
from cnnviz_cli.runtime.survey.graph import Graph
from cnnviz_cli.runtime.survey.places import INPUT_TOLERANCE, ROUNDING, Place, follow
from cnnviz_cli.runtime.survey.tokens import without_unread
from cnnviz_cli.support.arrays import Floats, Size

# Spots to perturb. They are off every axis of symmetry, so no flip or turn maps one onto another.
SPOTS = (
    (0.15, 0.35, 0.6),
    (0.7, 0.15, 0.3),
    (0.4, 0.85, 0.15),
    (0.85, 0.62, 0.8),
    (0.58, 0.45, 0.42),
)
SPOT_RADIUS = 1 / 16
# The cells at a spot must change by at least this share of the largest change in any cell.
LEAST_RESPONSE = 0.1
MOST_FITTED = 1 << 18  # cells; a volume with more is fitted on a part of them


def fit_layout(
    place: Place | None, shape: Sequence[int], usual_axis: int
) -> tuple[int, Placement | None]:
    """Finds which axis of a tensor holds the channels, and where the others lie on the input.

    Args:
        place: The position of each of the tensor's elements, from `places.follow`.
        shape: The tensor's shape, with the batch axis.
        usual_axis: The framework's channel axis, which is tried first.

    Returns:
        The channel axis and the placement, which is None if no axis leaves an even grid.
    """
    if place:
        rank, last = len(place.points), len(shape) - 1
        for axis in dict.fromkeys((usual_axis, last, *range(1, last))):
            merged = place.merged((axis,))
            # The batch's axis is 1, unless it holds a clip's frames.
            grid = [length for other, length in enumerate(shape) if other != axis][-rank:]
            points = merged.points.squeeze(axis + 1)
            points = np.broadcast_to(points.reshape(rank, *points.shape[-rank:]), (rank, *grid))
            if not merged.mixed and (placement := _fit(points, merged)):
                return axis, placement
    return usual_axis, None


def fit_tokens(layer: LayerInfo, place: Place) -> LayerInfo:
    """Turns a layer of tokens into a map, if all but a few tokens at its ends form a grid."""
    for axis in (2, 1):
        merged = place.merged((axis,))
        points = merged.points.reshape(2, -1)
        known = np.flatnonzero(np.isfinite(points).all(axis=0))
        if merged.mixed or len(known) < 4:
            continue
        end = int(known[-1]) + 1
        # A row ends where the step from one token to the next changes.
        steps = np.diff(points[:, known])[:, ::-1]
        width = int((np.abs(steps - steps[:, :1]).max(axis=0) > merged.cell.min() / 2).argmax()) + 1
        rows = (end - int(known[0])) // width
        first = end - rows * width
        if min(rows, width) > 1 and (at := _fit(points[:, first:end].reshape(2, rows, -1), merged)):
            shape, aside = (rows, width, layer.shape[axis - 1]), (first, points.shape[1] - end)
            return replace(layer, shape=shape, channel_axis=axis, placement=at, set_aside=aside)
    return layer


def _fit(points: Floats, place: Place) -> Placement | None:
    """Fits an affine map to the points, or returns None if they are no axis-aligned grid."""
    rank, step = len(points), 1
    while rank > 2 and points[0].size > MOST_FITTED * step**rank:
        step += 2  # an odd step meets each phase of a shuffle
    along = [((np.arange(side) + 0.5) / side)[::step] for side in points.shape[1:]]
    points = points[:, *[np.s_[::step]] * rank]
    known = np.isfinite(points).all(axis=0)
    grid = [fractions[known] for fractions in np.meshgrid(*along, indexing="ij")[::-1]]
    for order in permutations(range(rank)):  # upright first
        affine, fits = np.zeros((rank, rank + 1)), bool(known.any())
        for component, axis in enumerate(order):
            if not fits:
                break
            at, values = grid[axis], points[component][known]
            extent = place.view.sides[component]
            slope = np.polyfit(at, values, 1)[0] if np.ptp(at) else extent
            offsets = values - slope * at
            affine[component, [axis, rank]] = slope, offsets.mean()
            error = np.abs(offsets - offsets.mean()).max()
            fits = abs(slope) > ROUNDING and error <= place.tolerance[component]
        if fits:
            return Placement(tuple(affine.ravel().round(6).tolist()), place.view)
    return None


def perturbed(image: Floats) -> Iterator[Floats]:
    """Yields copies of a batch of one noise image, each with a different small square redrawn."""
    for spot in SPOTS:
        spans = [
            slice(int((at - SPOT_RADIUS) * side), int((at + SPOT_RADIUS) * side) + 1)
            for at, side in zip(spot, Size.of(image[0]), strict=False)
        ]
        copy, part = image.copy(), (slice(None), *spans[::-1])
        copy[part] = np.where(image[part] < image.mean(), image.max(), 0)
        yield copy


def confirmed(
    layers: Sequence[LayerInfo],
    image: Floats,
    plain: Mapping[str, Any],
    run: Callable[[Floats], Mapping[str, Any]],
) -> list[LayerInfo]:
    """Drops the placements that fail an input-perturbation test.

    A small square of the input is redrawn at several spots. A placement fails if, at most of the
    spots, the cells that should lie there barely change while others do.

    Args:
        layers: The layers, with their proposed placements.
        image: A batch of one noise image.
        plain: Each layer's output for that image, in the model's own layout.
        run: Gives the same for another image.
    """
    votes: Counter[str] = Counter()
    for done, (spot, copy) in enumerate(zip(SPOTS, perturbed(image), strict=True)):
        left = len(SPOTS) - done
        undecided = [
            layer for layer in layers if layer.placement and -left < votes[layer.name] <= left
        ]
        tensors = run(copy) if undecided or not done else {}
        for layer in undecided:
            assert layer.placement
            moved = np.subtract(tensors[layer.name], plain[layer.name], dtype=np.float32)
            change = layer.maps(np.abs(moved, out=moved))[0].sum(-1)
            reach = SPOT_RADIUS + INPUT_TOLERANCE + layer.placement.cell_size(layer.shape)
            points = np.moveaxis(layer.placement.points(layer.shape), 0, -1)
            near = (np.abs(points - spot[: layer.rank]) <= reach).all(axis=-1)
            if near.any() and change.max() > 0:
                votes[layer.name] += 1 if change[near].max() < LEAST_RESPONSE * change.max() else -1
    return [replace(layer, placement=None) if votes[layer.name] > 0 else layer for layer in layers]


class TracedLayer(NamedTuple):
    """A layer as its runtime lists it, before the survey has measured anything."""

    name: str
    type: str
    role: Role
    usual_axis: int  # 1 or the last of a picture's, unless tracking positions shows another


def propose_layers(graph: Graph, layers: Iterable[TracedLayer]) -> list[LayerInfo]:
    """Describes the layers from the graph. `confirmed` then tests their placements."""
    infos = list(_described(graph, layers))
    for head in graph.outputs:
        infos = without_unread(graph, infos, head)
    return infos


def _described(graph: Graph, layers: Iterable[TracedLayer]) -> Iterator[LayerInfo]:
    """Yields a LayerInfo for each layer that depends on the image."""
    places, outputs, rank = follow(graph), graph.outputs, len(graph.size)
    residuals = {
        name
        for name, node in graph.nodes.items()
        if node.kind == "add" and name in places and len(graph.shape(name)) == 3
        if [graph.shape(source) for source in node.sources] == [graph.shape(name)] * 2
    }
    for name in residuals:  # a residual branch has the positions of the tokens it is added to
        places = dict.fromkeys(graph.nodes[name].sources, places[name]) | places
    feeding = {head: graph.upstream([output]) for head, output in outputs.items()}
    cutting = {head: cuts(graph, output) for head, output in outputs.items()}
    for layer in layers:
        node = graph.layers[layer.name]
        if node not in graph.nodes or len(whole := graph.shape(node)) < 2:
            continue
        (batch, *shape), axis, placement = whole, 3, None
        is_folded = rank == 3 == len(shape)
        if len(shape) == rank + 1 or is_folded:
            place = places.get(node) if batch == 1 or is_folded else None
            usual = 1 if layer.usual_axis == 1 else len(shape)
            axis, placement = fit_layout(place, whole, usual)
            shape.append(shape.pop(axis - 1))
            shape = [batch, *shape] if is_folded else shape
        info = LayerInfo(
            layer.name,
            layer.type,
            tuple(shape),
            layer.role,
            axis,
            placement,
            tuple(head for head in outputs if node in feeding[head]),
            tuple(head for head in outputs if node in cutting[head]),
            rank=rank,
            is_folded=is_folded,
        )
        may_be_tokens = rank == len(shape) == 2 and node in places
        if may_be_tokens and batch == 1:
            info = fit_tokens(info, places[node])
        elif may_be_tokens and shape[0] == 1:
            swapped = replace(places[node], points=places[node].points.swapaxes(1, 2))
            tokens = fit_tokens(replace(info, shape=(batch, shape[1]), batch_axis=1), swapped)
            info = tokens if tokens.set_aside else info
        if info.set_aside and node in residuals:
            residuals.remove(node)  # the innermost layer that puts it out
            info = replace(info, role="block")
        yield info
