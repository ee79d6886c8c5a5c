"""Pictures with more than 8 bits a sample."""

import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from cnnviz_cli.support.errors import ImageError

TWELVE_BITS = 4095
FULL_RANGE = 65535


class ValueRange(NamedTuple):
    low: float
    high: float


def is_deep(image: Image.Image) -> bool:
    return image.mode[0] in "IF" or bool(
        re.search(";16[BLN]$", _raw_mode(image)) and image.format != "BMP"
    )


def to_8_bits(image: Image.Image, path: Path, value_range: ValueRange | None) -> Image.Image:
    transparent = image.info.get("transparency")
    samples = read_samples(image, path)
    has_alpha = samples.shape[2] in (2, 4) and image.mode != "CMYK"
    colour = samples[..., :-1] if has_alpha else samples
    low, high = value_range or _natural_range(colour)
    scaled = (np.nan_to_num(colour).astype(np.float32) - low) * (255 / (high - low))
    bands = list(np.moveaxis(np.rint(np.clip(scaled, 0, 255)).astype(np.uint8), 2, 0))
    if has_alpha:
        bands.append((samples[..., -1] >> 8).astype(np.uint8))
    elif transparent is not None:
        bands.append((samples != transparent).any(axis=2).astype(np.uint8) * 255)
    mode = "CMYK" if image.mode == "CMYK" else ("L", "LA", "RGB", "RGBA")[len(bands) - 1]
    return Image.merge(mode, [Image.fromarray(band) for band in bands])


def read_samples(image: Image.Image, path: Path) -> NDArray[Any]:
    """Height × width × channels at full depth, upright."""
    raw_mode = _raw_mode(image)
    if image.mode[0] in "IF":
        return _upright(image)[..., None]
    # Pillow keeps only the high byte of 16-bit colour; told the wrong byte order, only the low.
    if raw_mode == "LA;16B":
        both = _decoded_as(path, "RGBA")
        high, low = both[..., ::2], both[..., 1::2]
    else:
        order = sys.byteorder[0].upper() if raw_mode[-1] == "N" else raw_mode[-1]
        high = _upright(image)
        low = _decoded_as(path, raw_mode[:-1] + {"B": "L", "L": "B"}[order])
    return np.asarray(high.astype(np.uint16) << 8 | low)


def _natural_range(samples: NDArray[Any]) -> ValueRange:
    lowest, highest = samples.min(), samples.max()
    ask = "Say which values are black and white with --range LOW,HIGH"
    if samples.dtype.kind == "f":
        if not (lowest >= 0 and highest <= 1):
            raise ImageError(f"its floats run from {lowest:g} to {highest:g}, outside 0-1. {ask}.")
        return ValueRange(0, 1)
    if samples.dtype.kind == "i" and (lowest or highest):
        raise ImageError(
            f"it holds signed or 32-bit values from {lowest} to {highest}, "
            f"with no usual range. {ask}."
        )
    if 0 < highest <= TWELVE_BITS:
        raise ImageError(
            f"its 16-bit values never pass 12 bits (the largest is {highest}), so it may be dark "
            f"or from a shallower sensor. {ask}, such as --range 0,{TWELVE_BITS}."
        )
    return ValueRange(0, FULL_RANGE)


def _raw_mode(image: Image.Image) -> str:
    tiles = getattr(image, "tile", None)
    arguments = tiles[0].args if tiles else ""
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _decoded_as(path: Path, raw_mode: str) -> NDArray[Any]:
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
