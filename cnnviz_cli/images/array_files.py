"""Reading the numbers in a `.npy` file, and in a TIFF of several pages or bands."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cnnviz_cli.support.errors import CnnvizError, ImageError, brief
from cnnviz_cli.support.overrides import SharedOverride

MOST_VALUES = 1 << 29  # 1,024 slices of 724×724
TIFF_STARTS = (b"II*\0", b"II+\0", b"MM\0*", b"MM\0+")
BAND_AXES = "SC"  # tifffile's letters for samples and channels


class Stored(NamedTuple):
    """An array, with what its file says of its axes."""

    values: NDArray[Any]
    channel_axis: int | None = None
    spacing: tuple[float, ...] | None = None  # between slices, rows and columns


@contextmanager
def unreadable(what: str) -> Iterator[None]:
    """Turns whatever a library raises for a bad file into an ImageError."""
    try:
        yield
    except (CnnvizError, MemoryError):
        raise
    except Exception as error:
        raise ImageError(f"cannot read the {what}: {brief(error)}.") from error


def require_numbers(shape: tuple[int, ...], dtype: Any) -> None:
    """Refuses an array by its header, before it is read."""
    if math.prod(shape) > MOST_VALUES:
        raise ImageError(
            f"{'×'.join(map(str, shape))} is past the limit of {MOST_VALUES:,} values. "
            "Crop or shrink it first."
        )
    if np.dtype(dtype).kind not in "buif" or not math.prod(shape):
        raise ImageError(f"it holds {dtype} of shape {shape}, and not real numbers.")


def read_array(path: Path) -> Stored | None:
    """The array in a `.npy` or TIFF file, or None if the file is neither."""
    with unreadable("file"), path.open("rb") as file:
        start = file.read(6)
    if start.startswith(TIFF_STARTS):
        return _read_tiff(path)
    if start != b"\x93NUMPY":
        return None
    with unreadable("array, which may be cut short"):
        values = np.load(path, mmap_mode="r")
        require_numbers(values.shape, values.dtype)
        return Stored(np.array(values))


@contextmanager
def _without_log() -> Iterator[None]:
    """tifffile logs the faults that cnnviz reports in its own words."""
    log = logging.getLogger("tifffile")
    was, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was


_quiet = SharedOverride(_without_log)


def tiff_depth(path: Path) -> int:
    """How many slices a TIFF holds. A damaged one counts as a stack, which is then reported."""
    import tifffile

    try:
        with _quiet, tifffile.TiffFile(path, _multifile=False) as tiff:
            series = tiff.series[0]
            sides = zip(series.axes, series.shape, strict=True)
            return len(tiff.series) * math.prod(n for axis, n in sides if axis not in "YXS")
    except Exception:
        return 2


def _read_tiff(path: Path) -> Stored:
    import tifffile

    # An OME-TIFF can name other files as its parts, which are never opened.
    with unreadable("TIFF"), _quiet, tifffile.TiffFile(path, _multifile=False) as tiff:
        series = tiff.series[0]
        _require_whole(tiff)
        # A writer that adds one page at a time may call each a series of its own.
        parts = [other for other in tiff.series if other.shape == series.shape]
        require_numbers((len(parts), *series.shape)[len(parts) == 1 :], series.dtype)
        values, axes = series.asarray(), series.axes
        if parts[1:]:
            values, axes = np.stack([part.asarray() for part in parts]), f"I{axes}"
        bands = [axis for axis, letter in enumerate(axes) if letter in BAND_AXES]
        return Stored(values, bands[0] if bands else None, _spacing(tiff))


def _require_whole(tiff: Any) -> None:
    """tifffile stops without an error at the first page that a file has lost."""
    handle, pages = tiff.filehandle, list(tiff.pages)
    handle.seek(tiff.pages.next_page_offset)
    goes_on = any(handle.read(tiff.tiff.offsetsize))
    stated = (tiff.imagej_metadata or {}).get("images", 0)
    has = tiff.series[0].size // pages[0].size
    if goes_on or has < stated or any(page is None for page in tiff.series[0].pages):
        raise ImageError("this TIFF lacks some of its pages. Copy it again, as one file.")


def _spacing(tiff: Any) -> tuple[float, ...] | None:
    """The voxels' size, as ImageJ notes it."""
    depth, (across, down) = (tiff.imagej_metadata or {}).get("spacing"), tiff.pages[0].resolution
    return (abs(depth), 1 / down, 1 / across) if depth and across > 0 < down else None


def with_channels_last(stored: Stored, rank: int, channels: int) -> NDArray[Any]:
    """Arranges an array as `rank` axes and then the model's channels, or one that is repeated."""
    values, axis = stored.values, stored.channel_axis
    if values.ndim == rank:
        return values[..., None]
    if values.ndim == rank + 1:
        for own in [-1, *range(rank - 1)] if axis is None else [axis]:
            # Three in front may as well be a batch, so only a last three are mixed into grey.
            mixed = {1, 3} if own in (-1, axis) else {1} if own == 0 else set()
            if values.shape[own] == channels or (channels in (1, 3) and values.shape[own] in mixed):
                return np.moveaxis(values, own, -1)
    what = "a picture" if rank == 2 else "a volume"
    raise ImageError(
        f"its shape is {'×'.join(map(str, values.shape))}, and the model takes {what} of {rank} "
        f"axes with {channels} channel{'s' * (channels > 1)}, which come last or first."
    )
