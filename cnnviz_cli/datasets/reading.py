"""Reads a classifier's truth: from a table, whose rows are joined to the pictures, or from folders.

Each picture gets a truth or one problem, and each row without a picture is one problem.
"""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from cnnviz_cli.datasets.classes import Classes, naming_notice
from cnnviz_cli.datasets.columns import (
    NEVER_TRUTH,
    UNLABELLED,
    Reading,
    Row,
    choose_reading,
    class_over,
    tick,
)
from cnnviz_cli.datasets.dataset import Dataset, Problem, Truth
from cnnviz_cli.datasets.folders import NO_PICTURE, from_folders, passed_over
from cnnviz_cli.datasets.paths import PictureIndex, absent
from cnnviz_cli.datasets.splits import (
    SET_ASIDE,
    FolderSplits,
    are_splits,
    folders_of,
    is_split_name,
    side_of,
)
from cnnviz_cli.datasets.table import Table, listed, read_table
from cnnviz_cli.images.find import InputFile, distinct
from cnnviz_cli.models.model import Model
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.tables import Column, words
from cnnviz_cli.support.text import counted

SAYS_SPLIT = "((data ?(set)?|train test) )?(split|subset|partition)"
MAY_SAY_SPLIT = "set|usage|phase|mode|dataset|data set"
SPLIT_FLAG = "(is|in|for) (train|training|val|valid|validation|test)( image| set)?"
MOST_SPLITS = 10


def read_dataset(
    images: Sequence[InputFile] | Dataset,
    model: Model | Classes,
    table: Path | None = None,
    truth_columns: Sequence[str] = (),
    path_column: str | None = None,
) -> Dataset:
    """Return the pictures with their truth, from a table or else from their folders.

    Args:
        images: Files as they were found, or a data set that came from memory with its truth.
        model: The model whose classes the truth should name.
        table: The file given as --truth.
        truth_columns: The table's headings of the truth, if the user gave them.
        path_column: The table's heading of the paths, if the user gave it.
    """
    if (truth_columns or path_column) and not table:
        raise CnnvizError("--truth-column and --path-column need a table. Give it with --truth.")
    if isinstance(images, Dataset):
        return images
    if table:
        return _from_table(distinct(images), Classes.of(model), table, truth_columns, path_column)
    return from_folders(distinct(images), model)


def _from_table(
    images: Sequence[InputFile],
    classes: Classes,
    file: Path,
    truth_columns: Sequence[str],
    path_column: str | None,
) -> Dataset:
    if all(image.error for image in images):
        return Dataset(images)
    unreadable = passed_over(images)
    index = PictureIndex([*images, *unreadable], file.parent)
    table = read_table(file, index, path_column)
    split_column, row_splits = _splits_in(table, classes, truth_columns)
    reading = choose_reading(table, classes, truth_columns, split_column)
    others = [c for c in table.columns if c not in reading.columns and c is not split_column]
    rows_of, strays = _match_rows(table, index, row_splits)
    if classes.is_multilabel and not truth_columns:
        _refuse_denied_labels(table, reading, others, rows_of)
    files = [*images, *filter(rows_of.__contains__, unreadable)]
    is_class = (classes.named(reading.labels) if reading.labels else classes).has
    layout = FolderSplits(files, is_class)

    truths, also_trained, problems = {}, set(), list(strays.values())
    lost = {row: stray.image for row, stray in strays.items() if stray.is_fault}
    splits = {image: row_splits[row] for row, image in lost.items() if row_splits[row]}
    if not split_column:
        splits = layout.of_others(lost.values())
    has_training = "training" in map(side_of, set(row_splits))
    for number, image in enumerate(files):
        rows = rows_of.get(image, [])
        if held_out := [row for row in rows if side_of(row_splits[row]) == "held out"]:
            if any(side_of(row_splits[row]) == "training" for row in rows):
                also_trained.add(image)
            rows = held_out
        own = list(dict.fromkeys(filter(None, (row_splits[row] for row in rows))))
        if split := next(filter(side_of, own), own[0] if own else layout.splits.get(image)):
            splits[image] = split
        if image.error:
            continue
        if not rows:
            problems.append(Problem("no row", image, f"{file.name} has no row for it."))
            continue
        if split == SET_ASIDE:
            problems.append(Problem("set aside", image, f"{file.name} sets it aside."))
            continue
        truth = _united([reading.rows[row] for row in rows], classes, len(own) < 2)
        if has_training and not split:
            truth = f"It has no split under {split_column}."
        if isinstance(truth, Truth):
            truths[image] = truth
        if number >= len(images):
            problems.append(Problem("passed over", image, NO_PICTURE))
        elif isinstance(truth, str):
            lines = " and ".join(str(table.lines[row]) for row in rows[:4])
            message = f"line {lines} of {file.name}: {truth}"
            problems.append(Problem("unknown label", image, message))
    layout.require_clear(image for image in truths if not row_splits[rows_of[image][0]])

    notices = []
    if reading.labels:
        notices.append(naming_notice(reading.labels, f"the labels in {file.name}"))
    if split_column or any(any(column.cells) for column in others):
        notices.append(f"The truth is {reading} in {file.name}.")
    if unasked := sum(problem.cause == "not asked for" for problem in problems):
        notices.append(
            f"{file.name} has {counted(unasked, 'row')} for files that were not asked for."
        )
    facts = {
        column.heading: {image: column.cells[rows[0]] for image, rows in rows_of.items()}
        for column in others
        if column.heading and not column.is_headed(NEVER_TRUTH)
    }
    dataset = Dataset(images, file.name, truths, reading.labels, splits, facts, problems, notices)
    return replace(dataset, also_trained=frozenset(also_trained))


def _splits_in(
    table: Table, classes: Classes, truth_columns: Sequence[str]
) -> tuple[Column | None, Sequence[str]]:
    """Returns the column of splits, if there is one, and each row's split or a blank."""
    found: dict[Column, Sequence[str]] = {}
    # `is_train` is a class's column if the other classes have one too, or if there are only two.
    ticked = [column for column in table.columns if class_over(column, classes.labels) is not None]
    for column in table.columns:
        if column in ticked and (len(ticked) > 1 or classes.count == 2):
            continue
        names = set(column.cells) - {""}
        if not names or column.heading in truth_columns or classes.has(column.heading):
            continue
        flag = re.fullmatch(SPLIT_FLAG, words(column.heading))
        if flag and set(map(tick, names)) <= {0, 1}:  # such as fastai's `is_valid`
            sides = ("val", "train") if side_of(flag[2]) == "training" else ("train", flag[2])
            found[column] = [cell and sides[tick(cell) or 0] for cell in column.cells]
        elif column.is_headed(SAYS_SPLIT) or _holds_splits(column, names, classes):
            found[column] = [SET_ASIDE if words(c) == "set aside" else c for c in column.cells]
    if len({tuple(map(side_of, splits)) for splits in found.values()}) > 1:
        raise CnnvizError(
            f"It is not clear which column of {table.name} holds the splits: "
            f"{listed(list(found), ' or ')}. Keep one."
        )
    for column, splits in found.items():
        names = set(splits) - {"", SET_ASIDE}
        unclear = sorted(name for name in names if not side_of(name))
        are_folds = len(unclear) == len(names) and all(map(is_split_name, names))
        if unclear and len(names) > 1 and not are_folds:
            raise CnnvizError(
                f"It is not clear whether the model was trained on the split '{unclear[0]}' under "
                f"{column} in {table.name}. Write train, val, test or {SET_ASIDE} there."
            )
        return column, splits
    return None, [""] * len(table.lines)


def _holds_splits(column: Column, names: set[str], classes: Classes) -> bool:
    """Whether a column that is not headed `split` holds splits, and not classes or paths."""
    if len(names) > MOST_SPLITS or all(map(classes.has, names)):
        return False
    is_headed = column.is_headed(MAY_SAY_SPLIT) and any(map(side_of, names))
    return is_headed or are_splits(names - {SET_ASIDE})


def _match_rows(
    table: Table, index: PictureIndex, splits: Sequence[str]
) -> tuple[dict[InputFile, list[int]], dict[int, Problem]]:
    """Returns each picture's rows, and a problem for each row that has no picture."""
    cells = table.paths.cells
    names = {split.casefold() for split in set(splits)} - {""}
    found = dict(zip(cells, index.find(cells), strict=True))

    @cache
    def other_split(folder: str, depth: int, split: str) -> str | None:
        """The name of the split's folder that holds this one, if `split` has its own beside it."""
        path = Path(os.path.abspath(folder))
        for above in (path, *path.parents[:depth]):
            if (name := above.name.casefold()) in names:
                is_other = name != split.casefold() and os.path.isdir(above.parent / split)
                return name if is_other else None
        return None

    @cache
    def pictures_of(cell: str, split: str) -> Sequence[InputFile]:
        """The same name may occur in each split's folder, so a row keeps to its own."""
        if not side_of(split):
            return found[cell]
        folders = (
            other_split(os.path.dirname(x.given), x.relative.count("/"), split) for x in found[cell]
        )
        return [
            image
            for image, folder in zip(found[cell], folders, strict=True)
            if not folder or folder in re.split(r"[/\\]", cell.casefold()) or index.is_exact(cell)
        ]

    matches = list(map(pictures_of, cells, splits))
    asked = {split for split, pictures in zip(splits, matches, strict=True) if pictures}
    chose_split = all(side_of(folders_of(own[0])[0]) for own in matches if own)
    rows_of, strays = defaultdict(list), {}
    for row, (cell, split, pictures) in enumerate(zip(cells, splits, matches, strict=True)):
        if len(pictures) == 1:
            rows_of[pictures[0]].append(row)
            continue
        file, line = absent(cell, row), f"line {table.lines[row]} of {table.name}"
        # A bare name cannot be looked for, but a whole split may plainly not have been asked for.
        is_other_split = split not in {"", *asked} and (chose_split or side_of(split) == "training")
        if split == SET_ASIDE:
            strays[row] = Problem("set aside", file, f"{line} sets it aside.")
        elif pictures:
            cause = f"may mean any of {len(pictures)} pictures. Give more of its path."
            strays[row] = Problem("no file", file, f"{line} {cause}")
        elif is_other_split or found[cell] or index.exists(cell):
            strays[row] = Problem("not asked for", file, f"{line} is for another file.")
        else:
            strays[row] = Problem("no file", file, f"{line} names no picture.")
    return dict(rows_of), strays


def _united(rows: Sequence[Row], classes: Classes, in_one_split: bool) -> Row:
    """Returns one truth from all of a picture's rows, or why there is none."""
    truths = {row for row in rows if isinstance(row, Truth)}
    if reasons := [row for row in rows if isinstance(row, str)]:
        return re.sub(r"'(?:[A-Za-z]:)?[/\\][^']*[/\\]", "'…/", reasons[0])
    if classes.is_multilabel and in_one_split:
        present = {index for truth in truths for index in truth.classes}
        doubtful = {index for truth in truths for index in truth.uncertain} - present
        return Truth(tuple(sorted(present)), tuple(sorted(doubtful)))
    truth, *others = truths
    if others:
        return "The rows disagree."
    if classes.is_multilabel or truth.values or (count := len(truth.classes)) == 1:
        return truth
    return f"The model gives one class, and the row has {count}." if count else UNLABELLED


def _refuse_denied_labels(
    table: Table, reading: Reading, others: Sequence[Column], rows_of: dict[InputFile, list[int]]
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
