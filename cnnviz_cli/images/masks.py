"""Masks that mark the object in a picture, or the class of each pixel."""

from pathlib import Path, PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from cnnviz_cli.images.decode import open_picture
from cnnviz_cli.images.depth import is_deep, read_samples
from cnnviz_cli.images.dicom import stored_size
from cnnviz_cli.images.find import InputFile, find_images
from cnnviz_cli.support.arrays import Floats, Mask, Size
from cnnviz_cli.support.errors import CnnvizError, ImageError

LOSSY_FORMATS = ("JPEG", "MPO", "WEBP", "AVIF", "HEIF")
ASPECT_TOLERANCE = 0.03
# The least share of a mask that must be background, for it to test anything.
LEAST_BACKGROUND = 0.01
COLOUR = 1 << 24  # is added to a colour's three bytes, to tell them from a grey level
REMEDY = "Save it in grey, with 0 on the background and 255 on the object."


class Masks:
    """A folder with a mask for each image, or one file that is stretched over all of them."""

    def __init__(self, place: Path) -> None:
        if not place.exists():
            raise CnnvizError(f"--masks {place} is not a folder or a file.")
        self._place = place
        self._shared = None if place.is_dir() else read_mask(place)
        self._by_stem: dict[tuple[str, ...], list[Path]] = {}
        for mask in find_images([str(place)]):
            if not mask.error:
                stem = PurePath(mask.relative).with_suffix("")
                self._by_stem.setdefault(stem.parts, []).append(mask.path)

    def of(self, image: InputFile, size: Size) -> Floats | None:
        """Return a picture's mask, or None if it has none.

        Args:
            image: The picture.
            size: Its size, whose shape the mask must have.
        """
        path = self._find(image) if self._shared is None else self._place
        if path is None:
            return None
        if path.samefile(image.path):
            raise ImageError("it is its own mask. Keep the masks apart from the images.")
        if self._shared is not None:
            return self._shared
        # A scan with oblong pixels is shown stretched, but its mask may be on the stored grid.
        return read_mask(path, size, stored_size(image.path))

    def _find(self, image: InputFile) -> Path | None:
        """Find the mask with the picture's relative name, or for a lone file, its path's end."""
        parts = image.path.with_suffix("").parts
        known = len(PurePath(image.relative).parts)
        depths = [known] if known > 1 else range(len(parts), 0, -1)
        paths = next((found for n in depths if (found := self._by_stem.get(parts[-n:]))), [])
        paths = [path for path in paths if path.name == image.path.name] or paths
        if len(paths) > 1:
            raise ImageError(f"it has several masks: {', '.join(map(str, paths))}. Keep one.")
        return paths[0] if paths else None


def read_mask(path: Path, image_size: Size | None = None, other_size: Size | None = None) -> Floats:
    """Return 1 on the object and 0 elsewhere, at the mask's own size.

    Args:
        path: The mask's file.
        image_size: If given, a mask of another shape is refused.
        other_size: A size that is accepted whatever its shape.
    """
    try:
        with open_picture(path) as mask:
            marked = _marked(mask, path)
    except ImageError as error:
        raise ImageError(f"the mask {path}: {error}") from error
    height, width = marked.shape
    if image_size and not has_shape(size := Size(width, height), image_size) and size != other_size:
        raise ImageError(
            f"it is {image_size} but its mask {path} is {width}×{height}, another shape."
        )
    return np.asarray(marked, np.float32)


def has_shape(size: Size, other: Size) -> bool:
    """Whether two sizes have the same proportions. A volume's mask must be on its very grid."""
    if 3 in (len(size), len(other)):
        return size == other
    return abs(size.width * other.height / (size.height * other.width) - 1) <= ASPECT_TOLERANCE


def read_values(path: Path, by_colour: bool = False) -> NDArray[np.int32]:
    """Return each pixel's grey level, its index in a palette of colours, or its `colour_value`.

    Args:
        path: The mask's file. Floats from 0 to 1 are returned as 0 to 255.
        by_colour: Whether a palette's colours count, and not their indices.
    """
    with open_picture(path) as mask:
        if is_deep(mask):
            levels = _level(np.nan_to_num(read_samples(mask, path)))
            return np.asarray((255 * levels).round() if (levels % 1).any() else levels, np.int32)
        ImageOps.exif_transpose(mask, in_place=True)
        if mask.mode == "L":
            return np.asarray(mask, np.int32)
        rgba = np.asarray(mask.convert("RGBA"))
        if (rgba[..., 1:3] == rgba[..., :1]).all() or _is_lossy(mask, path):
            return _level(rgba).astype(np.int32)
        if mask.mode == "P" and mask.format != "GIF" and not by_colour:
            return _palette_level(np.asarray(mask), rgba).astype(np.int32)
        return colour_value(rgba[..., :3] * (rgba[..., 3:] > 0))


def read_volume_values(path: Path) -> NDArray[np.int32]:
    """Return each voxel's label."""
    from cnnviz_cli.images.volumes import read_volume

    found = read_volume(path)
    values = np.empty(0) if found is None else found.values
    values = values[..., 0] if values.shape[3:] == (1,) else values
    if values.ndim != 3 or not np.allclose(values, values.round(), 0, 1e-3) or values.min() < 0:
        raise ImageError("it is no volume with one whole number from 0 up in each voxel.")
    return np.asarray(values.round(), np.int32)


def colour_value(rgb: NDArray[Any]) -> NDArray[np.int32]:
    """One number for each colour. A grey keeps its level."""
    red, green, blue = np.moveaxis(rgb.astype(np.int32), -1, 0)
    colour = COLOUR + (red << 16) + (green << 8) + blue
    return np.asarray(np.where((red == green) & (red == blue), red, colour))


def value_text(value: int) -> str:
    return str(tuple((value - COLOUR).to_bytes(3))) if value >= COLOUR else str(value)


def _marked(mask: Image.Image, path: Path) -> Mask:
    """Return where an opened mask is not zero, or refuse a mask that cannot be read that way."""
    if is_deep(mask):
        level = _level(np.nan_to_num(read_samples(mask, path)))
    else:
        ImageOps.exif_transpose(mask, in_place=True)
        rgba = np.asarray(mask.convert("RGBA"))
        # A GIF's encoder orders the palette as it likes, so only the colours mean anything.
        is_indexed = mask.mode == "P" and mask.format != "GIF"
        level = _palette_level(np.asarray(mask), rgba) if is_indexed else _level(rgba)
    # Compression leaves faint ripples around the edge.
    floor = level.max() // 4 if _is_lossy(mask, path) else 0
    if np.mean(level <= floor // 4) < LEAST_BACKGROUND:
        raise ImageError(
            f"it excludes nothing: under {LEAST_BACKGROUND:.0%} of it is zero, "
            f"so any heatmap would pass. {REMEDY}"
        )
    marked: Mask = level > floor
    if _is_hazy(level[marked]):
        raise ImageError(
            f"most of what it marks is nearly zero, and may be the background. {REMEDY}"
        )
    return marked


def _is_lossy(mask: Image.Image, path: Path) -> bool:
    is_exact = mask.format == "WEBP" and b"VP8L" in path.read_bytes()[:4096]
    return mask.format in LOSSY_FORMATS and not is_exact


def _is_hazy(levels: NDArray[Any]) -> bool:
    """Whether the marked levels are mostly near zero, as probabilities and JPEG ripples are.

    Labels differ from those: they are whole numbers, and a label of 255 has no near neighbour.
    """
    top = levels.max(initial=0)
    is_blurred = top >= 250 and len(np.unique(levels[levels > 0.9 * top])) > 1
    is_graded = is_blurred or bool((levels % 1).any())
    return is_graded and bool(np.median(levels) <= top / 64)


def _level(samples: NDArray[Any]) -> NDArray[Any]:
    """Return each pixel's brightest channel, and zero where it is transparent."""
    if samples.shape[2] in (1, 3):
        return np.asarray(samples.max(axis=2))
    opaque = samples[..., -1] > 0
    level = samples[..., :-1].max(axis=2) * opaque
    if not level.any() and not opaque.all():
        return np.asarray(opaque * 255)  # painted in black on a transparent layer
    return np.asarray(level)


def _palette_level(indices: NDArray[Any], rgba: NDArray[Any]) -> NDArray[Any]:
    """Return a palette mask's labels. They are its indices, unless its colours say otherwise."""
    background, clear = indices == 0, rgba[..., 3] == 0
    if clear.any():
        return indices * ~clear if clear[background].any() else _level(rgba)
    black = rgba[..., :3].max(axis=2) == 0
    if black.any() and not black[background].any():
        if not background.any():
            return _level(rgba)
        raise ImageError(
            f"its palette has a colour at index 0 and black at another index, "
            f"so either could be the background. {REMEDY}"
        )
    return indices
