"""Formats records as rows for people. Nothing is cut to fit, so names can be copied."""

import unicodedata
from collections.abc import Callable, Iterable, Sequence

from cnnviz_cli.cli.terminal import Record, Terminal
from cnnviz_cli.support.text import score_text


def padded(text: str, width: int) -> str:
    """Pads text to a width in terminal cells, where an East Asian character takes two."""
    cells = sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text)
    return text + " " * (width - cells)


def class_cells(entry: Record, label_width: int = 24) -> str:
    """Formats a class of a record as its score, index and label."""
    score = score_text(entry["probability"], entry["logit"])
    return f"  {score:>7}  {entry['index']:>4}  {padded(entry['label'], label_width)}"


def shape_text(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape))


def written(record: Record) -> list[str]:
    """Returns a line for each of the record's output files."""
    verb = "kept" if record.get("skipped") else "wrote"
    return [f"    {verb} {path}" for path in record.get("outputs", ())]


def show_table(
    terminal: Terminal,
    records: Iterable[Record],
    heading: list[str],
    cells: Callable[[Record], list[str]],
) -> None:
    """Shows a short list of records in aligned columns. `cells` gives one record's row."""
    records = list(records)
    widths = [max(map(len, column)) for column in zip(heading, *map(cells, records), strict=True)]

    def line(row: list[str]) -> str:
        return "  ".join(map(padded, row, widths))

    terminal.show(records, lambda record: [line(cells(record))], line(heading))
