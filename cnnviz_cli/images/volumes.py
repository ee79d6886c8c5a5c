"""Reading a volume from any of its formats, and making a model's input of it."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cnnviz_cli.images.array_files import Stored, read_array, with_channels_last
from cnnviz_cli.images.depth import ROUNDING, ValueRange, to_floats
from cnnviz_cli.images.dicom import is_dicom
from cnnviz_cli.images.find import NIFTI, VIDEO, files_of
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.images.geometry import Box, Placement
from cnnviz_cli.images.nifti import read_nifti
from cnnviz_cli.images.series import read_series
from cnnviz_cli.images.stacks import Volume
from cnnviz_cli.support.arrays import Floats, Size, interpolated
from cnnviz_cli.support.errors import ImageError

MARKED = 0.4  # the share of each side that is marked, to see where a transform puts it
SLACK = 1.5  # voxels by which that may miss, and the result still count as the whole volume


def read_volume(path: Path) -> Volume | Stored | None:
    """A scan, or the bare array of a `.npy` or TIFF file. None if it is neither."""
    if VIDEO.search(path.name):
        return None
    if NIFTI.search(path.name):
        return read_nifti(path)
    if slices := [file for file in files_of(path) if is_dicom(file)]:
        return read_series(slices)
    return None if path.is_dir() else read_array(path)


def of_array(stored: Stored, channels: int) -> Volume:
    if stored.values.ndim == 2:
        raise ImageError("it is a single picture, and the model takes volumes or clips.")
    return Volume(with_channels_last(stored, 3, channels), stored.spacing or (1, 1, 1))


def fit_volume(
    volume: Volume, size: Size, channels: int, value_range: ValueRange | None, as_it_is: bool
) -> Photo:
    """Scales a volume to 0–255 and resizes it. Its axes stay in their stored order.

    Args:
        volume: The scan.
        size: The model's input size.
        channels: How many the model takes.
        value_range: The values for black and white.
        as_it_is: Whether to leave the values alone if there is no such range.
    """
    own = volume.values.shape[3]
    if own != channels and (own, channels) != (1, 3):
        raise ImageError(
            f"it has {own} channel{'s' * (own > 1)} or times, and the model takes {channels}."
        )
    window = value_range or (None if as_it_is else _natural_range(volume))
    levels = _resized(
        volume.values, size, lambda x: to_floats(x, window) if window else x.astype(np.float32)
    )
    if own != channels:
        levels = levels.repeat(3, 3)
    scaled = (
        f"with {window.low:g} as black and {window.high:g} as white"
        if window
        else "with their values as they are"
    )
    order = volume.orientation or "no orientation is stated, so no side is marked"
    notice = f"Volumes are fed in their stored order ({order}), at {size}, {scaled}."
    volume = replace(volume, window=window, notices=(notice, *volume.notices))
    return Photo(volume.preview, levels, Placement.over(Box.around(volume.size)), volume)


def _natural_range(volume: Volume) -> ValueRange:
    values = volume.values
    if values.dtype == np.uint8:
        return ValueRange(0, 255)
    lowest, highest = float(np.nanmin(values)), float(np.nanmax(values))
    if values.dtype.kind in "bf" and lowest >= -ROUNDING and highest <= 1 + ROUNDING:
        return ValueRange(0, 1)
    stated = volume.stated_window
    raise ImageError(
        f"its values run from {lowest:g} to {highest:g}, and a guessed window would give plausible "
        "but wrong results. Say which values were black and white in training with --range LOW,HIGH"
        + (f" (the file suggests {stated.low:g},{stated.high:g} to viewers)" if stated else "")
        + ", or feed them as they are with --preprocess raw."
    )


def _resized(values: NDArray[Any], size: Size, scale: Callable[[NDArray[Any]], Floats]) -> Floats:
    """Scales values and resizes them trilinearly, as PyTorch's `interpolate` does."""
    if values.flags.f_contiguous and not values.flags.c_contiguous:
        # NIfTI's last axis is its slowest, and the work is far quicker in that order.
        turned = _resized(values.transpose(2, 1, 0, 3).copy(), Size(*size[::-1]), scale)
        return np.ascontiguousarray(turned.transpose(2, 1, 0, 3))
    positions = []
    for axis, (old, new) in enumerate(zip(values.shape, size[::-1], strict=False)):
        at = ((np.arange(new) + 0.5) * old / new - 0.5).clip(0, old - 1)
        # A large scan is mostly skipped, so only the voxels that count are converted.
        needed = np.union1d(np.floor(at), np.ceil(at)).astype(int)
        values = values.compress(np.isin(range(old), needed), axis) if len(needed) < old else values
        positions.append(np.searchsorted(needed, np.floor(at)) + at % 1)
    if not np.isfinite(values).all():
        raise ImageError("it holds NaN or infinity. Replace them, as --transform can.")
    levels = scale(values)
    for axis, at in enumerate(positions):
        if not np.array_equal(at, range(levels.shape[axis])):
            levels = interpolated(levels, at, axis)
    return levels


def where_it_lies(
    function: Callable[[NDArray[Any]], NDArray[Any]], values: NDArray[Any], result: Size
) -> Placement | None:
    """Finds where a function's result lies on its volume, or None if that is no plain grid.

    The function may crop, pad, resize, flip or transpose. A block of the volume is made dark,
    with a bright corner that is then moved along each axis. The changes show where each part went.
    The volume keeps its histogram meanwhile, so a normalisation changes nothing else.
    """
    shape, (dark, bright) = np.array(values.shape[:3]), (np.nanmin(values), np.nanmax(values))
    halves = np.maximum(np.round(shape * MARKED / 2), 1).astype(int)
    starts = shape // 2 - halves

    def with_corner(corner: NDArray[Any]) -> NDArray[Any]:
        marked = values.copy()
        marked[*map(slice, starts, starts + 2 * halves)] = dark
        marked[*map(slice, starts + corner * halves, starts + (corner + 1) * halves)] = bright
        return np.nan_to_num(function(marked).astype(np.float32))

    def extent(corner: NDArray[Any]) -> NDArray[Any]:
        """The start and end, on each axis, of what changes. It must be a solid block."""
        change = np.abs(with_corner(corner) - plain).sum(axis=3)
        changed = change > change.max() / 2
        spans = np.array([(at.min(), at.max() + 1) for at in np.nonzero(changed)])
        if changed.sum() < np.diff(spans).prod() / 2:
            raise ValueError
        return spans

    try:
        plain = with_corner(np.zeros(3, int))
        moved = np.array([extent(corner) for corner in np.eye(3, dtype=int)])
    except (ValueError, ImageError):  # nothing changed, or the result's shape did
        return None
    whole, matrix = np.stack([moved.min((0, 2)), moved.max((0, 2))], 1), np.diag([0.0, 0, 0, 1])
    for axis in range(3):
        # This move spans the block along its own axis, where the others keep to the first half.
        other = moved[axis - 1]
        own = int((np.diff(moved[axis]) / np.diff(other)).argmax())
        is_forwards = other[own].mean() < whole[own].mean()
        first, last = whole[own] if is_forwards else whole[own, ::-1]
        step = 2 * halves[axis] / (last - first)  # in the volume's voxels, for one of the result's
        ends = starts[axis] + (np.array([0, result[2 - own]]) - first) * step
        covering = np.array([0, shape[axis]])[:: 1 if is_forwards else -1]
        # After resizing, each edge of the block is known to half a voxel, and the ends less well.
        is_whole = np.abs(ends - covering).max() <= SLACK * abs(step) * (abs(step) != 1)
        ends = covering if is_whole else ends
        matrix[2 - axis, [2 - own, 3]] = ends[1] - ends[0], ends[0]
    is_grid = plain.shape[:3] == result[::-1] and np.linalg.det(matrix) != 0
    return Placement.of_matrix(matrix) if is_grid else None
