"""Reading a DICOM series as a volume: slices × rows × columns, in the order of their positions."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cnnviz_cli.images.array_files import require_numbers
from cnnviz_cli.images.depth import ValueRange
from cnnviz_cli.images.dicom import decoded, functional_group, quiet
from cnnviz_cli.images.stacks import Volume
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.support.errors import ImageError

EVEN_ENOUGH = 0.05  # of the gap between slices
TO_NIFTI = np.diag([-1, -1, 1, 1])  # DICOM's x and y run the other way
PIXEL_DATA = 0x7FE00010


class Slice(NamedTuple):
    """One frame of one file."""

    path: Path
    dataset: Any
    frame: int

    def get(self, group: str, name: str) -> Any:
        return functional_group(self.dataset, group, self.frame).get(name)


def frame_count(path: Path) -> int:
    """How many frames a DICOM file holds. A damaged one counts as one."""
    import pydicom

    try:
        with quiet:
            dataset = pydicom.dcmread(path, stop_before_pixels=True, force=True)
            return int(dataset.get("NumberOfFrames") or 1)
    except Exception:  # pydicom raises many kinds
        return 1


def read_series(paths: Sequence[Path]) -> Volume:
    """Reads the files of one series, or one file of several frames."""
    try:
        with quiet:
            return _volume([one for path in paths for one in _slices(path)])
    except (ImageError, MemoryError):
        raise
    except Exception:  # pydicom's errors may quote any field
        raise ImageError("this DICOM series is damaged. Copy it again.") from None


def _slices(path: Path) -> list[Slice]:
    import pydicom

    try:
        dataset = pydicom.dcmread(path, defer_size="1 KB", force=True)
        kind = dataset.file_meta.get("MediaStorageSOPClassUID") or dataset.SOPClassUID
        if "Rows" not in dataset and "Image Storage" not in kind.name:
            return []  # an index or a report
        if PIXEL_DATA in dataset:
            return [Slice(path, dataset, n) for n in range(int(dataset.get("NumberOfFrames") or 1))]
    except Exception:
        pass
    raise _cut_short(path)


def _cut_short(path: Path) -> ImageError:
    return ImageError(f"its file {path.name} is cut short or damaged. Copy it again.")


def _volume(slices: list[Slice]) -> Volume:
    if len(slices) < 2:
        raise ImageError("it is a single picture. Give the folder that holds its whole series.")
    if (count := len({x.dataset.get("SeriesInstanceUID") for x in slices})) > 1:
        raise ImageError(f"it holds {count} DICOM series. Put each in a folder of its own.")
    if len({(x.dataset.Rows, x.dataset.Columns) for x in slices}) > 1:
        raise ImageError("its slices differ in size. Take out any that is a localiser.")
    first = slices[0]
    require_numbers((len(slices), first.dataset.Rows, first.dataset.Columns), np.int16)
    down, across = map(float, first.get("PixelMeasuresSequence", "PixelSpacing") or (1, 1))
    places = [x.get("PlanePositionSequence", "ImagePositionPatient") for x in slices]
    cosines = [x.get("PlaneOrientationSequence", "ImageOrientationPatient") for x in slices]
    if not (all(places) and all(cosines)):
        if len({x.path for x in slices}) > 1:
            raise ImageError("its slices do not say where they lie, so their order is unknown.")
        milliseconds = float(first.dataset.get("FrameTime") or 0)  # of an ultrasound's loop
        rate = 1000 / milliseconds if milliseconds else None
        return Volume(_values(slices), (min(down, across), down, across), rate=rate)
    if np.ptp(np.array(cosines, float), axis=0).max() > 0.01:
        raise ImageError("its slices are not parallel. Take out any that is a localiser.")
    rightwards, downwards = np.array(cosines[0], float).reshape(2, 3)
    positions = np.array(places, float)
    heights = positions @ np.cross(rightwards, downwards)
    order = np.argsort(heights)
    slices, positions = [slices[n] for n in order], positions[order]
    is_even = _is_even(slices, np.diff(heights[order]))
    step = (positions[-1] - positions[0]) / (len(slices) - 1)
    affine = np.eye(4)
    affine[:3] = np.transpose([step, downwards * down, rightwards * across, positions[0]])
    uneven = "its slices are unevenly spaced"
    return Volume(
        _values(slices),
        (float(np.linalg.norm(step)), down, across),
        TO_NIFTI @ affine,
        stated_window=_window(first),
        off_grid=None if is_even else uneven,
        notices=() if is_even else (f"A series is fed and drawn as it is, though {uneven}.",),
    )


def _is_even(slices: list[Slice], gaps: Floats) -> bool:
    """Whether the slices are evenly spaced. Raises if one is missing, or there twice."""
    if gaps.min() <= 0.01 * gaps.max():
        raise ImageError(
            f"{slices[gaps.argmin()].path.name} lies where another slice does, as in a series "
            "with several echoes or times. Keep one slice for each place."
        )
    if np.ptp(gaps) <= EVEN_ENOUGH * gaps.min():
        return True
    numbers = np.abs(np.diff([int(x.dataset.get("InstanceNumber") or 0) for x in slices]))
    for at, gap in enumerate(gaps):
        # A scanner may change its step on the way. A lost slice leaves one gap among smaller ones.
        beside = np.delete(gaps[max(at - 1, 0) : at + 2], min(at, 1))
        if gap > 1.5 * beside.max() or (numbers[at] > numbers.min() and gap > 1.1 * beside.min()):
            raise ImageError(
                f"a slice is missing between {slices[at].path.name} and "
                f"{slices[at + 1].path.name}, which lie {gap:.3g} mm apart. Copy the series again."
            )
    return False


def _values(slices: list[Slice]) -> NDArray[Any]:
    """The slices' values after their rescaling, such as Hounsfield units, with channels last."""
    from pydicom import pixels

    values = None
    for number, one in enumerate(slices):
        try:
            samples = decoded(one.dataset, one.frame)
        except ValueError:
            raise _cut_short(one.path) from None
        rescale = functional_group(one.dataset, "PixelValueTransformationSequence", one.frame)
        if rescale.get("ModalityLUTSequence") or rescale.get("RescaleSlope"):
            samples = pixels.apply_modality_lut(samples, rescale)
        if values is None:
            kind = np.uint8 if samples.dtype == np.uint8 else np.float32
            values = np.empty((len(slices), *np.atleast_3d(samples).shape), kind)
        values[number] = np.atleast_3d(samples)
    assert values is not None
    return values


def _window(one: Slice) -> ValueRange | None:
    centre, width = (one.get("FrameVOILUTSequence", f"Window{x}") for x in ("Center", "Width"))
    if centre is None or not width:
        return None
    centre, width = (float(np.ravel(value)[0]) for value in (centre, width))
    return ValueRange(centre - width / 2, centre + width / 2)
