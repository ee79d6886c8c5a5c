"""Array and size types that every package uses, and a few small array operations."""

from collections.abc import Sequence
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Bytes = NDArray[np.uint8]
Mask = NDArray[np.bool_]


Number = TypeVar("Number", int, float)
Rows = TypeVar("Rows", NDArray[Any], Sequence[Any])


class Coordinates(tuple[Number, ...]):
    """Numbers along x, y and perhaps z. That is the reverse of an array's axes, as in Pillow."""

    __slots__ = ()
    _fields = ()  # tells `dataclasses.asdict` to pass the numbers one by one

    def __new__(cls, *numbers: Number) -> Self:
        return super().__new__(cls, numbers)  # type: ignore[arg-type]

    def __getnewargs__(self) -> tuple[Number, ...]:
        return tuple(self)


class Size(Coordinates[int]):
    """A width and a height in pixels. A volume or a clip also has a depth, in slices or frames."""

    __slots__ = ()

    @classmethod
    def of(cls, pixels: Any) -> "Size":
        """The size of one sample, whose channels come last."""
        return cls(*pixels.shape[-2::-1])

    @classmethod
    def typed(cls, sides: Sequence[int]) -> "Size":
        """The size as people write it: width × height, or an array's three axes in their order."""
        return cls(*sides) if len(sides) == 2 else cls(*reversed(sides))

    @property
    def as_typed(self) -> list[int]:
        return list(Size.typed(self))

    @property
    def width(self) -> int:
        return self[0]

    @property
    def height(self) -> int:
        return self[1]

    @property
    def plane(self) -> tuple[int, int]:
        """The width and the height, as Pillow takes them."""
        return self[0], self[1]

    @property
    def unit(self) -> "Size":
        """A side of 1 along each axis, in which positions are fractions."""
        return Size(*[1] * len(self))

    def __str__(self) -> str:
        return "×".join(map(str, self.as_typed))


def parts(rows: Rows, size: int) -> list[Rows]:
    """Cuts an array or a list into runs of this many rows. The last may be shorter."""
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def sigmoid(logits: Floats) -> Floats:
    """Turns log-odds into probabilities, without overflow."""
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))


def unit(vectors: Floats) -> Floats:
    """Scales vectors along the last axis to length 1. Zero stays zero."""
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.asarray(vectors / np.where(lengths > 0, lengths, 1))


def interpolated(values: NDArray[Any], positions: Floats, axis: int) -> Floats:
    """Interpolates linearly at fractional indices along an axis, and extrapolates past its ends."""
    last = values.shape[axis] - 1
    before = np.clip(np.floor(positions), 0, max(last - 1, 0)).astype(int)
    share = (positions - before).astype(np.float32).reshape(-1, *[1] * (values.ndim - axis - 1))
    start = values.take(before, axis).astype(np.float32, copy=False)
    result: Floats = values.take(np.minimum(before + 1, last), axis) - start
    result *= share
    result += start  # in this form, equal neighbours give exactly their value
    return result


def tied_ranks(values: Floats) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Returns, for each value, how many values are lower and how many are equal to it."""
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts)[which], counts[which]


def rank_shares(values: Floats) -> Floats:
    """Returns each value's rank, from 0 to 1. Tied values share their mean rank."""
    lower, tied = tied_ranks(values)
    return np.asarray((lower + tied / 2) / values.size, np.float32)


def blurred(values: Floats, sigma: float, rank: int = 2) -> Floats:
    """Applies a Gaussian blur to the first `rank` axes, repeating the edge values outwards."""
    offsets = np.arange(-int(3 * sigma), int(3 * sigma) + 1)
    kernel = np.exp(-((offsets / sigma) ** 2) / 2)
    for axis in range(rank):
        cells = np.arange(values.shape[axis])[:, None]
        weights = np.zeros((len(cells), len(cells)), values.dtype)
        np.add.at(weights, (cells, np.clip(cells + offsets, 0, cells[-1])), kernel / kernel.sum())
        values = np.moveaxis(np.tensordot(weights, values, (1, axis)), 0, axis)
    return values
