"""Finding the columns that hold the truth: those whose cells or headings are the model's classes.

Content decides which columns qualify. A heading can only rule one out, as `prediction` does, or
choose among those that qualify. Whatever is still unclear is refused.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from cnnviz_cli.datasets import classes
from cnnviz_cli.datasets.dataset import Truth
from cnnviz_cli.datasets.table import Column, Table, column_named, listed
from cnnviz_cli.models.labels import SPLIT, Labels
from cnnviz_cli.models.model import Model
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.text import counted

NEVER_TRUTH = (
    r".*\b(y?pred(s|icted|ictions?)?|guess|y ?hat|k?fold|split|subset)\b.*|index|unnamed 0"
)
SAYS_TRUTH = r"(y )?true( label| class)?|(ground ?)?truth|actual( label| class)?"
SAYS_LABEL = rf"{SAYS_TRUTH}|(labels?|class(es)?|category|target|tags)( name| index| idx)?"
NO_LABEL = ("", "none", "no finding", "[]")
TICKS = {"true": 1, "yes": 1, "x": 1, "false": 0, "no": 0}
UNLABELLED = "It has no label."
Row = Truth | str  # or why the row has none


@dataclass(frozen=True)
class Reading:
    """One way to take the truth from a table."""

    columns: Sequence[Column]
    rows: Sequence[Row]
    by_name: bool  # the model's class names are in it; otherwise it only could be the classes
    labels: Labels | None = None  # the names that it gives to a model without any

    def __str__(self) -> str:
        first, *rest = self.columns
        return f"{first} to {rest[-1]}" if rest else str(first)

    def is_headed(self, pattern: str) -> bool:
        return self.columns[0].is_headed(pattern)


def is_split(column: Column) -> bool:
    cells = set(column.cells) - {""}
    is_headed = column.is_headed("split|subset|partition")
    return bool(cells) and (is_headed or all(map(SPLIT.fullmatch, cells)))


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
        if any(column.cells) and not column.is_headed(NEVER_TRUTH) and not is_split(column)
        if not _counts_rows(column, table)
    ]
    if classes.is_regression(model):
        binary = [] if len(columns) > 1 else list(_readings(columns, model, table))
        named = [reading for reading in binary if reading.labels]  # a lone bare unit may be a logit
        return named[0] if named else _values(columns, model.labels, table, bool(chosen))
    readings = list(_readings(columns, model, table))
    if len(chosen) > 1 and model.head.kind == "multilabel":
        readings += filter(None, [_cell_reading(columns, model)])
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
        single = [r for r in named if all(len(row.classes) < 2 for row in _truths(r))]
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


def _truths(reading: Reading) -> list[Truth]:
    return [row for row in reading.rows if isinstance(row, Truth)]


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
    if ticks := _tick_reading(columns, model, table):
        yield ticks
        columns = [column for column in columns if column not in ticks.columns]
    if multilabel and len(columns) > 1:  # a flag beside them is no list of labels
        columns = [column for column in columns if not _is_ticks(column)]
    singles = [reading for column in columns if (reading := _cell_reading([column], model))]
    # Several labels may be spread over columns: `label1`, `label2`, or with no header at all.
    stems = {_stem(reading.columns[0]) for reading in singles}
    spread = [column for column in columns if {_stem(column)} == stems]
    if multilabel and len(spread) > 1:
        yield from filter(None, [_cell_reading(spread, model)])
    else:
        yield from singles


def _stem(column: Column) -> str:
    return re.sub(r"\d+$", "", column.heading)


def _cell_reading(columns: Sequence[Column], model: Model) -> Reading | None:
    """Read cells that hold names, indices, lists of either, or a 1 or 0 for every class."""
    multilabel, labels = model.head.kind == "multilabel", model.labels
    rows = list(zip(*(column.cells for column in columns), strict=True))
    cells = {cell for row in rows for cell in row}
    pieces = {cell: _pieces(cell, labels, multilabel) for cell in cells}
    vectors = {
        cell: [_tick(text) for text in re.findall(r"[^\s,;|\[\]()]+", cell)] for cell in cells
    }
    filled = [vectors[cell] for cell in cells if cell]
    if len(columns) == 1 and filled and all(_is_vector(ticks, labels) for ticks in filled):
        present = {cell: tuple(i for i, tick in enumerate(vectors[cell]) if tick) for cell in cells}
        return Reading(columns, [Truth(present[c]) if c else UNLABELLED for (c,) in rows], True)

    texts = {text for some in pieces.values() for text in some}
    known, named = classes.classes_of(texts, labels), None
    is_fraction = any(re.fullmatch(r"-?\d*\.\d*[1-9]\d*(e.*)?", text) for text in texts)
    if len(known) < len(texts) and not is_fraction:
        words = {word for text in texts for word in text.split()} if multilabel else texts
        named = classes.as_labels(model, _in_order(texts)) or classes.as_labels(
            model, sorted(words)
        )
        if named:
            pieces = {cell: _pieces(cell, named, multilabel) for cell in cells}
            labels, known = named, {name: index for index, name in enumerate(named.names)}
        elif len(labels.names) == 2 and not known.keys() - {"1"} and None not in map(_tick, texts):
            known = {text: int(_tick(text) == 1) for text in texts}  # true and false, or ±1
    used = [text for row in rows for cell in row for text in pieces[cell]]
    by_name = any(classes.whole_number(t) is None and labels.find(t) is not None for t in known)
    if sum(text in known for text in used) <= (0.3 if by_name else 0.9) * len(used):
        return None

    @cache
    def read(row: tuple[str, ...]) -> Row:
        found = [text for cell in row for text in pieces[cell]]
        if unknown := [text for text in found if text not in known]:
            return why(unknown[0])
        return Truth(tuple(sorted({known[text] for text in found})))

    why: Callable[[str], str] = cache(lambda text: classes.why_unknown(text, labels))
    return Reading(columns, list(map(read, rows)), by_name and not named, named)


def _in_order(texts: set[str]) -> list[str]:
    """As scikit-learn and pandas number classes: numbers by size, and words by code point."""
    numbers = {text: n for text in texts if (n := classes.whole_number(text)) is not None}
    return sorted(texts, key=numbers.__getitem__) if len(numbers) == len(texts) else sorted(texts)


def _is_vector(ticks: Sequence[int | None], labels: Labels) -> bool:
    return len(ticks) == len(labels.names) > 1 and set(ticks) <= {0, 1}


def _pieces(cell: str, labels: Labels, multilabel: bool) -> list[str]:
    """Split `cat;dog`, `cat|dog`, `cat, dog`, `cat dog` and `['cat', 'dog']`."""
    if labels.find(cell) is not None or classes.whole_number(cell) is not None:
        return [cell]
    cell = re.sub(r'^\{\s*"choices"\s*:(.*)\}$', r"\1", cell, flags=re.DOTALL)  # Label Studio
    texts = list[str]()
    for piece in re.split(r"[;|\n]|(?<=['\"]),", cell):
        text = piece.strip(" \r[]'\"")
        for part in [text] if labels.find(text) is not None else re.split(r"\s*,\s*", text):
            words = part.split()
            are_classes = all(labels.find(word) is not None or word.isdecimal() for word in words)
            texts += words if are_classes and labels.find(part) is None else [part]
    blank = NO_LABEL if multilabel else ("",)
    return [text for text in texts if text.lower() not in blank or labels.find(text) is not None]


def _tick(cell: str) -> int | None:
    number = TICKS.get(cell.lower(), classes.whole_number(cell.rstrip(".")))
    return number if number in (-1, 0, 1) else None


def _is_ticks(column: Column) -> bool:
    """Whether it holds 1, 0, −1 or nothing, but for a few slips."""
    slips = {cell for cell in set(column.cells) if cell and _tick(cell) is None}
    return sum(cell in slips for cell in column.cells) <= 0.1 * len(column.cells)


def _tick_reading(columns: Sequence[Column], model: Model, table: Table) -> Reading | None:
    """Read a column of 1 and 0 for each class."""
    multilabel, labels = model.head.kind == "multilabel", model.labels
    # A class's column may be empty, and a class may be called `train` or `fold`.
    extra = [c for c in table.columns if labels.find(c.heading) is not None and not any(c.cells)]
    ticked = sorted({*filter(_is_ticks, columns), *extra}, key=lambda column: column.number)
    headed = {c: index for c in ticked if (index := labels.find(c.heading)) is not None}
    # With nothing but 1 and −1, as in CelebA, −1 is a no. Elsewhere, as in CheXpert, it is a doubt.
    signs = {_tick(cell) for c in table.columns if _is_ticks(c) for cell in set(c.cells)}
    signed = {_tick(cell) for c in headed or ticked for cell in set(c.cells)} <= {-1, 1}
    signed = signed and None not in signs

    def reading(indices: dict[Column, int], by_name: bool, named: Labels | None = None) -> Reading:
        @cache
        def read(cells: tuple[str, ...]) -> Row:
            if slips := [cell for cell in cells if cell and _tick(cell) is None]:
                return f"'{slips[0]}' under a class's name is neither 1 nor 0."
            ticks = dict(zip(indices.values(), map(_tick, cells), strict=True))
            present = tuple(sorted(index for index, tick in ticks.items() if tick == 1))
            doubtful = () if signed else tuple(i for i, tick in ticks.items() if tick == -1)
            if len(indices) == 1 and not multilabel and cells[0] and not (present or doubtful):
                return Truth((1 - next(iter(ticks)),))  # the other of two classes
            return Truth(present, doubtful if multilabel else ())

        rows = zip(*(column.cells for column in indices), strict=True)
        return Reading(list(indices), list(map(read, rows)), by_name, named)

    if len(headed) > 1 or (headed and len(labels.names) == 2):
        lacking = [name for i, name in enumerate(labels.names) if i not in headed.values()]
        if lacking and multilabel:
            raise CnnvizError(
                f"{table.name} has no column for the class {lacking[0]}. "
                "Head a column of 1 and 0 with each class's name."
            )
        return reading(headed, by_name=True)
    # Otherwise their order decides, if they are numbered from 0 or the model has no names.
    in_use = [column for column in ticked if 1 in map(_tick, set(column.cells))]
    group = next((g for g in (ticked, in_use) if len(g) == model.head.class_count > 1), [])
    numbered = [
        f"{_stem(column)}{place}" if column.heading else "" for place, column in enumerate(group)
    ]
    is_numbered = numbered == [c.heading for c in group] and len(set(map(_stem, group))) == 1
    named = None if is_numbered else classes.as_labels(model, [c.heading for c in group])
    if not (is_numbered or named):
        return None
    found = reading({column: index for index, column in enumerate(group)}, is_numbered, named)
    with_one_class = sum(len(row.classes) == 1 for row in _truths(found))
    return found if multilabel or with_one_class > 0.8 * len(found.rows) else None


def as_number(text: str) -> float | None:
    try:
        return number if math.isfinite(number := float(text)) else None
    except ValueError:
        return None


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
