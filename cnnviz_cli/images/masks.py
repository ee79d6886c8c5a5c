"""Masks that mark the object in a picture."""

from pathlib import Path, PurePath

import numpy as np
from PIL import Image, ImageOps

from cnnviz_cli.images.decode import open_picture
from cnnviz_cli.images.deep import is_deep, read_samples
from cnnviz_cli.images.find import Found, find_images
from cnnviz_cli.support.arrays import Floats, Mask, Size
from cnnviz_cli.support.errors import ImageError

LOSSY_FORMATS = ("JPEG", "MPO", "WEBP", "AVIF", "HEIF")
ASPECT_TOLERANCE = 0.03


class MaskFolder:
    def __init__(self, folder: Path) -> None:
        self._by_stem: dict[tuple[str, ...], list[Path]] = {}
        for mask in find_images([str(folder)]):
            if not mask.error:
                stem = PurePath(mask.relative).with_suffix("")
                self._by_stem.setdefault(stem.parts, []).append(mask.path)

    def find(self, image: Found) -> Path | None:
        """The mask with the image's relative name. A lone file may match more of its path."""
        parts = image.path.with_suffix("").parts
        known = len(PurePath(image.relative).parts)
        depths = [known] if known > 1 else range(len(parts), 0, -1)
        paths = next((found for n in depths if (found := self._by_stem.get(parts[-n:]))), [])
        paths = [path for path in paths if path.name == image.path.name] or paths
        if len(paths) > 1:
            raise ImageError(f"it has several masks: {', '.join(map(str, paths))}. Keep one.")
        return paths[0] if paths else None


def read_mask(path: Path, image_size: Size) -> Floats:
    """1 on the object and 0 elsewhere, at the mask's own size."""
    try:
        with open_picture(path) as mask:
            marked = (
                read_samples(mask, path)[..., :3].any(axis=2) if is_deep(mask) else _marked(mask)
            )
    except ImageError as error:
        raise ImageError(f"its mask {path}: {error}") from error
    height, width = marked.shape
    if abs(width * image_size.height / (height * image_size.width) - 1) > ASPECT_TOLERANCE:
        raise ImageError(
            f"it is {image_size} but its mask {path} is {width}×{height}, another shape."
        )
    return np.asarray(marked, np.float32)


def _marked(mask: Image.Image) -> Mask:
    ImageOps.exif_transpose(mask, in_place=True)
    rgba = np.asarray(mask.convert("RGBA"))
    opaque = rgba[..., 3] > 0
    level = rgba[..., :3].max(axis=2) * opaque
    if not level.any() and not opaque.all():
        return opaque  # painted in black on a transparent layer
    # Compression leaves faint ripples around the edge.
    floor = level.max() // 4 if mask.format in LOSSY_FORMATS else 0
    marked: Mask = level > floor
    return marked
