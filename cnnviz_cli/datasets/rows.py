"""The truth from a table: joining its rows to the pictures."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from cnnviz_cli.datasets import classes
from cnnviz_cli.datasets.cells import UNLABELLED, Reading, Row
from cnnviz_cli.datasets.columns import NEVER_TRUTH, choose_reading, is_split
from cnnviz_cli.datasets.dataset import Dataset, Problem, Truth
from cnnviz_cli.datasets.folders import NO_PICTURE, folder_splits, passed_over
from cnnviz_cli.datasets.paths import FOREIGN, PictureIndex
from cnnviz_cli.datasets.table import Column, Table, read_table
from cnnviz_cli.images.find import Found
from cnnviz_cli.models.model import Model
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.text import counted


def from_table(
    images: Sequence[Found],
    model: Model,
    file: Path,
    truth_columns: Sequence[str] = (),
    path_column: str | None = None,
) -> Dataset:
    """Take each picture's truth from the rows of a table that name it.

    Args:
        images: The pictures, as they were found.
        model: The model whose classes or values the table should hold.
        file: The table.
        truth_columns: The headings of the truth, if the user gave them.
        path_column: The heading of the paths, if the user gave it.
    """
    pictures = [image for image in images if not image.error]
    if not pictures:
        return Dataset(images)
    unreadable = passed_over(images)
    index = PictureIndex([*pictures, *unreadable], file.parent)
    table = read_table(file, index, path_column)
    reading = choose_reading(table, model, truth_columns)
    others = [column for column in table.columns if column not in reading.columns]
    split = next(filter(is_split, others), None)
    rows_of, problems, elsewhere = _match_rows(table, index, split)
    multilabel = model.head.kind == "multilabel"
    if multilabel and not truth_columns:
        _refuse_denied_labels(table, reading, others, rows_of)

    truths, splits = {}, folder_splits(images)
    unreadable = [other for other in unreadable if other in rows_of]
    problems += [Problem("passed over", other, NO_PICTURE) for other in unreadable]
    for image in [*pictures, *unreadable]:
        if not (rows := rows_of.get(image)):
            problems.append(Problem("no row", image, f"{file.name} has no row for it."))
            continue
        in_splits = {split.cells[row] for row in rows} - {""} if split else set()
        truth = _united([reading.rows[row] for row in rows], multilabel and len(in_splits) < 2)
        if isinstance(truth, Truth) and not (multilabel or truth.values or len(truth.classes) == 1):
            count = len(truth.classes)
            truth = f"The model gives one class, and the row has {count}." if count else UNLABELLED
        if isinstance(truth, str):
            lines = " and ".join(str(table.lines[row]) for row in rows[:4])
            problems.append(
                Problem("unknown label", image, f"line {lines} of {file.name}: {truth}")
            )
        else:
            truths[image] = truth
        if len(in_splits) == 1:
            splits[image] = in_splits.pop()

    notices = []
    if reading.labels:
        notices.append(classes.naming_notice(reading.labels, f"the labels in {file.name}"))
    if any(any(column.cells) for column in others):
        notices.append(f"The truth is {reading} in {file.name}.")
    if elsewhere:
        notices.append(
            f"{file.name} has {counted(elsewhere, 'row')} for files that were not asked for."
        )
    facts = {
        column.heading: {image: column.cells[rows[0]] for image, rows in rows_of.items()}
        for column in others
        if column.heading and column is not split and not column.is_headed(NEVER_TRUTH)
    }
    return Dataset(images, file.name, truths, reading.labels, splits, facts, problems, notices)


def _match_rows(
    table: Table, index: PictureIndex, split: Column | None
) -> tuple[dict[Found, list[int]], list[Problem], int]:
    """Return each picture's rows, the rows without a file, and how many mean other files."""
    matches = [index.find(cell) if cell else [] for cell in table.paths.cells]
    if split:
        # The same name may occur in each split, so a row belongs to its own split's folder.
        names = {cell.casefold() for cell in split.cells}
        found = {image for pictures in matches for image in pictures or ()}
        folders = {image: _innermost(names, image) for image in found}
        own = [
            [image for image in pictures or () if not name or folders[image] in (None, name)]
            for pictures, name in zip(matches, map(str.casefold, split.cells), strict=True)
        ]
        # A missing file is a fault only in a split that was asked for.
        asked = {name for name, pictures in zip(split.cells, own, strict=True) if pictures}
        matches = [
            pictures or ([] if name in asked and before == [] else None)
            for pictures, before, name in zip(own, matches, split.cells, strict=True)
        ]
    rows_of, problems = defaultdict(list), []
    for row, pictures in enumerate(matches):
        if pictures and len(pictures) == 1:
            rows_of[pictures[0]].append(row)
        elif pictures is not None:
            cause = "names no picture."
            if pictures:
                cause = f"may mean any of {len(pictures)} pictures. Give more of its path."
            message = f"line {table.lines[row]} of {table.name} {cause}"
            problems.append(Problem("no file", _absent(table.paths.cells[row]), message))
    return dict(rows_of), problems, matches.count(None)


def _innermost(names: set[str], image: Found) -> str | None:
    folders = Path(os.path.abspath(image.given).casefold()).parts[-2 - image.relative.count("/") :]
    return next((folder for folder in reversed(folders[:-1]) if folder in names), None)


def _absent(cell: str) -> Found:
    """A stand-in for a row's missing file, which shows no path of another machine."""
    path = cell.replace("\\", "/")
    name = PurePosixPath(path).name
    return Found(name if FOREIGN.match(path) or path.startswith("~") else cell, name)


def _united(rows: Sequence[Row], each_adds_labels: bool) -> Row:
    """One truth from all of a picture's rows, or why there is none."""
    truths = {row for row in rows if isinstance(row, Truth)}
    if reasons := [row for row in rows if isinstance(row, str)]:
        return re.sub(r"'(?:[A-Za-z]:)?[/\\][^']*[/\\]", "'…/", reasons[0])
    if each_adds_labels:
        present = {index for truth in truths for index in truth.classes}
        doubtful = {index for truth in truths for index in truth.uncertain} - present
        return Truth(tuple(sorted(present)), tuple(sorted(doubtful)))
    return truths.pop() if len(truths) == 1 else "The rows disagree."


def _refuse_denied_labels(
    table: Table, reading: Reading, others: Sequence[Column], rows_of: dict[Found, list[int]]
) -> None:
    """A table with a row for each label may also list absent ones, as Open Images does."""
    for column in others:
        cells = {cell.lower().removesuffix(".0") for cell in column.cells}
        varies = any(len({column.cells[row] for row in rows}) > 1 for rows in rows_of.values())
        if varies and cells in ({"0", "1"}, {"false", "true"}, {"no", "yes"}):
            raise CnnvizError(
                f"In {table.name}, {column} may say that a row's label is absent. Keep only the "
                f"rows of labels that are present, or confirm {reading} with --truth-column."
            )
