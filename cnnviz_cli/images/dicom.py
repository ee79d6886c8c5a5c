"""Reading a DICOM picture as a viewer shows it. No other field of the file is passed on."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cnnviz_cli.images.depth import ValueRange
from cnnviz_cli.support.arrays import Floats, Mask, Size
from cnnviz_cli.support.errors import ImageError
from cnnviz_cli.support.overrides import SharedOverride, warnings_ignored

SUFFIXES = (".dcm", ".dicom")
PREAMBLE = 128
SQUARE_ENOUGH = 0.01  # pixels whose sides differ by less than this share are left as they are
# What to install for each compression that Pillow does not decode, by its transfer syntax.
DECODERS = {
    "1.2.840.10008.1.2.4.51": "pylibjpeg pylibjpeg-libjpeg",  # 12-bit JPEG
    **{f"1.2.840.10008.1.2.4.{n}": "python-gdcm" for n in (57, 70, 80, 81)},  # lossless, JPEG-LS
    **{
        f"1.2.840.10008.1.2.4.{n}": "pylibjpeg pylibjpeg-openjpeg" for n in (201, 202, 203)
    },  # HTJ2K
}

# pydicom's warnings and errors may quote any field, so none is passed on.
quiet = SharedOverride(lambda: warnings_ignored("pydicom"))


def is_dicom(path: Path) -> bool:
    """Whether a file has DICOM's marker or one of its suffixes."""
    with path.open("rb") as file:
        return file.read(PREAMBLE + 4)[PREAMBLE:] == b"DICM" or path.suffix.lower() in SUFFIXES


def open_dicom(path: Path, value_range: ValueRange | None) -> Image.Image:
    """Return the picture with square pixels. `value_range` replaces its window.

    It has 8 bits. A grey one keeps its exact levels, as a picture of floats, in `info["levels"]`.
    """
    import pydicom

    try:
        with quiet:
            dataset = pydicom.dcmread(path, defer_size="1 MB", force=True)  # may lack a preamble
            shares = _brightness(dataset, _samples(dataset), value_range)
            size = _displayed_size(dataset)
        picture = Image.fromarray(np.rint(255 * shares.clip(0, 1)).astype(np.uint8))
        picture = picture.resize(size, Image.Resampling.BILINEAR)
        if shares.ndim == 2:
            exact = Image.fromarray((255 * shares.clip(0, 1)).astype(np.float32))
            picture.info["levels"] = exact.resize(size, Image.Resampling.BILINEAR)
        return picture
    except (ImageError, Image.DecompressionBombError, MemoryError):
        raise
    except Exception:
        raise ImageError("this DICOM file is truncated or damaged. Copy it again.") from None


def stored_size(path: Path) -> Size | None:
    """The columns and rows of a DICOM picture that has been read before, or None for any other."""
    if not is_dicom(path):
        return None
    import pydicom

    with quiet:
        dataset = pydicom.dcmread(path, stop_before_pixels=True, force=True)
        return Size(dataset.get("Columns", 0), dataset.get("Rows", 0))


def _displayed_size(dataset: Any) -> tuple[int, int]:
    """The width and height after stretching the coarser axis until the pixels are square."""
    measures = functional_group(dataset, "PixelMeasuresSequence")
    stated = [dataset.get("PixelAspectRatio"), measures.get("PixelSpacing")]
    for sides in map(np.ravel, [*stated, dataset.get("ImagerPixelSpacing")]):
        if len(sides) == 2 and all(side and 0 < float(side) < np.inf for side in sides):
            tallness = float(sides[0]) / float(sides[1])  # the vertical size comes first
            break
    else:
        tallness = 1
    if abs(tallness - 1) < SQUARE_ENOUGH:
        tallness = 1
    size = round(dataset.Columns / min(tallness, 1)), round(dataset.Rows * max(tallness, 1))
    _require_within_limit(*size)
    return size


def _require_within_limit(width: int, height: int) -> None:
    if width * height > (Image.MAX_IMAGE_PIXELS or np.inf):
        raise Image.DecompressionBombError


def _samples(dataset: Any) -> NDArray[Any]:
    """The stored values of the file's only frame."""
    if "Rows" not in dataset and "SOPClassUID" in dataset:
        raise ImageError("this DICOM file holds no picture: it is a report, or is truncated.")
    if (frames := int(dataset.get("NumberOfFrames") or 1)) > 1:
        raise ImageError(
            f"it is a DICOM volume or video of {frames} frames, and the model takes single "
            "pictures. Save the frames that you want as files of their own."
        )
    _require_within_limit(dataset.Columns, dataset.Rows)
    return decoded(dataset, 0)


def decoded(dataset: Any, frame: int) -> NDArray[Any]:
    """The stored values of one frame."""
    from pydicom import pixels, uid

    syntax = dataset.file_meta.setdefault("TransferSyntaxUID", uid.ImplicitVRLittleEndian).value
    try:
        return np.asarray(pixels.pixel_array(dataset, index=frame))
    except Exception:
        if not syntax.is_compressed:
            raise
        packages = DECODERS.get(syntax)
        remedy = f"Run `pip install {packages}`, or save" if packages else "Save"
        raise ImageError(
            f"it is DICOM compressed as {syntax.name}, and is damaged or needs another decoder. "
            f"{remedy} it uncompressed."
        ) from None


def _brightness(dataset: Any, samples: NDArray[Any], value_range: ValueRange | None) -> Floats:
    """Each pixel as a viewer shows it, from 0 for black to 1 for white."""
    from pydicom import pixels

    kind, bits = dataset.PhotometricInterpretation, dataset.get("BitsStored", 32)
    if kind == "PALETTE COLOR":
        return _through_palette(samples, dataset)
    if samples.ndim == 3:
        return np.asarray(samples / (2**bits - 1))
    rescale = functional_group(dataset, "PixelValueTransformationSequence")
    is_rescaled = rescale.get("ModalityLUTSequence") or rescale.get("RescaleSlope")
    values = pixels.apply_modality_lut(samples, rescale) if is_rescaled else samples
    window = functional_group(dataset, "FrameVOILUTSequence")
    is_bytes = bits == 8 and np.array_equal(values, samples) and values.min() >= 0
    if value_range and not is_bytes:
        shares = _between(values, *value_range)
    elif window.get("VOILUTSequence"):
        shares = _through_table(values, window.VOILUTSequence[0], dataset, rescale)
    elif window.get("WindowCenter") is not None and window.get("WindowWidth"):
        shares = _windowed(values, window)
    elif is_bytes:
        shares = values / 255
    else:
        scanned = values[~_is_padding(dataset, samples)]
        shares = _between(values, float(np.nanmin(scanned)), float(np.nanmax(scanned)))
    inverted = kind == "MONOCHROME1" or dataset.get("PresentationLUTShape") == "INVERSE"
    return np.nan_to_num(1 - shares if inverted else shares)


def functional_group(dataset: Any, name: str, frame: int = 0) -> Any:
    """Return the functional group of this name in an enhanced file, or else the dataset itself."""
    for groups, at in (("PerFrame", frame), ("Shared", 0)):
        entries = dataset.get(f"{groups}FunctionalGroupsSequence")
        if entries and (found := entries[at].get(name)):
            return found[0]
    return dataset


def _through_palette(samples: NDArray[Any], dataset: Any) -> Floats:
    """Colours by PS3.3 C.7.6.3.1.5. pydicom's index wraps at 256 in a table of 8-bit levels."""
    from pydicom import pixels

    count, first, _ = dataset.RedPaletteColorLookupTableDescriptor
    count = count % (1 << 16) or 1 << 16
    if "RedPaletteColorLookupTableData" in dataset:
        tables = [
            dataset[f"{c}PaletteColorLookupTableData"].value for c in ("Red", "Green", "Blue")
        ]
        palette = np.stack([_levels(table, count, dataset) for table in tables], 1)
    else:  # it is stored in segments
        palette = pixels.apply_color_lut(first + np.arange(count), dataset)[:, :3]
    # Writers put 8-bit levels into either byte of 16-bit words, whatever depth they declare.
    white = 255 if palette.max() <= 255 else 65535
    return np.asarray(palette[(samples.astype(int) - first).clip(0, count - 1)] / white)


def _through_table(values: NDArray[Any], table: Any, dataset: Any, rescale: Any) -> Floats:
    """Grey levels from a VOI lookup table, by PS3.3 C.11.2.1.1."""
    count, first, depth = table.LUTDescriptor
    count = count % (1 << 16) or 1 << 16
    # Its first value is signed if rescaled values can be, which implicit VR leaves unsaid.
    slope, intercept = (
        float(rescale.get(key) or 0) for key in ("RescaleSlope", "RescaleIntercept")
    )
    if first >= 1 << 15 and min(intercept, intercept + slope * (2**dataset.BitsStored - 1)) < 0:
        first -= 1 << 16
    index = (np.rint(values).astype(int) - first).clip(0, count - 1)
    return np.asarray(_levels(table.LUTData, count, dataset)[index] / (2**depth - 1))


def _levels(table: Any, count: int, dataset: Any) -> NDArray[Any]:
    """A lookup table's entries, which come as numbers, bytes or 16-bit words."""
    if not isinstance(table, bytes):
        return np.atleast_1d(table)
    order = ">" if dataset.original_encoding[1] is False else "<"
    return np.frombuffer(table, f"{order}u{min(len(table) // count, 2)}")


def _is_padding(dataset: Any, samples: NDArray[Any]) -> Mask:
    """Mark the pixels outside a scanner's round field of view, unless that would be all of them."""
    if (value := dataset.get("PixelPaddingValue")) is None:
        return np.zeros(samples.shape, bool)
    ends = [value, dataset.get("PixelPaddingRangeLimit", value)]
    low, high = np.sort(np.array(ends).astype(samples.dtype))  # writers mix up its sign
    padding = (samples >= low) & (samples <= high)
    return np.asarray(padding & ~padding.all())


def _windowed(values: NDArray[Any], window: Any) -> Floats:
    """Apply the file's first window, by PS3.3 C.11.2.1 of the standard."""
    centre, width = (float(np.ravel(x)[0]) for x in (window.WindowCenter, window.WindowWidth))
    function = window.get("VOILUTFunction")
    if function == "SIGMOID":
        return np.asarray((1 + np.tanh(2 * (values - centre) / width)) / 2)
    low, high = centre - width / 2, centre + width / 2
    return _between(values, low, high if function == "LINEAR_EXACT" else high - 1)


def _between(values: NDArray[Any], low: float, high: float) -> Floats:
    """Scale values so that `low` is 0 and `high` is 1."""
    above = values.astype(np.float32) - low
    return np.asarray(above / (high - low) if high > low else above > 0, np.float32)
