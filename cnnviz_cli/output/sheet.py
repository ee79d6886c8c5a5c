"""Numbered tiles in a titled grid, for channels and filters alike."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from PIL import Image

from cnnviz_cli.output.captions import INK, MUTED, WARNING, write, write_pieces

MARGIN = 12
TITLE = 58
LABEL = 20
NARROWEST = 520  # room for the title over a single small tile
NARROWEST_TILE = 80  # room for "2047 dead"
DEAD_COLOUR = (24, 24, 24)

Edges = tuple[int, int, int, int]


@dataclass(frozen=True)
class Tile:
    picture: Image.Image
    label: str
    dead: bool = False


def sheet(
    title: str, detail: str, tiles: Sequence[Tile], columns: int, gap: int
) -> tuple[Image.Image, list[Edges]]:
    """The picture, and where each tile is in it. Numbers go above tiles, so they hide nothing."""
    columns = min(columns, len(tiles))
    width, height = tiles[0].picture.size
    across, down = max(width, NARROWEST_TILE) + gap, height + LABEL + gap
    size = (
        max(2 * MARGIN + columns * across - gap, NARROWEST),
        TITLE + math.ceil(len(tiles) / columns) * down - gap + MARGIN,
    )
    page = Image.new("RGB", size, "white")
    write(page, (MARGIN, 8), title, 20, size[0] - 2 * MARGIN)
    write(page, (MARGIN, 34), detail, 14, size[0] - 2 * MARGIN, MUTED)
    boxes = []
    for number, tile in enumerate(tiles):
        left, top = MARGIN + number % columns * across, TITLE + LABEL + number // columns * down
        page.paste(tile.picture, (left, top))
        at, colour, dead = (
            (left + 1, top - LABEL + 3),
            WARNING if tile.dead else INK,
            " dead" * tile.dead,
        )
        if tile.label.isdecimal():
            write_pieces(page, at, [*tile.label, *filter(None, [dead])], 14, colour)
        else:
            write(page, at, tile.label + dead, 14, across - gap, colour)
        boxes.append((left, top, left + width, top + height))
    return page, boxes


def zoomed(picture: Image.Image, side: int) -> Image.Image:
    """Enlarged by a whole factor until its longer side reaches `side`, each cell a flat square."""
    factor = math.ceil(side / max(picture.size))
    return picture.resize(
        (picture.width * factor, picture.height * factor), Image.Resampling.NEAREST
    )
