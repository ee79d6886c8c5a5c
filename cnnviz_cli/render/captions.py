"""Draws text on pictures. Nothing in the text is read as markup or mathematics."""

import re
import textwrap
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from cnnviz_cli.support.text import printable

INK = (20, 20, 20)
MUTED = (95, 95, 95)
WARNING = (175, 25, 25)
LONGEST_LINE = 120
RANDOM_WEIGHTS = "random weights"

Colour = tuple[int, int, int]


def write(
    picture: Image.Image,
    at: tuple[float, float],
    text: str,
    size: int,
    width: float,
    colour: Colour = INK,
    anchor: str = "la",
    outlined: bool = False,
) -> None:
    """Draws one line of text. A line that is too wide is shrunk, and then cut in the middle.

    Args:
        picture: The picture to draw on.
        at: The position of the anchor, in pixels.
        text: The line.
        size: The font's size, in pixels.
        width: The most room that the line may take.
        colour: The text's colour.
        anchor: Pillow's text anchor. The default is the top left.
        outlined: Whether to draw black around it, so that it shows on any picture.
    """
    path, text = font_for(text[:300])
    font = _font(path, size)
    if (length := font.getlength(text)) > width:
        font = _font(path, max(int(size * width / length), round(size * 0.75)))
        whole, kept = text, len(text) // 2
        while kept and font.getlength(text) > width:
            kept -= 1
            text = f"{whole[:kept]}…{whole[len(whole) - kept :]}"
    ImageDraw.Draw(picture).text(
        at, text, colour, font, anchor, stroke_width=outlined, stroke_fill="black"
    )


def length(text: str, size: float) -> float:
    """Returns the width of a line of text, in the units of `size`."""
    path, text = font_for(text)
    return _font(path, 100).getlength(text) * size / 100


class _NameWrapper(textwrap.TextWrapper):
    """Breaks a name such as `timm/resnet50.a1_in1k` at its punctuation, but not in a number."""

    wordsep_re = re.compile(r"(\s+|(?<=[-_/])|(?<=\.)(?!\d))")


def wrapped(text: str, size: float, width: float) -> list[str]:
    """Splits text into lines that fit. A word is broken only if it is too long for any line."""
    lines: list[str] = []
    for paragraph in filter(str.strip, text.split("\n")):
        breaks = any(length(word, size) > width for word in paragraph.split())
        for count in range(min(len(paragraph), LONGEST_LINE), 0, -1):
            wrapper = _NameWrapper(count, break_long_words=breaks, break_on_hyphens=breaks)
            tried = wrapper.wrap(paragraph)
            if all(length(line, size) <= width for line in tried):
                break
        lines += tried
    return lines


def write_pieces(
    picture: Image.Image, at: tuple[int, int], pieces: Iterable[str], size: int, colour: Colour
) -> None:
    """Draws pieces of text side by side from a cache. For repeated digits it beats `write`."""
    left, top = at
    for piece in pieces:
        mask = _rendered(piece, size)
        picture.paste(colour, (left, top), mask)
        left += mask.width


@cache
def _rendered(piece: str, size: int) -> Image.Image:
    font = _font(_own_font(), size)
    mask = Image.new("L", (round(font.getlength(piece)), sum(font.getmetrics())))
    ImageDraw.Draw(mask).text((0, 0), piece, 255, font)
    return mask


def stamped(picture: Image.Image, notes: list[str]) -> Image.Image:
    """Returns the picture with warnings in its top left corner."""
    if not notes:
        return picture
    picture = picture.copy()
    size = max(9, min(picture.size) // 22)
    for row, note in enumerate(notes):
        top = row * (size + 6)
        width = min(_font(_own_font(), size).getlength(note) + 6, picture.width)
        ImageDraw.Draw(picture).rectangle((0, top, width, top + size + 5), "white")
        write(picture, (3, top + 1), note, size, picture.width - 6, WARNING)
    return picture


@cache
def _font(path: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, size)


@cache
def _own_font() -> str:
    """Returns the path of the font that matplotlib ships, without importing matplotlib."""
    spec = find_spec("matplotlib")
    assert spec and spec.origin  # noqa: PT018
    return str(Path(spec.origin).parent / "mpl-data" / "fonts" / "ttf" / "DejaVuSans.ttf")


def font_for(text: str) -> tuple[str, str]:
    """Returns the font with most of the text's characters, and the text with the rest escaped."""
    text = unicodedata.normalize("NFC", printable(text))
    if all(ord(c) < 0x180 or c in "−…" for c in text):
        return _own_font(), text
    wanted = set(map(ord, text))
    best = _own_font()
    if not wanted <= _characters(best):
        for path in _system_fonts():
            if len(wanted & _characters(path)) > len(wanted & _characters(best)):
                best = path
            if wanted <= _characters(best):
                break
    return best, "".join(c if ord(c) in _characters(best) else f"\\u{ord(c):04x}" for c in text)


@cache
def _system_fonts() -> list[str]:
    from matplotlib.font_manager import findSystemFonts

    def preference(path: str) -> tuple[bool, bool, str]:
        return "Regular" not in path, "Sans" not in path, path

    return sorted(findSystemFonts(), key=preference)


@cache
def _characters(path: str) -> frozenset[int]:
    from matplotlib.ft2font import FT2Font

    with suppress(OSError, RuntimeError):  # damaged, or a bitmap font of one size
        _font(path, 12)
        return frozenset(FT2Font(path).get_charmap())
    return frozenset()
