"""Simple properties of the pictures, which `properties` and `slices` share."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cnnviz_cli.checks.context import Context
from cnnviz_cli.engine.audit.backgrounds import EDGE_SHARE, frame
from cnnviz_cli.engine.audit.sample import as_bytes, shrunk
from cnnviz_cli.images.decode import open_picture
from cnnviz_cli.support.arrays import Floats

MOST_PICTURES, TOGETHER = 2400, 16
GREY = 1  # levels in 255 by which the channels of a grey JPEG differ on average


class Traits(NamedTuple):
    """One picture's properties: three of its file, and the rest of what the model is shown."""

    size: float  # in pixels
    shape: float  # width over height
    format: str
    grey: bool
    brightness: float
    contrast: float
    sharpness: float
    edge_colour: Floats


@dataclass(frozen=True)
class Measured:
    rows: list[int]
    traits: list[Traits]

    def column(self, name: str) -> Floats:
        return np.array([getattr(traits, name) for traits in self.traits])


def measured(context: Context) -> Measured:
    """Measure a sample of the pictures. Call it through `context.once`."""
    scored, rows = context.scored, context.scored.balanced(MOST_PICTURES, TOGETHER)

    def work(row: int) -> Traits:
        photo = scored.photo(row)
        with open_picture(scored.images[row].path, scored.session.value_range) as file:
            kind = "JPEG" if file.format == "MPO" else file.format or "another format"
            width, height = file.size if scored.session.model.transform else photo.size
        small = shrunk(as_bytes(photo.pixels))
        colourfulness = np.abs(np.diff(small, axis=2)).mean()
        return Traits(
            width * height,
            round(width / height, 2),
            kind,
            bool(colourfulness < GREY),
            float(small.mean()),
            float(small.std()),
            sharpness(photo.pixels),
            np.median(small[frame(small.shape, EDGE_SHARE)], axis=0),
        )

    return Measured(rows, list(scored.session.map("measuring", work, rows, len(rows))))


def sharpness(pixels: Floats) -> float:
    """The finest detail against the coarser, so that light and contrast play little part."""
    plane = pixels[..., pixels.shape[2] // 2]
    slopes = [np.diff(plane, axis=axis) for axis in (0, 1) if plane.shape[axis] > 2]
    bends = sum(np.abs(np.diff(slope, axis=axis)).mean() for axis, slope in enumerate(slopes))
    return float(bends / (sum(np.abs(slope).mean() for slope in slopes) + 1e-3))
