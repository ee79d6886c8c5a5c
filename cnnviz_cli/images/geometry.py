"""Where a heatmap lies on a picture: boxes, placements, enlarging, and EXIF orientation.

Coordinates are continuous: a picture's first pixel spans 0 to 1. A volume or a clip has a third,
z, which runs along its array's first axis. The number of coordinates is called the rank.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from cnnviz_cli.support.arrays import Coordinates, Floats, Size, interpolated

# In cells, from a map's outermost centre to the edge. A network that pads leaves at most one.
WIDE_MARGIN = 1.25


class Box(Coordinates[float]):
    """Left, top, right and bottom, or in three dimensions the three starts and then the three ends.

    It may reach outside its picture, as padding does.
    """

    __slots__ = ()

    @classmethod
    def around(cls, size: Size) -> "Box":
        return cls(*[0] * len(size), *size)

    @classmethod
    def union(cls, boxes: Iterable["Box"]) -> "Box":
        edges = list(zip(*boxes, strict=True))
        return cls(*map(min, edges[: len(edges) // 2]), *map(max, edges[len(edges) // 2 :]))

    @property
    def starts(self) -> tuple[float, ...]:
        return self[: len(self) // 2]

    @property
    def ends(self) -> tuple[float, ...]:
        return self[len(self) // 2 :]

    @property
    def sides(self) -> tuple[float, ...]:
        return tuple(end - start for start, end in zip(self.starts, self.ends, strict=True))

    @property
    def left(self) -> float:
        return self[0]

    @property
    def top(self) -> float:
        return self[1]

    @property
    def right(self) -> float:
        return self.ends[0]

    @property
    def bottom(self) -> float:
        return self.ends[1]

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.bottom - self.top

    @property
    def edges(self) -> tuple[float, float, float, float]:
        """The rectangle as Pillow takes it."""
        return self.left, self.top, self.right, self.bottom

    def rescaled(self, old: Size, new: Size) -> "Box":
        """Returns the same box on a resized picture."""
        factors = [after / before for before, after in zip(old, new, strict=True)]
        return Box(*(edge * factor for edge, factor in zip(self, factors * 2, strict=True)))

    def spans_within(self, size: Size) -> list[tuple[int, int]]:
        """Returns the start and end, on each axis, of the whole pixels it covers: at least one."""
        spans = []
        for start, end, side in zip(self.starts, self.ends, size, strict=True):
            first = min(max(round(start), 0), side - 1)
            spans.append((first, max(min(round(end), side), first + 1)))
        return spans

    def pixels_within(self, size: Size) -> tuple[int, int, int, int]:
        """As `spans_within`, but as the left, top, right and bottom of a rectangle."""
        (left, right), (top, bottom) = self.spans_within(size)
        return left, top, right, bottom


class Placement(NamedTuple):
    """Where a grid of any resolution lies. It may be mirrored or turned by quarters.

    `affine` is a to f of x = a·u + b·v + c and y = d·u + e·v + f, where u and v run from 0 to 1
    across and down the grid. In three dimensions it has three such rows, of four numbers each.
    `view` is the part of the picture that the grid speaks for.
    """

    affine: tuple[float, ...] = (1, 0, 0, 0, 1, 0)
    view: Box = Box(0, 0, 1, 1)

    @classmethod
    def over(cls, box: Box) -> "Placement":
        rank, affine = len(box) // 2, list[float]()
        for axis, (start, side) in enumerate(zip(box.starts, box.sides, strict=True)):
            affine += [*(side if other == axis else 0 for other in range(rank)), start]
        return cls(tuple(affine), box)

    @classmethod
    def whole(cls, rank: int) -> "Placement":
        """The placement, in fractions, of a grid that just covers what it lies on."""
        return cls.over(Box(*[0] * rank, *[1] * rank))

    @classmethod
    def of_matrix(cls, matrix: Floats) -> "Placement":
        """The placement with this `matrix`, whose view is all that its grid covers."""
        rank = len(matrix) - 1
        return cls.whole(rank).inside(cls(tuple(matrix[:rank].ravel().tolist())))

    @property
    def rank(self) -> int:
        return math.isqrt(len(self.affine))

    @property
    def matrix(self) -> Floats:
        return np.array([*self.affine, *[0] * self.rank, 1], float).reshape(self.rank + 1, -1)

    def inside(self, outer: "Placement") -> "Placement":
        """Convert from fractions of a grid, such as the model's input, to the picture under it."""
        matrix, rank = outer.matrix, self.rank
        corners = np.reshape(self.view, (2, rank)) @ matrix[:rank, :rank].T + matrix[:rank, rank]
        corners.sort(axis=0)
        affine = matrix[:rank] @ self.matrix
        return Placement(tuple(affine.ravel().tolist()), Box(*corners.ravel().tolist()))

    def boxes(self, fractions: Floats) -> Floats:
        """Moves rows of left, top, right and bottom from fractions of the grid to where it lies."""
        matrix = self.matrix
        corners = fractions.reshape(-1, 2, 2) @ matrix[:2, :2].T + matrix[:2, 2]
        return np.hstack([corners.min(axis=1), corners.max(axis=1)])

    def rescaled(self, old: Size, new: Size) -> "Placement":
        """Returns the same placement on a resized picture."""
        return self.inside(Placement.over(Box.around(old.unit).rescaled(old, new)))

    def centres(self, shape: tuple[int, ...]) -> Floats:
        """Returns the matrix from a cell's (column, row, 1) to the (x, y) of its centre."""
        rank = self.rank
        to_grid = np.eye(rank + 1)
        to_grid[:rank, rank] = 0.5
        to_grid[:rank] /= np.array(shape[rank - 1 :: -1])[:, None]
        return np.asarray(self.matrix[:rank] @ to_grid)

    def points(self, shape: tuple[int, ...]) -> Floats:
        """Returns the x and the y of each cell's centre, as 2 × rows × columns."""
        grid = shape[: self.rank]
        return np.tensordot(self.centres(shape), [*np.indices(grid)[::-1], np.ones(grid)], 1)

    def cell_size(self, shape: tuple[int, ...]) -> Floats:
        """Returns a cell's size along each of x, y and any z."""
        return np.asarray(np.abs(self.centres(shape)[:, :-1]).sum(axis=1))


def overlap(boxes: Floats, others: Floats) -> Floats:
    """Returns the intersection over union of boxes, whose four edges lie along the last axis."""
    starts, ends = (
        np.maximum(boxes[..., :2], others[..., :2]),
        np.minimum(boxes[..., 2:], others[..., 2:]),
    )
    shared = (ends - starts).clip(min=0).prod(axis=-1)
    areas = sum((x[..., 2:] - x[..., :2]).clip(min=0).prod(axis=-1) for x in (boxes, others))
    return np.asarray(shared / np.where(shared > 0, areas - shared, 1))


def enlarge(cells: Floats, placement: Placement, size: Size, fade: bool = False) -> Floats:
    """Enlarges a map to a picture's size, bilinearly between the cells' centres.

    The outermost cells keep their value up to the edge of the view, and beyond that the map is 0.

    Args:
        cells: The map.
        placement: Where it lies on the picture.
        size: The picture's size.
        fade: Whether to fall to 0 across a wide margin, which convolutions without padding leave. A
            level value would be drawn there as a streak to the picture's edge.
    """
    centres, spans = placement.centres(cells.shape), placement.view.spans_within(size)
    own_axes = np.abs(centres[:, :-1]).argmax(axis=1)  # the one that runs along each coordinate
    cells = cells.T.transpose(own_axes).T
    for along in np.argsort([end - start > 1 for start, end in spans], stable=True):  # slices first
        axis, (start, end) = cells.ndim - 1 - along, spans[along]
        first, step, last = (
            centres[along, -1],
            centres[along, own_axes[along]],
            cells.shape[axis] - 1,
        )
        positions = (np.arange(start, end) + 0.5 - first) / step
        near = positions.clip(0, last)
        lowest = int(near.min())  # a slice needs only the cells on either side of it
        part = cells[*[np.s_[:]] * axis, lowest : int(near.max()) + 2]
        cells = interpolated(part, near - lowest, axis)
        if fade:
            cells *= (_fading(-positions) * _fading(positions - last)).reshape(-1, *[1] * along)
    margins = [(start, side - end) for (start, end), side in zip(spans, size, strict=True)]
    return np.pad(cells, margins[::-1])


def _fading(beyond: Floats) -> Floats:
    """Returns a weight for each pixel, from how many cells it lies past the outermost centre."""
    margin = beyond.max()
    return 1 - beyond.clip(min=0) / margin if margin > WIDE_MARGIN else np.ones_like(beyond)


def within(size: Size, longest: int) -> Size:
    """Shrinks a size in proportion, if need be, so that no side passes `longest`."""
    factor = min(1, longest / max(size))
    return Size(*(max(1, round(side * factor)) for side in size))


def averaged(cells: Floats, size: Size) -> Floats:
    """Shrinks a map to a size by averaging its cells."""
    cells = cells.astype(np.float32)
    for side in size:  # each axis in turn, from the last
        if side != cells.shape[-1]:
            lines = Image.fromarray(cells.reshape(-1, cells.shape[-1]))
            shrunk = lines.resize((side, lines.height), Image.Resampling.BOX)
            cells = np.asarray(shrunk).reshape(*cells.shape[:-1], side)
        cells = np.moveaxis(cells, -1, 0)
    return cells


def peak(cells: Floats, placement: Placement, size: Size) -> tuple[int, ...]:
    """Returns the pixel at the centre of the hottest cell that touches the picture."""
    centres, spans = placement.centres(cells.shape), placement.view.spans_within(size)
    heat = cells
    for row, (start, end) in zip(centres, spans, strict=True):
        own = int(np.abs(row[:-1]).argmax())
        at, reach = row[own] * np.arange(cells.shape[-1 - own]) + row[-1], abs(row[own]) / 2
        touches = (at + reach > start) & (at - reach < end)
        heat = heat if touches.all() else np.where(touches.reshape(-1, *[1] * own), heat, -np.inf)
    hottest = np.argwhere(heat == heat.max())[:, ::-1] @ centres[:, :-1].T + centres[:, -1]
    # A plateau peaks in its middle, not at whichever corner comes first.
    point = hottest[np.square(hottest - hottest.mean(axis=0)).sum(axis=1).argmin()].tolist()
    return tuple(int(min(max(at, a), b - 1)) for at, (a, b) in zip(point, spans, strict=True))


class Turn(NamedTuple):
    """The steps that make stored pixels upright: first the transposition, then the flips."""

    transposed: bool = False
    flipped_x: bool = False
    flipped_y: bool = False

    @classmethod
    def of(cls, image: Image.Image) -> "Turn":
        """Reads the turn from a picture's EXIF data."""
        return BY_EXIF.get(image.getexif().get(ExifTags.Base.Orientation, 1), UPRIGHT)

    def apply(self, rows: NDArray[Any]) -> NDArray[Any]:
        """Turns an array of stored pixels upright."""
        rows = rows.swapaxes(0, 1) if self.transposed else rows
        return rows[:: -1 if self.flipped_y else 1, :: -1 if self.flipped_x else 1]

    def placement(self, upright: Size) -> Placement:
        """Returns the affine map from the stored picture to the upright one."""
        x, y = np.eye(2, 3)[:: -1 if self.transposed else 1]
        x = upright.width * ([0, 0, 1] - x if self.flipped_x else x)
        y = upright.height * ([0, 0, 1] - y if self.flipped_y else y)
        return Placement((*x.tolist(), *y.tolist()), Box.around(upright))


UPRIGHT = Turn()
BY_EXIF = {
    2: Turn(flipped_x=True),
    3: Turn(flipped_x=True, flipped_y=True),
    4: Turn(flipped_y=True),
    5: Turn(transposed=True),
    6: Turn(transposed=True, flipped_x=True),
    7: Turn(transposed=True, flipped_x=True, flipped_y=True),
    8: Turn(transposed=True, flipped_y=True),
}
