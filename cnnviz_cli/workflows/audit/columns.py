"""What a row's other cells say: labels, ticks under class names, or numbers."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache

from cnnviz_cli.models.labels import Labels
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.text import counted
from cnnviz_cli.workflows.audit import headings
from cnnviz_cli.workflows.audit.table import Row, Table

Answer = tuple[float, ...]  # class indices, or a regression's values
Reader = Callable[[Row], Answer]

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
    columns = _offered(table)
    # Unheaded, a column of sexes would name two classes as well as one of diagnoses.
    is_clear = _headed(table) or len(columns) == 1 or (several and not table.header)
    groups = [] if not is_clear else [columns] if several else [[column] for column in columns]
    found = [ticked] if len(ticked) > 1 else []
    for group in groups:
        cells = {row.cells[column] for row in table.rows for column in group}
        pieces = {piece for cell in cells for piece in (_pieces(cell) if several else [cell])}
        found.append(sorted(pieces - {""}))
        if several:
            found.append(sorted({word for piece in pieces for word in piece.split()}))
    return found


def label_reader(table: Table, labels: Labels, several: bool) -> Reader:
    """Refuses a table in which columns that disagree could each be the truth."""
    find = class_finder(labels)
    if ticks := _tick_reader(table, labels, several):
        return ticks

    def classes_in(cell: str) -> list[int]:
        if knows(find, cell):
            return [find(cell)]
        words = (
            piece.split() if several and not knows(find, piece) else [piece]
            for piece in _pieces(cell)
        )
        return [find(word) for some in words for word in some]

    def is_understood(column: int) -> bool:
        cells = [cell for row in table.rows if (cell := row.cells[column])]
        return 2 * sum(knows(classes_in, cell) for cell in cells) > len(cells)

    def agree(columns: Sequence[int]) -> bool:
        rows = ([row.cells[column] for column in columns] for row in table.rows)
        known = ([cell for cell in row if cell and knows(classes_in, cell)] for row in rows)
        return all(len({frozenset(classes_in(cell)) for cell in row}) < 2 for row in known)

    offered, headed = _offered(table), _headed(table)
    if not offered and (aside := _filled(table)):
        raise CnnvizError(
            f"--truth has no labels, only {_listed(table, aside)}. Head their column `truth`."
        )
    columns = list(filter(is_understood, offered)) or offered[: 1 if headed else None]
    # A data set's own `class_id` need not be the model's index.
    columns = [
        c for c in columns if table.header and headings.NAME.fullmatch(table.header[c])
    ] or columns
    is_list = several and bool(headed or not table.header)  # each column holds another label
    # Any count or code can pass for an index, so beside other columns numbers need a heading.
    is_vouched = (
        headed or is_list or any(_has_words(table, c) for c in filter(is_understood, columns))
    )
    if len(offered) > 1 and not (is_vouched and (is_list or agree(columns))):
        raise CnnvizError(
            f"It is not clear which column of --truth holds the labels: {_listed(table, offered)}. "
            "Head that one `truth`."
        )
    return lambda row: tuple(sorted({i for c in columns for i in classes_in(row.cells[c])}))


def _tick_reader(table: Table, labels: Labels, several: bool) -> Reader | None:
    """For a table of 1 and 0, with a column for each class."""
    find, count, header = class_finder(labels), len(labels.names), table.header or []
    named = {c: find(name) for c, name in enumerate(header) if knows(find, name)}
    if set(_headed(table)) - named.keys():
        return None
    worded = [c for c in named if not header[c].isdecimal()]  # pandas heads columns 0, 1, 2 too
    ticked = [column for column in _ticked(table) if column in _unreserved(table)]
    if len(named) > 1 and (len(worded) > 1 or named.keys() & ticked):
        pass
    elif worded and worded[0] in ticked:
        if count == 2 and not several:
            column = worded[0]
            return lambda row: (named[column] ^ (not _is_ticked(row.cells[column])),)
    elif several and len(ticked) > 1 and ticked == _offered(table) and not _has_gaps(table, ticked):
        named = {} if header or len(ticked) != count else {c: n for n, c in enumerate(ticked)}
    else:
        return None
    strays = [column for column in ticked if column not in named]
    lacking = [name for index, name in enumerate(labels.names) if index not in named.values()]
    if lacking and (several or strays):
        stray = f", and {_listed(table, strays)} is no class's name" * bool(strays)
        raise CnnvizError(
            f"--truth has no column for the class {lacking[0]}{stray}. "
            "Head a column of 1 and 0 with each class's name."
        )
    return lambda row: tuple(sorted(i for c, i in named.items() if _is_ticked(row.cells[c])))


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
        and not (table.header and headings.NOT_TRUTH.fullmatch(table.header[column]))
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
    """Beside a `true_label`, a plain `label` is somebody's answer."""
    for form in (headings.TRUTH, headings.LABEL):
        if found := [c for c in _filled(table) if table.header and form.fullmatch(table.header[c])]:
            return found
    return []


def _offered(table: Table) -> list[int]:
    """The columns that could hold the labels."""
    return _headed(table) or _unreserved(table) or ([] if table.header else _filled(table))


def _unreserved(table: Table) -> list[int]:
    """All but row numbers, predictions and splits."""

    def is_aside(column: int) -> bool:
        if table.header:
            return bool(headings.NOT_TRUTH.fullmatch(table.header[column]))
        cells = [row.cells[column] for row in table.rows]
        return len(cells) > 2 and cells == list(map(str, range(len(cells))))

    return [column for column in _filled(table) if not is_aside(column)]


def _has_words(table: Table, column: int) -> bool:
    return not all(_is_number(row.cells[column] or "0") for row in table.rows)


def _has_gaps(table: Table, columns: Sequence[int]) -> bool:
    return not all(row.cells[column] for row in table.rows for column in columns)


def _listed(table: Table, columns: Sequence[int]) -> str:
    """By their headings, or else by a cell."""
    cells = table.header or table.rows[0].cells
    return " or ".join(f"'{cells[column]}'" for column in columns[:5])


def _ticked(table: Table) -> list[int]:
    def mostly_ticks(column: int) -> bool:
        ticks = sum(row.cells[column].lower() in YES | NO for row in table.rows)
        return ticks > 0.9 * len(table.rows)

    return [column for column in _filled(table) if mostly_ticks(column)]
