"""Draws curves over a clip's frames: each frame's weight in a map, or the answers over time."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw

from cnnviz_cli.render.captions import MUTED, length, write
from cnnviz_cli.support.arrays import Floats

# Okabe and Ito's, which are told apart with any colour vision.
COLOURS = ((0, 114, 178), (213, 94, 0), (0, 158, 115), (204, 121, 167), (230, 159, 0))
ZOOM = 3  # Pillow's lines have hard edges
MOST_DOTS = 120


def curves(
    frames: Sequence[int],
    lines: Mapping[str, Floats],
    size: tuple[int, int],
    limits: tuple[float, float],
    rate: float | None,
) -> Image.Image:
    """Plots each named line against the frames' numbers. NaN leaves a gap.

    Args:
        frames: The numbers along the bottom.
        lines: A value for each frame, by the name for the legend.
        size: The picture's width and height.
        limits: The values at the bottom and the top.
        rate: Frames a second, if known, for the axis's caption.
    """
    left, top, right, bottom = 48, 28, size[0] - 16, size[1] - 42
    ends = (frames[0], max(frames[-1], frames[0] + 1))
    xs = np.interp(frames, ends, (left, right))
    large = Image.new("RGB", (size[0] * ZOOM, size[1] * ZOOM), "white")
    draw = ImageDraw.Draw(large)
    draw.rectangle([ZOOM * edge for edge in (left, top, right, bottom)], None, "silver", ZOOM)
    for values, colour in reversed(list(zip(lines.values(), COLOURS, strict=False))):
        points = ZOOM * np.stack([xs, np.interp(values, limits, (bottom, top))], axis=1)
        for run in np.split(points, np.flatnonzero(np.isnan(values))):
            known = run[~np.isnan(run[:, 1])]
            if len(known) > 1:
                draw.line(known.ravel().tolist(), colour, 2 * ZOOM if len(xs) < 2000 else ZOOM)
            for x, y in known.tolist() if len(xs) <= MOST_DOTS or len(known) == 1 else ():
                draw.circle((x, y), (2.5 if len(xs) <= MOST_DOTS else 1) * ZOOM, colour)
    plot, at = large.reduce(ZOOM), float(left)
    for name, colour in zip(lines, COLOURS, strict=False):
        room = min(length(name, 14) + 4, (right - left) / len(lines) - 16)
        write(plot, (at, 6), name, 14, room, colour)
        at += room + 16
    for value, y, anchor in ((limits[1], top, "rt"), (limits[0], bottom, "rs")):
        write(plot, (left - 6, y), f"{value:.2g}", 12, left - 8, MUTED, anchor)
    unit = 10 ** math.floor(math.log10(max((ends[1] - ends[0]) / 10, 1)))
    step = next(unit * n for n in (1, 2, 5, 10) if unit * n * 10 >= ends[1] - ends[0])
    for tick in range(-(-ends[0] // step) * step, ends[1] + 1, step):
        x = float(np.interp(tick, ends, (left, right)))
        ImageDraw.Draw(plot).line((x, bottom, x, bottom + 3), MUTED)
        write(plot, (x, bottom + 5), str(tick), 12, 60, MUTED, "ma")
    caption = f"frame, at {rate:.4g} a second" if rate else "frame"
    write(plot, ((left + right) / 2, bottom + 22), caption, 13, right - left, MUTED, "ma")
    return plot
