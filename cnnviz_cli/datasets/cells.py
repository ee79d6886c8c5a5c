"""Reading the cells of a table's columns as a model's classes."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from cnnviz_cli.datasets import classes
from cnnviz_cli.datasets.dataset import Truth
from cnnviz_cli.datasets.table import Column, Table
from cnnviz_cli.models.labels import Labels
from cnnviz_cli.models.model import Model
from cnnviz_cli.support.errors import CnnvizError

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

    @property
    def truths(self) -> list[Truth]:
        return [row for row in self.rows if isinstance(row, Truth)]

    def is_headed(self, pattern: str) -> bool:
        return self.columns[0].is_headed(pattern)


def stem(column: Column) -> str:
    """The heading without the number at its end."""
    return re.sub(r"\d+$", "", column.heading)


def cell_reading(columns: Sequence[Column], model: Model) -> Reading | None:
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
        nothing = {cell for cell in cells if cell.lower() in NO_LABEL[1:3]}  # it may be a class
        namings = (classes.as_labels(model, _in_order(n)) for n in (texts, words, texts | nothing))
        named = next(filter(None, namings), None)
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


def is_ticks(column: Column) -> bool:
    """Whether it holds 1, 0, −1 or nothing, but for a few slips."""
    slips = {cell for cell in set(column.cells) if cell and _tick(cell) is None}
    return sum(cell in slips for cell in column.cells) <= 0.1 * len(column.cells)


def tick_reading(columns: Sequence[Column], model: Model, table: Table) -> Reading | None:
    """Read a column of 1 and 0 for each class."""
    multilabel, labels = model.head.kind == "multilabel", model.labels
    # A class's column may be empty, and a class may be called `train` or `fold`.
    extra = [c for c in table.columns if labels.find(c.heading) is not None and not any(c.cells)]
    ticked = sorted({*filter(is_ticks, columns), *extra}, key=lambda column: column.number)
    headed = {c: index for c in ticked if (index := labels.find(c.heading)) is not None}
    # With nothing but 1 and −1, as in CelebA, −1 is a no. Elsewhere, as in CheXpert, it is a doubt.
    marks = Counter(cell for column in headed or ticked for cell in column.cells)
    signed = 0 not in map(_tick, marks) and marks[""] < 0.05 * marks.total()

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
        f"{stem(column)}{place}" if column.heading else "" for place, column in enumerate(group)
    ]
    is_numbered = numbered == [c.heading for c in group] and len(set(map(stem, group))) == 1
    named = None if is_numbered else classes.as_labels(model, [c.heading for c in group])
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
