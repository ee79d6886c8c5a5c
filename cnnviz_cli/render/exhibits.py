"""What the audit's page shows besides its record: pictures as base64 JPEG, and small tables."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

from cnnviz_cli.audit.marks.regions import as_bytes
from cnnviz_cli.explain.explain import Heatmap
from cnnviz_cli.images.find import InputFile
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.images.geometry import Box, within
from cnnviz_cli.render.captions import stamped
from cnnviz_cli.render.colours import colourise
from cnnviz_cli.render.heatmaps import CLEAR, Painter
from cnnviz_cli.support.arrays import Bytes, Floats, Size
from cnnviz_cli.support.text import shortened

LARGE, SMALL = 400, 128


def caption(image: InputFile) -> str:
    """A picture's shortened name and class folder, and nothing that tells of this machine."""
    path = image.relative if "/" in image.relative else image.public_name
    folder, slash, name = path.rpartition("/")
    return folder + slash + shortened(name)


def plain(photo: Photo) -> str:
    return _jpeg(photo.shrunk(LARGE))


def mapped(photo: Photo, heatmap: Heatmap) -> str:
    side = LARGE if photo.stack else min(LARGE, max(256, *photo.size))
    _, drawn, cut = Painter.of(photo, CLEAR, side).through_peak(heatmap, side)
    return _jpeg(stamped(drawn, [cut] if cut else []))


def thumbnail(picture: Image.Image, side: int = 320) -> str:
    return _jpeg(picture.resize(within(Size(*picture.size), side).plane, reducing_gap=2))


def crop(picture: Image.Image, box: Box) -> str:
    return _jpeg(scaled(picture.crop(box.pixels_within(Size(*picture.size))), SMALL))


def boxed(picture: Image.Image, box: Box) -> str:
    drawn = scaled(picture, LARGE)
    size = Size(*drawn.size)
    left, top, right, bottom = box.rescaled(Size(*picture.size), size).pixels_within(size)
    for gap, colour in ((4, "black"), (3, "white"), (0, "black")):  # seen on any background
        corners = (
            max(left - gap, 0),
            max(top - gap, 0),
            min(right + gap, size.width) - 1,
            min(bottom + gap, size.height) - 1,
        )
        ImageDraw.Draw(drawn).rectangle(
            corners, outline=colour, width=3 if colour == "white" else 1
        )
    return _jpeg(drawn)


def as_shown(pixels: Bytes | Floats) -> str:
    """A model's input, from its 0–255 pixels."""
    rgb = np.broadcast_to(as_bytes(pixels)[..., :3], (*pixels.shape[:2], 3))
    return thumbnail(Image.fromarray(rgb), LARGE)


def mean_map(heat: Floats) -> str:
    levels = Image.fromarray((255 * heat / (heat.max() or 1)).astype(np.uint8))
    return _jpeg(colourise(np.asarray(scaled(levels, SMALL)), CLEAR.colormap))


def scaled(picture: Image.Image, side: int = LARGE) -> Image.Image:
    factor = side / max(picture.size)
    return picture.resize(
        (max(1, round(picture.width * factor)), max(1, round(picture.height * factor)))
    )


def _jpeg(picture: Image.Image) -> str:
    buffer = io.BytesIO()
    picture.convert("RGB").save(buffer, "JPEG", quality=76, optimize=True)
    return base64.b64encode(buffer.getvalue()).decode()


@dataclass(frozen=True)
class Thumbnail:
    jpeg: str
    caption: str
    is_map: bool = False


@dataclass(frozen=True)
class Strip:
    """A titled row of pictures."""

    title: str
    figures: Sequence[Thumbnail]
    note: str = ""
    in_pairs: bool = False  # each two pictures belong side by side


@dataclass(frozen=True)
class Grid:
    """A small table. A row starts with its name, and a float is a share, drawn as a bar."""

    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str | int | float | None]]
    note: str = ""


Exhibit = Strip | Grid
