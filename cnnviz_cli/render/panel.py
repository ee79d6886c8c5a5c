"""Draws a panel: captioned pictures side by side, with a colour bar."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

from cnnviz_cli.explain.faithfulness import Curves
from cnnviz_cli.render.captions import MUTED, write
from cnnviz_cli.render.overlay import Style, key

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


def cell_picture(picture: Image.Image) -> Image.Image:
    """Resizes a photo to a cell's size. Overlays are drawn after that, so they stay sharp."""
    factor = CELL / max(picture.size)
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
    _colour_bar(sheet, size[0] - BAR, max(height, CAPTION), style)
    return sheet


def _colour_bar(sheet: Image.Image, left: int, height: int, style: Style) -> None:
    sheet.paste(key(style, height).resize((18, height)), (left, TITLE))
    for text, share, anchor in (("1", 0, "lt"), ("0.5", 0.5, "lm"), ("0", 1, "ls")):
        write(sheet, (left + 24, TITLE + share * height), text, 14, BAR, anchor=anchor)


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
