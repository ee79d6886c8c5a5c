"""Delimited text as rows and columns, for tables of truth and for tables of class names."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest

Rows = list[tuple[int, list[str]]]  # each with its line number


@dataclass(frozen=True, eq=False)
class Column:
    number: int  # from 1
    heading: str
    cells: Sequence[str]

    def __str__(self) -> str:
        return f"'{self.heading}'" if self.heading else f"column {self.number}"

    def is_headed(self, pattern: str) -> bool:
        """Whether the pattern matches the whole heading, written as `words` writes it."""
        return bool(re.fullmatch(pattern, words(self.heading)))


def words(name: str) -> str:
    """Returns `TrainSet`, `train_set` or `train.set` as `train set`."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).lower()


def split_rows(text: str, delimiter: str) -> Rows:
    """Returns the rows that hold anything, with their cells stripped. Raises ValueError."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise ValueError(
            f"line {reader.line_num} is too long. Look for a quotation mark that is never closed"
        ) from error
    return [(line, row) for line, row in rows if any(row)]


def columns_of(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[Column]:
    """Turns rows into columns. A short row or header is filled with blanks."""
    cells = zip_longest(header, *rows, fillvalue="")
    return [Column(number, first, rest) for number, (first, *rest) in enumerate(cells, 1)]
