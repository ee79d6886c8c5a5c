"""Finding the columns that hold the truth: those whose cells or headings are the model's classes.

Content decides which columns qualify. A heading can only rule one out, as `prediction` does, or
choose among those that qualify. Whatever is still unclear is refused.
"""

import re
from collections.abc import Iterator, Sequence

from cnnviz_cli.datasets import classes
from cnnviz_cli.datasets.cells import (
    UNLABELLED,
    Reading,
    Row,
    as_number,
    cell_reading,
    is_ticks,
    stem,
    tick_reading,
)
from cnnviz_cli.datasets.dataset import SPLIT_NAME, Truth
from cnnviz_cli.datasets.table import Column, Table, column_named, listed
from cnnviz_cli.models.labels import Labels
from cnnviz_cli.models.model import Model
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.text import counted

NEVER_TRUTH = (
    r".*\b(y?pred(s|icted|ictions?)?|guess|y ?hat|k?fold|split|subset)\b.*|index|unnamed 0"
)
SAYS_TRUTH = r"(y )?true( label| class)?|(ground ?)?truth|actual( label| class)?"
SAYS_LABEL = rf"{SAYS_TRUTH}|(labels?|class(es)?|category|target|tags)( name| index| idx)?"


def is_split(column: Column) -> bool:
    cells = set(column.cells) - {""}
    is_headed = column.is_headed("split|subset|partition")
    return bool(cells) and (is_headed or all(map(SPLIT_NAME.fullmatch, cells)))


def choose_reading(table: Table, model: Model, chosen: Sequence[str] = ()) -> Reading:
    """Return the one reading of the table that fits the model, or refuse with the candidates.

    Args:
        table: The table.
        model: The model whose classes or values it should hold.
        chosen: The headings that the user gave with --truth-column.
    """
    columns = [column_named(table.columns, name, "--truth-column") for name in chosen] or [
        column
        for column in table.columns
        if any(column.cells) and not is_split(column) and not _counts_rows(column, table)
        if not column.is_headed(NEVER_TRUTH) or model.labels.find(column.heading) is not None
    ]
    if classes.is_regression(model):
        binary = [] if len(columns) > 1 else list(_readings(columns, model, table))
        named = [reading for reading in binary if reading.labels]  # a lone bare unit may be a logit
        return named[0] if named else _values(columns, model.labels, table, bool(chosen))
    readings = list(_readings(columns, model, table))
    if len(chosen) > 1 and model.head.kind == "multilabel":
        readings += filter(None, [cell_reading(columns, model)])
    if chosen:
        readings = [reading for reading in readings if set(reading.columns) >= set(columns)]
    if not readings:
        advice = "Name the classes with --labels, or the column with --truth-column."
        if model.head.kind == "values":
            advice += " If the model's outputs are measurements, pass --output values."
        raise CnnvizError(
            f"The model's classes ({listed(model.labels.names)}) are not in {table.name}, which "
            f"has {listed(table.columns) or 'no other column'}. Indices count from 0. {advice}"
        )
    if chosen:
        return readings[0]
    rivals = _rivals(readings, columns, model)
    if not all(isinstance(rival, Reading) and _agree(rivals[0], rival) for rival in rivals):
        raise CnnvizError(
            f"It is not clear which column of {table.name} holds the truth: "
            f"{listed(rivals, ' or ')}. Say which with --truth-column."
        )
    usable = (rival for rival in rivals if isinstance(rival, Reading))
    return max(usable, key=lambda reading: sum(isinstance(row, Truth) for row in reading.rows))


def _rivals(
    readings: Sequence[Reading], columns: Sequence[Column], model: Model
) -> Sequence[Reading | Column]:
    """All that could be meant. Class names beat bare numbers, which may count anything."""
    if stated := [reading for reading in readings if reading.is_headed(SAYS_TRUTH)]:
        return stated
    labelled = [reading for reading in readings if reading.is_headed(SAYS_LABEL)]
    if named := [reading for reading in readings if reading.by_name]:
        # Ticks that give some pictures two classes are not the truth of a model that picks one.
        single = [r for r in named if all(len(row.classes) < 2 for row in r.truths)]
        named = named if model.head.kind == "multilabel" else single or named
        if any(reading.by_name for reading in labelled):
            return named
        return [*named, *(reading for reading in labelled if not _recodes(reading, named[0]))]
    if labelled:
        return labelled
    used = {column for reading in readings for column in reading.columns}
    few = range(2, model.head.class_count + 1)
    others = [c for c in columns if c not in used and len(set(c.cells) - {""}) in few]
    return [
        *readings,
        *(c for c in others if any(as_number(cell or "0") is None for cell in c.cells)),
    ]


def _pairs(first: Reading, second: Reading) -> set[tuple[Truth, Truth]]:
    rows = zip(first.rows, second.rows, strict=True)
    return {(a, b) for a, b in rows if isinstance(a, Truth) and isinstance(b, Truth)}


def _agree(first: Reading | Column, second: Reading) -> bool:
    return isinstance(first, Reading) and all(a == b for a, b in _pairs(first, second))


def _recodes(first: Reading, second: Reading) -> bool:
    """Whether they differ only in their numbering, as a data set's own class ids may."""
    pairs = _pairs(first, second)
    return len(pairs) == len({a for a, _ in pairs}) == len({b for _, b in pairs})


def _counts_rows(column: Column, table: Table) -> bool:
    counting = list(map(str, range(len(column.cells))))
    return not column.heading and len(table.columns) > 1 and list(column.cells) == counting


def _readings(columns: Sequence[Column], model: Model, table: Table) -> Iterator[Reading]:
    """Every way in which these columns could hold the model's classes."""
    multilabel = model.head.kind == "multilabel"
    if ticks := tick_reading(columns, model, table):
        yield ticks
        columns = [column for column in columns if column not in ticks.columns]
    if multilabel and len(columns) > 1:  # a flag beside them is no list of labels
        columns = [column for column in columns if not is_ticks(column)]
    singles = [reading for column in columns if (reading := cell_reading([column], model))]
    # Several labels may be spread over columns: `label1`, `label2`, or with no header at all.
    stems = {stem(reading.columns[0]) for reading in singles}
    spread = [column for column in columns if {stem(column)} == stems]
    if multilabel and len(spread) > 1:
        yield from filter(None, [cell_reading(spread, model)])
    else:
        yield from singles


def _values(columns: Sequence[Column], labels: Labels, table: Table, chosen: bool) -> Reading:
    """Read a regression's values: a column for each output, in order or headed by its label."""
    # Even a few or badly written numbers count, so that no other column takes their place.
    numeric = [
        column
        for column in columns
        if any(as_number(re.sub("[, %]", "", cell)) is not None for cell in column.cells)
    ]
    headed = {i: column for column in numeric if (i := labels.find(column.heading)) is not None}
    stated = [] if chosen else [column for column in numeric if column.is_headed(SAYS_LABEL)]

    def read(cells: Sequence[str]) -> Row:
        numbers = [as_number(c.replace(",", ".") if table.decimal_comma else c) for c in cells]
        for cell, number in zip(cells, numbers, strict=True):
            if number is None:
                return f"'{cell}' is not a plain number, such as 1234.5." if cell else UNLABELLED
        return Truth(values=tuple(number or 0.0 for number in numbers))

    for used in ([headed[index] for index in sorted(headed)], stated or numeric):
        if len(used) == len(labels.names) and all(used[i] is c for i, c in headed.items()):
            rows = zip(*(column.cells for column in used), strict=True)
            return Reading(used, list(map(read, rows)), by_name=bool(headed))
    raise CnnvizError(
        f"The model puts out {counted(len(labels.names), 'value')}, and {table.name} has "
        f"{counted(len(numeric), 'column')} of numbers: {listed(numeric) or 'none'}. "
        "Give --truth-column for each value, in order."
    )
