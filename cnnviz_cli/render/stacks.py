"""Draws a volume's map as planes and slices, and a clip's as a film strip and an animation."""

import io
import math
from collections.abc import Sequence
from dataclasses import replace

from PIL import Image

from cnnviz_cli.explain.explain import Heatmap
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.images.geometry import Box, Placement, enlarge
from cnnviz_cli.images.stacks import Clip, Cut, Stack
from cnnviz_cli.render import plots
from cnnviz_cli.render.captions import stamped, write
from cnnviz_cli.render.heatmaps import (
    BAR,
    CELL,
    Explanation,
    Painter,
    Style,
    bare,
    colour_bar,
    heated,
)
from cnnviz_cli.render.sheets import LABEL, MARGIN, TITLE, Tile, place, titled
from cnnviz_cli.support.arrays import Size

GAP = 6
SLICE_SIDE, SLICE_COLUMNS, MOST_SLICES = 224, 6, 24
STRIP_SIDE, STRIP_COLUMNS, MOST_IN_STRIP = 200, 6, 36
CURVE_HEIGHT = 190
SHORTEST_FRAME, LONGEST_FRAME, USUAL_FRAME = 80, 500, 200  # milliseconds, in an animation


class StackPainter(Painter):
    """Draws the maps of one volume or clip. All of a map's cuts share one colour scale."""

    def __init__(self, photo: Photo, style: Style, max_size: int, random_weights: bool) -> None:
        super().__init__(photo, style, max_size, random_weights)
        assert photo.stack
        self._stack: Stack = photo.stack

    def picture(self, product: str, shown: Explanation) -> Image.Image:
        if isinstance(self._stack, Clip):
            return self._strip(self._stack, shown, product == "heatmap")
        return (
            self._slices(shown)
            if product == "slices"
            else self._planes(shown, product == "heatmap")
        )

    def through_peak(
        self, heatmap: Heatmap, side: int = CELL
    ) -> tuple[Image.Image, Image.Image, str]:
        axis = self._stack.planes[0]
        cut = self._stack.cut(axis, self._peak(heatmap)[axis], side)
        return cut.picture, self._drawn(cut, heatmap), cut.title

    def animation(self, shown: Explanation) -> bytes:
        """Encodes a GIF of the frames that the model was shown."""
        clip, side = self._stack, min(CELL, self._max_size)
        assert isinstance(clip, Clip)
        cuts = [clip.cut(0, number, side) for number in dict.fromkeys(clip.numbers)]
        warnings = self._warnings(shown.heatmap)
        first, *rest = (stamped(self._drawn(x, shown.heatmap), [x.title, *warnings]) for x in cuts)
        start, end = clip.span
        each = 1000 * (end - start) / len(cuts) / clip.rate if clip.rate else USUAL_FRAME
        each, file = min(max(each, SHORTEST_FRAME), LONGEST_FRAME), io.BytesIO()
        first, *rest = (x.quantize(method=Image.Quantize.FASTOCTREE) for x in (first, *rest))
        first.save(file, "GIF", save_all=True, append_images=rest, duration=each, loop=0)
        return file.getvalue()

    def _peak(self, heatmap: Heatmap) -> Sequence[int]:
        """The hottest point's index on each of the array's axes, or else the middle."""
        size = self.photo.size
        return (heatmap.peak(size, self.photo.seen) or [side // 2 for side in size])[::-1]

    def _drawn(self, cut: Cut, heatmap: Heatmap, is_bare: bool = False) -> Image.Image:
        """A cut with its part of the map, and the sides of the body at its edges."""
        size = Size(*cut.picture.size)
        on_cut = heatmap.placement.inside(self.photo.seen).inside(cut.from_stack)
        view = on_cut.view
        heat = enlarge(heatmap.values, on_cut, Size(*size, 1))[0]
        heat *= view.starts[2] <= 0.5 <= view.ends[2]
        left, top, right, bottom = edges = Box(*view.edges).pixels_within(size)
        flat = replace(heatmap, values=heat[top:bottom, left:right], placement=Placement())
        seen = Placement.over(Box(*edges))
        if is_bare:
            picture = bare(flat, size, seen, self._style)
        else:
            picture = (
                cut.picture.copy()
                if heatmap.empty
                else heated(cut.picture, flat, seen, self._style)
            )
        x, y = size.width / 2, size.height / 2
        places = {"lm": (4, y), "rm": (2 * x - 4, y), "ma": (x, 2), "md": (x, 2 * y - 2)}
        for mark, (anchor, at) in zip(cut.marks, places.items(), strict=False):
            write(
                picture, at, mark, 13 if max(size) < 300 else 18, 30, (255, 255, 255), anchor, True
            )
        return picture

    def _planes(self, shown: Explanation, is_bare: bool) -> Image.Image:
        peak, side = self._peak(shown.heatmap), min(CELL, self._max_size)
        cuts = [self._stack.cut(axis, peak[axis], side) for axis in self._stack.planes]
        tiles = [Tile(self._drawn(cut, shown.heatmap, is_bare), cut.title) for cut in cuts]
        where = "its middle" if shown.heatmap.empty else "the peak"
        return self._page(shown, f"three planes through {where}", tiles, 3)

    def _slices(self, shown: Explanation) -> Image.Image:
        axis = self._stack.planes[0]
        count, peak = self.photo.size[2 - axis], self._peak(shown.heatmap)[axis]
        step = math.ceil(count / MOST_SLICES)
        cuts = [self._stack.cut(axis, at, SLICE_SIDE) for at in range(peak % step, count, step)]
        tiles = [Tile(self._drawn(cut, shown.heatmap), cut.title) for cut in cuts]
        if not shown.heatmap.empty:
            tiles[peak // step] = replace(tiles[peak // step], remark="peak")
        which = "every slice" if step == 1 else f"one slice in {step}"
        return self._page(shown, which, tiles, SLICE_COLUMNS)

    def _strip(self, clip: Clip, shown: Explanation, is_bare: bool) -> Image.Image:
        numbers, heatmap = list(dict.fromkeys(clip.numbers)), shown.heatmap
        peak = numbers.index(clip.numbers[clip.nearest(self._peak(heatmap)[0])])
        step = math.ceil(len(numbers) / MOST_IN_STRIP)
        cuts = [clip.cut(0, number, STRIP_SIDE) for number in numbers[peak % step :: step]]
        tiles = [Tile(self._drawn(cut, heatmap, is_bare), cut.title) for cut in cuts]
        if not heatmap.empty:
            tiles[peak // step] = replace(tiles[peak // step], remark="peak")
        page = self._page(shown, "one scale for all frames", tiles, STRIP_COLUMNS, CURVE_HEIGHT)
        weights = heatmap.frame_weights(len(clip.numbers))
        limits, size = (0, 1.1 * (weights.max() or 1)), (page.width - BAR, CURVE_HEIGHT)
        lines = {"Each frame's share of the heat": weights}
        page.paste(
            plots.curves(clip.numbers, lines, size, limits, clip.rate), (0, page.height - size[1])
        )
        return page

    def _page(
        self, shown: Explanation, what: str, tiles: Sequence[Tile], columns: int, below: int = 0
    ) -> Image.Image:
        """Lays out tiles of any sizes in rows, with the colour scale and room `below`."""
        rows = [tiles[start : start + columns] for start in range(0, len(tiles), columns)]
        widths = [max(tile.picture.width, 150) + GAP for tile in rows[0]]
        height = max(tile.picture.height for tile in tiles)
        right, down = MARGIN + sum(widths), height + LABEL + GAP
        detail = ". ".join([f"{shown.method}, {what}", *self._warnings(shown.heatmap)])
        page = titled(right + BAR, TITLE + len(rows) * down + GAP + below, shown.caption, detail)
        for number, row in enumerate(rows):
            for column, tile in enumerate(row):
                corner = (MARGIN + sum(widths[:column]), TITLE + LABEL + number * down)
                place(page, tile, corner, widths[column] - GAP)
        colour_bar(page, (right + GAP, TITLE + LABEL), max(height, 60), self._style)
        return page
