"""From a row's cells to its answer: labels, ticks under class names, or numbers.

A table in which columns that disagree could each be the truth is refused.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from cnnviz_cli.models.labels import Labels
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.text import counted
from cnnviz_cli.workflows.audit import headings
from cnnviz_cli.workflows.audit.cells import NO, class_finder, is_number, is_ticked, knows, pieces
from cnnviz_cli.workflows.audit.columns import Columns
from cnnviz_cli.workflows.audit.table import Row

Answer = tuple[float, ...]  # class indices, or a regression's values
NO_LABEL = ("none", "no finding")


@dataclass(frozen=True)
class Reader:
    used: Sequence[int]
    of_cells: Callable[[list[str]], Answer]

    def __call__(self, row: Row) -> Answer:
        return self.of_cells([row.cells[column] for column in self.used])


def namings(columns: Columns, several: bool) -> list[list[str]]:
    """The lists of class names that the table may hold: its ticks' headings, or sorted labels."""
    ticked = [columns.header[c] for c in columns.ticked if columns.header and c in columns.offered]
    found, offered = [ticked] if len(ticked) > 1 else [], columns.offered
    # Unheaded, a column of sexes would name two classes as well as one of diagnoses.
    if not (columns.headed or len(offered) == 1 or (several and not columns.header)):
        return found
    for group in [offered] if several else [[column] for column in offered]:
        cells = {cell for column in group for cell in columns.cells[column]}
        names = {name for cell in cells for name in (pieces(cell) if several else [cell])}
        found.append(sorted(names - {""}))
        if several:
            found.append(sorted(name for name in names if name.lower() not in NO_LABEL))
            found.append(sorted({word for name in names for word in name.split()}))
    return found


def label_reader(columns: Columns, labels: Labels, several: bool) -> Reader:
    if ticks := _tick_reader(columns, labels, several):
        return ticks
    find = class_finder(labels)

    def classes_in(cell: str) -> set[int]:
        if knows(find, cell):
            return {find(cell)}
        if several and cell.lower() in NO_LABEL:
            return set()
        words = (one.split() if several and not knows(find, one) else [one] for one in pieces(cell))
        return {find(word) for some in words for word in some}

    used = _label_columns(columns, classes_in, several)
    if several:
        _refuse_absent_labels(columns, used)
    return Reader(used, lambda cells: tuple(sorted(set[int]().union(*map(classes_in, cells)))))


def _label_columns(
    columns: Columns, classes_in: Callable[[str], set[int]], several: bool
) -> list[int]:
    def is_understood(column: int) -> bool:
        cells = list(filter(None, columns.cells[column]))
        return 2 * sum(knows(classes_in, cell) for cell in cells) > len(cells)

    def agree(row: Sequence[str]) -> bool:
        return len({frozenset(classes_in(c)) for c in row if c and knows(classes_in, c)}) < 2

    offered, headed = columns.offered, columns.headed
    if columns.filled and not offered:
        raise CnnvizError(
            f"--truth has no labels, only {columns.listed(columns.filled)}. "
            "Head their column `truth`."
        )
    if len(offered) < 2:
        return offered
    understood = list(filter(is_understood, offered))
    if several and (headed or not columns.header):  # each column holds another label
        return sorted({*understood, *set(headed) & set(columns.saying(r".*\d"))}) or offered
    # A data set's own `class_id` need not be the model's index.
    used = [c for c in columns.saying(headings.NAME) if c in understood] or understood or headed[:1]
    # Any count or code can pass for an index, so beside other columns numbers need a heading.
    is_vouched = headed or any(map(columns.has_words, used))
    if not is_vouched or not all(map(agree, zip(*(columns.cells[c] for c in used), strict=True))):
        raise CnnvizError(
            f"It is not clear which column of --truth holds the labels: {columns.listed(offered)}. "
            "Head that one `truth`, or name the classes with --labels."
        )
    return used


def _refuse_absent_labels(columns: Columns, used: Sequence[int]) -> None:
    """A table with a row for each label may list those that a picture lacks too."""
    rows = columns.table.rows
    repeats = len({row.path for row in rows}) < len(rows)
    for column in columns.ticked:
        may_deny = column in columns.saying(headings.CERTAINTY) or (repeats and column not in used)
        if may_deny and columns.header and any(c.lower() in NO for c in columns.cells[column]):
            raise CnnvizError(
                f"In --truth, {columns.listed([column])} may say that a row's label is absent. "
                "Keep only the rows of labels that are present, and remove that column."
            )


def _tick_reader(columns: Columns, labels: Labels, several: bool) -> Reader | None:
    """For a table of 1 and 0, with a column for each class."""
    named, ticked, count = _named(columns, labels), columns.ticked, len(labels.names)
    if set(columns.headed) - named.keys():
        return None
    worded = [c for c in named if not columns.header[c].isdecimal()]  # pandas heads by numbers too
    is_all_ticks = ticked == columns.offered and all(all(columns.cells[c]) for c in ticked)
    if several and not columns.header and is_all_ticks and len(ticked) == count:
        named = dict(zip(ticked, range(count), strict=True))
    elif not several and count == 2 and len(named) == 1 and set(worded) & set(ticked):
        return Reader(worded, lambda cells: (named[worded[0]] ^ (not is_ticked(cells[0])),))
    elif not (
        len(worded) > 1
        or set(named if len(named) > 1 else worded) & set(ticked)
        or (several and is_all_ticks and len(ticked) > 1)
    ):
        return None
    strays = [column for column in ticked if column not in named]
    lacking = [name for index, name in enumerate(labels.names) if index not in named.values()]
    if lacking and (several or strays):
        stray = f", and {columns.listed(strays)} is no class's name" * bool(strays)
        raise CnnvizError(
            f"--truth has no column for the class {lacking[0]}{stray}. "
            "Head a column of 1 and 0 with each class's name."
        )

    def of_cells(cells: list[str]) -> Answer:
        pairs = zip(named.values(), cells, strict=True)
        return tuple(sorted(index for index, cell in pairs if is_ticked(cell)))

    return Reader(list(named), of_cells)


def _named(columns: Columns, labels: Labels) -> dict[int, int]:
    """The class that each column's heading names."""
    find = class_finder(labels)
    return {column: find(name) for column, name in enumerate(columns.header) if knows(find, name)}


def holds_values(columns: Columns, labels: Labels) -> bool:
    """Whether it has a measurement for each output, rather than classes."""
    count = len(labels.names)
    with suppress(CnnvizError):
        used = value_reader(columns, labels).used
        return set(columns.headed) <= set(used) and len(columns.ticked) < count
    return False


def value_reader(columns: Columns, labels: Labels) -> Reader:
    def number(cell: str) -> float:
        text = cell.replace(",", ".") if columns.table.delimiter == ";" else cell
        if not is_number(text):
            raise CnnvizError(f"'{cell}' is not a plain number, such as 1234.5.")
        return float(text)

    def has_numbers(column: int) -> bool:
        """Even if few, or badly written: another column must not take its place."""
        return any(is_number(re.sub("[, %]", "", cell)) for cell in columns.cells[column])

    numeric = [c for c in columns.filled if c not in columns.aside and has_numbers(c)]
    named = {i: c for c, i in _named(columns, labels).items() if not columns.header[c].isdecimal()}
    by_name = [named[index] for index in sorted(named)]
    headed = [column for column in columns.headed if column in numeric]
    for used in (by_name, headed or numeric):
        if len(used) == len(labels.names) and all(used[i] == c for i, c in named.items()):
            return Reader(used, lambda cells: tuple(map(number, cells)))
    raise CnnvizError(
        f"The model puts out {counted(len(labels.names), 'value')}, and --truth has "
        f"{counted(len(numeric), 'column')} of numbers. Keep one for each, in order and written "
        "like 1234.5, or name the columns with --labels."
    )
