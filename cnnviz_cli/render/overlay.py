"""A heatmap in colour, bare or over its photo."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance

from cnnviz_cli.explain.explain import Heatmap
from cnnviz_cli.images.geometry import Placement
from cnnviz_cli.render.colours import colourise
from cnnviz_cli.support.arrays import Bytes, Floats, Size
from cnnviz_cli.support.choices import Look

UNSEEN_BRIGHTNESS = 0.35
BOX_LINE = 1 / 800  # of the longer side
BACKDROP_BRIGHTNESS = 0.5
# In the clear style, heat up to the first leaves the photo alone, and the second has full strength.
COLD, WARM = 0.15, 0.6


@dataclass(frozen=True)
class Style:
    alpha: float = 0.4
    colormap: str = "jet"
    look: Look = "classic"

    @classmethod
    def of(cls, look: Look, alpha: float | None = None, colormap: str | None = None) -> "Style":
        """With the look's own strength and colours where none are given."""
        usual = CLEAR if look == "clear" else cls()
        return cls(usual.alpha if alpha is None else alpha, colormap or usual.colormap, look)

    @property
    def settings(self) -> dict[str, object]:
        named = {} if self.look == "classic" else {"style": self.look}
        return {"alpha": self.alpha, "colormap": self.colormap, **named}


CLEAR = Style(0.7, "plasma", "clear")


def bare(heatmap: Heatmap, size: Size, seen: Placement, style: Style) -> Image.Image:
    return _coloured(heatmap.drawn(size, seen), style)


def key(style: Style, length: int) -> Image.Image:
    """A colour bar one pixel wide, hottest at the top. It fades out where the overlay does."""
    heat = np.linspace(1, 0, length)[:, None]
    colours = _coloured(heat, style)
    if style.look == "classic":
        return colours
    return _covered(Image.new("RGB", colours.size, "white"), colours, _warmth(heat))


def overlay(picture: Image.Image, heatmap: Heatmap, seen: Placement, style: Style) -> Image.Image:
    """`seen` is the part of `picture` that the model was shown; the rest is only dimmed."""
    drawn = picture if heatmap.empty else _heated(picture, heatmap, seen, style)
    if heatmap.box is None:
        return drawn
    drawn = drawn.copy()
    left, top, right, bottom = (
        Placement.over(heatmap.box).inside(seen).view.pixels_within(Size(*drawn.size))
    )
    line = max(1, round(max(drawn.size) * BOX_LINE))
    # White between black shows on any colour.
    for colour, out, width in (("black", 2 * line, 4 * line), ("white", line, 2 * line)):
        edges = (left - out, top - out, right - 1 + out, bottom - 1 + out)
        ImageDraw.Draw(drawn).rectangle(edges, outline=colour, width=width)
    return drawn


def _heated(picture: Image.Image, heatmap: Heatmap, seen: Placement, style: Style) -> Image.Image:
    size = Size(*picture.size)
    # Enlarged first and coloured after, so that every colour is on the scale.
    heat = heatmap.drawn(size, seen)
    if style.look == "clear":
        strength = min(style.alpha / CLEAR.alpha, 1) if heatmap.is_fine else style.alpha
        blended = _covered(picture, _coloured(heat, style), strength * _warmth(heat))
    elif heatmap.is_fine:
        # Thin lines drown in a photo's own colours: grey it, and let strong pixels cover it.
        backdrop = _dimmed(picture.convert("L"), BACKDROP_BRIGHTNESS).convert("RGB")
        cover = np.minimum(np.sqrt(heat) * (style.alpha / Style.alpha), 1)
        blended = _covered(backdrop, _coloured(heat, style), cover)
    else:
        blended = Image.blend(picture, _coloured(heat, style), style.alpha)
    covered = heatmap.placement.inside(seen).view.pixels_within(size)
    if covered == (0, 0, *size):
        return blended
    framed = _dimmed(picture, UNSEEN_BRIGHTNESS)
    framed.paste(blended.crop(covered), covered)
    return framed


def _warmth(heat: Floats) -> Floats:
    """From 0 to 1 without a corner, which the eye would take for an outline."""
    share = np.clip((heat - COLD) / (WARM - COLD), 0, 1)
    return np.asarray(share * share * (3 - 2 * share))


def _covered(picture: Image.Image, colours: Image.Image, cover: Floats) -> Image.Image:
    return Image.composite(colours, picture, Image.fromarray(_levels(cover)))


def _coloured(heat: Floats, style: Style) -> Image.Image:
    return colourise(_levels(heat), style.colormap)


def _levels(values: Floats) -> Bytes:
    return (values * 255 + 0.5).astype(np.uint8)


def _dimmed(picture: Image.Image, brightness: float) -> Image.Image:
    return ImageEnhance.Brightness(picture).enhance(brightness)
