"""Draws titled grids of numbered tiles: the sheets of `activations` and of `filters`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from cnnviz_cli.explain.activations import dead_channels, span, tiles
from cnnviz_cli.explain.filters import Pattern
from cnnviz_cli.render.captions import INK, MUTED, WARNING, Colour, write, write_pieces
from cnnviz_cli.render.colours import colourise
from cnnviz_cli.support.arrays import Floats, Size
from cnnviz_cli.support.choices import Scale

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


def viewable(pixels: NDArray[Any]) -> Image.Image:
    """A model's input as RGB. Other bands are averaged, and values beyond 0–255 are fitted in."""
    values = pixels if pixels.shape[2] == 3 else pixels.mean(axis=2, keepdims=True).repeat(3, 2)
    if pixels.dtype != np.uint8 and not (values.min() >= 0 and 1 < values.max() <= 255):
        values = (values - values.min()) * (255 / (np.ptp(values) or 1))
    return Image.fromarray(values.round().astype(np.uint8))


TILE_SIDE, LONE_TILE_SIDE, OVERVIEW_SIDE = 80, 512, 160
KEY_SIDE, BAR, SCALE, STAGE_GAP = 112, 12, 56, 28
SILENT = "silent"


class LayerMaps:
    """A layer's output as levels of a colour map. In 3-D they are its maxima along `axis`."""

    def __init__(self, name: str, maps: Floats, scale: Scale, axis: int | None = None) -> None:
        self.name, self.maps, self.flat = name, maps, maps if axis is None else maps.max(axis)
        self.levels, self.silent = tiles(self.flat, scale), frozenset(dead_channels(maps))

    @property
    def shape_text(self) -> str:
        *grid, channels = self.maps.shape
        return f"{'×'.join(map(str, grid))}, {channels} channels"


@dataclass(frozen=True)
class ActivationPainter:
    """Draws the sheets of one photo."""

    pixels: Floats  # as the model was shown them, so that the photo lines up with every tile
    image_name: str
    model_caption: str
    scale: Scale
    colormap: str

    def sheet(
        self, layer: LayerMaps, channels: Sequence[int], columns: int, page: str, order: str
    ) -> Image.Image:
        """Draws these channels of a layer. `page` and `order` are added to the subtitle."""
        lone = len(channels) == 1 and not page
        side = LONE_TILE_SIDE if lone else TILE_SIDE
        drawn = [self._tile(layer, channel, side) for channel in channels]
        # Where one scale holds for all that is drawn, it can be given in the layer's own units.
        values = layer.flat if self.scale == "layer" else layer.flat[..., channels[0]]
        ends = span(values) if self.scale == "layer" or lone else None
        key = self._key(max(KEY_SIDE, *drawn[0].picture.size), ends)
        detail = f"{layer.shape_text}, {len(layer.silent)} {SILENT}{order}{page}. {self.image_name}"
        return sheet(f"{layer.name} of {self.model_caption}", detail, drawn, columns, 1, key)[0]

    def overview(self, stages: Sequence[tuple[LayerMaps, Sequence[int]]]) -> Image.Image:
        """Draws the photo, and then a column of channels for each stage."""
        key, height = self._key(OVERVIEW_SIDE, None), self._photo(OVERVIEW_SIDE).height
        rows, top, across = (
            max(len(shown) for _, shown in stages),
            TITLE + 46,
            OVERVIEW_SIDE + STAGE_GAP,
        )
        page = titled(
            2 * MARGIN + across * (len(stages) + 1) - STAGE_GAP,
            top + max(rows * (LABEL + height + 2), LABEL + key.height) + MARGIN,
            f"{self.image_name} through {self.model_caption}",
            "The strongest channels of each stage, from the input to the last map",
        )
        page.paste(key, (MARGIN, top + LABEL))
        headings = [("Input", "{}×{}".format(*self.pixels.shape))]
        for column, (layer, shown) in enumerate(stages, 1):
            left = MARGIN + column * across
            headings.append((layer.name, layer.shape_text))
            write(
                page,
                (left - STAGE_GAP / 2, top + LABEL + height / 2),
                "→",
                18,
                STAGE_GAP,
                MUTED,
                "mm",
            )
            for row, channel in enumerate(shown):
                at = (left, top + LABEL + row * (LABEL + height + 2))
                place(page, self._tile(layer, channel, OVERVIEW_SIDE, exact=True), at, across)
        for column, (name, shape) in enumerate(headings):
            write(page, (MARGIN + column * across, TITLE + 6), name, 16, across - 8)
            write(page, (MARGIN + column * across, TITLE + 27), shape, 13, across - 8, MUTED)
        return page

    def _tile(self, layer: LayerMaps, channel: int, side: int, exact: bool = False) -> Tile:
        picture = colourise(layer.levels[..., channel], self.colormap)
        if silent := channel in layer.silent:  # the low end of a colour map need not be dark
            picture = Image.new("RGB", picture.size, DEAD_COLOUR)
        picture = zoomed(picture, side)
        if exact:
            picture = picture.resize(self._size(side), Image.Resampling.BOX)
        return Tile(picture, str(channel), SILENT if silent else "", MUTED)

    def _size(self, side: int) -> tuple[int, int]:
        height, width = (
            max(1, n * side // max(self.pixels.shape[:2])) for n in self.pixels.shape[:2]
        )
        return width, height

    def _photo(self, side: int) -> Image.Image:
        return viewable(self.pixels).resize(self._size(side), Image.Resampling.LANCZOS)

    def _key(self, side: int, ends: tuple[float, float] | None) -> Image.Image:
        """Draws the photo over a colour scale. `ends` gives the scale in the layer's units."""
        photo = self._photo(side)
        key, top = Image.new("RGB", (side, photo.height + SCALE), "white"), photo.height + 8
        key.paste(photo)
        levels = np.linspace(0, 255, side).round().astype(np.uint8)
        key.paste(colourise(np.tile(levels, (BAR, 1)), self.colormap), (0, top))
        ticks = ["−2σ", "mean", "+2σ"]
        if ends:
            ticks = [f"{value:.3g}".replace("-", "−") for value in np.linspace(*ends, 3)]
        for position, (tick, anchor) in enumerate(zip(ticks, ("la", "ma", "ra"), strict=True)):
            write(key, (position * side / 2, top + BAR + 2), tick, 12, side / 3, anchor=anchor)
        meaning = "activation" if ends else f"of each {self.scale}"
        write(key, (side / 2, top + BAR + 18), meaning, 12, side, MUTED, "ma")
        return key


FILTER_GAP = 5
COLUMNS, COLUMNS_WITH_EXAMPLES = 8, 3
STACK_COLUMNS, STACK_CUTS = 4, 5
SMALLEST_TILE = 64
EXAMPLES = 4
STRENGTH, STRENGTH_COLOUR = 16, (250, 200, 110)  # the strip under a crop


@dataclass(frozen=True)
class Crop:
    """An example from a photo, and how strongly it excites a filter or a class."""

    picture: Image.Image
    strength: float  # from 0 to 1, for its bar
    text: str


def tile_size(size: Size) -> Size:
    """Returns the size at which a filter's picture of this size is shown."""
    factor = math.ceil(SMALLEST_TILE / max(size))
    return Size(size.width * factor, size.height * factor)


def filter_sheet(
    title: str,
    detail: str,
    patterns: Sequence[Pattern],
    labels: Sequence[str],
    crops: Sequence[Sequence[Crop]] | None,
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
        is_stack = patterns[0].picture.ndim == 4
        columns, gap = (STACK_COLUMNS, 3 * FILTER_GAP) if is_stack else (COLUMNS, FILTER_GAP)
    else:
        pictures = list(map(_with_crops, pictures, crops))
        columns, gap = COLUMNS_WITH_EXAMPLES if len(pictures) > COLUMNS else 1, 3 * FILTER_GAP
    remarks = ["dead" if pattern.dead else "" for pattern in patterns]
    tiles = list(map(Tile, pictures, labels, remarks))
    page, boxes = sheet(title, detail, tiles, columns, gap)
    return page, [(left, top, left + width, top + height) for left, top, _, _ in boxes]


def _picture(pattern: Pattern) -> Image.Image:
    """A filter's picture or, of a stack, some of its slices side by side."""
    cuts = pattern.picture.reshape(-1, *pattern.picture.shape[-3:])
    count = min(len(cuts), STACK_CUTS)
    shown = (cuts[(2 * number + 1) * len(cuts) // (2 * count)] for number in range(count))
    pictures = [zoomed(viewable(cut), SMALLEST_TILE) for cut in shown]
    step = pictures[0].width + 1
    row = Image.new(
        "RGB", (count * step - 1, pictures[0].height), DEAD_COLOUR if pattern.dead else "white"
    )
    for number, picture in enumerate([] if pattern.dead else pictures):
        row.paste(picture, (number * step, 0))
    return row


def _with_crops(picture: Image.Image, crops: Sequence[Crop]) -> Image.Image:
    step = picture.width + 2
    size = (picture.width + FILTER_GAP + EXAMPLES * step, picture.height + STRENGTH)
    row = Image.new("RGB", size, "white")
    row.paste(picture)
    for number, crop in enumerate(crops):
        left, top = step + FILTER_GAP + number * step, picture.height
        row.paste(ImageOps.fit(crop.picture, picture.size), (left, 0))
        row.paste(
            STRENGTH_COLOUR, (left, top, left + round(crop.strength * picture.width), row.height)
        )
        write(row, (left + 2, top + 1), crop.text, 12, picture.width - 4)
    return row
