"""Pictures read exactly as a training pipeline reads them, without importing that pipeline."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from cnnviz_cli.images.decode import decode, open_picture
from cnnviz_cli.images.depth import UnclearRangeError, ValueRange, is_deep
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.images.geometry import UPRIGHT, Turn
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.choices import Loader, Resampling
from cnnviz_cli.support.errors import ImageError

JPEG = ("JPEG", "MPO")
SRGB_GAMMA = 0.45455
LIBPNG_GREY = (9797, 19234, 3737)  # the shares of red, green and blue, out of 2¹⁵


def _as_tensorflow(image: Image.Image, path: Path, mode: str) -> Image.Image:
    """Decode as `tf.image.decode_image` does, which `image_dataset_from_directory` calls."""
    if image.format not in JPEG or image.mode == "CMYK":
        return _as_libpng(image, path, mode)
    import simplejpeg

    # TensorFlow takes libjpeg's quick inverse DCT, which Pillow cannot be asked for alone.
    space = "GRAY" if mode == "L" else "RGB"
    rows = simplejpeg.decode_jpeg(path.read_bytes(), space, fastdct=True, strict=False)
    return Image.fromarray(rows[..., 0] if mode == "L" else rows)


def _as_opencv(image: Image.Image, path: Path, mode: str) -> Image.Image:
    """Decode as `cv2.imread` does, except for its BGR order and its EXIF rotation."""
    if image.format in JPEG and mode == "L":
        image.draft("L", None)  # the luma as stored, not as mixed again from the colours
    if image.format == "TIFF" and image.mode == "RGBA":  # libtiff multiplies by alpha
        image = Image.merge("RGB", image.convert("RGBa").split()[:3])
    return _as_libpng(image, path, mode)


def _as_libpng(image: Image.Image, path: Path, mode: str) -> Image.Image:
    """Decode as libpng does, which drops alpha and the low byte of 16-bit samples."""
    is_png, gamma = image.format == "PNG", image.info.get("gamma", 1)
    gamma = SRGB_GAMMA if "srgb" in image.info else gamma
    if image.mode[0] in "IF":
        samples = np.asarray(image)
        if samples.dtype.kind == "f" or samples.min() < 0 or samples.max() >> 16:
            raise ImageError("this loader reads 8 or 16 bits a sample. Give --range LOW,HIGH.")
        image = Image.fromarray((samples >> 8).astype(np.uint8))
    if not (is_png and mode == "L"):
        return _as_pillow(image, path, mode)
    # If a PNG states its gamma, libpng converts to grey in linear light.
    rgb = np.asarray(_as_pillow(image, path, "RGB"))
    light = np.rint(255 * (np.arange(256) / 255) ** (1 / gamma)).astype(np.int32)
    rounding = 0 if gamma == 1 else 1 << 14
    mixed = (light[rgb] @ np.array(LIBPNG_GREY, np.int32) + rounding) >> 15
    levels = np.rint(255 * (np.arange(256) / 255) ** gamma).astype(np.uint8)
    return Image.fromarray(np.where(np.ptp(rgb, axis=2), levels[mixed], rgb[..., 0]))


def _as_load_img(image: Image.Image, path: Path, mode: str) -> Image.Image:
    keeps_depth = mode == "L" and image.mode in ("I;16", "I")
    return image.convert("I") if keeps_depth else _as_pillow(image, path, mode)


def _as_pillow(image: Image.Image, path: Path, mode: str) -> Image.Image:
    image.info.pop("transparency", None)  # dropped either way, but Pillow would warn
    return image.convert(mode)


@dataclass(frozen=True)
class Pipeline:
    """How one library decodes, resizes and turns a picture."""

    decode: Callable[[Image.Image, Path, str], Image.Image]
    resampling: Resampling
    turns_upright: bool = False


PIPELINES: dict[Loader, Pipeline] = {
    "keras": Pipeline(_as_tensorflow, "bilinear"),
    "load_img": Pipeline(_as_load_img, "nearest"),
    "opencv": Pipeline(_as_opencv, "opencv", turns_upright=True),
    "teachable-machine": Pipeline(_as_pillow, "lanczos"),
    "torchvision": Pipeline(_as_pillow, "antialiased"),
}


def load_photo(
    path: Path,
    channels: int,
    loader: Loader,
    value_range: ValueRange | None,
    fit: Callable[[Image.Image], Photo],
) -> Photo:
    """Read a file as the loader does, and bring it to the model's size with `fit`.

    The model is shown what the pipeline would give it, and people see the picture upright.
    """
    pipeline = PIPELINES[loader]
    with open_picture(path, value_range) as image:
        # Teachable Machine trains in a browser, which scales 16 bits; its script would clip them.
        scaled = is_deep(image) and bool(value_range or loader == "teachable-machine")
        seen = None if scaled else pipeline.decode(image, path, "L" if channels == 1 else "RGB")
        turn = UPRIGHT if scaled else Turn.of(image)  # after loading, which turns a TIFF already
    try:
        picture = decode(path, value_range)
    except UnclearRangeError as unclear:
        if seen is None:
            raise
        picture = decode(path, unclear.span)
    if seen is None:
        seen = picture
    elif pipeline.turns_upright:
        seen, turn = Image.fromarray(turn.apply(np.asarray(seen))), UPRIGHT
    fitted = fit(seen)
    if fitted.picture is not seen:  # a transform has made a new picture
        return fitted
    on_stored = fitted.seen.rescaled(fitted.size, Size(1, 1))
    return Photo(picture, fitted.levels, on_stored.inside(turn.placement(Size(*picture.size))))
