"""Draws one photo's heatmaps: over the photo, by themselves, or side by side in a panel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance

from cnnviz_cli.explain.explain import Heatmap
from cnnviz_cli.explain.faithfulness import Curves
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.images.geometry import Placement
from cnnviz_cli.models.predictions import Prediction
from cnnviz_cli.render.captions import MUTED, RANDOM_WEIGHTS, stamped, write
from cnnviz_cli.render.colours import colourise
from cnnviz_cli.support.arrays import Bytes, Floats, Size
from cnnviz_cli.support.choices import Look
from cnnviz_cli.support.text import score_text

UNSEEN_BRIGHTNESS = 0.35
BOX_LINE = 1 / 800  # of the longer side
BACKDROP_BRIGHTNESS = 0.5
# In the clear style, heat up to the first leaves the photo alone, and the second has full strength.
COLD, WARM = 0.15, 0.6


@dataclass(frozen=True)
class Style:
    """How a heatmap is coloured."""

    alpha: float = 0.4
    colormap: str = "jet"
    look: Look = "classic"

    @classmethod
    def of(cls, look: Look, alpha: float | None = None, colormap: str | None = None) -> "Style":
        """Returns a style, with the look's own alpha and colour map where none are given."""
        usual = CLEAR if look == "clear" else cls()
        return cls(usual.alpha if alpha is None else alpha, colormap or usual.colormap, look)

    @property
    def settings(self) -> dict[str, object]:
        named = {} if self.look == "classic" else {"style": self.look}
        return {"alpha": self.alpha, "colormap": self.colormap, **named}


CLEAR = Style(0.7, "plasma", "clear")


def bare(heatmap: Heatmap, size: Size, seen: Placement, style: Style) -> Image.Image:
    """Draws a heatmap in colour, without its photo."""
    return _coloured(heatmap.drawn(size, seen), style)


def key(style: Style, length: int) -> Image.Image:
    """A colour bar one pixel wide, hottest at the top. It fades out where the overlay does."""
    heat = np.linspace(1, 0, length)[:, None]
    colours = _coloured(heat, style)
    if style.look == "classic":
        return colours
    return _covered(Image.new("RGB", colours.size, "white"), colours, _opacity(heat))


def overlay(picture: Image.Image, heatmap: Heatmap, seen: Placement, style: Style) -> Image.Image:
    """Draws a heatmap over a picture. What lies outside `seen`, the model's view, is dimmed."""
    drawn = picture if heatmap.empty else heated(picture, heatmap, seen, style)
    return boxed(drawn, heatmap, seen)


def boxed(picture: Image.Image, heatmap: Heatmap, seen: Placement, label: str = "") -> Image.Image:
    """Returns the picture with the box that a map explains, if it has one."""
    if heatmap.box is None:
        return picture
    drawn = picture.copy()
    left, top, right, bottom = (
        Placement.over(heatmap.box).inside(seen).view.pixels_within(Size(*drawn.size))
    )
    line = max(1, round(max(drawn.size) * BOX_LINE))
    # White between black shows on any colour.
    for colour, out, width in (("black", 2 * line, 4 * line), ("white", line, 2 * line)):
        edges = (left - out, top - out, right - 1 + out, bottom - 1 + out)
        ImageDraw.Draw(drawn).rectangle(edges, outline=colour, width=width)
    if label:
        write(
            drawn, (left + 4, top + 3), label, 14, drawn.width - left, (255, 255, 255), "la", True
        )
    return drawn


def heated(picture: Image.Image, heatmap: Heatmap, seen: Placement, style: Style) -> Image.Image:
    size = Size(*picture.size)
    # Enlarged first and coloured after, so that every colour is on the scale.
    heat = heatmap.drawn(size, seen)
    if style.look == "clear":
        strength = min(style.alpha / CLEAR.alpha, 1) if heatmap.is_fine else style.alpha
        blended = _covered(picture, _coloured(heat, style), strength * _opacity(heat))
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


def _opacity(heat: Floats) -> Floats:
    """Returns the opacity for this heat. It is a smoothstep, as a kink would look like an edge."""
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


CELL = 448
MARGIN = 16
TITLE = 44
CAPTION = 54
BAR = 76
PLOT = 190
INSERTION, DELETION = (0, 114, 178), (213, 94, 0)  # told apart with any colour vision


@dataclass(frozen=True)
class Cell:
    """One picture of a panel, with its two lines of caption and any faithfulness curves."""

    picture: Image.Image
    caption: str
    detail: str = ""
    curves: Curves | None = None
    centre_curves: Curves | None = None


def cell_picture(picture: Image.Image, side: int = CELL) -> Image.Image:
    """Resizes a photo to a cell's size. Overlays are drawn after that, so they stay sharp."""
    factor = side / max(picture.size)
    size = (max(1, round(picture.width * factor)), max(1, round(picture.height * factor)))
    return picture.resize(size, Image.Resampling.LANCZOS, reducing_gap=2)


def panel(title: str, cells: Sequence[Cell], columns: int, style: Style) -> Image.Image:
    """Draws the cells in rows of `columns`, under a title."""
    columns = min(columns, len(cells))
    width, height = max(cells[0].picture.width, CELL * 3 // 4), cells[0].picture.height
    has_plots = any(cell.curves for cell in cells)
    plot_height = PLOT if has_plots else 0
    across, down = width + MARGIN, height + CAPTION + plot_height + MARGIN // 2
    size = (MARGIN + columns * across + BAR, TITLE + math.ceil(len(cells) / columns) * down)
    sheet = Image.new("RGB", size, "white")
    write(sheet, (MARGIN, 12), title, 18, size[0] - 2 * MARGIN)
    for number, cell in enumerate(cells):
        left, top = MARGIN + number % columns * across, TITLE + number // columns * down
        sheet.paste(cell.picture, (left, top))
        write(sheet, (left, top + height + 6), cell.caption, 18, width)
        write(sheet, (left, top + height + 30), cell.detail, 14, width, MUTED)
        if cell.curves and cell.centre_curves:
            sheet.paste(
                _plot(cell.curves, cell.centre_curves, width), (left, top + height + CAPTION)
            )
    colour_bar(sheet, (size[0] - BAR, TITLE), max(height, CAPTION), style)
    return sheet


def colour_bar(sheet: Image.Image, corner: tuple[int, int], height: int, style: Style) -> None:
    sheet.paste(key(style, height).resize((18, height)), corner)
    for text, share, anchor in (("1", 0, "lt"), ("0.5", 0.5, "lm"), ("0", 1, "ls")):
        write(sheet, (corner[0] + 24, corner[1] + share * height), text, 14, BAR, anchor=anchor)


def _plot(curves: Curves, centre: Curves, width: int) -> Image.Image:
    """Plots a map's insertion and deletion curves, and the centre baseline's in thin lines."""
    zoom = 3  # Pillow's lines have hard edges
    left, top, right, bottom = 26, 42, width - 4, PLOT - 24
    large = Image.new("RGB", (width * zoom, PLOT * zoom), "white")
    draw = ImageDraw.Draw(large)
    draw.rectangle(
        [zoom * edge for edge in (left, top, right, bottom)], outline="silver", width=zoom
    )
    for pair, thickness in ((centre, 2), (curves, 8)):
        for curve, colour in ((pair.insertion, INSERTION), (pair.deletion, DELETION)):
            xs, ys = np.linspace(left, right, len(curve)), bottom - curve * (bottom - top)
            draw.line(list(zip(zoom * xs, zoom * ys, strict=True)), colour, thickness, "curve")
    plot = large.reduce(zoom)
    for row, (name, colour) in enumerate((("insertion", INSERTION), ("deletion", DELETION))):
        legend = f"{name} {curves.areas[row]:.2f}   (centre, thin: {centre.areas[row]:.2f})"
        write(plot, (left, 2 + 18 * row), legend, 13, right - left, colour)
    for at, text, anchor in (
        ((left - 5, top), "1", "rt"),
        ((left - 5, bottom), "0", "rs"),
        ((left, bottom + 5), "0%", "la"),
        (((left + right) // 2, bottom + 5), "probability by pixels changed", "ma"),
        ((right, bottom + 5), "100%", "ra"),
    ):
        write(plot, at, text, 12, width, MUTED, anchor)
    return plot


EMPTY = "no positive evidence"
MOST_COLUMNS = 5


@dataclass(frozen=True)
class Explanation:
    """One heatmap, with the class that it explains and any faithfulness curves."""

    prediction: Prediction
    method: str
    heatmap: Heatmap
    curves: Curves | None = None
    centre_curves: Curves | None = None
    versus: Prediction | None = None

    @property
    def caption(self) -> str:
        predicted, versus = self.prediction, f" vs {self.versus.label}" if self.versus else ""
        score = score_text(predicted.probability, predicted.logit)
        return f"{predicted.label} ({predicted.index}){versus}, {score}"


class Painter:
    """Draws the maps of one photo. Nothing is drawn until it is asked for."""

    def __init__(self, photo: Photo, style: Style, max_size: int, random_weights: bool) -> None:
        self.photo, self._style, self._random_weights = photo, style, random_weights
        self._max_size = max_size
        self._shrunk: Image.Image | None = None
        self._cells: dict[int, Image.Image] = {}

    @staticmethod
    def of(photo: Photo, style: Style, max_size: int, random_weights: bool = False) -> "Painter":
        """The painter for a photo, or for a volume or a clip."""
        if not photo.stack:
            return Painter(photo, style, max_size, random_weights)
        from cnnviz_cli.render.stacks import StackPainter

        return StackPainter(photo, style, max_size, random_weights)

    def picture(self, product: str, shown: Explanation) -> Image.Image:
        """The map over the photo or, as the product "heatmap", by itself."""
        picture, heatmap = self._picture(), shown.heatmap
        if product == "heatmap":
            drawn = bare(heatmap, Size(*picture.size), self._seen_on(picture), self._style)
        else:
            drawn = self._over(picture, heatmap)
        return stamped(drawn, self._warnings(heatmap))

    def animation(self, shown: Explanation) -> bytes:
        raise NotImplementedError("only a clip has one")

    def through_peak(
        self, heatmap: Heatmap, side: int = CELL
    ) -> tuple[Image.Image, Image.Image, str]:
        """The photo with and without the map, at one size. A stack says which cut they show."""
        if side not in self._cells:
            self._cells[side] = cell_picture(self.photo.picture, side)
        return self._cells[side], self._over(self._cells[side], heatmap), ""

    def panel(
        self, title: str, name: str, explanations: Sequence[Explanation], comparing: bool = False
    ) -> Image.Image:
        """Draws the photo and then the maps. With several methods, each class has a row.

        If `comparing`, each method's maps share one colour scale, set by the strongest of them.
        """
        # A box's evidence is spread over its area, so a large box would always look weak.
        comparing &= not any(shown.heatmap.box for shown in explanations)
        methods = len({shown.method for shown in explanations})
        row_per_class = 1 < methods < MOST_COLUMNS
        cells = []
        for number, shown in enumerate(explanations):
            rivals = [
                other.heatmap.strength for other in explanations if other.method == shown.method
            ]
            share = shown.heatmap.strength / (max(rivals) or 1) if comparing else 1
            scaled = replace(shown.heatmap, values=shown.heatmap.values * share)
            picture, drawn, cut = self.through_peak(scaled)
            if number == 0 or (row_per_class and number % methods == 0):
                cells.append(Cell(picture, name, cut))
            captions = [shown.caption, ", ".join(filter(None, [shown.method, cut]))]
            if comparing and len(rivals) > 1:
                captions[1] += f", strength {share:.2f}"
            caption, detail = reversed(captions) if methods > 1 else captions
            cells.append(
                Cell(
                    stamped(drawn, [EMPTY] if shown.heatmap.empty else []),
                    caption,
                    detail,
                    shown.curves,
                    shown.centre_curves,
                )
            )
        even = math.ceil(len(cells) / math.ceil(len(cells) / MOST_COLUMNS))  # no lone last cell
        return panel(title, cells, methods + 1 if row_per_class else even, self._style)

    def _picture(self) -> Image.Image:
        """The photo at an overlay's size. A panel or an array never needs it."""
        if self._shrunk is None:
            self._shrunk = self.photo.shrunk(self._max_size)
        return self._shrunk

    def _seen_on(self, picture: Image.Image) -> Placement:
        return self.photo.seen.rescaled(self.photo.size, Size(*picture.size))

    def _over(self, picture: Image.Image, heatmap: Heatmap) -> Image.Image:
        return overlay(picture, heatmap, self._seen_on(picture), self._style)

    def _warnings(self, heatmap: Heatmap) -> list[str]:
        warnings = {RANDOM_WEIGHTS: self._random_weights, EMPTY: heatmap.empty}
        return [text for text, applies in warnings.items() if applies]
