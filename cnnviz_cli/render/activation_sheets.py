"""Draws one photo's activations: a sheet for each layer, and an overview of them all."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from cnnviz_cli.explain.activations import dead_channels, span, tiles
from cnnviz_cli.render.captions import MUTED, write
from cnnviz_cli.render.colours import colourise
from cnnviz_cli.render.sheet import (
    DEAD_COLOUR,
    LABEL,
    MARGIN,
    TITLE,
    Tile,
    place,
    sheet,
    titled,
    zoomed,
)
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.support.choices import Scale

TILE_SIDE, LONE_TILE_SIDE, OVERVIEW_SIDE = 80, 512, 160
KEY_SIDE, BAR, SCALE, GAP = 112, 12, 56, 28
SILENT = "silent"


class LayerMaps:
    """A layer's output, height × width × channels, as levels of a colour map."""

    def __init__(self, name: str, maps: Floats, scale: Scale) -> None:
        self.name, self.maps = name, maps
        self.levels, self.silent = tiles(maps, scale), frozenset(dead_channels(maps))

    @property
    def shape_text(self) -> str:
        return "{}×{}, {} channels".format(*self.maps.shape)


@dataclass(frozen=True)
class ActivationPainter:
    """Draws the sheets of one photo."""

    pixels: Floats  # as the model was shown them, so that the photo lines up with every tile
    image_name: str
    model_caption: str
    scale: Scale
    colormap: str

    def sheet(
        self, layer: LayerMaps, channels: Sequence[int], columns: int, page: str
    ) -> Image.Image:
        """Draws these channels of a layer. `page` is added to the subtitle, as in ", page 2"."""
        lone = len(channels) == 1 and not page
        side = LONE_TILE_SIDE if lone else TILE_SIDE
        drawn = [self._tile(layer, channel, side) for channel in channels]
        # Where one scale holds for all that is drawn, it can be given in the layer's own units.
        values = layer.maps if self.scale == "layer" else layer.maps[..., channels[0]]
        ends = span(values) if self.scale == "layer" or lone else None
        key = self._key(max(KEY_SIDE, *drawn[0].picture.size), ends)
        detail = f"{layer.shape_text}, {len(layer.silent)} {SILENT}{page}. {self.image_name}"
        return sheet(f"{layer.name} of {self.model_caption}", detail, drawn, columns, 1, key)[0]

    def overview(self, stages: Sequence[tuple[LayerMaps, Sequence[int]]]) -> Image.Image:
        """Draws the photo, and then a column of channels for each stage."""
        key, height = self._key(OVERVIEW_SIDE, None), self._photo(OVERVIEW_SIDE).height
        rows, top, across = max(len(shown) for _, shown in stages), TITLE + 46, OVERVIEW_SIDE + GAP
        page = titled(
            2 * MARGIN + across * (len(stages) + 1) - GAP,
            top + max(rows * (LABEL + height + 2), LABEL + key.height) + MARGIN,
            f"{self.image_name} through {self.model_caption}",
            "The strongest channels of each stage, from the input to the last map",
        )
        page.paste(key, (MARGIN, top + LABEL))
        headings = [("Input", "{}×{}".format(*self.pixels.shape))]
        for column, (layer, shown) in enumerate(stages, 1):
            left = MARGIN + column * across
            headings.append((layer.name, layer.shape_text))
            write(page, (left - GAP / 2, top + LABEL + height / 2), "→", 18, GAP, MUTED, "mm")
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
        height, width = (max(1, n * side // max(self.pixels.shape)) for n in self.pixels.shape[:2])
        return width, height

    def _photo(self, side: int) -> Image.Image:
        rgb = np.broadcast_to(self.pixels, (*self.pixels.shape[:2], 3)).round().astype(np.uint8)
        return Image.fromarray(rgb).resize(self._size(side), Image.Resampling.LANCZOS)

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
