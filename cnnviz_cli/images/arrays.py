"""Pictures that are already in memory."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from cnnviz_cli.images.decode import on_white
from cnnviz_cli.images.depth import (
    ROUNDING,
    Bands,
    Flat,
    ValueRange,
    finest,
    natural_range,
    to_floats,
)
from cnnviz_cli.support.errors import ImageError, brief

CHANNELS = (1, 3, 4)
# Floats that pass 1 but stay under this may be a dark 0–255 picture, or a standardised one.
SURELY_LEVELS = 16


def from_pillow(image: Image.Image, value_range: ValueRange | None) -> Flat:
    try:
        upright = ImageOps.exif_transpose(image)  # a copy
    except Exception as error:  # a file that was closed or is damaged; decoders raise many kinds
        raise ImageError(f"cannot read the picture: {brief(error)}.") from error
    if upright.mode[0] in "IF" or 0 in upright.size:
        return flats_of(as_batch(np.asarray(upright), True)[0], value_range)[0]
    return on_white(upright)


def as_array(value: Any) -> NDArray[Any]:
    """Returns any framework's tensor as a NumPy array."""
    if hasattr(value, "detach"):  # PyTorch, whose bfloat16 NumPy lacks
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() else value
    return np.asarray(value)


def from_array(
    values: NDArray[Any], value_range: ValueRange | None, grey_model: bool = False
) -> tuple[list[Image.Image], bool]:
    """The pictures, and whether they came as a batch. One range holds for all of a batch."""
    batch, is_batch = as_batch(values, grey_model)
    return list(map(preview_of, flats_of(batch, value_range, has_alpha=True))), is_batch


def flats_of(
    batch: NDArray[Any], value_range: ValueRange | None, has_alpha: bool = False
) -> list[Flat]:
    """The pictures of a batch, channels last. With `has_alpha`, a fourth channel is opacity."""
    channels, levels, exact = batch.shape[3], batch, None
    is_photo = channels in (1, 3) or (channels == 4 and has_alpha)
    if batch.dtype != np.uint8 or not is_photo:
        if not np.isfinite(batch).all():
            raise ImageError("it holds NaN or infinity.")
        own = ValueRange(0, 255) if batch.dtype == np.uint8 else value_range or _range_of(batch)
        exact = to_floats(batch, own)
        levels = np.rint(exact if is_photo else exact.mean(axis=3, keepdims=True)).astype(np.uint8)
    previews = [on_white(Image.fromarray(x[..., 0] if x.shape[2] == 1 else x)) for x in levels]
    if exact is None or (is_photo and channels == 4):
        return [*previews]
    return list(map(finest, previews, exact))


def preview_of(picture: Flat) -> Image.Image:
    return picture.preview if isinstance(picture, Bands) else picture


def as_batch(values: NDArray[Any], grey_model: bool) -> tuple[NDArray[Any], bool]:
    """The values as pictures × height × width × channels, and whether they came as a batch."""
    shape = values.shape
    if values.dtype.kind not in "buif" or values.ndim not in (2, 3, 4) or not values.size:
        raise ImageError(
            f"{values.dtype} of shape {shape} is no picture. Pass a path, a PIL image, or numbers "
            "of height × width × channels, without their labels. Only `audit` and `check` take "
            "pairs of pictures and labels, or mappings with `image` and `label`."
        )
    if values.ndim == 2:
        return values[None, :, :, None], False
    if values.ndim == 3 and shape[2] not in CHANNELS:
        if shape[0] == 3 and grey_model:
            raise ImageError(
                f"shape {shape} may be one colour picture or three grey ones. "
                "Put the channels last, even if there is only one."
            )
        if shape[0] != 3 and (grey_model or shape[0] != 1):
            if not grey_model and shape[2] < min(shape[:2]) // 2:
                raise ImageError(f"it has {shape[2]} channels. Pass grey, RGB or RGBA.")
            return values[..., None], True
    batch = values[None] if values.ndim == 3 else values
    if batch.shape[3] not in CHANNELS:
        if batch.shape[1] not in CHANNELS:
            raise ImageError(f"shape {shape} has no axis of channels. Pass grey, RGB or RGBA.")
        batch = np.moveaxis(batch, 1, 3)
    return batch, values.ndim == 4


def _range_of(values: NDArray[Any]) -> ValueRange:
    lowest, highest = float(values.min()), float(values.max())
    if values.dtype == np.uint16:
        return natural_range(values, None)
    if lowest >= -ROUNDING and highest <= 1 + ROUNDING and values.dtype.kind in "bf":
        return ValueRange(0, 1)
    if lowest >= -ROUNDING and (SURELY_LEVELS < highest <= 255 + ROUNDING or highest == 0):
        return ValueRange(0, 255)
    raise ImageError(
        f"its {values.dtype} values run from {lowest:g} to {highest:g}, so its range is unclear. "
        "Pass the picture before any preprocessing, as uint8 from 0 to 255, or say which values "
        "are black and white with --range LOW,HIGH. For normalised tensors, give "
        "`load` their mean= and std=."
    )
