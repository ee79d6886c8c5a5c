"""A heatmap in colour, bare or over its photo."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from cnnviz_cli.engine.explain import Heatmap
from cnnviz_cli.images.geometry import Placement
from cnnviz_cli.output.colours import colourise
from cnnviz_cli.support.arrays import Bytes, Floats, Size

UNSEEN_BRIGHTNESS = 0.35
BACKDROP_BRIGHTNESS = 0.5


@dataclass(frozen=True)
class Style:
    alpha: float = 0.4
    colormap: str = "jet"


def bare(heatmap: Heatmap, size: Size, seen: Placement, style: Style) -> Image.Image:
    return _coloured(heatmap.on(size, seen), style)


def overlay(picture: Image.Image, heatmap: Heatmap, seen: Placement, style: Style) -> Image.Image:
    """`seen` is the part of `picture` that the model was shown; the rest is only dimmed."""
    if heatmap.empty:
        return picture
    size = Size(*picture.size)
    # Enlarged first and coloured after, so that every colour is on the scale.
    heat = heatmap.on(size, seen)
    if heatmap.is_fine:
        # Thin lines drown in a photo's own colours: grey it, and let strong pixels cover it.
        backdrop = _dimmed(picture.convert("L"), BACKDROP_BRIGHTNESS).convert("RGB")
        cover = np.minimum(np.sqrt(heat) * (style.alpha / Style.alpha), 1)
        blended = Image.composite(_coloured(heat, style), backdrop, Image.fromarray(_levels(cover)))
    else:
        blended = Image.blend(picture, _coloured(heat, style), style.alpha)
    covered = heatmap.placement.inside(seen).view.pixels_within(size)
    if covered == (0, 0, *size):
        return blended
    framed = _dimmed(picture, UNSEEN_BRIGHTNESS)
    framed.paste(blended.crop(covered), covered)
    return framed


def _coloured(heat: Floats, style: Style) -> Image.Image:
    return colourise(_levels(heat), style.colormap)


def _levels(values: Floats) -> Bytes:
    return (values * 255 + 0.5).astype(np.uint8)


def _dimmed(picture: Image.Image, brightness: float) -> Image.Image:
    return picture.point(lambda level: round(level * brightness))
