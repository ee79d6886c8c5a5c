"""Where a heatmap lies on a picture: boxes, placements, enlarging, and EXIF orientation.

Coordinates are continuous: a picture's first pixel spans 0 to 1.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from cnnviz_cli.support.arrays import Floats, Mask, Size, interpolated

# In cells, from a map's outermost centre to the edge. A network that pads leaves at most one.
WIDE_MARGIN = 1.25


class Box(NamedTuple):
    """A rectangle by its edges. It may reach outside its picture, as padding does."""

    left: float
    top: float
    right: float
    bottom: float

    @classmethod
    def around(cls, size: Size) -> "Box":
        return cls(0, 0, *size)

    @classmethod
    def union(cls, boxes: Iterable["Box"]) -> "Box":
        lefts, tops, rights, bottoms = zip(*boxes, strict=True)
        return cls(min(lefts), min(tops), max(rights), max(bottoms))

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.bottom - self.top

    def rescaled(self, old: Size, new: Size) -> "Box":
        """Returns the same rectangle on a resized picture."""
        x, y = new.width / old.width, new.height / old.height
        return Box(self.left * x, self.top * y, self.right * x, self.bottom * y)

    def pixels_within(self, size: Size) -> tuple[int, int, int, int]:
        """Returns the edges of the whole pixels that it covers on a picture, at least one."""
        left = min(max(round(self.left), 0), size.width - 1)
        top = min(max(round(self.top), 0), size.height - 1)
        right = max(min(round(self.right), size.width), left + 1)
        return left, top, right, max(min(round(self.bottom), size.height), top + 1)


class Placement(NamedTuple):
    """Where a grid of any resolution lies. It may be mirrored or turned by quarters.

    `affine` is a to f of x = a·u + b·v + c and y = d·u + e·v + f, where u and v run from 0 to 1
    across and down the grid. `view` is the part of the picture that the grid speaks for.
    """

    affine: tuple[float, ...] = (1, 0, 0, 0, 1, 0)
    view: Box = Box(0, 0, 1, 1)

    @classmethod
    def over(cls, box: Box) -> "Placement":
        return cls((box.width, 0, box.left, 0, box.height, box.top), box)

    @property
    def matrix(self) -> Floats:
        return np.array([*self.affine, 0, 0, 1], float).reshape(3, 3)

    def inside(self, outer: "Placement") -> "Placement":
        """Convert from fractions of a grid, such as the model's input, to the picture under it."""
        # In plain Python, since NumPy is slow on so few numbers and every map needs this.
        (a, b, c, d, e, f), (p, q, r, s, t, u) = map(float, outer.affine), self.affine
        corners = (self.view[:2], self.view[2:])
        xs, ys = [a * x + b * y + c for x, y in corners], [d * x + e * y + f for x, y in corners]
        across = (a * p + b * s, a * q + b * t, a * r + b * u + c)
        down = (d * p + e * s, d * q + e * t, d * r + e * u + f)
        return Placement((*across, *down), Box(min(xs), min(ys), max(xs), max(ys)))

    def boxes(self, fractions: Floats) -> Floats:
        """Moves rows of left, top, right and bottom from fractions of the grid to where it lies."""
        matrix = self.matrix
        corners = fractions.reshape(-1, 2, 2) @ matrix[:2, :2].T + matrix[:2, 2]
        return np.hstack([corners.min(axis=1), corners.max(axis=1)])

    def rescaled(self, old: Size, new: Size) -> "Placement":
        """Returns the same placement on a resized picture."""
        return self.inside(Placement.over(Box(0, 0, 1, 1).rescaled(old, new)))

    def centres(self, shape: tuple[int, ...]) -> Floats:
        """Returns the 2×3 matrix from a cell's (column, row, 1) to the (x, y) of its centre."""
        rows, columns = shape[:2]
        to_grid = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]]) / [[columns], [rows], [1]]
        return np.asarray(self.matrix[:2] @ to_grid)

    def points(self, shape: tuple[int, ...]) -> Floats:
        """Returns the x and the y of each cell's centre, as 2 × rows × columns."""
        cells = [*np.indices(shape[:2])[::-1], np.ones(shape[:2])]
        return np.tensordot(self.centres(shape), cells, 1)

    def cell_size(self, shape: tuple[int, ...]) -> Floats:
        """Returns a cell's size along x and along y."""
        return np.asarray(np.abs(self.centres(shape)[:, :2]).sum(axis=1))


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
    (a, b, x), (d, e, y) = placement.centres(cells.shape)
    if abs(b) > abs(a):
        cells, a, e = cells.T, b, d
    left, top, right, bottom = placement.view.pixels_within(size)
    for axis, start, end, first, step in ((1, left, right, x, a), (0, top, bottom, y, e)):
        positions, last = (np.arange(start, end) + 0.5 - first) / step, cells.shape[axis] - 1
        cells = interpolated(cells, positions.clip(0, last), axis)
        if fade:
            cells *= np.expand_dims(_fading(-positions) * _fading(positions - last), 1 - axis)
    return np.pad(cells, ((top, size.height - bottom), (left, size.width - right)))


def _fading(beyond: Floats) -> Floats:
    """Returns a weight for each pixel, from how many cells it lies past the outermost centre."""
    margin = beyond.max()
    return 1 - beyond.clip(min=0) / margin if margin > WIDE_MARGIN else np.ones_like(beyond)


def within(size: Size, longest: int) -> Size:
    """Shrinks a size in proportion, if need be, so that no side passes `longest`."""
    factor = min(1, longest / max(size))
    return Size(max(1, round(size.width * factor)), max(1, round(size.height * factor)))


def averaged(cells: Floats, size: Size) -> Floats:
    """Shrinks a map to a size by averaging its cells."""
    if cells.shape == size[::-1]:
        return cells.astype(np.float32)
    return np.asarray(Image.fromarray(cells.astype(np.float32)).resize(size, Image.Resampling.BOX))


def peak(cells: Floats, placement: Placement, size: Size) -> tuple[int, int]:
    """Returns the pixel at the centre of the hottest cell that touches the picture."""
    points, touches = _cell_centres(cells.shape, placement, size)
    heat = np.where(touches, cells.ravel(), -np.inf)
    hottest = points[heat == heat.max()]
    if len(hottest) > 1:  # a plateau peaks in its middle, not at whichever corner comes first
        hottest = hottest[[np.square(hottest - hottest.mean(axis=0)).sum(axis=1).argmin()]]
    (x, y), (left, top, right, bottom) = hottest[0].tolist(), placement.view.pixels_within(size)
    return int(min(max(x, left), right - 1)), int(min(max(y, top), bottom - 1))


@lru_cache(maxsize=16)  # a batch's pictures often have one size
def _cell_centres(shape: tuple[int, ...], placement: Placement, size: Size) -> tuple[Floats, Mask]:
    """The x and y of each cell's centre, and whether the cell touches the picture."""
    points = placement.points(shape).reshape(2, -1).T
    low, high = np.reshape(placement.view.pixels_within(size), (2, 2))
    reach = placement.cell_size(shape) / 2
    return points, np.asarray(((points + reach > low) & (points - reach < high)).all(axis=1))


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
