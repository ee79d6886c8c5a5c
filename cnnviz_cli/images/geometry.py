"""Where a map lies on a picture, and enlarging it to there."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from cnnviz_cli.support.arrays import Floats, Mask, Size


class Box(NamedTuple):
    """Edges in pixels. It may reach outside its picture, as padding does."""

    left: float
    top: float
    right: float
    bottom: float

    @classmethod
    def around(cls, size: Size) -> "Box":
        return cls(0, 0, *size)

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.bottom - self.top

    def part(self, fractions: tuple[float, float, float, float]) -> "Box":
        left, top, right, bottom = fractions
        return Box(*self.point(left, top), *self.point(right, bottom))

    def point(self, across: float, down: float) -> tuple[float, float]:
        return self.left + across * self.width, self.top + down * self.height

    def rescaled(self, old: Size, new: Size) -> "Box":
        """The same place on a resized picture."""
        x, y = new.width / old.width, new.height / old.height
        return Box(self.left * x, self.top * y, self.right * x, self.bottom * y)

    def pixels_within(self, size: Size) -> tuple[int, int, int, int]:
        """The whole pixels of a picture that it covers; never none."""
        left = min(max(round(self.left), 0), size.width - 1)
        top = min(max(round(self.top), 0), size.height - 1)
        right = max(min(round(self.right), size.width), left + 1)
        return left, top, right, max(min(round(self.bottom), size.height), top + 1)


def enlarge(cells: Floats, box: Box, size: Size) -> Floats:
    """A map that covers `box`, on a picture of `size`: bilinear, half-pixel centres, else 0."""
    left, top, right, bottom = box.pixels_within(size)
    rows, columns = cells.shape
    xs = np.clip((np.array([left, right]) - box.left) / box.width, 0, 1) * columns
    ys = np.clip((np.array([top, bottom]) - box.top) / box.height, 0, 1) * rows
    part = Image.fromarray(cells.astype(np.float32)).resize(
        (right - left, bottom - top), Image.Resampling.BILINEAR, (xs[0], ys[0], xs[1], ys[1])
    )
    whole = np.zeros((size.height, size.width), np.float32)
    whole[top:bottom, left:right] = np.asarray(part)
    return whole


def within(size: Size, longest: int) -> Size:
    """`size`, shrunk if need be so that no side passes `longest`."""
    factor = min(1, longest / max(size))
    return Size(max(1, round(size.width * factor)), max(1, round(size.height * factor)))


def averaged(cells: Floats, size: Size) -> Floats:
    return np.asarray(Image.fromarray(cells.astype(np.float32)).resize(size, Image.Resampling.BOX))


def peak(cells: Floats, box: Box, size: Size) -> tuple[int, int]:
    """The pixel at the centre of the hottest cell that touches the picture."""

    def along(start: float, extent: float, count: int, length: int) -> tuple[Floats, Mask]:
        edges = start + extent * np.arange(count + 1) / count
        centres = np.clip((edges[:-1] + edges[1:]) / 2, 0, length - 1)
        return centres, (edges[1:] > 0) & (edges[:-1] < length)

    ys, rows_seen = along(box.top, box.height, cells.shape[0], size.height)
    xs, columns_seen = along(box.left, box.width, cells.shape[1], size.width)
    seen = np.where(np.outer(rows_seen, columns_seen), cells, -np.inf)
    row, column = np.unravel_index(seen.argmax(), cells.shape)
    return int(xs[column]), int(ys[row])
