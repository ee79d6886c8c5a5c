"""Labels in the columns of a CSV or TSV file. Each fault is a ValueError."""

import csv
import re
from itertools import dropwhile, zip_longest

Names = tuple[str, ...]
Column = tuple[str, ...]

DELIMITERS = "\t;,|"
# The likeliest first: beside `name`, a `label` or a `class` is often a code.
NAME_HEADING = [
    re.compile(heading, re.IGNORECASE)
    for heading in (
        r"((display|class|label|category)[ _]?)?names?",
        "labels?",
        "class(es)?|category",
    )
]
INDEX_HEADING = re.compile(r"((class|label|category)[ _]?)?(index|idx|id)", re.IGNORECASE)
COUNT_HEADING = re.compile(
    r"(.*[ _])?(counts?|images|samples|files|total|support|freq(uency)?)", re.IGNORECASE
)


def is_index(text: str) -> bool:
    return bool(re.fullmatch(r"-?[0-9]{1,9}(\.0+)?", text))


def in_order(pairs: list[tuple[str, str]]) -> Names:
    """The names of (index, name) pairs, by index."""
    for index, name in pairs:
        if not is_index(index):
            raise ValueError(f"the label '{name}' has '{index}' where its index should be")
        if not name:
            raise ValueError(f"index {index} has no label")
    by_index = {int(float(index)): name for index, name in pairs}
    if missing := [index for index in range(len(pairs)) if index not in by_index]:
        raise ValueError(
            f"no label has index {missing[0]}; indices must run from 0 without gaps. "
            "If the numbers are part of the names, write a JSON list"
        )
    return tuple(by_index[index] for index in range(len(pairs)))


def table_labels(lines: list[str], is_table: bool) -> Names | None:
    """None for text with no column of numbers, where a comma is just part of a name."""
    tables = [_rows(lines, delimiter) for delimiter in DELIMITERS]
    for rows in tables:
        # A title or a comment may stand above the table.
        body = list(dropwhile(lambda row: not any(map(is_index, row)) or len(row) < 2, rows))
        numbered = sum(len(row) > 1 and any(map(is_index, row)) for row in body)
        above = rows[: len(rows) - len(body)]
        if 2 * numbered > len(body) and (is_table or numbered >= len(above)):
            if body[0][0] == "" and body[1:] and body[1][0]:  # pandas's header, as in `,0`
                above, body = body[:1], body[1:]
            header = above[-1] if above else []
            return _indexed(header, _with_commas(lines, header) or body)
    if not is_table:
        return None
    names = _unindexed(max(tables, key=lambda rows: sum(map(len, rows))))
    if names and "" in names:
        raise ValueError(f"class {names.index('')} has no label")
    return names


def _with_commas(lines: list[str], header: list[str]) -> list[list[str]] | None:
    """Rows such as `0,tench, Tinca tinca`, where only the first comma separates columns."""
    rows = [line.strip().split(",", 1) for line in lines if re.match(r"\s*[0-9]+,[^\s\"]", line)]
    is_whole = len(rows) == sum(bool(line.strip()) for line in lines) - bool(header)
    in_names = all(re.fullmatch(r"[^,]+(, [^,]+)*", name) for _, name in rows)
    return rows if is_whole and in_names and len(header) < 3 else None


def _rows(lines: list[str], delimiter: str) -> list[list[str]]:
    try:
        table = list(
            csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True)
        )
    except csv.Error as error:
        raise ValueError(f"it is not a list of labels ({error})") from error
    rows = [[cell.strip() for cell in row] for row in table]
    for row in rows:
        while row and not row[-1]:
            row.pop()
    return [row for row in rows if row]


def _columns(header: list[str], body: list[list[str]]) -> list[tuple[str, Column]]:
    """Each column that holds anything, or should, under its heading."""
    columns = zip_longest(header, *body, fillvalue="")
    return [
        (column[0], column[1:]) for column in columns if any(column[1:]) or _heads_names(column[0])
    ]


def _heads_names(heading: str) -> bool:
    return any(form.fullmatch(heading) for form in NAME_HEADING)


def _indexed(header: list[str], body: list[list[str]]) -> Names:
    columns = _columns(header, body)
    numeric = [
        column for column in columns if 2 * sum(map(is_index, column[1])) > len(body)
    ] or columns
    counts = [column for column in numeric if COUNT_HEADING.fullmatch(column[0])]
    if counts == numeric:  # nor is the line order safe: such tables are sorted by count
        raise ValueError(f"`{counts[0][0]}` holds counts, not indices. Add an `index` column")
    columns = [column for column in columns if column not in counts]
    numeric = [column for column in numeric if column not in counts]
    indices = list(range(len(body)))
    complete = [
        (heading, cells)
        for heading, cells in numeric
        if all(map(is_index, cells)) and sorted(map(float, cells)) == indices
    ]
    headed = [column for column in numeric if INDEX_HEADING.fullmatch(column[0])]
    # pandas writes its own row numbers under an empty heading.
    candidates = (
        [column for column in headed if column in complete]
        or headed
        or [column for column in complete if column[0]]
        or complete
        or numeric[:1]
    )
    if len({cells for _, cells in candidates}) > 1:
        raise ValueError("two columns could be the indices. Head them `index` and `name`")
    columns.remove(candidates[0])
    return in_order(list(zip(candidates[0][1], _names(columns), strict=True)))


def _unindexed(rows: list[list[str]]) -> Names | None:
    if len(rows) == 1:
        if any(map(INDEX_HEADING.fullmatch, rows[0])) and any(map(_heads_names, rows[0])):
            raise ValueError("it has headings and no rows")
        return tuple(rows[0])
    if rows and any(map(_heads_names, rows[0])):
        return _names(_columns(rows[0], rows[1:]))
    if {len(row) for row in rows} != {1}:
        return _names(_columns([], rows))
    return None if all(row[0][0].isdigit() for row in rows) else tuple(row[0] for row in rows)


def _names(columns: list[tuple[str, Column]]) -> Column:
    worded = [column for column in columns if not all(map(is_index, column[1]))] or columns
    for form in NAME_HEADING:
        if headed := [cells for heading, cells in worded if form.fullmatch(heading)]:
            return headed[0]
    if len(worded) != 1:
        raise ValueError(
            "it is not clear which column holds the names. Head that one `name`, "
            "and put quotes around a name that has a comma"
        )
    return worded[0][1]
