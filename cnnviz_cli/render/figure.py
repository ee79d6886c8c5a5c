"""Lays out a figure for print, and writes it as PDF, SVG or PNG.

It has a row per photo and a column per map. Lengths are in points. The same page always gives the
same bytes.
"""

import base64
import io
import json
import math
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from cnnviz_cli.explain.explain import Heatmap
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.images.geometry import Placement, within
from cnnviz_cli.render.captions import INK, MUTED, WARNING, Colour, font_for, length, wrapped
from cnnviz_cli.render.heatmaps import EMPTY, Style, key, overlay
from cnnviz_cli.render.pdf import with_jpegs
from cnnviz_cli.store.folder import OutputFolder, require_replaceable, write_file
from cnnviz_cli.store.records import KEYWORD, Record, new_record
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.files import digest_of

INCH = 72
HEADING, CAPTION, SMALLEST = 8.0, 7.0, 6.0  # journals ask for 6 points or more
LEADING = 1.25
GAP, BAR, BAR_ROOM, BAR_HEIGHT = 3.0, 7.0, 38.0, 110.0
NARROWEST_CELL = 20
SMALLEST_FITTED, BLOCK_GAP, SHRINK = 40, 9.0, 0.98  # a cell is not shrunk further to fit the page
TALLEST, FLATTEST = 1.5, 0.5  # a row's height, in cell widths
MOST_PIXELS = 100_000_000
MOST_LOSSLESS = 4_000_000  # pixels in a PDF, which take about 7 MB
BAR_LABEL = "Relative evidence"


@dataclass(frozen=True)
class Map:
    """A heatmap, with the part of the photo that it covers."""

    heatmap: Heatmap
    seen: Placement  # what its model was shown, in fractions of the picture

    @classmethod
    def on(cls, photo: Photo, heatmap: Heatmap) -> "Map":
        return cls(heatmap, photo.seen.rescaled(photo.size, Size(1, 1)))


@dataclass(frozen=True)
class Row:
    """One photo with its maps."""

    picture: Image.Image
    maps: Sequence[Map]
    captions: Sequence[str]  # for the photo, and then each map
    label: str = ""
    mistake: str = ""  # under the photo, in red


@dataclass(frozen=True)
class Text:
    """One line of text. `x` and `y` are the middle of its baseline, unless `align` is "left"."""

    x: float
    y: float
    text: str
    size: float
    colour: Colour = INK
    upright: bool = True
    align: str = "center"


@dataclass(frozen=True)
class Inset:
    """A picture and its rectangle on the page."""

    left: float
    top: float
    width: float
    height: float
    picture: Image.Image


@dataclass
class Page:
    """A finished layout, which `write_figure` writes in any format."""

    width: float
    dpi: int
    height: float = 0
    insets: list[Inset] = field(default_factory=list)
    texts: list[Text] = field(default_factory=list)


def cell_width(width: float, columns: int, left: float = 0) -> float:
    """Returns the width of each column, counting the photo's. `left` is the room for row labels."""
    cell = (width - left - BAR_ROOM - GAP * (columns - 1)) / columns
    if cell < NARROWEST_CELL:
        raise CnnvizError(
            f"{columns} columns do not fit in {width / INCH * 2.54:.3g} cm. "
            "Give a larger --width, or ask for fewer maps."
        )
    return cell


def lay_out(
    rows: Sequence[Row],
    headings: Sequence[str],
    style: Style,
    width: float,
    dpi: int,
    note: str,
    tallest: float = math.inf,
) -> Page:
    """Arranges the rows on a page. A picture fills its column's width, unless it is very tall.

    If the page would be too tall, the pictures shrink or several rows go side by side,
    whichever leaves them larger. If neither is enough, the page stays too tall.

    Args:
        rows: The photos with their maps.
        headings: The heading of each column, the photo's first.
        style: How the maps are coloured.
        width: The page's width.
        dpi: The resolution of the pictures.
        note: A warning to put under the figure, or "".
        tallest: The page's greatest height.
    """

    def arranged(blocks: int, used: float, draws: bool = False) -> tuple[Page, float]:
        page = Page(width, dpi)
        return page, _arrange(page, rows, headings, style, note, blocks, used, draws)

    page, cell = arranged(1, width)
    # Each is how far it passes the height, its cell's width negated, and the two choices.
    layouts = [(max(page.height - tallest, 0), -cell, 1, width)]
    for blocks in range(1, len(rows) + 1) if page.height > tallest else ():
        used = width
        with suppress(CnnvizError):  # so many columns do not fit
            while (tried := arranged(blocks, used))[1] >= SMALLEST_FITTED:
                layouts.append((max(tried[0].height - tallest, 0), -tried[1], blocks, used))
                if tried[0].height <= tallest:
                    break
                used *= min(SHRINK, (tallest / tried[0].height) ** 0.5)
        excess, _, last, last_used = layouts[-1]
        if last < blocks or (last_used == width and not excess):
            break  # more blocks would only make the pictures smaller
    return arranged(*min(layouts)[2:], draws=True)[0]


def _arrange(
    page: Page,
    rows: Sequence[Row],
    headings: Sequence[str],
    style: Style,
    note: str,
    blocks: int,
    used: float,
    draws: bool,
) -> float:
    """Fills the middle `used` points of the page's width, and returns the width of a cell."""
    shapes = [row.picture.height / row.picture.width for row in rows]
    shares = [min(max(shape, FLATTEST), TALLEST) for shape in shapes]
    step, margin = (used - BAR_ROOM + BLOCK_GAP) / blocks, (page.width - used) / 2
    left, needed = -1.0, 0.0
    while needed > left:  # row labels narrow the cells, which may wrap them into more lines
        left, cell = needed, cell_width(step - BLOCK_GAP + BAR_ROOM, len(headings), needed)
        label_size, labels = _typeset([r.label for r in rows], [s * cell for s in shares], HEADING)
        needed = _depth(labels, label_size)
    if draws and len(headings) * sum(shares) * (cell * page.dpi / INCH) ** 2 > MOST_PIXELS:
        raise CnnvizError(
            f"The figure would pass {MOST_PIXELS // 10**6} megapixels. "
            "Lower --dpi or --width, or give fewer images."
        )
    size, titles = _typeset(headings, [cell] * len(headings), HEADING)
    top = bottom = first = _depth(titles, size)
    for number, (row, shape, share) in enumerate(zip(rows, shapes, shares, strict=True)):
        line, block = divmod(number, blocks)
        start, top = margin + block * step + left, top if block else bottom
        middles = [start + column * (cell + GAP) + cell / 2 for column in range(len(headings))]
        for middle, lines in zip(middles, titles, strict=True) if line == 0 else ():
            page.texts += _block(middle, top - _depth([lines], size), lines, size, INK)
        height, across, label = cell * share, cell * min(1, share / shape), labels[number]
        for column, picture in enumerate(_pictures(row, across, page, style) if draws else ()):
            at = middles[column] - across / 2, top + (height - across * shape) / 2
            page.insets.append(Inset(*at, across, across * shape, picture))
        for text in _block(0, start - _depth([label], label_size), label, label_size, INK):
            page.texts.append(Text(text.y, top + height / 2, text.text, text.size, upright=False))
        bottom = max(bottom, _caption(page, row, middles, cell, top + height) + GAP)
    page.height = max(bottom - GAP, _colour_bar(page, margin + used, first, bottom - GAP, style))
    notes = wrapped(note, CAPTION, page.width)
    page.texts += _block(page.width / 2, page.height + GAP, notes, CAPTION, WARNING)
    page.height += _depth([notes], CAPTION)
    return cell


def _pictures(row: Row, width: float, page: Page, style: Style) -> list[Image.Image]:
    """Draws a row's photo and overlays at the resolution at which they are printed."""
    longest = round(width * page.dpi / INCH * max(row.picture.size) / row.picture.width)
    large = Size(row.picture.width * longest, row.picture.height * longest)
    size = within(large, longest)
    photo = row.picture.resize(size.plane, Image.Resampling.LANCZOS)
    placed = [(shown.heatmap, shown.seen.rescaled(Size(1, 1), size)) for shown in row.maps]
    return [photo, *(overlay(photo, heatmap, seen, style) for heatmap, seen in placed)]


def _caption(page: Page, row: Row, middles: Sequence[float], cell: float, top: float) -> float:
    """Adds a row's captions to the page, and returns the y at which they end."""
    bottom, empty = top, [False, *(shown.heatmap.empty for shown in row.maps)]
    for middle, caption, is_empty in zip(middles, row.captions, empty, strict=True):
        lines = wrapped(f"{caption}\n{EMPTY}" if is_empty else caption, CAPTION, cell)
        page.texts += _block(middle, top + 1, lines, CAPTION, MUTED if is_empty else INK)
        mistake = wrapped(row.mistake, CAPTION, cell) if middle == middles[0] else []
        page.texts += _block(
            middle, top + 1 + len(lines) * CAPTION * LEADING, mistake, CAPTION, WARNING
        )
        bottom = max(bottom, top + _depth([lines + mistake], CAPTION))
    return bottom


def _colour_bar(page: Page, right: float, top: float, bottom: float, style: Style) -> float:
    """Adds the colour bar midway down the rows, and returns the y at which it ends."""
    left = right - BAR_ROOM + 2 * GAP
    height = max(min(BAR_HEIGHT, bottom - top), length(BAR_LABEL, CAPTION) + 2)
    top += max(0, bottom - top - height) / 2
    colours = key(style, 256).resize((16, 256))
    framed = Image.new("RGB", (18, 258), MUTED)
    framed.paste(colours, (1, 1))
    page.insets.append(Inset(left, top, BAR, height, framed))
    for tick, share in (("1", 0), ("0.5", 0.5), ("0", 1)):
        baseline = top + share * height + (1 - share) * 0.75 * CAPTION
        page.texts.append(Text(left + BAR + 2, baseline, tick, CAPTION, align="left"))
    page.texts.append(Text(right - 2, top + height / 2, BAR_LABEL, CAPTION, upright=False))
    return top + height + 1


def _typeset(
    texts: Sequence[str], rooms: Sequence[float], size: float
) -> tuple[float, list[list[str]]]:
    """Wraps each text to its room, and returns one font size for all with each text's lines.

    The font shrinks to keep lines whole or, failing that, to keep words whole.
    """
    pairs = list(zip(texts, rooms, strict=True))

    def largest(separator: str | None) -> float:
        shares = [length(part, size) / room for t, room in pairs for part in t.split(separator)]
        return math.floor(10 * size / max([1, *shares])) / 10

    size = largest("\n") if largest("\n") >= SMALLEST else max(SMALLEST, largest(None))
    return size, [wrapped(text, size, room) for text, room in pairs]


def _depth(blocks: Sequence[Sequence[str]], size: float) -> float:
    """Returns the height of the tallest block of lines, with the gap after it."""
    lines = max(map(len, blocks))
    return lines * size * LEADING + GAP if lines else 0


def _block(x: float, top: float, lines: Sequence[str], size: float, colour: Colour) -> list[Text]:
    return [Text(x, top + size * (1 + n * LEADING), s, size, colour) for n, s in enumerate(lines)]


# The marks by which we recognise our own figures, and may replace them. In a PDF it replaces the
# binary comment on the second line, and has the same length so that no byte offset changes.
PDF_COMMENT = b"%\xac\xdc \xab\xba\n"
MARKS = {
    ".pdf": b"%\xe3\xee\xf6\xe9\xfa\n",
    ".svg": b"<!-- cnnviz figure -->\n",
    ".png": KEYWORD.encode() + b"\0" + json.dumps(new_record("figure", None)).encode()[:33],
}
SETTINGS = {
    "pdf.fonttype": 42,  # TrueType; journals refuse the default, Type 3
    "svg.fonttype": "none",
    "svg.hashsalt": "cnnviz",
    "text.parse_math": False,
}


def require_writable(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Raises unless the path is a figure's, and is new or holds an earlier figure."""
    if path.suffix.lower() not in MARKS or path.is_dir():
        raise CnnvizError(f"--out {path} must be a file that ends in .pdf, .svg or .png.")
    if os.path.realpath(path) in map(os.path.realpath, inputs):
        raise CnnvizError(f"--out {path} is one of the images. Choose another name.")
    require_replaceable(path, MARKS[path.suffix.lower()])
    OutputFolder(path.parent).check_writable()


def write_figure(path: Path, page: Page, record: Record) -> None:
    """Writes the page in the format of the path's extension. Only a PNG holds the record."""
    kind = path.suffix.lower()
    if kind == ".pdf":
        content = _pdf(page).replace(PDF_COMMENT, MARKS[kind], 1)
    elif kind == ".svg":
        content = _drawn(page, "svg", Date=None).replace(b"<svg ", MARKS[kind] + b"<svg ", 1)
        content = content.replace(b"<defs>", b"<defs>" + _font_faces(page).encode(), 1)
    else:
        stored = {**record, "id": digest_of(path.name), "product": "figure"}
        chunks, buffer = PngInfo(), io.BytesIO()
        chunks.add_text(KEYWORD, json.dumps(stored, allow_nan=False))
        picture_of(page).save(buffer, "PNG", pnginfo=chunks, dpi=(page.dpi, page.dpi))
        content = buffer.getvalue()
    write_file(path, content)


def _pdf(page: Page) -> bytes:
    """A large figure's pictures are JPEG, but for the colour bar, which is the last."""
    *cells, bar = page.insets
    if sum(math.prod(cell.picture.size) for cell in cells) <= MOST_LOSSLESS:
        return _drawn(page, "pdf", CreationDate=None)
    blanks = [replace(cell, picture=Image.new("RGB", (2, 2))) for cell in cells]
    pdf = _drawn(replace(page, insets=[*blanks, bar]), "pdf", CreationDate=None)
    return with_jpegs(pdf, {place: cell.picture for place, cell in enumerate(cells)})


def picture_of(page: Page) -> Image.Image:
    """Renders the page as a PIL image."""
    return Image.frombytes("RGBA", _pixels(page), _drawn(page, "rgba")).convert("RGB")


def _pixels(page: Page) -> tuple[int, int]:
    return round(page.width * page.dpi / INCH), round(page.height * page.dpi / INCH)


def _drawn(page: Page, kind: str, **metadata: None) -> bytes:
    """Renders the page with matplotlib, and returns the bytes in the format `kind`."""
    from matplotlib import style
    from matplotlib.figure import Figure
    from matplotlib.font_manager import FontProperties

    size, buffer = (page.width / INCH, page.height / INCH), io.BytesIO()
    if kind == "rgba":  # matplotlib rounds down
        size = (_pixels(page)[0] + 0.01) / page.dpi, (_pixels(page)[1] + 0.01) / page.dpi
    with style.context(["default", SETTINGS]):  # whatever the user's matplotlibrc says
        figure = Figure(size, page.dpi)
        axes = figure.add_axes((0, 0, 1, 1))
        for inset in page.insets:
            edges = inset.left, inset.left + inset.width, inset.top + inset.height, inset.top
            axes.imshow(inset.picture, extent=edges, aspect="auto", interpolation="none")
        for line in page.texts:
            path, text = font_for(line.text)
            axes.text(
                line.x,
                line.y,
                text,
                font=FontProperties(
                    family=[_family(path), "sans-serif"], size=line.size, fname=path
                ),
                fontfeatures=["-liga"],  # so that a search for "fl" finds it
                color=[level / 255 for level in line.colour],
                horizontalalignment=line.align,
                rotation=0 if line.upright else 90,
                rotation_mode="anchor",
            )
        axes.set(xlim=(0, page.width), ylim=(page.height, 0))
        axes.set_axis_off()
        about = {"metadata": {"Creator": "cnnviz", **metadata}} if metadata else {}
        figure.savefig(buffer, format=kind, **about)  # type: ignore[arg-type]
    return buffer.getvalue()


def _family(path: str) -> str:
    from matplotlib.font_manager import get_font

    return get_font(path).family_name


def _font_faces(page: Page) -> str:
    """Returns CSS that embeds the glyphs in use, so that an SVG looks the same everywhere."""
    from fontTools.subset import Options, Subsetter
    from fontTools.ttLib import TTFont

    used: dict[str, str] = {}
    for path, text in (font_for(line.text) for line in page.texts):
        used[path] = used.get(path, "") + text
    rules = []
    for path, text in used.items():
        font, buffer = TTFont(path, fontNumber=0, recalcTimestamp=False), io.BytesIO()
        subsetter = Subsetter(Options(drop_tables=[*Options().drop_tables, "FFTM"]))
        subsetter.populate(text=text)
        subsetter.subset(font)
        font.flavor = "woff"
        font.save(buffer)
        source = f"url(data:font/woff;base64,{base64.b64encode(buffer.getvalue()).decode()})"
        rules.append(f"@font-face {{ font-family: '{_family(path)}'; src: {source} }}")
    return f'<style type="text/css">{" ".join(rules)}</style>'
