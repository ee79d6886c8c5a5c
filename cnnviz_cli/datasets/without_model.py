"""Reads a data set by its own class names, for the commands that load no model."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from cnnviz_cli.datasets.box_table import has_boxes
from cnnviz_cli.datasets.boxes import find_boxes, with_boxes
from cnnviz_cli.datasets.classes import Classes
from cnnviz_cli.datasets.columns import NEVER_TRUTH, SAYS_LABEL, is_ticks
from cnnviz_cli.datasets.dataset import Dataset
from cnnviz_cli.datasets.folders import from_folders
from cnnviz_cli.datasets.masks import read_masks
from cnnviz_cli.datasets.paths import PictureIndex
from cnnviz_cli.datasets.reading import SAYS_SPLIT, read_dataset
from cnnviz_cli.datasets.splits import FolderSplits, are_splits, folders_of, side_of
from cnnviz_cli.datasets.table import column_named, listed, read_table
from cnnviz_cli.datasets.yolo import YAML
from cnnviz_cli.images.find import Found, distinct
from cnnviz_cli.models.labels import Labels, read_labels
from cnnviz_cli.options.review import DataOptions
from cnnviz_cli.support.errors import CnnvizError

OWNER = "the data"


def read_without_model(
    images: Sequence[Found],
    options: DataOptions,
    labels: Path | Sequence[str] | None = None,
    pools_splits: bool = False,
) -> Dataset:
    """Returns the pictures with their truth, and the classes' names as `labels`.

    Args:
        images: Files as they were found.
        options: Where the truth is.
        labels: The value of --labels, which says which folders are the classes.
        pools_splits: The present splits will not be used, so they need not be clear.
    """
    images, table = distinct(images), options.table
    if not table or not os.path.isfile(table) or _holds_boxes(table):
        pictures, boxes = find_boxes(images, options)
        if boxes:
            used = (number for own in boxes.objects.values() for number in own.classes)
            count = max([-1, *boxes.names, *used]) + 1
            named = Labels(tuple(boxes.names.get(index, str(index)) for index in range(count)))
            dataset = with_boxes(pictures, boxes, set(named.names).__contains__, is_strict=False)
            return replace(dataset, labels=named)
    if table and os.path.isdir(table):
        return read_masks(images, table)
    if table:
        classes, columns = _table_classes(images, table, options)
        dataset = read_dataset(images, classes, table, columns, options.path_column)
        return replace(dataset, labels=classes.labels)
    names = read_labels(labels).names if isinstance(labels, Path) else labels
    named = Labels(tuple(names or _class_folders(images)))
    if not named.names:
        return Dataset(images, labels=named, splits=FolderSplits(images, lambda _: False).splits)
    return replace(from_folders(images, Classes(OWNER, named), not pools_splits), labels=named)


def _holds_boxes(file: Path) -> bool:
    suffix = file.suffix.lower()
    is_coco = (
        suffix == ".json" and os.access(file, os.R_OK) and b'"categories"' in file.read_bytes()
    )
    return is_coco or suffix in YAML or has_boxes(file)


def _class_folders(images: Sequence[Found]) -> list[str]:
    """The first level of folders that is neither one of splits nor a single folder."""
    paths = {tuple(folders_of(image)) for image in images if not image.error}
    while tops := {path[0] for path in paths if path}:
        below = defaultdict(set)
        for path in paths:
            if path[1:]:
                below[path[1]].add(path[0])
        shared = sorted(name for name, above in below.items() if len(above) > 1)
        has_sides = any(map(side_of, tops)) and (len(shared) > 1 or all(map(side_of, tops)))
        if len(tops) > 1 and not (are_splits(tops) or has_sides):
            words = [name for name in shared if not (side_of(name) or re.search(r"\d", name))]
            if len(words) > 1 and len(shared) == len(below):
                raise CnnvizError(
                    f"It is not clear whether the classes are {listed(sorted(tops))}, or "
                    f"{listed(words)}. Name them with --labels."
                )
            return sorted(tops)
        paths = {path[1:] for path in paths}
    return []


def _table_classes(
    images: Sequence[Found], file: Path, options: DataOptions
) -> tuple[Classes, Sequence[str]]:
    """Returns the classes in a table, and the numbers of the columns that hold them."""
    table = read_table(file, PictureIndex(images, file.parent), options.path_column)
    columns = [column_named(table.columns, name, "--truth-column") for name in options.truth_column]
    if not columns:
        others = [
            column
            for column in table.columns
            if any(column.cells) and column.heading != getattr(options, "group", None)
            if not column.is_headed(f"{NEVER_TRUTH}|{SAYS_SPLIT}|group")
        ]
        columns = [column for column in others if column.is_headed(SAYS_LABEL)] or others
        if len(columns) != 1 and not (columns and all(map(is_ticks, columns))):
            raise CnnvizError(
                f"It is not clear which column of {table.name} holds the labels: "
                f"{listed(columns or table.columns, ' or ')}. Say which with --truth-column."
            )
    numbers = [str(column.number) for column in columns]
    if columns[1:]:
        return Classes(OWNER, Labels(tuple(x.heading for x in columns)), True), numbers
    cells = set(columns[0].cells)
    names = {name.strip() for cell in cells for name in re.split("[;|]", cell)} - {""}
    return Classes(
        OWNER, Labels(tuple(sorted(names))), not names <= cells or any(";" in x for x in cells)
    ), numbers
