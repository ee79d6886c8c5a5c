"""Reads YOLO's text labels: a file for each picture, with a line for each object.

A line has the class's number, and then the box's centre, width and height as shares of the picture.
"""

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

from cnnviz_cli.datasets.dataset import Problem
from cnnviz_cli.datasets.folders import NO_PICTURE, passed_over
from cnnviz_cli.datasets.objects import SLACK, Annotations, Objects
from cnnviz_cli.images.find import EXTENSIONS, Found, files_under
from cnnviz_cli.models.labels import read_labels
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.errors import CnnvizError, brief
from cnnviz_cli.support.text import counted

NAME_FILES = ("classes.txt", "*.names", "*.yaml", "*.yml")
LEVELS_SEARCHED = 4  # folders above the labels, for the classes' names
PICTURE_FOLDERS = ("images", "jpegimages")
LABEL_LINE = re.compile(rb"(\xef\xbb\xbf)?\s*(\S+([ \t]+[-+.0-9eE]+){4}|$)")  # or an empty file


def read_yolo(
    images: Sequence[Found], splits: Mapping[Found, str], known_names: Sequence[str]
) -> Annotations | None:
    """Reads the pictures' label files, or returns None if none of them has one.

    Args:
        images: The pictures.
        splits: Their splits. A split without any label file has lost its labels.
        known_names: The model's classes, which settle which of several lists of names is meant.
    """
    files = {image: path for image in images if (path := _label_file(image))}
    if not files:
        return None
    objects, problems, bare = {}, list(_without_pictures(images, files)), 0
    labelled = {splits.get(image) for image in files}
    for image in (image for image in images if not image.error):
        if file := files.get(image):
            try:
                lines = enumerate(file.read_text("utf-8-sig").splitlines(), 1)
                rows = [_row(*line) for line in lines if line[1].strip()]
                objects[image] = Objects.of(rows, Size(1, 1))
            except (OSError, ValueError) as error:
                cause = "it is not UTF-8 text" if isinstance(error, UnicodeError) else brief(error)
                problems.append(Problem("unknown label", image, f"{file.name}: {cause}."))
        elif other := other_labels(image):
            problems.append(Problem("unknown label", image, f"{other.name} is not YOLO's text."))
        elif splits.get(image) not in labelled:
            problems.append(Problem("no row", image, "no picture of its split has a label file."))
        else:
            objects[image], bare = Objects.of([], Size(1, 1)), bare + 1
    notice = f"With no label file, {counted(bare, 'picture')} are taken to show no object."
    names = _names(next(iter(files.values())), tuple(known_names))
    return Annotations("YOLO labels", objects, names, problems, [notice] if bare else [])


def other_labels(image: Found) -> Path | None:
    """Returns a file that holds the picture's labels in a format that is not read, such as VOC."""
    places = _label_places(Path(os.path.abspath(image.path)))
    files = (path.with_suffix(suffix) for path in places for suffix in (".xml", ".json", ".TXT"))
    return next(filter(os.path.isfile, files), None)


def _label_places(path: Path) -> list[Path]:
    """Labels lie in `labels` where the picture lies in `images`, or else beside the picture."""
    swapped = [
        folder.with_name(name) / path.relative_to(folder)
        for folder in (path, *path.parents)
        if folder.name.lower() in PICTURE_FOLDERS
        for name in ("labels", "Labels")
    ]
    return [*swapped, path]


def _label_file(image: Found) -> Path | None:
    places = _label_places(Path(os.path.abspath(image.path)))
    return next(filter(os.path.lexists, (path.with_suffix(".txt") for path in places)), None)


def _without_pictures(images: Sequence[Found], files: Mapping[Found, Path]) -> Iterator[Problem]:
    """Yields a problem for each label file that belongs to none of the pictures."""
    seen = set(files.values())
    unreadable = {_label_file(other): other for other in passed_over(images)}
    searched = {image.root for image in images if image.search}

    @cache
    def stems(folder: Path) -> set[str]:
        pictures = (x for x in folder.glob("*") if EXTENSIONS.fullmatch(x.suffix.lower()))
        return {picture.stem for picture in pictures}

    for root in sorted({image.root for image in images}):
        own = Path(os.path.abspath(root))
        for folder in filter(os.path.isdir, _label_places(own)):
            names = (
                (x.relative for x in files_under(str(folder)))
                if root in searched
                else os.listdir(folder)
            )
            for name in sorted(names):
                if (path := folder / name) in seen or not _is_label_file(path):
                    continue
                seen.add(path)
                file = Found(os.path.relpath(path), name)
                if path in unreadable:
                    yield Problem("passed over", unreadable[path], NO_PICTURE)
                elif path.stem in stems((own / name).parent):
                    yield Problem("not asked for", file, "its picture was not asked for.")
                else:
                    yield Problem("no file", file, "it holds the labels of a missing picture.")


def _is_label_file(path: Path) -> bool:
    """Tells a file of boxes from the notes and the lists of names that lie among them."""
    if path.suffix != ".txt" or path.name == "classes.txt" or not os.path.isfile(path):
        return False
    try:
        with path.open("rb") as file:
            return bool(LABEL_LINE.match(file.read(200)))
    except OSError:
        return True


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


def _names(label_file: Path, known: tuple[str, ...]) -> dict[int, str]:
    """Returns the classes' names from the nearest folder that has a list of them."""
    for folder in label_file.parents[:LEVELS_SEARCHED]:
        found = {
            read_labels(path).names: path.name
            for pattern in NAME_FILES
            for path in sorted(filter(os.path.isfile, folder.glob(pattern)))
            if path.suffix in (".txt", ".names") or _has_names_key(path)
        }
        if len(found) > 1 and known not in found:
            raise CnnvizError(
                f"{' and '.join(found.values())} in {folder.name} name the classes differently. "
                "Give the right one with --labels, or remove the other."
            )
        if found:
            return dict(enumerate(known if known in found else next(iter(found))))
    return {}


def _has_names_key(path: Path) -> bool:
    return os.access(path, os.R_OK) and bool(
        re.search(rb"(?m)^(\xef\xbb\xbf)?names:", path.read_bytes())
    )
