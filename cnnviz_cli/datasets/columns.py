"""Finds the columns of a table that hold the truth, and reads their cells as a model's classes.

Every column whose cells or headings could be the classes gives a `Reading`. If the readings agree,
that is the truth. If they differ, the user is asked.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from cnnviz_cli.datasets.classes import Classes, classes_of, whole_number, why_unknown
from cnnviz_cli.datasets.dataset import Truth
from cnnviz_cli.datasets.splits import NEGATION
from cnnviz_cli.datasets.table import Table, column_named, listed
from cnnviz_cli.models.labels import Labels
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.tables import Column, words
from cnnviz_cli.support.text import counted

NEVER_TRUTH = (
    r".*\b(y?pred(s|icted|ictions?)?|guess|y ?hat|k?fold|split|subset)\b.*|index|unnamed 0"
)
BOOKKEEPING = "group|annotator|.* by"  # such as Label Studio's `completed_by`
SAYS_LABEL = (
    r"((y|true|actual|gt) )?(labels?|class(es)?|category|target|tags)( name| index| idx| id)?"
    r"|(y )?true|(ground ?)?truth|actual|gt"
)
FLAG = r"(is|has|contains|shows) (.+)|(.+) (present|flag)"
NO_LABEL = ("", "none", "no finding", "[]")
TICKS = {"true": 1, "yes": 1, "x": 1, "false": 0, "no": 0}
UNLABELLED = "It has no label."
Row = Truth | str  # or why the row has none


@dataclass(frozen=True, eq=False)
class Reading:
    """One way to take the truth from a table."""

    columns: Sequence[Column]
    rows: Sequence[Row]
    by_name: bool  # the model's class names are in it; otherwise it only could be the classes
    labels: Labels | None = None  # the names that it gives to a model without any

    def __str__(self) -> str:
        first, *rest = self.columns
        return f"{first} to {rest[-1]}" if rest else str(first)

    @property
    def truths(self) -> list[Truth]:
        return [row for row in self.rows if isinstance(row, Truth)]


def choose_reading(
    table: Table, classes: Classes, chosen: Sequence[str] = (), split: Column | None = None
) -> Reading:
    """Returns the one reading of the table that fits the model, or refuses with the candidates.

    Args:
        table: The table.
        classes: The classes or values that it should hold.
        chosen: The headings that the user gave with --truth-column.
        split: Its column of splits.
    """
    columns = [column_named(table.columns, name, "--truth-column") for name in chosen] or [
        column
        for column in table.columns
        if any(column.cells) and column is not split and not _counts_rows(column, table)
        if not column.is_headed(f"{NEVER_TRUTH}|{BOOKKEEPING}") or classes.has(column.heading)
    ]
    if classes.is_regression:
        binary = [] if len(columns) > 1 else list(_readings(columns, classes, table))
        named = [reading for reading in binary if reading.labels]  # a lone bare unit may be a logit
        return named[0] if named else _values(columns, classes.labels, table, bool(chosen))
    readings = list(_readings(columns, classes, table))
    if len(chosen) > 1 and classes.is_multilabel:
        readings += filter(None, [_cell_reading(columns, classes)])
    if chosen:
        readings = [reading for reading in readings if set(reading.columns) >= set(columns)]
    if not readings:
        advice = "Name the classes with --labels, or the column with --truth-column."
        if classes.is_bare:
            advice += " If the model's outputs are measurements, pass --output values."
        raise CnnvizError(
            f"The model's classes ({listed(classes.labels.names)}) are not in {table.name}, which "
            f"has {listed(table.columns) or 'no other column'}. Indices count from 0. {advice}"
        )
    best, rivals = (readings[0], []) if chosen else _with_rivals(readings, columns, classes)
    if rivals:
        raise CnnvizError(
            f"It is not clear which column of {table.name} holds the truth: "
            f"{listed([best, *rivals], ' or ')}. Say which with --truth-column."
        )
    _refuse_unclear_flag(best, classes, table, bool(chosen))
    return best


def _with_rivals(
    readings: Sequence[Reading], columns: Sequence[Column], classes: Classes
) -> tuple[Reading, list[Reading | Column]]:
    """Returns one reading, and whatever else could be the truth and would give other figures."""
    if not classes.is_multilabel:  # ticks that give a picture two classes cannot be its one class
        readings = [r for r in readings if all(len(t.classes) < 2 for t in r.truths)] or readings
    claimed = [r for r in readings if r.by_name or r.columns[0].is_headed(SAYS_LABEL)]
    best = max(claimed or readings, key=lambda r: (len(r.truths), len(set(r.truths))))
    used = {index for truth in best.truths for index in truth.classes}
    has_one_each = all(len(truth.classes) == 1 for truth in best.truths)
    is_attribute = (
        best.by_name and is_ticks(best.columns[0]) and classes.has(best.columns[0].heading)
    )

    def could_be_truth(reading: Reading) -> bool:
        """Beside a column of labels, bare numbers count if they run over the same classes."""
        if reading in claimed or reading.columns[0].is_headed(SAYS_LABEL):
            return True
        # Beside a column of 1 and 0 for a class, others of the kind are other attributes.
        if reading.labels or (is_attribute and is_ticks(reading.columns[0])):
            return not claimed
        own = {index for truth in reading.truths for index in truth.classes}
        covers = has_one_each and 3 * len(own & used) >= 2 * len(used)
        return len(own) > 1 and (covers or not claimed) and not _is_serial(reading.columns[0])

    read = {column for reading in readings for column in reading.columns}
    unread = {
        column: _counted_from_one(column, classes) for column in columns if column not in read
    }
    rivals: list[Reading | Column] = [
        reading
        for reading in [*readings, *filter(None, unread.values())]
        if could_be_truth(reading) and _disagree(best, reading)
    ]
    # The truth may also be in words or numbers that are not the model's.
    for column, from_one in unread.items():
        has_few = 1 < len(set(column.cells) - {""}) <= classes.count
        is_doubt = column.is_headed(SAYS_LABEL) or (has_few and not claimed)
        if is_doubt and not from_one and not (claimed and _is_renaming(column, best)):
            rivals.append(column)
    return best, rivals


def _counted_from_one(column: Column, classes: Classes) -> Reading | None:
    """Reads numbers from 1 to the count of classes. They can cast doubt, but are never used."""
    numbers = {cell: whole_number(cell) or 0 for cell in set(column.cells) if cell}
    if not all(0 < number <= classes.count for number in numbers.values()):
        return None
    rows = [Truth((numbers[cell] - 1,)) if cell else UNLABELLED for cell in column.cells]
    return Reading([column], rows, by_name=False)


def _disagree(first: Reading, second: Reading) -> bool:
    """Whether a row has another truth in each, or has one in only one of them."""
    rows = zip(first.rows, second.rows, strict=True)
    return any(a != b and any(isinstance(x, Truth) and x.classes for x in (a, b)) for a, b in rows)


def _is_renaming(column: Column, reading: Reading) -> bool:
    """Whether each of the column's values always goes with the same truth."""
    rows = zip(column.cells, reading.rows, strict=True)
    pairs = {(cell, row) for cell, row in rows if cell and isinstance(row, Truth)}
    return len(pairs) == len({cell for cell, _ in pairs})


def _is_serial(column: Column) -> bool:
    """Whether it numbers the rows, and is headed so or not at all."""
    is_distinct = len(set(column.cells)) == len(column.cells)
    return is_distinct and column.is_headed("|(.* )?(id|no|number)")


def _counts_rows(column: Column, table: Table) -> bool:
    counting = list(map(str, range(len(column.cells))))
    return not column.heading and len(table.columns) > 1 and list(column.cells) == counting


def _refuse_unclear_flag(reading: Reading, classes: Classes, table: Table, chosen: bool) -> None:
    """Refuses a column of yes and no, unless it is clear that yes is class 1."""
    column, names = reading.columns[0], classes.labels.names
    if reading.by_name or reading.labels or reading.columns[1:] or not is_ticks(column):
        return
    if classes.names_wanted or classes.count < 2 or column.is_headed(SAYS_LABEL):
        return
    heading = f" {words(column.heading)} "
    named = {
        i for i, name in enumerate(names) if f" {words(name)} " in heading and name.strip("01")
    }
    if named == {1} and classes.count == 2 and not NEGATION.search(heading):
        return
    is_flag = column.is_headed(FLAG) or any(cell.lower() in TICKS for cell in set(column.cells))
    if len(named) == 1 or ((is_flag or named) and not chosen):
        confirm = "" if len(named) == 1 else f", or confirm '{names[1]}' with --truth-column"
        raise CnnvizError(
            f"It is not clear which class a yes or 1 under {column} in {table.name} means. "
            f"Head the column with that class's name{confirm}."
        )


def _readings(columns: Sequence[Column], classes: Classes, table: Table) -> Iterator[Reading]:
    """Every way in which these columns could hold the model's classes."""
    multilabel = classes.is_multilabel
    if ticks := _tick_reading(columns, classes, table):
        yield ticks
        columns = [column for column in columns if column not in ticks.columns]
    if multilabel and len(columns) > 1:  # a flag beside them is no list of labels
        columns = [column for column in columns if not is_ticks(column)]
    singles = [reading for column in columns if (reading := _cell_reading([column], classes))]
    # Several labels may be spread over columns: `label1`, `label2`, or with no header at all.
    stems = {_stem(reading.columns[0]) for reading in singles}
    spread = [column for column in columns if {_stem(column)} == stems]
    if multilabel and len(spread) > 1:
        yield from filter(None, [_cell_reading(spread, classes)])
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


def _stem(column: Column) -> str:
    """The heading without the number at its end."""
    return re.sub(r"\d+$", "", column.heading)


def _cell_reading(columns: Sequence[Column], classes: Classes) -> Reading | None:
    """Read cells that hold names, indices, lists of either, or a 1 or 0 for every class."""
    multilabel, labels = classes.is_multilabel, classes.labels
    rows = list(zip(*(column.cells for column in columns), strict=True))
    cells = {cell for row in rows for cell in row}
    pieces = {cell: pieces_of(cell, labels, multilabel) for cell in cells}
    vectors = {
        cell: [tick(text) for text in re.findall(r"[^\s,;|\[\]()]+", cell)] for cell in cells
    }
    filled = [vectors[cell] for cell in cells if cell]
    if len(columns) == 1 and filled and all(_is_vector(ticks, labels) for ticks in filled):
        present = {cell: tuple(i for i, mark in enumerate(vectors[cell]) if mark) for cell in cells}
        return Reading(columns, [Truth(present[c]) if c else UNLABELLED for (c,) in rows], True)

    texts = {text for some in pieces.values() for text in some}
    known, named = classes_of(texts, labels), None
    is_fraction = any(re.fullmatch(r"-?\d*\.\d*[1-9]\d*(e.*)?", text) for text in texts)
    if len(known) < len(texts) and not is_fraction:
        parts = {word for text in texts for word in text.split()} if multilabel else texts
        nothing = {cell for cell in cells if cell.lower() in NO_LABEL[1:3]}  # it may be a class
        namings = (classes.as_labels(_in_order(n)) for n in (texts, parts, texts | nothing))
        named = next(filter(None, namings), None)
        if named:
            pieces = {cell: pieces_of(cell, named, multilabel) for cell in cells}
            labels, known = named, {name: index for index, name in enumerate(named.names)}
        elif len(labels.names) == 2 and not known.keys() - {"1"} and None not in map(tick, texts):
            known = {text: int(tick(text) == 1) for text in texts}  # true and false, or ±1
    used = [text for row in rows for cell in row for text in pieces[cell]]
    by_name = any(whole_number(t) is None and labels.find(t) is not None for t in known)
    if sum(text in known for text in used) <= (0.3 if by_name else 0.9) * len(used):
        return None

    @cache
    def read(row: tuple[str, ...]) -> Row:
        found = [text for cell in row for text in pieces[cell]]
        if unknown := [text for text in found if text not in known]:
            return why(unknown[0])
        return Truth(tuple(sorted({known[text] for text in found})))

    why: Callable[[str], str] = cache(lambda text: why_unknown(text, labels))
    return Reading(columns, list(map(read, rows)), by_name and not named, named)


def _in_order(texts: set[str]) -> list[str]:
    """As scikit-learn and pandas number classes: numbers by size, and words by code point."""
    numbers = {text: n for text in texts if (n := whole_number(text)) is not None}
    return sorted(texts, key=numbers.__getitem__) if len(numbers) == len(texts) else sorted(texts)


def _is_vector(ticks: Sequence[int | None], labels: Labels) -> bool:
    return len(ticks) == len(labels.names) > 1 and set(ticks) <= {0, 1}


def pieces_of(cell: str, labels: Labels, multilabel: bool) -> list[str]:
    """Split `cat;dog`, `cat|dog`, `cat, dog`, `cat dog` and `['cat', 'dog']`."""
    if labels.find(cell) is not None or whole_number(cell) is not None:
        return [cell]
    if labels.find(cell.removeprefix("'")) is not None:  # escaped for a spreadsheet
        return [cell.removeprefix("'")]
    cell = re.sub(r'^\{\s*"choices"\s*:(.*)\}$', r"\1", cell, flags=re.DOTALL)  # Label Studio
    texts = list[str]()
    for piece in re.split(r"[;|\n]|(?<=['\"]),", cell):
        text = piece.strip(" \r[]'\"")
        for part in [text] if labels.find(text) is not None else re.split(r"\s*,\s*", text):
            some = part.split()
            are_classes = all(labels.find(word) is not None or word.isdecimal() for word in some)
            texts += some if are_classes and labels.find(part) is None else [part]
    blank = NO_LABEL if multilabel else ("",)
    return [text for text in texts if text.lower() not in blank or labels.find(text) is not None]


def tick(cell: str) -> int | None:
    number = TICKS.get(cell.lower(), whole_number(cell.rstrip(".")))
    return number if number in (-1, 0, 1) else None


def is_ticks(column: Column) -> bool:
    """Whether it holds 1, 0, −1 or nothing, but for a few slips."""
    slips = {cell for cell in set(column.cells) if cell and tick(cell) is None}
    return sum(cell in slips for cell in column.cells) <= 0.1 * len(column.cells)


def class_over(column: Column, labels: Labels) -> int | None:
    """Returns the class of a heading such as `cat` or `is_cat`."""
    index, flag = labels.find(column.heading), re.fullmatch(FLAG, words(column.heading))
    if index is not None or not flag:
        return index
    found = [i for i, name in enumerate(labels.names) if words(name) == (flag[2] or flag[3])]
    return found[0] if len(found) == 1 else None


def _tick_reading(columns: Sequence[Column], classes: Classes, table: Table) -> Reading | None:
    """Read a column of 1 and 0 for each class."""
    multilabel, labels = classes.is_multilabel, classes.labels
    # A class's column may be empty, and a class may be called `train` or `fold`.
    extra = [c for c in table.columns if labels.find(c.heading) is not None and not any(c.cells)]
    ticked = sorted({*filter(is_ticks, columns), *extra}, key=lambda column: column.number)
    headed = {c: index for c in ticked if (index := class_over(c, labels)) is not None}
    # With nothing but 1 and −1, as in CelebA, −1 is a no. Elsewhere, as in CheXpert, it is a doubt.
    marks = Counter(cell for column in headed or ticked for cell in column.cells)
    signed = 0 not in map(tick, marks) and marks[""] < 0.05 * marks.total()

    def reading(indices: dict[Column, int], by_name: bool, named: Labels | None = None) -> Reading:
        @cache
        def read(cells: tuple[str, ...]) -> Row:
            if slips := [cell for cell in cells if cell and tick(cell) is None]:
                return f"'{slips[0]}' under a class's name is neither 1 nor 0."
            ticks = dict(zip(indices.values(), map(tick, cells), strict=True))
            present = tuple(sorted(index for index, mark in ticks.items() if mark == 1))
            doubtful = () if signed else tuple(i for i, mark in ticks.items() if mark == -1)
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
        if len(set(headed.values())) < len(headed):
            raise CnnvizError(
                f"{table.name} has several columns for one class: {listed(list(headed))}. "
                "Say which with --truth-column."
            )
        return reading(headed, by_name=True)
    # Otherwise their order decides, if they are numbered from 0 or the model has no names.
    in_use = [column for column in ticked if 1 in map(tick, set(column.cells))]
    group = next((g for g in (ticked, in_use) if len(g) == classes.count > 1), [])
    numbered = [
        f"{_stem(column)}{place}" if column.heading else "" for place, column in enumerate(group)
    ]
    is_numbered = numbered == [c.heading for c in group] and len(set(map(_stem, group))) == 1
    named = None if is_numbered else classes.as_labels([c.heading for c in group])
    if not (is_numbered or named):
        return None
    found = reading({column: index for index, column in enumerate(group)}, is_numbered, named)
    with_one_class = sum(len(row.classes) == 1 for row in found.truths)
    return found if multilabel or with_one_class > 0.8 * len(found.rows) else None


def as_number(text: str) -> float | None:
    try:
        return number if math.isfinite(number := float(text)) else None
    except ValueError:
        return None
