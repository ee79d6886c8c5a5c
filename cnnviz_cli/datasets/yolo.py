"""Reads YOLO's text labels, with a line for each object, and the YAML file that describes a set.

A line has the class's number, and then the box's centre, width and height as shares of the picture.
"""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from cnnviz_cli.datasets.dataset import Dataset, Problem
from cnnviz_cli.datasets.label_files import (
    LEVELS_SEARCHED,
    Kind,
    find_label_files,
    has_key,
    names_near,
    other_labels,
    read_each,
)
from cnnviz_cli.datasets.objects import SLACK, Annotations, Objects
from cnnviz_cli.images.find import InputFile, distinct, find_images
from cnnviz_cli.models.labels import read_labels
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.errors import CnnvizError, brief
from cnnviz_cli.support.text import counted

# A line of a box, or an empty file.
TEXT = Kind(".txt", re.compile(rb"(\xef\xbb\xbf)?\s*(\S+([ \t]+[-+.0-9eE]+){4}|$)"))
YAML = (".yaml", ".yml")
SPLIT_KEYS = ("train", "val", "valid", "test")


def read_yolo(
    images: Sequence[InputFile],
    splits: Mapping[InputFile, str],
    known_names: Sequence[str],
    folder: Path | None = None,
    config: Path | None = None,
) -> Annotations | None:
    """Reads the pictures' label files, or returns None if none of them has one.

    Args:
        images: The pictures.
        splits: Their splits. A split without any label file has lost its labels.
        known_names: The model's classes, which settle which of several lists of names is meant.
        folder: Where the files are, if the user has said.
        config: The set's YAML file, if the user has given it.
    """
    files, problems = find_label_files(images, TEXT, folder)
    if not files:
        return None
    first = next(iter(files.values()))
    keypoint_fields = _keypoint_fields(first, config)
    keys = {"keypoints.yaml": b"kpt_shape: [%d, %d]\n" % keypoint_fields} if keypoint_fields else {}

    def read(file: Path) -> Objects:
        lines = enumerate(file.read_text("utf-8-sig").splitlines(), 1)
        count = math.prod(keypoint_fields or [0])
        rows = [_row(number, line, count) for number, line in lines if line.strip()]
        return replace(Objects.of(rows, Size(1, 1)), keys=keys)

    objects, faults = read_each(files, read)
    labelled, bare = {splits.get(image) for image in files}, 0
    for image in (image for image in images if not (image.error or image in files)):
        if other := other_labels(image):
            faults.append(Problem("unknown label", image, f"{other.name} is not YOLO's text."))
        elif splits.get(image) not in labelled:
            faults.append(Problem("no row", image, "no picture of its split has a label file."))
        else:
            objects[image], bare = Objects.of([], Size(1, 1)), bare + 1
    notice = f"With no label file, {counted(bare, 'picture')} are taken to show no object."
    if config and "names" in _settings(config):
        names = dict(enumerate(read_labels(config).names))
    else:
        names = names_near(first, tuple(known_names))
    return Annotations("YOLO labels", objects, names, problems + faults, [notice] if bare else [])


def listed_pictures(config: Path) -> Dataset:
    """Returns the pictures that a set's YAML file lists, with their splits."""
    settings, notices = _settings(config), []
    by_split: dict[str, list[InputFile]] = {}
    for key in filter(settings.get, SPLIT_KEYS):
        for entry in map(
            str, settings[key] if isinstance(settings[key], list) else [settings[key]]
        ):
            root = config.parent / str(settings.get("path") or "")
            # A set that was moved keeps its old `path`, and Roboflow writes one `../` too many.
            places = (
                root / entry,
                config.parent / entry,
                config.parent / entry.removeprefix("../"),
            )
            if place := next(filter(os.path.exists, places), None):
                by_split.setdefault(key, []).extend(find_images(_paths_in(place)))
            elif key.startswith("val"):
                raise CnnvizError(f"{config} gives {entry} for {key}, and that does not exist.")
            else:
                notices.append(f"{config.name} gives {entry} for {key}, and that does not exist.")
    if not by_split:
        raise CnnvizError(f"{config} lists no pictures under train, val or test.")
    images = distinct(image for own in by_split.values() for image in own)
    paths = {key: {os.path.abspath(x.given) for x in own} for key, own in by_split.items()}
    splits = {x: key for key in paths for x in images if os.path.abspath(x.given) in paths[key]}
    trained = (x for x in images if os.path.abspath(x.given) in paths.get("train", ()))
    both = frozenset(image for image in trained if splits[image] != "train")
    return Dataset(images, config.name, splits=splits, notices=notices, also_trained=both)


def _paths_in(place: Path) -> list[str]:
    """A split is a folder, or a text file with a picture's path in each line."""
    if place.suffix != ".txt":
        return [os.path.normpath(place)]
    try:
        lines = map(str.strip, place.read_text("utf-8-sig").splitlines())
    except (OSError, ValueError) as error:
        raise CnnvizError(f"Cannot read {place}: {brief(error)}.") from error
    return [os.path.normpath(place.parent / line) for line in lines if line]


def _settings(config: Path) -> dict[str, Any]:
    import yaml

    try:
        settings = yaml.safe_load(config.read_text("utf-8-sig"))
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise CnnvizError(f"Cannot read {config} as YAML: {brief(error)}.") from error
    return settings if isinstance(settings, dict) else {}


def _keypoint_fields(label_file: Path, config: Path | None) -> tuple[int, int] | None:
    """How many keypoints follow a box, and how many numbers each has, if the set says so."""
    near = (
        path
        for folder in label_file.parents[:LEVELS_SEARCHED]
        for path in sorted(folder.glob("*.y*ml"))
        if os.path.isfile(path) and (has_key(path, "kpt_shape") or has_key(path, "names"))
    )
    files = [config] if config else list(near)
    shapes = (_settings(x).get("kpt_shape") for x in files if x.parent == files[0].parent)
    match next(filter(None, shapes), None):
        case None:
            return None
        case [int(points), int(fields)]:
            return points, fields
    raise CnnvizError(f"kpt_shape in {files[0].parent} needs two numbers, such as [17, 3].")


def _row(number: int, line: str, keypoint_fields: int) -> list[float]:
    """Reads a box with or without keypoints, or an outline, which stands for the box around it."""
    try:
        label, *values = map(float, line.split())
    except ValueError:
        raise ValueError(f"line {number} has more than numbers and spaces") from None
    if keypoint_fields and len(values) != 4:
        if len(values) != 4 + keypoint_fields:
            raise ValueError(f"line {number} has other keypoints than kpt_shape says")
        values = values[:4]
    # Each keypoint's third number says whether it can be seen. No outline has only those there.
    if len(values) > 4 and len(values) % 3 == 1 and 2 in values and {*values[6::3]} <= {0, 1, 2}:
        raise ValueError(f"line {number} has keypoints, so give their kpt_shape in data.yaml")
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
