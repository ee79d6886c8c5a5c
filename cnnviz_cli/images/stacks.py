"""Volumes and clips as people see them: stacks that are shown one flat cut at a time.

An axis here is one of the array's three, in its stored order.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cnnviz_cli.images.depth import ValueRange, to_levels
from cnnviz_cli.images.geometry import Placement
from cnnviz_cli.support.arrays import Floats, Size

# The sides of the body at the low and the high end of NIfTI's x, y and z.
SIDES = ("LR", "PA", "IS")
PLANES = ("sagittal", "coronal", "axial")
CLIPPED_PERCENT = 0.1  # of the voxels at each end, where nothing says what is black and white


class Cut(NamedTuple):
    """One slice or frame, drawn with square pixels."""

    picture: Image.Image
    # From the stack's coordinates to the picture's x and y, and to a z that runs from 0 to 1.
    from_stack: Placement
    title: str
    marks: str = ""  # the sides of the body at its left, right, top and bottom


def _placement(rows: list[tuple[int, float, float]]) -> Placement:
    """Each row gives one new coordinate: the axis that it follows, a factor and an offset."""
    matrix = np.zeros((3, 4))
    for row, (axis, factor, offset) in zip(matrix, rows, strict=True):
        row[[2 - axis, 3]] = factor, offset
    return Placement(tuple(matrix.ravel().tolist()))


@dataclass(frozen=True, eq=False)
class Volume:
    """A scan in its stored order, with what its file says of where it lies."""

    values: NDArray[Any]  # three axes, and then the channels
    spacing: tuple[float, ...] = (1, 1, 1)
    affine: Floats | None = None  # from indices to NIfTI's space, if the file gives an orientation
    nifti_fields: dict[str, Any] | None = None  # of a NIfTI source: those that place its grid
    window: ValueRange | None = None  # black and white, as the model was shown them
    fed_window: ValueRange | None = None  # the same, if it held for the result of a transform
    stated_window: ValueRange | None = None  # what the file suggests to a viewer
    rate: float | None = None  # its slices are frames, of which a second has this many
    off_grid: str | None = None  # why no affine can place a map of it on its source
    notices: tuple[str, ...] = ()

    @property
    def size(self) -> Size:
        return Size.of(self.values)

    @cached_property
    def directions(self) -> list[tuple[int, bool]] | None:
        """For each of the body's axes: the nearest of the array's, and whether it runs forwards."""
        if self.affine is None:
            return None
        cosines = self.affine[:3, :3] / np.linalg.norm(self.affine[:3, :3], axis=0)
        axes = max(permutations(range(3)), key=lambda own: np.abs(cosines[range(3), own]).sum())
        return [(axis, bool(cosines[body, axis] > 0)) for body, axis in enumerate(axes)]

    @property
    def orientation(self) -> str | None:
        """The side that each axis runs towards, such as RAS."""
        if self.directions is None:
            return None
        towards = {
            axis: SIDES[body][forwards] for body, (axis, forwards) in enumerate(self.directions)
        }
        return "".join(towards[axis] for axis in range(3))

    @property
    def planes(self) -> list[int]:
        """The axes to cut across, with the one for a sheet of slices first."""
        if self.directions:
            return [axis for axis, _ in reversed(self.directions)]
        return sorted(range(3), key=lambda axis: self.values.shape[axis])

    @property
    def preview(self) -> Image.Image:
        axis = self.planes[0]
        return self.cut(axis, self.values.shape[axis] // 2, min(max(self.size), 512)).picture

    def fields(self) -> dict[str, Any]:
        """What a record says of how it was read."""
        return {
            "spacing": [round(step, 5) for step in self.spacing],
            "orientation": self.orientation,
            "range": list(self.window or self.fed_window or ()) or None,
        }

    def point(self, at: tuple[int, ...]) -> dict[str, int]:
        """A record's name for a voxel: its indices on the array's three axes."""
        return dict(zip("xyz", reversed(at), strict=True))

    def cut(self, axis: int, index: int, longest: int) -> Cut:
        """The slice at `index`, on a scale at which the volume's longest side is that long."""
        shape = self.values.shape[:3]
        if self.directions:
            body = [own for own, _ in self.directions].index(axis)
            first, second = (other for other in range(3) if other != body)
            (across, rightwards), (down, upwards) = self.directions[first], self.directions[second]
            downwards = not upwards
            title, marks = f"{PLANES[body]}, ", SIDES[first] + SIDES[second][::-1]
        else:
            down, across = (other for other in range(3) if other != axis)
            rightwards, downwards, title, marks = True, True, "", ""
        lengths = np.multiply(shape, self.spacing)
        size = [max(1, round(lengths[own] * longest / lengths.max())) for own in (across, down)]
        values = self.values.transpose(axis, down, across, 3)[index]
        values = values[:: 1 if downwards else -1, :: 1 if rightwards else -1]
        levels = to_levels(values if values.shape[2] == 3 else values[..., 0], self._shown)
        picture = Image.fromarray(levels).convert("RGB").resize(size, Image.Resampling.BICUBIC)
        rows = [
            (own, side / shape[own], 0.0) if forwards else (own, -side / shape[own], side)
            for own, side, forwards in zip(
                (across, down), size, (rightwards, downwards), strict=True
            )
        ]
        placement = _placement([*rows, (axis, 1, -index)])
        return Cut(picture, placement, f"{title}{'xyz'[axis]} = {index}", marks)

    @cached_property
    def _shown(self) -> ValueRange:
        return self.window or own_span(self.values)


def own_span(values: NDArray[Any]) -> ValueRange:
    """A range in which to draw values. The model is never fed by it."""
    some = np.nan_to_num(values.ravel("K")[:: values.size // 10**6 | 1]).astype(float)
    low, high = np.percentile(some, [CLIPPED_PERCENT, 100 - CLIPPED_PERCENT]).tolist()
    low, high = (low, high) if high > low else (some.min(), some.max())
    return ValueRange(low, high if high > low else low + 1)


@dataclass(frozen=True, eq=False)
class Clip:
    """The frames of a clip that a model is shown."""

    frames: list[Image.Image]  # upright, and perhaps shrunk
    numbers: list[int]  # of those frames in the source
    size: Size  # the source's width, height and number of frames
    rate: float | None = None  # in frames a second, on average
    seconds: Floats | None = None  # when each of those frames is shown
    notices: tuple[str, ...] = ()
    planes = (0,)

    @property
    def preview(self) -> Image.Image:
        return self.frames[len(self.frames) // 2]

    @property
    def span(self) -> tuple[float, float]:
        """Where on the source's frames the shown ones lie, as cells of equal length."""
        first, last, count = self.numbers[0], self.numbers[-1], len(self.numbers)
        step = (last - first) / (count - 1) if last > first else 1 / count
        middle = (first + last + 1) / 2
        return middle - step * count / 2, middle + step * count / 2

    def fields(self) -> dict[str, Any]:
        """What a record says of how it was read."""
        return {"frames": self.numbers}

    def nearest(self, number: float) -> int:
        """The position, among the frames shown, of the one nearest to this frame of the source."""
        return int(np.abs(np.subtract(self.numbers, number)).argmin())

    def point(self, at: tuple[int, ...]) -> dict[str, int]:
        """A record's name for a pixel of a frame that was shown."""
        return {"x": at[0], "y": at[1], "frame": self.numbers[self.nearest(at[2])]}

    def cut(self, axis: int, index: int, longest: int) -> Cut:
        """The frame that was shown nearest to `index`, with its longer side that long."""
        position, (start, end) = self.nearest(index), self.span
        size = [max(1, round(side * longest / max(self.size.plane))) for side in self.size.plane]
        step = (end - start) / len(self.numbers)
        rows = [(2, size[0] / self.size.width, 0.0), (1, size[1] / self.size.height, 0.0)]
        placement = _placement([*rows, (0, 1 / step, -start / step - position)])
        number = self.numbers[position]
        title = f"frame {number}" + (
            "" if self.seconds is None else f", {self.seconds[position]:.2f} s"
        )
        return Cut(self.frames[position].resize(size, Image.Resampling.LANCZOS), placement, title)


Stack = Volume | Clip
