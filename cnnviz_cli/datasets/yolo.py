"""Reads YOLO's text labels: a file for each picture, with a line for each object.

A line has the class's number, and then the box's centre, width and height as shares of the picture.
"""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from cnnviz_cli.datasets.dataset import Problem
from cnnviz_cli.datasets.objects import SLACK, Annotations, Objects
from cnnviz_cli.images.find import Found
from cnnviz_cli.models.labels import read_labels
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.errors import CnnvizError, brief
from cnnviz_cli.support.text import counted

NAME_FILES = ("classes.txt", "*.names", "*.yaml", "*.yml")
LEVELS_SEARCHED = 4  # folders above the labels, for the classes' names


def read_yolo(images: Sequence[Found]) -> Annotations | None:
    """Reads the pictures' label files, or returns None if none of them has one."""
    files = {image: path for image in images if (path := _label_file(image))}
    if not files:
        return None
    objects, problems = {}, []
    for image in images:
        try:
            text = files[image].read_text("utf-8-sig") if image in files else ""
            lines = enumerate(text.splitlines(), 1)
            objects[image] = Objects.of(
                [_row(*line) for line in lines if line[1].strip()], Size(1, 1)
            )
        except UnicodeDecodeError:
            problems.append(
                Problem("unknown label", image, f"{files[image].name} is not UTF-8 text.")
            )
        except (OSError, ValueError) as error:
            problems.append(
                Problem("unknown label", image, f"{files[image].name}: {brief(error)}.")
            )
    bare = sum(image not in files and not image.error for image in images)
    notice = f"With no label file, {counted(bare, 'picture')} are taken to show no object."
    names = _names(next(iter(files.values())))
    return Annotations("YOLO labels", objects, names, problems, [notice] if bare else [])


def _label_file(image: Found) -> Path | None:
    """It lies in `labels` where the picture lies in `images`, or else beside the picture."""
    path = Path(os.path.abspath(image.path)).with_suffix(".txt")
    swapped = (
        folder.with_name("labels") / path.relative_to(folder)
        for folder in path.parents
        if folder.name.lower() == "images"
    )
    return next(filter(Path.is_file, [*swapped, path]), None)


def _row(number: int, line: str) -> list[float]:
    """Reads a box, or an outline, which stands for the box around it."""
    try:
        label, *values = map(float, line.split())
    except ValueError:
        raise ValueError(f"line {number} has more than numbers and spaces") from None
    if not (len(values) == 4 or (len(values) >= 6 and len(values) % 2 == 0)):
        raise ValueError(f"line {number} has {len(values) + 1} numbers, where a box has 5")
    if not (label.is_integer() and 0 <= label < 1e9 and all(map(math.isfinite, values))):
        raise ValueError(f"line {number} is not a class's number and a box")
    if max(values) > 2:
        raise ValueError(
            f"line {number} has pixels, where shares of the picture from 0 to 1 belong"
        )
    if len(values) == 4:
        x, y, width, height = values
        values = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    else:
        values = [min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])]
    left, top, right, bottom = values
    if right <= left or bottom <= top:
        raise ValueError(f"the box in line {number} has no width or no height")
    if min(values) < -SLACK or max(values) > 1 + SLACK:
        raise ValueError(f"the box in line {number} lies outside the picture")
    return [*values, label, False, (right - left) * (bottom - top)]


def _names(label_file: Path) -> dict[int, str]:
    """Returns the classes' names from the nearest file that lists them, if that is unambiguous."""
    for folder in label_file.parents[:LEVELS_SEARCHED]:
        found = set()
        for path in (path for pattern in NAME_FILES for path in folder.glob(pattern)):
            with suppress(CnnvizError, OSError):
                if path.suffix in (".txt", ".names") or b"names:" in path.read_bytes():
                    found.add(read_labels(path).names)
        if found:
            return dict(enumerate(found.pop())) if len(found) == 1 else {}
    return {}
