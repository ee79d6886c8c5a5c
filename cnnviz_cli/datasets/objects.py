"""The labelled objects in a picture, which are a detector's truth."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar

import numpy as np
from PIL import Image

from cnnviz_cli.datasets.dataset import Problem
from cnnviz_cli.images.find import InputFile
from cnnviz_cli.images.geometry import Turn
from cnnviz_cli.support.arrays import Floats, Mask, Size
from cnnviz_cli.support.errors import ImageError
from cnnviz_cli.tasks.classes.measures import Indices

SLACK = 0.02  # of a side; labelling tools let a box stick out a little


@dataclass(frozen=True)
class Objects:
    """Each array has a row for each object.

    Attributes:
        boxes: Left, top, right and bottom, on a picture of `size`.
        classes: The data set's numbers at first, and then the model's.
        crowds: Marks boxes around many objects, in which a detection is neither right nor wrong.
        areas: What COCO sorts objects into sizes by, which may be the area of an outline.
        size: 1×1 for shares of the picture, or None if the labels do not say.
        file: The picture's own label file, if it has one.
        keys: The contents of the files, by name, that a copy needs beside it in order to be read.
    """

    folder: ClassVar[str] = "labels"  # for its file's copy

    boxes: Floats
    classes: Indices
    crowds: Mask
    areas: Floats
    size: Size | None
    file: Path | None = None
    keys: Mapping[str, bytes] = field(default_factory=dict)

    @classmethod
    def of(cls, rows: Sequence[Sequence[float]], size: Size | None) -> "Objects":
        """Each row has a box's four edges, its class, whether it is a crowd, and its area."""
        table = np.array(rows, float).reshape(-1, 7)
        return cls(table[:, :4], table[:, 4].astype(np.intp), table[:, 5] > 0, table[:, 6], size)

    def on(self, upright: Size, path: Path) -> "Objects":
        """Returns them in pixels of the upright picture, or raises if they do not fit on it."""
        size, boxes = self.size or upright, self.boxes
        if size != Size(1, 1) and not _has_shape(size, upright):
            if not _has_shape(size, Size(*upright[::-1])) or not (turn := _turn(path)).transposed:
                raise ImageError(f"its labels are for a picture of {size}, and it is {upright}.")
            boxes = turn.placement(upright).boxes(boxes / [*size, *size])
        elif size != upright:
            boxes = boxes * np.tile(np.divide(upright, size), 2)
        shares = boxes / [*upright, *upright]
        if (outside := ((shares < -SLACK) | (shares > 1 + SLACK)).any(axis=1)).any():
            edges = ",".join(f"{edge:.0f}" for edge in boxes[outside.argmax()])
            raise ImageError(f"its box at {edges} lies outside the picture, which is {upright}.")
        areas = self.areas * (np.prod(upright) / np.prod(size))
        # Rounded, or a box of exactly 32×32 that was given in shares would fall to either side.
        return replace(self, boxes=boxes.round(6), areas=areas.round(6), size=upright)


@dataclass(frozen=True)
class Annotations:
    """What a reader found, in the data set's own numbering of the classes.

    Attributes:
        source: Where they came from, for the page.
        objects: Those of each picture that has labels, in the order that breaks ties of score.
        names: The classes' names by number, if the data set has any.
        is_numbered: The numbers are the data set's own, and not only the names' alphabetical order.
        splits: Those that the labels themselves give.
    """

    source: str
    objects: Mapping[InputFile, Objects]
    names: Mapping[int, str]
    problems: Sequence[Problem] = ()
    notices: Sequence[str] = field(default_factory=list)
    is_numbered: bool = True
    splits: Mapping[InputFile, str] = field(default_factory=dict)

    def renumbered(self, order: Sequence[str] = ()) -> "Annotations":
        """Numbers the classes as in this list, if it has them all, and otherwise alphabetically."""
        is_numbered = set(order) >= set(self.names.values())
        order = order if is_numbered else sorted(self.names.values())
        new = np.array([order.index(self.names[old]) for old in range(len(self.names))], np.intp)
        objects = {x: replace(own, classes=new[own.classes]) for x, own in self.objects.items()}
        return replace(self, objects=objects, names=dict(enumerate(order)), is_numbered=is_numbered)


def inclusive(left: float, top: float, right: float, bottom: float) -> list[float]:
    """VOC and the tables made from it count both edges in, so equal ones mean one pixel."""
    return [left, top, right + (right == left), bottom + (bottom == top)]


def box_row(
    edges: Sequence[float], label: int, is_crowd: bool = False, area: float = 0
) -> list[float]:
    """A row for `Objects.of`, from a box in pixels. Raises ValueError for one that cannot be."""
    left, top, right, bottom = edges
    text = ",".join(f"{edge:g}" for edge in edges)
    if not np.isfinite(edges).all() or right <= left or bottom <= top:
        raise ValueError(f"its box at {text} has no width or no height")
    if max(right, bottom) <= 1.5:
        raise ValueError(f"its box at {text} is in shares of the picture, where pixels belong")
    return [*edges, label, is_crowd, area or (right - left) * (bottom - top)]


def _has_shape(size: Size, other: Size) -> bool:
    return abs(size.width * other.height / (size.height * other.width) - 1) < SLACK


def _turn(path: Path) -> Turn:
    with Image.open(path) as picture:
        return Turn.of(picture)
