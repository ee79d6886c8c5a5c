"""Colour maps, as tables of 256 colours and as CSS gradients."""

import json
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from cnnviz_cli.support.arrays import Bytes
from cnnviz_cli.support.errors import CnnvizError, did_you_mean


def css_gradient(name: str) -> str:
    """Returns a colour map as a CSS gradient, for the keys of the HTML pages."""
    table = colormap(name)
    stops = (table[3 * level : 3 * level + 3].hex() for level in range(0, 256, 17))
    return f"linear-gradient(to right, {', '.join(f'#{stop}' for stop in stops)})"


@cache
def colormap(name: str) -> bytes:
    """Returns a matplotlib colour map as 256 RGB triples, or raises with near matches."""
    # Copies of matplotlib's commonest tables, since importing it would add half to a run's time.
    common = json.loads(Path(__file__).with_name("colormaps.json").read_bytes())
    if name in common:
        return bytes.fromhex(common[name])
    from matplotlib import colormaps

    if name not in colormaps:
        raise CnnvizError(
            f"Unknown colormap '{name}'.{did_you_mean(name, colormaps)} "
            "Any of matplotlib's works, such as viridis, turbo or gray."
        )
    return colormaps[name](np.linspace(0, 1, 256), bytes=True)[:, :3].tobytes()


def colourise(levels: Bytes, name: str) -> Image.Image:
    """Turns an array of levels from 0 to 255 into an RGB picture."""
    picture = Image.fromarray(levels)
    picture.putpalette(colormap(name))
    return picture.convert("RGB")
