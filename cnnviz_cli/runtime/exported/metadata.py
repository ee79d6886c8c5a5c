"""What an exported file says about its own classes and pixels."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from cnnviz_cli.models.label_formats import parse_labels
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.parsing import LARGEST_SIDE

Names = tuple[str, ...]
BOX_TASKS = ("detect", "segment", "pose")  # files that name one of these take 0-1 pixels


@dataclass(frozen=True)
class Metadata:
    """The labels, scaling and colour order in a file. The survey keeps what fits the network."""

    label_lists: tuple[Names, ...] = ()  # the likeliest first
    # The input is (pixel − mean) / std, with one value or one for each of red, green and blue.
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    bgr: bool = False
    task: str = ""
    size: Size | None = None  # of its training pictures
    keypoint_fields: int = 0  # the numbers after each box's classes

    def with_settings(self, settings: Mapping[str, object]) -> "Metadata":
        """Adds what a detector's exporter has noted, as text or as values."""
        shape, sides = (
            list(map(int, re.findall(r"\d+", str(settings.get(key, ""))[:40])))
            for key in ("kpt_shape", "imgsz")
        )
        is_size = len(sides) in (1, 2) and 0 < min(sides) <= max(sides) <= LARGEST_SIDE
        return replace(
            self,
            task=str(settings.get("task", "")),
            size=Size(sides[-1], sides[0]) if is_size else None,
            keypoint_fields=math.prod(shape) if shape else 0,
        )


def label_lists(text: str) -> Iterator[Names]:
    """Yields each way to read text as class names: a list, a mapping or a comma-separated line."""
    with suppress(ValueError):
        yield parse_labels(text)
    if "\n" not in text.strip() and not text.lstrip().startswith(("[", "{")):
        yield tuple(name.strip() for name in text.split(","))
