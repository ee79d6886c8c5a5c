"""A spreadsheet of paths and labels, and which picture each row means."""

import csv
import io
import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from pathlib import Path, PurePosixPath, PureWindowsPath

from cnnviz_cli.images.find import EXTENSIONS, Found
from cnnviz_cli.support.errors import CnnvizError, brief
from cnnviz_cli.workflows.audit import headings
from cnnviz_cli.workflows.audit.headings import says

MAX_BYTES = 256 << 20
DELIMITERS = ",;\t "
TRIED_ROWS = 400  # spread over the file, to find the delimiter and the column of paths


@dataclass(frozen=True)
class Row:
    line: int
    path: str
    cells: list[str]  # the other columns
    pictures: list[Found]  # those that the path may mean
    elsewhere: bool  # it means a file that is not among the pictures


@dataclass(frozen=True)
class Table:
    header: list[str] | None  # of the other columns
    rows: list[Row]
    delimiter: str


def read_table(file: Path, images: Sequence[Found]) -> Table:
    text, index = _text(file), _Index(images, file.parent)
    best = (0, DELIMITERS[0], 0)
    for delimiter in DELIMITERS:
        lines = [cells for _, cells in _lines(text, delimiter, file) if len(cells) > 1]
        votes = _votes(lines, index)
        best = max([best, *((n, delimiter, c) for c, n in votes.items())], key=lambda one: one[0])
    votes_for_best, delimiter, column = best
    if not votes_for_best:
        raise CnnvizError(
            f"No column of {file} names the pictures. Each row needs a path and a label, "
            "such as cats/1.jpg,cat."
        )
    header, rows = None, list[Row]()
    for line, cells in _lines(text, delimiter, file):
        path, others = "".join(cells[column : column + 1]), cells[:column] + cells[column + 1 :]
        pictures, elsewhere = index.find(path) if path else ([], False)
        if not (rows or pictures or _is_picture(path) or _is_like_an_id(path)):
            # A title above it, and units below, fill fewer cells.
            header = max(header or [], [path, *others], key=lambda line: sum(map(bool, line)))
        elif [path, *others] != header:  # joined files repeat their header
            rows.append(Row(line, path, others, pictures, elsewhere))
    width = max(len(row.cells) for row in rows) if rows else 0
    for row in rows:
        row.cells.extend([""] * (width - len(row.cells)))
    names = [*header[1:], *[""] * width][:width] if header and any(header[1:]) else None
    return Table(names, rows, delimiter)


def _votes(lines: list[list[str]], index: "_Index") -> Counter[int]:
    """For each column, as that of the paths.

    A bare 1 may be 1.jpg, but may as well be a label, which recurs, or a row's number.
    """
    header, votes = lines[0] if lines else [], Counter[int]()
    tried = lines[:: len(lines) // TRIED_ROWS + 1]
    for column, cell in sorted({pair for cells in tried for pair in enumerate(cells)}):
        heading = "".join(header[column : column + 1])
        is_named = bool(cell and index.named(cell)) and not says(
            heading, headings.LABEL, headings.TRUTH
        )
        may_count_rows = not column and len(header) > 2 and says(heading, headings.ROW_NUMBER)
        weight = 1 if may_count_rows else 3 if says(heading, headings.PATH) else 2
        votes[column] += 8 * _is_picture(cell) + is_named * weight
    return votes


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


def _lines(text: str, delimiter: str, file: Path) -> list[tuple[int, list[str]]]:
    """R writes no heading over its row names, which would move every other one."""
    lines = list(_split(text, delimiter, file))
    if len(lines) > 1:
        first, rest = lines[0][1], [cells for _, cells in lines[1:]]
        is_short = all(len(cells) == len(first) + 1 and cells[-1] for cells in rest)
        is_header = not any(_is_picture(cell) or _is_like_an_id(cell) for cell in first)
        if (
            is_short
            and is_header
            and not (says(first[0], headings.PATH) and _is_picture(rest[0][0]))
        ):
            first.insert(0, "")
    return lines


def _split(text: str, delimiter: str, file: Path) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]) and cells[0][:2] != "# ":
                yield reader.line_num, stripped
    except csv.Error as error:
        raise CnnvizError(
            f"Cannot read --truth {file} at line {reader.line_num}: {brief(error)}. "
            "Look for a quotation mark that is never closed."
        ) from error


def _is_picture(cell: str) -> bool:
    return bool(EXTENSIONS.fullmatch(os.path.splitext(cell)[1].lower()))


def _is_like_an_id(cell: str) -> bool:
    """A name without its extension, rather than a heading."""
    return " " not in cell and sum(map(str.isdigit, cell)) > len(cell) / 4


def _key(path: str) -> str:
    return unicodedata.normalize("NFC", path.replace("\\", "/"))


class _Index:
    def __init__(self, images: Sequence[Found], beside: Path) -> None:
        self._real = cache(os.path.realpath)
        self._by_place: dict[str, Found] = {}
        self._by_name: dict[str, list[Found]] = defaultdict(list)
        for image in images:
            self._by_place[self._place(image.given)] = image
            name = _key(image.path.name).casefold()
            for known_as in {name, os.path.splitext(name)[0]}:
                self._by_name[known_as].append(image)
        searched = (image.given.removesuffix(image.relative) for image in images)
        self._roots = [str(beside), ""]
        self._searched = set(map(_key, searched))

    def named(self, path: str) -> list[Found]:
        return self._by_name.get(PurePosixPath(_key(path)).name.casefold(), [])

    def find(self, path: str) -> tuple[list[Found], bool]:
        """By its place, beside the table or here; else by the end of its path."""
        typed = _key(path)
        places = [os.path.join(root, typed) for root in self._roots]
        for place in map(self._place, places):
            if place in self._by_place:
                return [self._by_place[place]], False
        ending = os.path.normpath(typed).replace("\\", "/")
        for root in self._searched if len(self._searched) < 100 else ():
            if image := self._by_place.get(self._place(os.path.join(root, ending))):
                return [image, *self._same_under_other_roots(image)], False
        if any(map(os.path.isfile, places)):
            return [], True
        parts = PurePosixPath(ending.casefold()).parts[:-1]
        moved = ending.startswith("/") or bool(PureWindowsPath(ending).drive)

        def shared(image: Found) -> int:
            own = PurePosixPath(_key(os.path.abspath(image.given)).casefold()).parts[:-1]
            return sum(takewhile(bool, map(str.__eq__, own[::-1], parts[::-1])))

        # A path from another machine need only agree on the part under the folder searched.
        fits = {
            image: count
            for image in self.named(typed)
            if (count := shared(image)) >= (image.relative.count("/") if moved else len(parts))
        }
        return [image for image, count in fits.items() if count == max(fits.values())], False

    def _same_under_other_roots(self, image: Found) -> list[Found]:
        places = (self._place(os.path.join(root, image.relative)) for root in self._searched)
        found = (self._by_place.get(place) for place in places)
        return [other for other in found if other and other != image]

    def _place(self, path: str) -> str:
        folder, name = os.path.split(path)
        return _key(os.path.join(self._real(folder), name))
