"""What a row's other cells say: labels, ticks under class names, or numbers."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache

from cnnviz_cli.models.labels import Labels
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.text import counted
from cnnviz_cli.workflows.audit.table import Row, Table

Answer = tuple[float, ...]  # class indices, or a regression's values
Reader = Callable[[Row], Answer]

HEADING = re.compile(
    r"((true|ground|actual|gt)[ _-]?)?(label|class|classe|categor(y|ie)|truth|target|tag|value|y)"
    r"s?([ _-]?(name|id|index|[0-9]+))?",
    re.IGNORECASE,
)
YES, NO = {"1", "1.0", "1,0", "true", "yes", "x"}, {"0", "0.0", "0,0", "false", "no", ""}


def class_finder(labels: Labels) -> Callable[[str], int]:
    """Keras names classes after their folders, so 10 is a label before it is an index."""

    @cache
    def attempt(text: str) -> int | str:
        text = text if text in labels.names else re.sub(r"^([0-9]+)[.,]0+$", r"\1", text)
        try:
            return labels.by_name(text) if text in labels.names else labels.resolve(text)
        except CnnvizError as error:
            return str(error)

    def find(text: str) -> int:
        if isinstance(found := attempt(text), str):
            raise CnnvizError(found)
        return found

    return find


def knows(find: Callable[[str], object], text: str) -> bool:
    with suppress(CnnvizError):
        return find(text) is not None
    return False


def namings(table: Table, several: bool) -> list[list[str]]:
    """The lists of class names that the table may hold, each in Keras's order."""
    ticked = [table.header[c] for c in _ticked(table)] if table.header else []
    columns = _headed(table) or _filled(table)
    groups = [columns] if several else [[column] for column in columns]
    found = [ticked] if len(ticked) > 1 else []
    for group in groups:
        cells = {row.cells[column] for row in table.rows for column in group}
        pieces = {piece for cell in cells for piece in (_pieces(cell) if several else [cell])}
        found.append(sorted(pieces - {""}))
        if several:
            found.append(sorted({word for piece in pieces for word in piece.split()}))
    return found


def label_reader(table: Table, labels: Labels, several: bool) -> Reader:
    find = class_finder(labels)

    def classes_in(cell: str) -> list[int]:
        if knows(find, cell):
            return [find(cell)]
        words = (
            piece.split() if several and not knows(find, piece) else [piece]
            for piece in _pieces(cell)
        )
        return [find(word) for some in words for word in some]

    header = table.header or []
    named = {c: find(header[c]) for c in _filled(table) if header and knows(find, header[c])}
    if len(named) > 1 and named.keys() & _ticked(table):
        return lambda row: tuple(sorted(i for c, i in named.items() if _is_ticked(row.cells[c])))

    def understood(column: int) -> float:
        cells = [cell for row in table.rows if (cell := row.cells[column])]
        return sum(knows(classes_in, cell) for cell in cells) / len(cells)

    offered = _headed(table) or _filled(table)
    # Row numbers and measurements can pass for indices, so words are believed first.
    likely = [column for column in offered if understood(column) > 0.5]
    worded = [c for c in likely if not all(_is_number(row.cells[c] or "0") for row in table.rows)]
    columns = worded or likely or sorted(offered, key=understood)[-1:]
    return lambda row: tuple(sorted({i for c in columns for i in classes_in(row.cells[c])}))


def holds_values(table: Table, labels: Labels) -> bool:
    """Whether it has a measurement for each output, rather than classes."""
    with suppress(CnnvizError):
        return bool(value_reader(table, labels)) and len(_ticked(table)) < len(labels.names)
    return False


def value_reader(table: Table, labels: Labels) -> Reader:
    def number(cell: str) -> float:
        text = cell.replace(",", ".") if table.delimiter == ";" else cell
        if not _is_number(text):
            raise CnnvizError(f"'{cell}' is not a plain number, such as 1234.5.")
        return float(text)

    numeric = [
        column
        for column in _filled(table)
        if 2 * sum(knows(number, row.cells[column]) for row in table.rows) > len(table.rows)
        and not (table.header and table.header[column] == "")  # pandas's row numbers
    ]
    header, count = table.header or [], len(labels.names)
    named = [header.index(name) for name in labels.names if name in header]
    for columns in (named, numeric, _headed(table)):
        if len(columns) == count:
            return lambda row: tuple(number(row.cells[column]) for column in columns)
    raise CnnvizError(
        f"The model puts out {counted(count, 'value')}, but --truth has "
        f"{counted(len(numeric), 'column')} of numbers. "
        "Keep one column for each, written like 1234.5, or name the columns with --labels."
    )


def _pieces(cell: str) -> list[str]:
    """Of cat;dog, cat|dog, "cat, dog" or ['cat', 'dog']."""
    return [text for piece in re.split(r"[;|,\n]", cell) if (text := piece.strip(" \r[]'\""))]


def _is_number(text: str) -> bool:
    with suppress(ValueError):
        return math.isfinite(float(text))
    return False


def _is_ticked(cell: str) -> bool:
    if cell.lower() not in YES | NO:
        raise CnnvizError(f"'{cell}' under a class's name is neither 1 nor 0.")
    return cell.lower() in YES


def _filled(table: Table) -> list[int]:
    width = len(table.rows[0].cells) if table.rows else 0
    return [column for column in range(width) if any(row.cells[column] for row in table.rows)]


def _headed(table: Table) -> list[int]:
    return [c for c in _filled(table) if table.header and HEADING.fullmatch(table.header[c])]


def _ticked(table: Table) -> Sequence[int]:
    def mostly_ticks(column: int) -> bool:
        ticks = sum(row.cells[column].lower() in YES | NO for row in table.rows)
        return ticks > 0.9 * len(table.rows)

    return [column for column in _filled(table) if mostly_ticks(column)]
