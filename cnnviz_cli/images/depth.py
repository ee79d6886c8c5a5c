"""Reading "deep" pictures, which have more than 8 bits a sample.

This includes deciding which values are black and white when `--range` does not say.
"""

import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps

from cnnviz_cli.images.formats import PACKED
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.support.errors import ImageError

ROUNDING = 1e-3  # resizing can take floats slightly out of their range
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


WHITE_IS_ZERO = 0


def is_deep(image: Image.Image) -> bool:
    """Whether an opened picture has more than 8 bits a sample."""
    return image.mode[0] in "IF" or bool(
        re.search(";16[BLN]$", _raw_mode(image)) and image.format != "BMP"
    )


def to_8_bits(
    image: Image.Image, path: Path, value_range: ValueRange | None
) -> tuple[Image.Image, Floats | None]:
    """Return a deep picture upright at 8 bits and, unless it is CMYK, its exact levels on white.

    Args:
        image: The picture, opened but not yet decoded.
        path: Its file.
        value_range: The values for black and white, or None to go by the picture's depth.
    """
    transparent = image.info.get("transparency")
    declared = declared_depth(image, path)
    tags = getattr(image, "tag_v2", {})
    # Pillow inverts such a TIFF at 8 bits, but not at more.
    inverted = tags.get(ExifTags.Base.PhotometricInterpretation) == WHITE_IS_ZERO
    colour, alpha = read_samples(image, path), None
    if colour.shape[2] in (2, 4) and image.mode != "CMYK":
        colour, alpha = colour[..., :-1], (colour[..., -1] >> 8).astype(np.uint8)
    elif transparent is not None:
        alpha = (colour != transparent).any(axis=2).astype(np.uint8) * 255
    visible = colour if alpha is None else colour * (alpha[..., None] > 0)
    exact = to_floats(colour, value_range or natural_range(visible, declared))
    exact = 255 - exact if inverted else exact
    bands = list(np.moveaxis(np.rint(exact).astype(np.uint8), 2, 0))
    if alpha is not None:
        bands.append(alpha)
        exact = 255 - (255 - exact) * (alpha[..., None] / np.float32(255))
    mode = "CMYK" if image.mode == "CMYK" else ("L", "LA", "RGB", "RGBA")[len(bands) - 1]
    picture = Image.merge(mode, [Image.fromarray(band) for band in bands])
    return picture, None if mode == "CMYK" else exact


def to_floats(samples: NDArray[Any], value_range: ValueRange) -> Floats:
    """Map a range of values onto 0–255, and clip the rest."""
    low, high = value_range
    scaled = samples.astype(np.float32)
    scaled -= low
    scaled *= 255 / (high - low)
    scaled[np.isnan(scaled)] = -low * 255 / (high - low)  # as 0 would be
    return np.asarray(scaled.clip(0, 255, out=scaled))


def to_levels(samples: NDArray[Any], value_range: ValueRange) -> NDArray[np.uint8]:
    """As `to_floats`, but rounded to bytes."""
    return np.asarray(np.rint(to_floats(samples, value_range)), np.uint8)


class Bands(NamedTuple):
    """A picture that 8-bit RGB cannot hold: it has finer levels, or another number of channels."""

    values: Floats  # height × width × channels, from 0 to 255
    preview: Image.Image  # RGB, for people


Flat = Image.Image | Bands  # any one picture


def finest(preview: Image.Image, exact: Floats | None) -> Flat:
    """The exact levels with their preview, or the preview alone if it loses nothing."""
    if exact is None or (exact.shape[2] in (1, 3) and np.abs(exact - np.rint(exact)).max() < 0.01):
        return preview
    return Bands(exact, preview)


def read_samples(image: Image.Image, path: Path) -> NDArray[Any]:
    """Return an opened picture's upright samples at full depth, as height × width × channels."""
    raw_mode = _raw_mode(image)
    if raw_mode.startswith(PACKED):
        return _unpacked(image, int(raw_mode.removeprefix(PACKED)))[..., None]
    if image.mode[0] in "IF":
        is_pgm = image.format == "PPM" and image.mode == "I"  # 16 bits, held in 32
        return np.asarray(_upright(image)[..., None], np.uint16 if is_pgm else None)
    # Pillow keeps only the high byte of 16-bit colour; told the wrong byte order, only the low.
    if raw_mode == "LA;16B":
        both = _decoded_as(path, "RGBA")
        high, low = both[..., ::2], both[..., 1::2]
    else:
        order = sys.byteorder[0].upper() if raw_mode[-1] == "N" else raw_mode[-1]
        high = _upright(image)
        low = _decoded_as(path, raw_mode[:-1] + {"B": "L", "L": "B"}[order])
    return np.asarray(high.astype(np.uint16) << 8 | low)


def _unpacked(image: Image.Image, bits: int) -> NDArray[Any]:
    """Decode a grey TIFF of 9 to 15 bits a sample."""
    assert isinstance(image, ImageFile.ImageFile)
    if image.tile[0].codec_name != "raw":
        raise ImageError(f"it is compressed at {bits} bits a sample. Save it with 16 bits.")
    # Rows end on a whole byte; the high bit comes first; unsigned; top to bottom.
    image.tile = [tile._replace(codec_name="bit", args=(bits, 8, 0, 0, 1)) for tile in image.tile]
    return _upright(image).astype(np.uint16)


def _raw_mode(image: Image.Image) -> str:
    tiles = getattr(image, "tile", None)
    arguments = tiles[0].args if tiles else ""
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _decoded_as(path: Path, raw_mode: str) -> NDArray[Any]:
    """Decode a file again, with another of Pillow's raw modes."""
    with Image.open(path) as image:
        image.tile = [
            tile._replace(
                args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode
            )
            for tile in image.tile
        ]
        return _upright(image)


def _upright(image: Image.Image) -> NDArray[Any]:
    ImageOps.exif_transpose(image, in_place=True)
    return np.asarray(image)
