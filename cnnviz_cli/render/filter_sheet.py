"""Draws the sheet of filter pictures, each with any example crops beside it."""

import math
from collections.abc import Sequence

from PIL import Image, ImageOps

from cnnviz_cli.explain.filters.result import Pattern
from cnnviz_cli.render.sheet import DEAD_COLOUR, Edges, Tile, sheet, zoomed
from cnnviz_cli.support.arrays import Size

GAP = 5
COLUMNS, COLUMNS_WITH_EXAMPLES = 8, 3
SMALLEST_TILE = 64
EXAMPLES = 4


def tile_size(size: Size) -> Size:
    """Returns the size at which a filter's picture of this size is shown."""
    factor = math.ceil(SMALLEST_TILE / max(size))
    return Size(size.width * factor, size.height * factor)


def filter_sheet(
    title: str,
    detail: str,
    patterns: Sequence[Pattern],
    labels: Sequence[str],
    crops: Sequence[Sequence[Image.Image]] | None,
) -> tuple[Image.Image, list[Edges]]:
    """Draws the sheet, and returns it with the box of each pattern in it.

    Args:
        title: The first line above the tiles.
        detail: The second line.
        patterns: The filters' pictures.
        labels: The text above each.
        crops: Each one's example crops, or None.
    """
    pictures = list(map(_picture, patterns))
    width, height = pictures[0].size
    if crops is None:
        columns, gap = COLUMNS, GAP
    else:
        pictures = list(map(_with_crops, pictures, crops))
        columns, gap = COLUMNS_WITH_EXAMPLES if len(pictures) > COLUMNS else 1, 3 * GAP
    remarks = ["dead" if pattern.dead else "" for pattern in patterns]
    tiles = list(map(Tile, pictures, labels, remarks))
    page, boxes = sheet(title, detail, tiles, columns, gap)
    return page, [(left, top, left + width, top + height) for left, top, _, _ in boxes]


def _picture(pattern: Pattern) -> Image.Image:
    pixels = pattern.picture
    picture = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0]).convert("RGB")
    if pattern.dead:
        picture = Image.new("RGB", picture.size, DEAD_COLOUR)
    return zoomed(picture, SMALLEST_TILE)


def _with_crops(picture: Image.Image, crops: Sequence[Image.Image]) -> Image.Image:
    step = picture.width + 2
    row = Image.new("RGB", (picture.width + GAP + EXAMPLES * step, picture.height), "white")
    row.paste(picture)
    for number, crop in enumerate(crops):
        row.paste(ImageOps.fit(crop, picture.size), (step + GAP + number * step, 0))
    return row
