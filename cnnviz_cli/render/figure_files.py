"""Writes a laid-out figure as PDF, SVG or PNG. The same page always gives the same bytes."""

import base64
import io
import json
import os
from collections.abc import Iterable
from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from cnnviz_cli.render.captions import font_for
from cnnviz_cli.render.figure import INCH, Page
from cnnviz_cli.store.folder import OutputFolder, require_replaceable, write_file
from cnnviz_cli.store.records import KEYWORD, Record, new_record
from cnnviz_cli.support.digests import digest_of
from cnnviz_cli.support.errors import CnnvizError

# A PDF's second line is any comment in high bytes. Ours is "cnviz", as long as matplotlib's, so
# that no offset moves. A paper that merely includes the figure does not start with it.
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
        content = _drawn(page, "pdf", CreationDate=None).replace(PDF_COMMENT, MARKS[kind], 1)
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
