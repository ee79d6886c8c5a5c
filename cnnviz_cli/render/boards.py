"""Draws the sheets of `why` and `concepts`: rows of captioned pictures, each under a heading."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from cnnviz_cli.explain.explain import Heatmap
from cnnviz_cli.images.geometry import Placement
from cnnviz_cli.render.captions import INK, MUTED, WARNING, write
from cnnviz_cli.render.heatmaps import CLEAR, overlay
from cnnviz_cli.render.sheets import MARGIN, TITLE, titled
from cnnviz_cli.support.arrays import Floats, Size

WIDTH, GAP = 1280, 8
HEADING, LINE = 36, 19
TALLEST = 340


@dataclass(frozen=True)
class Card:
    """A picture with a caption and lines of detail. `stands_out` draws the caption in red."""

    picture: Image.Image
    caption: str = ""
    details: Sequence[str] = ()
    stands_out: bool = False


@dataclass(frozen=True)
class Section:
    """Cards in rows of `columns`. The heading may be followed by a remark, in red if it warns."""

    heading: str
    cards: Sequence[Card]
    columns: int
    remark: str = ""
    warns: bool = False


def board(title: str, detail: str, sections: Sequence[Section]) -> Image.Image:
    """Draws the sections one under another, below two lines of title."""
    strips = [_strip(section) for section in sections]
    page = titled(WIDTH, TITLE + sum(strip.height for strip in strips) + MARGIN, title, detail)
    top = TITLE
    for strip in strips:
        page.paste(strip, (MARGIN, top))
        top += strip.height
    return page


def as_picture(pixels: Floats) -> Image.Image:
    """Returns a model's input as a picture, from its 0–255 pixels."""
    rgb = np.broadcast_to(pixels[..., :3], (*pixels.shape[:2], 3))
    return Image.fromarray(rgb.round().clip(0, 255).astype(np.uint8))


def mapped(picture: Image.Image, heatmap: Heatmap, seen: Placement, size: Size) -> Image.Image:
    """Draws a map over a copy of a picture. `seen` is on the original, whose size is `size`."""
    picture = _scaled(picture, Size(WIDTH // 3, TALLEST))
    return overlay(picture, heatmap, seen.rescaled(size, Size(*picture.size)), CLEAR)


def _strip(section: Section) -> Image.Image:
    width = WIDTH - 2 * MARGIN
    room = (width + GAP) // section.columns - GAP
    pictures = [_scaled(card.picture, Size(room, min(room, TALLEST))) for card in section.cards]
    height = max((picture.height for picture in pictures), default=0)
    lines = max((bool(card.caption) + len(card.details) for card in section.cards), default=0)
    top, down = HEADING + (LINE + 2) * bool(section.remark), height + lines * LINE + GAP
    strip = Image.new("RGB", (width, top + down * -(-len(pictures) // section.columns)), "white")
    write(strip, (0, 10), section.heading, 18, width)
    write(strip, (0, HEADING - 2), section.remark, 14, width, WARNING if section.warns else MUTED)
    for number, (card, picture) in enumerate(zip(section.cards, pictures, strict=True)):
        row, column = divmod(number, section.columns)
        left, bottom = column * (room + GAP), top + row * down + height
        strip.paste(picture, (left, bottom - picture.height))
        write(
            strip, (left, bottom + 3), card.caption, 14, room, WARNING if card.stands_out else INK
        )
        for line, detail in enumerate(card.details, 1):
            write(strip, (left, bottom + 3 + line * LINE), detail, 13, room, MUTED)
    return strip


def _scaled(picture: Image.Image, room: Size) -> Image.Image:
    """Enlarges or shrinks a picture in proportion, until it just fits."""
    factor = min(room.width / picture.width, room.height / picture.height)
    size = [max(1, round(side * factor)) for side in picture.size]
    return picture.resize((size[0], size[1]), Image.Resampling.LANCZOS, reducing_gap=2)
