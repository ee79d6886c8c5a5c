"""Which of a truth table's columns could hold the truth, by their headings and their cells."""

from collections.abc import Sequence
from functools import cached_property

from cnnviz_cli.workflows.audit import headings
from cnnviz_cli.workflows.audit.cells import NO, YES, is_number
from cnnviz_cli.workflows.audit.table import Table


class Columns:
    """Each list is of positions among a row's cells."""

    def __init__(self, table: Table) -> None:
        self.table, self.header = table, table.header or []
        self.cells = list(zip(*(row.cells for row in table.rows), strict=True))
        self.filled = [column for column, cells in enumerate(self.cells) if any(cells)]

    def saying(self, *forms: str) -> list[int]:
        return [c for c in self.filled if self.header and headings.says(self.header[c], *forms)]

    @cached_property
    def headed(self) -> list[int]:
        """Beside a `true_label`, a plain `label` is somebody's answer."""
        coordinates = self.saying("y") if self.saying("x") else []
        labels = [column for column in self.saying(headings.LABEL) if column not in coordinates]
        return [c for c in self.saying(headings.TRUTH) if c not in self.aside] or labels

    @cached_property
    def aside(self) -> list[int]:
        """Row numbers, predictions and splits."""
        if self.header:
            return self.saying(headings.ROW_NUMBER, headings.ANSWER)
        counting = tuple(map(str, range(len(self.table.rows))))
        may_count = len(self.filled) > 1 and len(counting) > 2
        return [column for column in self.filled if may_count and self.cells[column] == counting]

    @cached_property
    def offered(self) -> list[int]:
        """Those that could hold labels."""
        unfit = {*self.aside, *self.saying(headings.CERTAINTY)}
        return self.headed or [column for column in self.filled if column not in unfit]

    @cached_property
    def ticked(self) -> list[int]:
        """Those of 1 and 0, but for a few slips."""
        return [
            column
            for column in self.filled
            if sum(cell.lower() in YES | NO for cell in self.cells[column])
            > 0.9 * len(self.table.rows)
            and column not in self.aside
        ]

    def has_words(self, column: int) -> bool:
        return not all(is_number(cell or "0") for cell in self.cells[column])

    def listed(self, columns: Sequence[int], joined_by: str = " or ") -> str:
        """By their headings, or else by a cell."""
        names = self.header or self.table.rows[0].cells
        return joined_by.join(f"'{names[c]}'" for c in columns[:5]) + ", …" * (len(columns) > 5)
