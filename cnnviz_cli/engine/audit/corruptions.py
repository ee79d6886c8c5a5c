"""Mild changes that should leave a picture's answer alone. Each takes and gives 0–255 pixels."""

import io
from collections.abc import Callable

import numpy as np
import scipy  # which loads each part when it is first used
from PIL import Image

from cnnviz_cli.engine.audit.sample import as_bytes
from cnnviz_cli.images.geometry import Box
from cnnviz_cli.support.arrays import Floats

USUAL_SIDE = 224  # one pixel of blur at this size is as mild as less in a smaller input


def blurred(pixels: Floats, sigma: float) -> Floats:
    return np.asarray(scipy.ndimage.gaussian_filter(pixels, (sigma, sigma, 0)))


def as_jpeg(pixels: Floats, quality: int) -> Floats:
    buffer, levels = io.BytesIO(), as_bytes(pixels)
    picture = Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)
    picture.save(buffer, "JPEG", quality=quality)
    return np.asarray(Image.open(buffer), np.float32).reshape(pixels.shape)


def _blur(pixels: Floats) -> Floats:
    return blurred(pixels, max(0.5, min(pixels.shape[:2]) / USUAL_SIDE))


def _jpeg(pixels: Floats) -> Floats:
    """JPEG's blocks are 8 pixels wide, so they do more harm to a small input."""
    return as_jpeg(pixels, 50 if min(pixels.shape[:2]) >= USUAL_SIDE // 2 else 80)


def _noise(pixels: Floats) -> Floats:
    random = np.random.default_rng(int(pixels.sum()))
    return np.asarray(pixels + 5 * random.standard_normal(pixels.shape, np.float32))


def _shift(pixels: Floats) -> Floats:
    down, across = (max(1, round(0.04 * length)) for length in pixels.shape[:2])
    return np.pad(pixels, ((down, 0), (across, 0), (0, 0)), "reflect")[:-down, :-across]


def _zoom(pixels: Floats) -> Floats:
    height, width = pixels.shape[:2]
    box = (0.05 * width, 0.05 * height, 0.95 * width, 0.95 * height)
    planes = (Image.fromarray(np.ascontiguousarray(plane)) for plane in np.moveaxis(pixels, 2, 0))
    return np.dstack(
        [
            np.asarray(plane.resize((width, height), Image.Resampling.LANCZOS, box))
            for plane in planes
        ]
    )


def _times(*factors: float) -> Callable[[Floats], Floats]:
    return lambda pixels: pixels * np.array(factors, np.float32)


# By the words that follow "under".
CORRUPTIONS: dict[str, Callable[[Floats], Floats]] = {
    "slight blur": _blur,
    "JPEG compression": _jpeg,
    "slight noise": _noise,
    "15% less light": _times(0.85),
    "15% more light": _times(1.15),
    "a warm colour cast": _times(1.05, 1, 0.95),
    "a cool colour cast": _times(0.95, 1, 1.05),
    "a 4% shift": _shift,
    "a 10% zoom": _zoom,
}


# Where the changed picture lies on the original, for the changes that move things.
VIEWS = {"a 4% shift": Box(-0.04, -0.04, 0.96, 0.96), "a 10% zoom": Box(0.05, 0.05, 0.95, 0.95)}


def corruptions_for(channels: int) -> list[str]:
    return [name for name in CORRUPTIONS if channels == 3 or "colour" not in name]


def corrupted(pixels: Floats, name: str) -> Floats:
    return np.clip(CORRUPTIONS[name](pixels), 0, 255)
