"""Deciding which values of a deep picture are black and white, if the user has not said."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from cnnviz_cli.support.errors import ImageError

FULL_RANGE = 65535
SENSOR_DEPTHS = (8, 10, 12, 14)
STRAY_SHARE = 0.01  # the largest share of non-black samples that may be hot pixels
PNG_HEADER_BYTES = 1 << 20


class ValueRange(NamedTuple):
    """The values that are shown as black and as white."""

    low: float
    high: float


class UnclearRangeError(ImageError):
    """Nothing says which value is white. `span` is the picture's own lowest and highest value."""

    def __init__(self, cause: str, samples: NDArray[Any], example: str = "") -> None:
        super().__init__(
            f"{cause}. Say which values are black and white with --range LOW,HIGH{example}."
        )
        low, high = (float(value) for value in np.nan_to_num([samples.min(), samples.max()]))
        self.span = ValueRange(low, high if high > low else low + 1)


def declared_depth(image: Image.Image, path: Path) -> int | None:
    """Return the number of bits in use, if the file says that it is under 16."""
    depths = []
    if image.format == "PNG":
        with path.open("rb") as file:  # Pillow skips this chunk
            header = file.read(PNG_HEADER_BYTES).partition(b"IDAT")[0]
        depths = list(map(ord, re.findall(rb"(?s)\0\0\0[\1-\4]sBIT(.)", header)))
    elif tags := getattr(image, "tag_v2", None):
        names = ExifTags.Base
        depths = [int(np.max(tags.get(names.BitsPerSample, 16)))]
        for tag in (names.MaxSampleValue, names.SMaxSampleValue, names.WhiteLevel):
            # Some writers put the picture's own largest value here, which is no depth.
            white = np.max(tags.get(tag, 0))
            depths += [bits for bits in range(8, 16) if white == 2**bits - 1]
        ome = str(tags.get(names.ImageDescription, ""))
        depths += map(int, re.findall(r'<[\w:]*Pixels [^>]*SignificantBits="(\d\d?)"', ome))
    return next((bits for bits in depths if 0 < bits < 16), None)


def natural_range(samples: NDArray[Any], declared: int | None) -> ValueRange:
    """Return the values for black and white, or raise UnclearRangeError if they are in doubt.

    Args:
        samples: The picture at full depth.
        declared: The number of bits that its file says are in use, if it does.
    """
    lowest, highest = samples.min(), samples.max()
    if samples.dtype.kind == "f":
        if not (lowest >= 0 and highest <= 1):
            cause = f"its floats run from {lowest:g} to {highest:g}, outside 0-1"
            raise UnclearRangeError(cause, samples)
        return ValueRange(0, 1)
    if samples.dtype.kind == "i" and (lowest or highest):
        cause = f"it holds signed or 32-bit values from {lowest} to {highest}, with no usual range"
        raise UnclearRangeError(cause, samples)
    # Black pixels do not show the bit depth, and nor do stuck pixels or a white caption.
    lit = samples[(samples > 0) & (samples < FULL_RANGE)]

    def fits(bits: int) -> bool:
        stray = max(STRAY_SHARE * lit.size, 1) if lit.size > 8 else 0
        return bool(np.count_nonzero(lit >> bits) <= stray)

    if declared:
        # If values exceed the declared depth, they were scaled to 16 bits, as PNG recommends.
        return ValueRange(0, 2**declared - 1 if fits(declared) else FULL_RANGE)
    # An 8-bit picture that was widened holds only multiples of 257, however dark it is.
    if fits(SENSOR_DEPTHS[-1]) and (lit % 257).any():
        bits = next(filter(fits, SENSOR_DEPTHS))
        raise UnclearRangeError(
            f"its 16-bit values hardly pass {bits} bits, so it may be dark "
            "or from a shallower sensor",
            samples,
            f", such as --range 0,{2**bits - 1} or --range 0,{FULL_RANGE}",
        )
    return ValueRange(0, FULL_RANGE)
