"""Reading a truth table into columns, and finding the column of paths by its content."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cnnviz_cli.datasets.paths import PictureIndex
from cnnviz_cli.images.find import EXTENSIONS, NO_PHOTOS
from cnnviz_cli.support.errors import CnnvizError, brief, did_you_mean
from cnnviz_cli.support.tables import Column, Rows, columns_of, split_rows

MAX_BYTES = 256 << 20
RIVAL_SHARE = 0.8  # a column that finds this share of the best one's pictures could be meant too
MAX_ROW = 1 << 20  # characters of a file that is one JSON object


@dataclass(frozen=True)
class Table:
    name: str
    lines: Sequence[int]
    paths: Column
    columns: Sequence[Column]  # all of the others
    decimal_comma: bool = False


def read_table(file: Path, index: PictureIndex, path_column: str | None = None) -> Table:
    """Read a CSV, TSV, JSON or JSON Lines file.

    Args:
        file: The table.
        index: The pictures that its rows should name.
        path_column: The heading or number of the column of paths, if the user gave it.
    """
    text = _text(file)
    if re.match(r"\s*(\[\s*)?\{\s*\"", text):
        delimiter, (header, rows) = "", _json_rows(text, file)
    else:
        delimiter, rows = _delimited_rows(text, index, file)
        header, rows = _split_header(rows, index)
    columns = columns_of(header, (row for _, row in rows))
    if path_column is None:
        paths = _path_column(columns, index, file)
    else:
        paths = column_named(columns, path_column, "--path-column")
    others = [column for column in columns if column is not paths]
    return Table(file.name, [line for line, _ in rows], paths, others, delimiter == ";")


def column_named(columns: Sequence[Column], name: str, option: str) -> Column:
    """The column with this heading, or with this number from 1."""
    matches = (
        [column for column in columns if column.heading == name]
        or [column for column in columns if column.heading.casefold() == name.strip().casefold()]
        or [column for column in columns if str(column.number) == name]
    )
    if len(matches) > 1:
        raise CnnvizError(f"Several columns are headed '{name}'. Give {option} a number, from 1.")
    if not matches:
        near = did_you_mean(name, [column.heading for column in columns if column.heading])
        raise CnnvizError(f"{option} '{name}' is none of {listed(columns)}.{near}")
    return matches[0]


def listed(things: Sequence[object], joined_by: str = ", ") -> str:
    return joined_by.join(map(str, things if len(things) < 9 else [*things[:8], "…"]))


def _text(file: Path) -> str:
    try:
        with file.open(encoding="utf-8-sig", newline="") as stream:
            text = stream.read(MAX_BYTES + 1)
    except UnicodeDecodeError:
        text = "\0"
    except OSError as error:
        raise CnnvizError(f"Cannot read --truth {file}: {brief(error)}.") from error
    if "\0" in text:
        raise CnnvizError(f"--truth {file} is not UTF-8 text. Save it as CSV UTF-8.")
    if len(text) > MAX_BYTES:
        raise CnnvizError(f"--truth {file} is larger than the limit of {MAX_BYTES >> 20} MB.")
    return text


def _json_rows(text: str, file: Path) -> tuple[list[str], Rows]:
    """One row for each object. Nested keys are joined by dots, and lists by semicolons."""

    def leaves(value: Any, key: str) -> Iterator[tuple[str, str]]:
        if isinstance(value, dict):
            for name, inner in value.items():
                yield from leaves(inner, f"{key}.{name}" if key else name)
        elif isinstance(value, list):
            for inner in value:
                yield from leaves(inner, key)
        elif value is not None:
            yield key, str(value).strip()

    # Parsing takes many times the file's size, so what can only be one row is refused first.
    if re.match(r"\s*\{", text) and not re.search(r"\}\s*\{", text):
        if re.search(r'"annotations"\s*:', text) and re.search(r'"images"\s*:', text):
            raise CnnvizError(
                f"--truth {file} is in COCO's format, which is for detectors. "
                "Give a table with a path and a label in each row."
            )
        if len(text) > MAX_ROW:
            raise CnnvizError(f"--truth {file} is one JSON object. Give one for each picture.")
    objects: list[tuple[int, dict[str, list[str]]]] = []
    decoder, position, line = json.JSONDecoder(), 0, 1
    try:
        while start := re.compile(r"\S").search(text, position):
            line += text.count("\n", position, start.start())
            value, position = decoder.raw_decode(text, start.start())
            for number, entry in (
                enumerate(value, 1) if isinstance(value, list) else [(line, value)]
            ):
                cells: dict[str, list[str]] = defaultdict(list)
                objects.append((number, cells))
                for key, cell in leaves(entry, ""):
                    cells[key].append(cell)
    except (ValueError, RecursionError) as error:
        raise CnnvizError(f"--truth {file} is not valid JSON: {brief(error)}.") from error
    header = list(dict.fromkeys(key for _, cells in objects for key in cells))
    return header, [(n, [";".join(cells[key]) for key in header]) for n, cells in objects]


def _delimited_rows(text: str, index: PictureIndex, file: Path) -> tuple[str, Rows]:
    """Split by whichever delimiter leaves the most rows with a cell that names a picture."""
    best: tuple[int, str, Rows] = (0, ",", [])
    for delimiter in (mark for mark in ",;\t| " if mark in text):
        if best[0] and delimiter in "| ":  # these also separate the labels within a cell
            break
        try:
            rows = [row for row in split_rows(text, delimiter) if not re.match("#( |$)", row[1][0])]
        except ValueError as error:
            raise CnnvizError(f"Cannot read --truth {file}: {error}.") from error
        votes = sum(len(row) > 1 and any(map(index.named, row)) for _, row in rows)
        if votes > best[0]:
            best = votes, delimiter, rows
    return best[1:]


def _split_header(rows: Rows, index: PictureIndex) -> tuple[list[str], Rows]:
    """The header is the fullest line above the first row that looks like data."""
    found = [index.count(c.cells) for c in columns_of([], (row for _, row in rows))]
    paths = found.index(max(found)) if found else 0

    def is_data(row: list[str]) -> bool:
        """A row whose picture is missing still has an extension, or an id that is mostly digits."""
        path = "".join(row[paths : paths + 1])
        is_id = len(row) > 1 and " " not in path and 4 * sum(map(str.isdigit, path)) > len(path)
        return is_id or bool(index.named(path)) or any(map(_has_extension, row))

    start = next((number for number, (_, row) in enumerate(rows) if is_data(row)), len(rows))
    header = max((row for _, row in rows[:start]), key=lambda row: sum(map(bool, row)), default=[])
    body = [(line, row) for line, row in rows[start:] if row != header]  # joined files repeat it
    while header and not header[-1]:
        header = header[:-1]
    # R and CelebA write no heading over the first column.
    is_short = header and all(len(row) == len(header) + 1 and row[-1] for _, row in body)
    if is_short and not (paths == 0 and re.search("(?i)image|file|path", header[0])):
        return ["", *header], body
    return header, body


def _has_extension(cell: str) -> bool:
    return bool(EXTENSIONS.fullmatch(os.path.splitext(cell)[1].lower()) or NO_PHOTOS.search(cell))


def _path_column(columns: Sequence[Column], index: PictureIndex, file: Path) -> Column:
    """The column whose cells find the most pictures."""
    found = {column: index.count(column.cells) for column in columns}
    most = max(found.values(), default=0)
    if not most:
        raise CnnvizError(
            f"No column of {file} names the pictures. Each row needs a path and a label, "
            "such as cats/1.jpg,cat."
        )
    # A bare 7 may mean 7.jpg, but may as well be a label or a row's number.
    worded = [c for c in columns if 2 * found[c] >= most and not "".join(c.cells).isdecimal()]
    pool = [column for column in worded if any(map(_has_extension, column.cells))]
    pool = pool or worded or list(columns)
    most = max(found[column] for column in pool)
    rivals = [column for column in pool if found[column] >= RIVAL_SHARE * most]
    # pandas and R add their own row numbers.
    rivals = [c for c in rivals if not c.is_headed("|index|unnamed 0")] or rivals
    if len({tuple(id(index.named(cell) or None) for cell in c.cells) for c in rivals}) > 1:
        raise CnnvizError(
            f"It is not clear which column of {file} names the pictures: "
            f"{listed(rivals, ' or ')}. Say which with --path-column."
        )
    if len(rivals) == 1:
        return rivals[0]
    # They give the same names, so take the one whose folders single out the most pictures.
    return max(rivals, key=lambda c: sum(len(found) == 1 for found in index.find(c.cells)))
