"""Records as rows for people. Rows stream and are never cut, so names stay whole."""

import unicodedata
from collections.abc import Callable, Iterable, Sequence

from cnnviz_cli.cli.terminal import Record, Terminal
from cnnviz_cli.support.text import score_text


def padded(text: str, width: int) -> str:
    cells = sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text)
    return text + " " * (width - cells)


def class_cells(one: Record, label_width: int = 24) -> str:
    score = score_text(one["probability"], one["logit"])
    return f"  {score:>7}  {one['index']:>4}  {padded(one['label'], label_width)}"


def shape_text(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape))


def written(record: Record) -> list[str]:
    verb = "kept" if record.get("skipped") else "wrote"
    return [f"    {verb} {path}" for path in record.get("outputs", ())]


def show_table(
    terminal: Terminal,
    records: Iterable[Record],
    heading: list[str],
    cells: Callable[[Record], list[str]],
) -> None:
    """For short lists, whose columns can be measured before anything is shown."""
    records = list(records)
    widths = [max(map(len, column)) for column in zip(heading, *map(cells, records), strict=True)]

    def line(row: list[str]) -> str:
        return "  ".join(map(padded, row, widths))

    terminal.show(records, lambda record: [line(cells(record))], line(heading))
