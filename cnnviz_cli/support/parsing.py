"""Parsers for option values such as sizes, ranges, regions and lists of indices."""

import math
import re
from collections.abc import Sequence

from cnnviz_cli.support.errors import CnnvizError

LARGEST_SIDE = 4096
MOST_VOXELS = 10_000_000  # of a model's input. At 256³, even five channels fill 23 GB.
WIDEST_CM = 200
POINTS = {"pt": 1, "in": 72, "cm": 72 / 2.54, "mm": 72 / 25.4}
_NUMBER = r"\s*([0-9]{1,9})\s*"


def parse_size(text: str) -> tuple[int, ...]:
    """Parses `224` or `320x240` as a width and a height, and `128x128x64` as three sides."""
    match = re.fullmatch(rf"{_NUMBER}(?:[xX×]{_NUMBER})?(?:[xX×]{_NUMBER})?", text)
    sides = tuple(map(int, filter(None, match.groups()))) if match else (0,)
    if not 1 <= min(sides) <= max(sides) <= LARGEST_SIDE:
        raise CnnvizError(
            f"--input-size '{text}' is not N, WxH or AxBxC, such as 224, 320x240 or 128x128x64, "
            f"with sides from 1 to {LARGEST_SIDE}."
        )
    if len(sides) == 3 and math.prod(sides) > MOST_VOXELS:
        raise CnnvizError(f"--input-size {text} is past the limit of {MOST_VOXELS:,} voxels.")
    return sides if len(sides) > 1 else sides * 2


def parse_frames(text: str) -> tuple[int | None, int | None, int | None]:
    """Parses a Python slice, such as `10:100:2` or `-50:`. A lone number is that one frame."""
    number = r"\s*(-?[0-9]{1,9})?\s*"
    match = re.fullmatch(f"{number}(?::{number}(?::{number})?)?", text)
    start, stop, step = (int(x) if x else None for x in (match.groups() if match else [""] * 3))
    if not match or not text.strip() or (step is not None and step < 1):
        raise CnnvizError(
            f"--frames '{text}' is not START:STOP:STEP with a step of 1 or more, such as 0:300:10."
        )
    if ":" not in text and start is not None:
        stop = start + 1 or None
    return start, stop, step


def parse_range(text: str) -> tuple[float, float]:
    """Parses `0,4095` as the lowest and highest pixel value."""
    try:
        low, high = map(float, text.split(","))
    except ValueError:
        low = high = math.nan
    if not (math.isfinite(high - low) and low < high):
        raise CnnvizError(f"--range '{text}' is not LOW,HIGH with LOW below HIGH, such as 0,4095.")
    return low, high


def parse_region(text: str) -> tuple[float, ...]:
    """Parses `10,20,90.5,80` as left, top, right and bottom. Whole numbers stay whole."""
    edge = r"\s*([0-9]{1,9}(?:\.[0-9]*)?)\s*"
    match = re.fullmatch(",".join([edge] * 4), text.strip().strip("[]()"))
    edges = tuple(map(float, match.groups())) if match else (0.0,) * 4
    # Edges from 0 to 1 are meant as shares of the picture, and would select just its first pixel.
    if edges[0] >= edges[2] or edges[1] >= edges[3] or max(edges) <= 1:
        raise CnnvizError(
            f"--region '{text}' is not LEFT,TOP,RIGHT,BOTTOM in pixels, such as 10,20,90,80."
        )
    return tuple(int(edge) if edge.is_integer() else edge for edge in edges)


def parse_width(text: str, flag: str = "--width") -> float:
    """Parses a length such as `17cm`, and returns it in points."""
    match = re.fullmatch(r"\s*([0-9]{1,9}(?:\.[0-9]*)?)\s*(cm|mm|in|pt)\s*", text.lower())
    points = float(match[1]) * POINTS[match[2]] if match else 0
    if not 0 < points <= WIDEST_CM * POINTS["cm"]:
        raise CnnvizError(
            f"{flag} '{text}' is not a length of up to {WIDEST_CM} cm with its unit, "
            "such as 17cm, 89mm, 3.5in or 252pt."
        )
    return points


def parse_shard(text: str) -> tuple[int, int]:
    """Parses `1/4` as a shard's number and the number of shards."""
    match = re.fullmatch(f"{_NUMBER}/{_NUMBER}", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise CnnvizError(f"--shard '{text}' is not K/N with K from 1 to N, such as 1/4.")
    return int(match[1]), int(match[2])


def parse_indices(option: str, text: str) -> list[range]:
    """Parses a list such as `0-15,40`. It returns ranges, so a huge one takes no memory."""
    spans = []
    for part in text.strip().removesuffix(",").split(","):
        match = re.fullmatch(f"{_NUMBER}(?:[-–]{_NUMBER})?", part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise CnnvizError(
                f"{option} '{text}' is not a list of indices and rising ranges, such as 0-15,40."
            )
        spans.append(range(int(match[1]), int(match[2] or match[1]) + 1))
    return spans


def indices_below(spans: Sequence[range], count: int) -> list[int]:
    """Lists the indices that are below `count`, in the order typed and without repeats."""
    return list(
        dict.fromkeys(i for span in spans for i in range(span.start, min(span.stop, count)))
    )


def require_indices(option: str, spans: Sequence[range], count: int, layer: str) -> None:
    """Raises an error if a range starts past a layer's last channel. It may end past it."""
    for span in spans:
        if span.start >= count:
            raise CnnvizError(
                f"{option} {span.start} is out of range: layer '{layer}' has 0 to {count - 1}."
            )
