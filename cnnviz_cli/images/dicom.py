"""One DICOM picture as a viewer shows it. Nothing but its pixels leaves this file."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cnnviz_cli.images.depth import ValueRange
from cnnviz_cli.support.arrays import Floats, Mask
from cnnviz_cli.support.errors import ImageError

SUFFIXES = (".dcm", ".dicom")
PREAMBLE = 128


def is_dicom(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(PREAMBLE + 4)[PREAMBLE:] == b"DICM" or path.suffix.lower() in SUFFIXES


def open_dicom(path: Path, value_range: ValueRange | None) -> Image.Image:
    import pydicom

    # pydicom's warnings and errors may quote any field, so none is passed on.
    warnings.filterwarnings("ignore", module="pydicom")
    try:
        dataset = pydicom.dcmread(path, defer_size="1 MB", force=True)  # old files have no preamble
        shares = _shown(dataset, _samples(dataset), value_range)
        return Image.fromarray(np.rint(255 * shares.clip(0, 1)).astype(np.uint8))
    except (ImageError, Image.DecompressionBombError, MemoryError):
        raise
    except Exception:
        raise ImageError("this DICOM file is truncated or damaged. Copy it again.") from None


def _samples(dataset: Any) -> NDArray[Any]:
    from pydicom import pixels, uid

    if "Rows" not in dataset and "SOPClassUID" in dataset:
        raise ImageError("this DICOM file holds no picture: it is a report, or is truncated.")
    if (frames := int(dataset.get("NumberOfFrames") or 1)) > 1:
        raise ImageError(
            f"it is a DICOM volume or video of {frames} frames, and cnnviz explains single "
            "pictures. Save the frames that you want as files of their own."
        )
    if dataset.Rows * dataset.Columns > (Image.MAX_IMAGE_PIXELS or np.inf):
        raise Image.DecompressionBombError
    syntax = dataset.file_meta.setdefault("TransferSyntaxUID", uid.ImplicitVRLittleEndian).value
    try:
        return np.asarray(pixels.pixel_array(dataset, index=0))
    except Exception:
        if not syntax.is_compressed:
            raise
        raise ImageError(
            f"it is DICOM compressed as {syntax.name}, and is damaged or needs another decoder. "
            "Run `pip install python-gdcm`, or save it uncompressed."
        ) from None


def _shown(dataset: Any, samples: NDArray[Any], value_range: ValueRange | None) -> Floats:
    """From 0 for black to 1 for white."""
    from pydicom import pixels

    kind, bits = dataset.PhotometricInterpretation, dataset.get("BitsStored", 32)
    if kind == "PALETTE COLOR":
        colours = pixels.apply_color_lut(samples, dataset)[..., :3]
        return np.asarray(colours / np.iinfo(colours.dtype).max)
    if samples.ndim == 3:
        return np.asarray(samples / (2**bits - 1))
    rescale = _group(dataset, "PixelValueTransformationSequence")
    is_rescaled = rescale.get("ModalityLUTSequence") or rescale.get("RescaleSlope")
    values = pixels.apply_modality_lut(samples, rescale) if is_rescaled else samples
    window = _group(dataset, "FrameVOILUTSequence")
    is_bytes = bits == 8 and np.array_equal(values, samples) and values.min() >= 0
    if value_range and not is_bytes:
        shares = _between(values, *value_range)
    elif window.get("VOILUTSequence"):
        shares = _looked_up(values, window.VOILUTSequence[0], dataset.original_encoding[1])
    elif window.get("WindowCenter") is not None and window.get("WindowWidth"):
        shares = _windowed(values, window)
    elif is_bytes:
        shares = values / 255
    else:
        scanned = values[~_is_padding(dataset, samples)]
        shares = _between(values, float(np.nanmin(scanned)), float(np.nanmax(scanned)))
    inverted = kind == "MONOCHROME1" or dataset.get("PresentationLUTShape") == "INVERSE"
    return np.nan_to_num(1 - shares if inverted else shares)


def _group(dataset: Any, name: str) -> Any:
    """Enhanced files keep a frame's settings in functional groups."""
    for groups in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        if dataset.get(groups) and (found := dataset.get(groups)[0].get(name)):
            return found[0]
    return dataset


def _looked_up(values: NDArray[Any], table: Any, is_little_endian: bool | None) -> Floats:
    """By PS3.3 C.11.2.1.1. pydicom's index wraps at 256 in a table of 8-bit levels."""
    count, first, depth = table.LUTDescriptor
    count, levels = count or 1 << 16, table.LUTData
    if isinstance(levels, bytes):
        order = ">" if is_little_endian is False else "<"
        levels = np.frombuffer(levels, f"{order}u{min(len(levels) // count, 2)}")
    index = (np.rint(values).astype(int) - first).clip(0, count - 1)
    return np.asarray(np.atleast_1d(levels)[index] / (2**depth - 1))


def _is_padding(dataset: Any, samples: NDArray[Any]) -> Mask:
    """What lies outside a scanner's round field of view, unless that is all there is."""
    if (value := dataset.get("PixelPaddingValue")) is None:
        return np.zeros(samples.shape, bool)
    ends = [value, dataset.get("PixelPaddingRangeLimit", value)]
    low, high = np.sort(np.array(ends).astype(samples.dtype))  # writers mix up its sign
    padding = (samples >= low) & (samples <= high)
    return np.asarray(padding & ~padding.all())


def _windowed(values: NDArray[Any], window: Any) -> Floats:
    """The first window, by PS3.3 C.11.2.1 of the standard."""
    centre, width = (float(np.ravel(one)[0]) for one in (window.WindowCenter, window.WindowWidth))
    function = window.get("VOILUTFunction")
    if function == "SIGMOID":
        return np.asarray((1 + np.tanh(2 * (values - centre) / width)) / 2)
    return _between(values, centre - width / 2, centre + width / 2 - (function != "LINEAR_EXACT"))


def _between(values: NDArray[Any], low: float, high: float) -> Floats:
    above = values.astype(np.float32) - low
    return np.asarray(above / (high - low) if high > low else above > 0, np.float32)
