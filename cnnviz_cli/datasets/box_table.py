"""Reads a table with a row for each box, and joins any one file's entries to the pictures."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from cnnviz_cli.datasets.classes import whole_number
from cnnviz_cli.datasets.dataset import Problem
from cnnviz_cli.datasets.folders import NO_PICTURE, passed_over
from cnnviz_cli.datasets.objects import Annotations, Objects, box_row, inclusive
from cnnviz_cli.datasets.paths import PictureIndex, absent
from cnnviz_cli.datasets.reading import SAYS_SPLIT
from cnnviz_cli.datasets.splits import side_of
from cnnviz_cli.datasets.table import Table, column_named, listed, read_table
from cnnviz_cli.images.find import InputFile
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.errors import CnnvizError, brief
from cnnviz_cli.support.tables import Column
from cnnviz_cli.support.text import counted

CORNERS = (
    "x ?min|min ?x|x ?1|left",
    "y ?min|min ?y|y ?1|top",
    "x ?max|max ?x|x ?2|right",
    "y ?max|max ?y|y ?2|bottom",
)
SIDES = ("w|width", "h|height")
PICTURE_SIDES = ("((image|img) )?width", "((image|img) )?height")
SAYS_CLASS = "(class|label|category)( ?(name|id))?|name|(.* )?type"


def has_boxes(file: Path) -> bool:
    """Whether a table starts with the headings of a box's corner."""
    try:
        with file.open(encoding="utf-8-sig", errors="replace") as stream:
            cells = re.split("[,;\t\n]", stream.read(4000))
    except OSError:  # the reader of tables says why
        return False
    columns = [Column(0, cell, ()) for cell in cells]
    return all(_headed(columns, f"(b?box )?({pattern})") for pattern in CORNERS[:2])


def read_box_table(
    images: Sequence[InputFile], file: Path, class_columns: Sequence[str], path_column: str | None
) -> Annotations:
    """A row that has only a path stands for a picture without objects."""
    unreadable = passed_over(images)
    index = PictureIndex([*images, *unreadable], file.parent)
    table = read_table(file, index, path_column)
    box, has_sides = _box_columns(table)
    others = [column for column in table.columns if column not in box]
    sides = [column for pattern in PICTURE_SIDES for column in _headed(others, pattern)[:1]]
    splits = _headed(others, SAYS_SPLIT)[:1]
    labels = _class_column(table, [c for c in others if c not in (*sides, *splits)], class_columns)
    texts = sorted(set(labels) - {""})
    numbers = {text: n for text in texts if (n := whole_number(text)) is not None}
    names = {} if len(numbers) == len(texts) else dict(enumerate(texts))
    numbers = {name: number for number, name in names.items()} or numbers

    def number(column: Column, row: int) -> float:
        cell = column.cells[row]
        try:
            return float(cell.replace(",", ".") if table.decimal_comma else cell)
        except ValueError:
            raise ValueError(f"line {table.lines[row]} has no number under {column}") from None

    def objects(rows: Sequence[int]) -> Objects:
        found = []
        for row in (row for row in rows if any(column.cells[row] for column in box)):
            if not labels[row]:
                raise ValueError(f"line {table.lines[row]} has no class")
            x, y, z, w = (number(column, row) for column in box)
            edges = [x, y, x + z, y + w] if has_sides else inclusive(x, y, z, w)
            found.append(box_row(edges, numbers[labels[row]]))
        size = [whole_number(column.cells[rows[0]]) or 0 for column in sides]
        return Objects.of(found, Size(*size) if len(size) == 2 and min(size) > 0 else None)

    rows_of = defaultdict(list)
    for row, cell in enumerate(table.paths.cells):
        rows_of[cell].append(row)
    listing = [(cell, partial(objects, rows)) for cell, rows in rows_of.items()]
    split_of: dict[InputFile, str] = {}
    for column in splits:
        for rows, pictures in zip(rows_of.values(), index.find(list(rows_of)), strict=True):
            if len(own := {column.cells[row] for row in rows}) > 1 or not all(map(side_of, own)):
                raise CnnvizError(
                    f"Line {table.lines[rows[0]]} of {table.name}: each picture needs one split "
                    f"under {column}, such as train, val or test."
                )
            split_of |= dict.fromkeys(pictures, own.pop())
    found = joined(images, unreadable, file, listing)
    return replace(found, names=names, is_numbered=not names, splits=split_of)


def _headed(columns: Sequence[Column], pattern: str) -> list[Column]:
    return [column for column in columns if column.is_headed(pattern)]


def _box_columns(table: Table) -> tuple[list[Column], bool]:
    """Returns the four columns, and whether the last two are the box's width and height."""
    for patterns in (CORNERS, (*CORNERS[:2], *SIDES)):
        found = [_headed(table.columns, f"(b?box )?({pattern})") for pattern in patterns]
        if all(len(columns) == 1 for columns in found):
            return [column for (column,) in found], patterns != CORNERS
    raise CnnvizError(
        f"{table.name} does not say where its boxes are, in {listed(table.columns)}. Head their "
        "columns xmin, ymin, xmax and ymax, or left, top, width and height, in pixels."
    )


def _class_column(table: Table, others: Sequence[Column], chosen: Sequence[str]) -> Sequence[str]:
    if not others:
        return ["0"] * len(table.lines)
    columns = [column_named(others, name, "--truth-column") for name in chosen]
    if len(columns := columns or _headed(others, SAYS_CLASS)) != 1:
        raise CnnvizError(
            f"It is not clear which column of {table.name} holds the classes: "
            f"{listed(columns or others, ' or ')}. Name one with --truth-column."
        )
    return columns[0].cells


def joined(
    images: Sequence[InputFile],
    unreadable: Sequence[InputFile],
    path: Path,
    listing: Sequence[tuple[str, Callable[[], Objects]]],
    home: InputFile | None = None,
) -> Annotations:
    """Matches a file's entries to the pictures.

    Args:
        images: The pictures.
        unreadable: The files among them that are no pictures.
        path: The file.
        listing: Each entry's path, and a function that reads its objects.
        home: A picture in the folder where missing ones belong.
    """
    files = [file for file, _ in listing]
    index = PictureIndex([*images, *unreadable], path.parent)
    entries_of, problems, matches = defaultdict(list), [], index.find(files)
    matched = [own[0] for own in matches if own]
    if len({os.path.dirname(image.given) for image in matched}) == 1:
        home = matched[0]
    for number, (file, pictures) in enumerate(zip(files, matches, strict=True)):
        missing = absent(file, number)
        if home and "/" not in missing.relative:  # its folder gives its split
            relative = home.relative.removesuffix(home.path.name) + missing.relative
            missing = InputFile(home.root + relative, relative, row=number)
        if len(pictures) == 1:
            entries_of[pictures[0]].append(listing[number][1])
        elif not pictures and index.exists(file):
            problems.append(Problem("not asked for", missing, f"{path.name} lists it."))
        else:
            cause = f"{len(pictures)} pictures have that name" if pictures else "it is missing"
            message = f"{path.name} lists it, but {cause}."
            problems.append(Problem("no file", missing, message))
    problems += [Problem("passed over", x, NO_PICTURE) for x in unreadable if entries_of.pop(x, 0)]
    objects = {}
    for image in [*entries_of, *(image for image in images if image not in entries_of)]:
        if image.error:
            continue
        if len(own := entries_of.get(image, [])) != 1:
            cause = "lists it more than once" if own else "does not list it"
            problems.append(Problem("no row", image, f"{path.name} {cause}."))
            continue
        try:
            objects[image] = own[0]()
        except (KeyError, TypeError, ValueError) as error:
            cause = f"an annotation lacks {error}" if isinstance(error, KeyError) else brief(error)
            problems.append(Problem("unknown label", image, f"in {path.name}, {cause}."))
    unasked = sum(problem.cause == "not asked for" for problem in problems)
    notice = f"{path.name} also lists {counted(unasked, 'file')} that you did not ask for."
    return Annotations(path.name, objects, {}, problems, [notice] if unasked else [])
