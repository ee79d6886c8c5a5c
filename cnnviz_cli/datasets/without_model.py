"""Reads a data set by its own class names, for the commands that load no model."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from cnnviz_cli.datasets.box_table import has_boxes
from cnnviz_cli.datasets.boxes import find_boxes, with_boxes
from cnnviz_cli.datasets.classes import Classes
from cnnviz_cli.datasets.columns import NEVER_TRUTH, SAYS_LABEL, as_number, is_ticks, pieces_of
from cnnviz_cli.datasets.dataset import Dataset
from cnnviz_cli.datasets.folders import from_folders
from cnnviz_cli.datasets.masks import read_masks
from cnnviz_cli.datasets.paths import PictureIndex
from cnnviz_cli.datasets.reading import SAYS_SPLIT, read_dataset
from cnnviz_cli.datasets.splits import FolderSplits, are_splits, folders_of, side_of
from cnnviz_cli.datasets.table import Table, column_named, listed, read_table
from cnnviz_cli.datasets.yolo import YAML
from cnnviz_cli.images.find import InputFile, distinct
from cnnviz_cli.models.labels import Labels, read_labels
from cnnviz_cli.options.review import DataOptions
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.tables import Column

OWNER = "the data"
MOST_GRADES = 10  # more whole numbers than this may be a regression's values
SLIPS = 0.05  # of the pictures; so few whose rows disagree are mistakes, not several labels


def read_without_model(
    images: Sequence[InputFile],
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
        read = read_table(table, PictureIndex(images, table.parent), options.path_column)
        columns = _truth_columns(read, options)
        classes, numbers = _classes_in(columns, read), [str(x.number) for x in columns]
        dataset = read_dataset(images, classes, table, numbers, options.path_column)
        is_flag = is_ticks(columns[0]) and not columns[0].is_headed(f"|{SAYS_LABEL}")
        headings = [column.heading for column in columns if columns[1:] or is_flag]
        return replace(dataset, labels=classes.labels, headings=headings)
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


def _class_folders(images: Sequence[InputFile]) -> list[str]:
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


def _truth_columns(table: Table, options: DataOptions) -> Sequence[Column]:
    if options.truth_column:
        return [column_named(table.columns, x, "--truth-column") for x in options.truth_column]
    others = [
        column
        for column in table.columns
        if any(column.cells) and column.heading != getattr(options, "group", None)
        if not column.is_headed(f"{NEVER_TRUTH}|{SAYS_SPLIT}|group")
    ]
    stated = [column for column in table.columns if column.is_headed(SAYS_LABEL)]
    columns = [column for column in stated if column in others] or others
    is_lone = len(columns) == 1 and (columns[0] in stated or not stated)
    if not (is_lone or (columns and all(map(is_ticks, columns)))):
        raise CnnvizError(
            f"It is not clear which column of {table.name} holds the labels: "
            f"{listed([*dict.fromkeys([*stated, *columns])] or table.columns, ' or ')}. "
            "Say which with --truth-column."
        )
    return columns


def _classes_in(columns: Sequence[Column], table: Table) -> Classes:
    """Returns the classes or values that these columns hold."""
    headings = Labels(tuple(column.heading for column in columns))
    if all(_holds_values(column, table.decimal_comma) for column in columns):
        return Classes(OWNER, headings, is_regression=True)
    if columns[1:] and all(map(is_ticks, columns)):
        return Classes(OWNER, headings, is_multilabel=True)
    cells = Counter(cell for column in columns for cell in column.cells if cell)
    lists = {cell for cell in cells if re.search(r"[;|]|^[\[{]", cell)}
    spellings = Counter[str]()
    for cell, count in cells.items():
        names = pieces_of(cell, Labels(()), False) if cell in lists else [cell]
        spellings.update(dict.fromkeys(names, count))
    # `CAT` among many `cat` is the same class.
    commonest = {name.casefold(): name for name, _ in reversed(spellings.most_common())}
    rows = set(zip(table.paths.cells, map(str.casefold, columns[0].cells), strict=True))
    count = len(set(table.paths.cells))
    has_several = bool(lists or columns[1:]) or len(rows) - count > max(1, SLIPS * count)
    return Classes(OWNER, Labels(tuple(sorted(commonest.values()))), has_several)


def _holds_values(column: Column, decimal_comma: bool) -> bool:
    """Whether these are a regression's numbers, most of which few pictures share."""
    cells = {cell.replace(",", ".") if decimal_comma else cell for cell in column.cells} - {""}
    numbers = [number for cell in cells if (number := as_number(cell)) is not None]
    is_fine = len(cells) > len(column.cells) / 3 or not all(map(float.is_integer, numbers))
    return len(numbers) > max(MOST_GRADES, 0.9 * len(cells)) and is_fine
