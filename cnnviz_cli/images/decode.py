"""Reading any supported picture, upright: as 8-bit RGB, or at its full depth."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from cnnviz_cli.images.depth import Flat, ValueRange, finest, is_deep, to_8_bits
from cnnviz_cli.images.dicom import is_dicom, open_dicom
from cnnviz_cli.images.find import NIFTI, VIDEO
from cnnviz_cli.images.formats import is_heic, open_heic, packed_tiffs, require_one_page
from cnnviz_cli.support.errors import ImageError, brief
from cnnviz_cli.support.overrides import SharedOverride

MAX_PIXELS = 256_000_000
# Pillow knows more formats, but opens some of them by running other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM", "JPEG2000")
ANIMATED = ("GIF", "PNG", "WEBP", "AVIF")  # a JPEG's further pictures are previews and depth maps
OTHER_VOLUMES = re.compile(r"(?i)\.(nrrd|mh[ad]|mg[hz]|hdr|img)$")
HUGE_PIXELS = 50_000_000
_one_huge_picture_at_a_time = threading.Lock()


@contextmanager
def _our_pixel_limit() -> Iterator[None]:
    """Apply cnnviz's pixel limit.

    Pillow warns from its limit, and refuses at twice that.
    """
    theirs, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS = theirs


large_pictures = SharedOverride(_our_pixel_limit)  # needed to open or to crop one


def require_file(path: Path) -> None:
    if not os.path.isfile(path):
        raise ImageError("not a regular file." if os.path.exists(path) else "no such file.")


def require_sample(path: Path) -> None:
    """As `require_file`, but a folder of slices or frames will do."""
    if not os.path.isdir(path):
        require_file(path)


@contextmanager
def open_picture(path: Path, value_range: ValueRange | None = None) -> Iterator[Image.Image]:
    """Open a picture without decoding it yet. Any failure inside the block becomes an ImageError.

    Args:
        path: The file, whose format is told by its content.
        value_range: Replaces the window of a DICOM picture, which comes already decoded.
    """
    too_large = f"larger than the limit of {MAX_PIXELS // 10**6} megapixels. Shrink it first."
    require_file(path)
    try:
        with large_pictures, _identify(path, value_range) as image:
            pixels = image.width * image.height
            if pixels > MAX_PIXELS:
                raise ImageError(f"{image.width}×{image.height} is {too_large}")
            if image.format == "TIFF":
                require_one_page(image, path)
            with _one_huge_picture_at_a_time if pixels > HUGE_PIXELS else nullcontext():
                yield image
    except ImageError:
        raise
    except Image.DecompressionBombError as error:
        raise ImageError(f"it is {too_large}") from error
    except UnidentifiedImageError as error:
        if OTHER_VOLUMES.search(path.name):
            raise ImageError("cnnviz cannot read this kind of volume. Save it as NIfTI.") from error
        if NIFTI.search(path.name):
            raise ImageError(
                "it is a volume, and the model takes single pictures. "
                "Save the slices that you want as pictures."
            ) from error
        if VIDEO.search(path.name):
            raise ImageError(
                "it is a video, and the model takes single pictures. "
                "Only `predict` and `gradcam` go through one frame by frame."
            ) from error
        raise ImageError(
            "not a picture that cnnviz can read (JPEG, PNG, WebP, BMP, GIF, TIFF, AVIF, HEIC, "
            "PPM, JPEG 2000 or DICOM; floats only as grey TIFF)."
        ) from error
    except Exception as error:  # decoders raise many kinds
        raise ImageError(f"cannot read the picture: {brief(error)}.") from error


def decode(path: Path, value_range: ValueRange | None = None) -> Image.Image:
    """Return a picture as upright 8-bit RGB, with transparency laid on white."""
    with open_picture(path, value_range) as image:
        return _as_rgb(image, path, value_range)


def decode_exactly(path: Path, value_range: ValueRange | None, still: bool = False) -> Flat:
    """As `decode`, but a picture of more than 8 bits keeps its precision.

    Args:
        path: The file.
        value_range: The values for black and white in a picture of more than 8 bits.
        still: Whether to refuse an animation, which otherwise gives its first frame.
    """
    with open_picture(path, value_range) as image:
        if still and image.format in ANIMATED and getattr(image, "is_animated", False):
            raise ImageError(
                "it is an animation, and the model takes single pictures. Save the frame that you "
                "want, or name your training's --loader, which reads the first."
            )
        if is_deep(image):
            picture, exact = to_8_bits(image, path, value_range)
            return finest(on_white(picture), exact)
        levels = None if image.format else image.info.get("levels")  # of a DICOM picture
        return finest(_as_rgb(image, path, value_range), levels and np.asarray(levels)[..., None])


def is_animated(path: Path) -> bool:
    with suppress(ImageError), open_picture(path) as image:
        return bool(getattr(image, "is_animated", False))
    return False


def thumbnail(
    path: Path, side: int, mode: str, value_range: ValueRange | None = None
) -> Image.Image:
    """Return a picture stretched to a small square. A JPEG is decoded only in part.

    Args:
        path: The file. A JPEG's EXIF rotation is not applied.
        side: The square's side, in pixels.
        mode: "L" for grey, or "RGB".
        value_range: The values for black and white in a picture of more than 8 bits.
    """
    with open_picture(path, value_range) as image:
        draft = image.draft(mode, (2 * side, 2 * side))
        picture = image if draft else _as_rgb(image, path, value_range)
        return picture.convert(mode).resize(
            (side, side), Image.Resampling.BILINEAR, draft[1] if draft else None
        )


def _as_rgb(image: Image.Image, path: Path, value_range: ValueRange | None) -> Image.Image:
    if is_deep(image):
        return on_white(to_8_bits(image, path, value_range)[0])
    _widen_transparent_grey(image)
    ImageOps.exif_transpose(image, in_place=True)
    if (image.format, image.mode) == ("JPEG", "RGB"):  # a copy would double a photo's memory
        image.info.clear()
        return image
    return on_white(image)


def _identify(path: Path, value_range: ValueRange | None) -> Image.Image:
    Image.preinit()
    try:
        # The common formats first: the other decoders take a tenth of a second to import.
        return Image.open(path, formats=FORMATS[:2])
    except UnidentifiedImageError:
        if is_dicom(path):
            return open_dicom(path, value_range)
        if is_heic(path):
            return open_heic(path)
        with packed_tiffs:
            return Image.open(path, formats=FORMATS)


def _widen_transparent_grey(image: Image.Image) -> None:
    """Scale a 2-bit or 4-bit PNG's transparent value to 8 bits, as Pillow does its pixels."""
    if image.format == "PNG" and "transparency" in image.info:
        factor = {"L;2": 85, "L;4": 17}.get(str(image.tile[0].args))  # type: ignore[attr-defined]
        if factor and image.info["transparency"] * factor <= 255:
            image.info["transparency"] *= factor


def on_white(image: Image.Image) -> Image.Image:
    """Return the picture as RGB without metadata, with any transparency laid on white."""
    if image.has_transparency_data:
        layer = image.convert("RGBA")
        flat = Image.new("RGB", image.size, "white")
        flat.paste(layer, mask=layer)
        return flat
    flat = image.convert("RGB")
    flat.info.clear()  # EXIF and profiles must not travel into pictures that get published
    return flat
