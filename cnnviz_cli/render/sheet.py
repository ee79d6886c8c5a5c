"""Draws numbered tiles in a titled grid, for channels and filters alike."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from PIL import Image

from cnnviz_cli.render.captions import INK, MUTED, WARNING, Colour, write, write_pieces

MARGIN = 12
TITLE = 58
LABEL = 20
NARROWEST = 520  # room for the title over a single small tile
NARROWEST_TILE = 80  # room for "2047 silent"
DEAD_COLOUR = (24, 24, 24)

Edges = tuple[int, int, int, int]


@dataclass(frozen=True)
class Tile:
    """A picture with a label above it, and perhaps a remark such as "dead"."""

    picture: Image.Image
    label: str
    remark: str = ""
    ink: Colour = WARNING  # of a label with a remark


def sheet(
    title: str,
    detail: str,
    tiles: Sequence[Tile],
    columns: int,
    gap: int,
    key: Image.Image | None = None,
) -> tuple[Image.Image, list[Edges]]:
    """Draws the grid, and returns it with the box of each tile.

    Args:
        title: The first line above the tiles.
        detail: The second line.
        tiles: Pictures of one size.
        columns: How many tiles go in a row.
        gap: The pixels between tiles.
        key: A picture to put to the right of the tiles.
    """
    columns = min(columns, len(tiles))
    width, height = tiles[0].picture.size
    across, down = max(width, NARROWEST_TILE) + gap, height + LABEL + gap
    right = MARGIN + columns * across - gap
    bottom = TITLE + math.ceil(len(tiles) / columns) * down - gap
    if key:
        right, bottom = right + 2 * MARGIN + key.width, max(bottom, TITLE + LABEL + key.height)
    page = titled(right + MARGIN, bottom + MARGIN, title, detail)
    if key:
        page.paste(key, (right - key.width, TITLE + LABEL))
    boxes = []
    for number, tile in enumerate(tiles):
        left, top = MARGIN + number % columns * across, TITLE + LABEL + number // columns * down
        place(page, tile, (left, top), across - gap)
        boxes.append((left, top, left + width, top + height))
    return page, boxes


def titled(width: int, height: int, title: str, detail: str) -> Image.Image:
    """Returns a blank page with its two lines of heading."""
    page = Image.new("RGB", (max(width, NARROWEST), height), "white")
    write(page, (MARGIN, 8), title, 20, page.width - 2 * MARGIN)
    write(page, (MARGIN, 34), detail, 14, page.width - 2 * MARGIN, MUTED)
    return page


def place(page: Image.Image, tile: Tile, corner: tuple[int, int], room: int) -> None:
    """Pastes a tile at `corner`, with its label above it in a width of `room`."""
    page.paste(tile.picture, corner)
    at, colour = (corner[0] + 1, corner[1] - LABEL + 3), tile.ink if tile.remark else INK
    pieces = [*tile.label, f" {tile.remark}"] if tile.remark else list(tile.label)
    if tile.label.isdecimal():
        write_pieces(page, at, pieces, 14, colour)
    else:
        write(page, at, "".join(pieces), 14, room, colour)


def zoomed(picture: Image.Image, side: int) -> Image.Image:
    """Enlarges a picture by a whole factor, without smoothing, until it is `side` pixels long."""
    factor = math.ceil(side / max(picture.size))
    return picture.resize(
        (picture.width * factor, picture.height * factor), Image.Resampling.NEAREST
    )
