"""Reading "deep" pictures, which have more than 8 bits a sample.

This includes deciding which values are black and white when `--range` does not say.
"""

import re
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps

from cnnviz_cli.images.depth import ValueRange, declared_depth, natural_range
from cnnviz_cli.images.tiff import PACKED
from cnnviz_cli.support.errors import ImageError

WHITE_IS_ZERO = 0


def is_deep(image: Image.Image) -> bool:
    """Whether an opened picture has more than 8 bits a sample."""
    return image.mode[0] in "IF" or bool(
        re.search(";16[BLN]$", _raw_mode(image)) and image.format != "BMP"
    )


def to_8_bits(image: Image.Image, path: Path, value_range: ValueRange | None) -> Image.Image:
    """Return a deep picture at 8 bits, upright.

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
    levels = to_levels(colour, value_range or natural_range(visible, declared))
    bands = list(np.moveaxis(255 - levels if inverted else levels, 2, 0))
    if alpha is not None:
        bands.append(alpha)
    mode = "CMYK" if image.mode == "CMYK" else ("L", "LA", "RGB", "RGBA")[len(bands) - 1]
    return Image.merge(mode, [Image.fromarray(band) for band in bands])


def to_levels(samples: NDArray[Any], value_range: ValueRange) -> NDArray[np.uint8]:
    """Map a range of values onto 0–255, and clip the rest."""
    low, high = value_range
    scaled = (np.nan_to_num(samples).astype(np.float32) - low) * (255 / (high - low))
    return np.asarray(np.rint(np.clip(scaled, 0, 255)), np.uint8)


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
