"""Parses a file of class names: lines, a table, JSON or YAML. Each fault is a ValueError."""

import json
import re
from collections import Counter
from itertools import dropwhile
from typing import Any

from cnnviz_cli.support.tables import Column, columns_of, split_rows

Names = tuple[str, ...]

# The likeliest first: beside `name`, a `label` or a `class` is often a code.
NAME_HEADINGS = ("((display|class|label|category) ?)?names?", "labels?", "class(es)?|category")
NAME_HEADING = "|".join(NAME_HEADINGS)
INDEX_HEADING = "((class|label|category) ?)?(index|idx|id)"
COUNT_HEADING = "(.* )?(counts?|images|samples|files|total|support|freq(uency)?)"
LIST_KEYS = ("names", "id2label", "class_names", "class_indices", "classes", "labels")
# A label may itself start with a bracket, as "[other]" does.
BRACKETED = re.compile(r"""[\[{]\s*(["'{]|\d+\s*:)|\[[^\[\]]*,[^\[\]]*\]$|\[[\d\s]*\]$""")
NUMPY_ARRAY = re.compile(r"\['[^']+'(\s+'[^']+')+\]")
YAML_KEY = re.compile(rf"^(---$|({'|'.join(LIST_KEYS)}|nc):(\s|$))", re.MULTILINE)
YAML_LINES = (r"- .*", r"""["']?[0-9]+["']?: .*""", r".*: +[0-9]+(\s+#.*)?")
NUMBERED_LINES = (
    r"(?P<index>[0-9]{1,9})(\s*[:=]\s*|[.)]\s+|\s+-\s+|\s+)(?P<name>.+)",
    r"(?P<name>.*[^\s:=])[\s:=]+(?P<index>[0-9]{1,9})",
)


def parse_labels(text: str, suffix: str = ".txt") -> Names:
    """Parse class names. The format is told by the file's suffix or, failing that, its content."""
    if "\0" in text:
        raise ValueError("it is not UTF-8 text. Save it as UTF-8")
    lines = [line.strip() for line in re.split(r"\r\n|\r|\n", text) if line.strip()]
    if not lines:
        raise ValueError("it is empty")
    if NUMPY_ARRAY.fullmatch(text.strip()):  # such as LabelEncoder's classes_
        return tuple(re.findall("'([^']+)'", text))
    is_table = suffix in (".csv", ".tsv")
    try:
        if suffix == ".json" or BRACKETED.match(text.strip()):
            return _from_data(_load_json(text, or_yaml=suffix != ".json"))
        if suffix in (".yaml", ".yml") or (not is_table and _looks_like_yaml(lines)):
            return _from_data(_load_yaml(text))
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error
    return _from_table(text, is_table) or _numbered(lines) or tuple(lines)


def _looks_like_yaml(lines: list[str]) -> bool:
    entries = [line for line in lines if not line.startswith("#")] or lines
    return bool(YAML_KEY.search("\n".join(lines))) or any(
        all(re.fullmatch(form, line) for line in entries) for form in YAML_LINES
    )


def _load_json(text: str, or_yaml: bool) -> object:
    try:
        return json.loads(text, object_pairs_hook=_mapping)
    except json.JSONDecodeError as error:
        if or_yaml:  # which also reads a list or dict as Python prints it
            return _load_yaml(text)
        raise ValueError(f"it is not valid JSON ({error})") from error


def _load_yaml(text: str) -> object:
    import yaml

    class Loader(yaml.BaseLoader):  # all stays text, so `no` and `007` are labels like any other
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
            super().construct_mapping(node, deep)  # refuses keys that are not text
            return _mapping(self.construct_pairs(node, deep))

    try:
        return yaml.load(re.sub(r"(?m)[ \t]+$", "", text), Loader)
    except yaml.YAMLError as error:
        raise ValueError(f"it is not valid YAML ({' '.join(str(error).split())})") from error


def _mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a dict, but refuse a repeated key, which the JSON and YAML parsers would accept."""
    if twice := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"it has '{twice[0]}' twice. Keep one")
    return dict(pairs)


def _from_data(data: object) -> Names:
    if isinstance(data, dict):
        data = next(
            (data[key] for key in LIST_KEYS if isinstance(data.get(key), list | dict)), data
        )
    if isinstance(data, dict) and all(map(is_index, data)):  # Keras lists an id, then the name
        data = {
            key: entry[-1] if entry and isinstance(entry, list) else entry
            for key, entry in data.items()
        }
    values = data.values() if isinstance(data, dict) else data if isinstance(data, list) else []
    if values and all(isinstance(value, str | int | float) and value != "" for value in values):
        if not isinstance(data, dict):
            return tuple(map(str, values))
        # A number beside text is the index: class_indices may well have digits for names.
        if not all(isinstance(value, str) for value in values):
            return in_order([(str(index), name) for name, index in data.items()])
        if all(map(is_index, data)):
            return in_order(list(data.items()))
        if all(map(is_index, values)):
            return in_order([(index, name) for name, index in data.items()])
    raise ValueError(
        "labels must be a list of names, or a mapping between names and indices, "
        "alone or under `names`"
    )


def _numbered(lines: list[str]) -> Names | None:
    """Parse lines such as `0 cat`. Returns None if the numbers are part of names, as in `10 km`."""
    for form in NUMBERED_LINES:
        matches = [match for line in lines if (match := re.fullmatch(form, line))]
        pairs = [(match["index"], match["name"]) for match in matches]
        if len(pairs) < len(lines) or len({name for _, name in pairs}) == 1 < len(pairs):
            continue  # `stage 0`, `stage 1`
        numbers = [int(index) for index, _ in pairs]
        from_zero = min(numbers) == 0 and max(numbers) < 2 * len(lines)
        shuffled_from_one = numbers != sorted(numbers) == list(range(1, len(lines) + 1))
        if from_zero or shuffled_from_one:
            return in_order(pairs)
    return None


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


def _from_table(text: str, is_table: bool) -> Names | None:
    """Parse a table. Returns None for plain text, where a comma is just part of a name."""
    tables = [_rows(text, delimiter) for delimiter in "\t;,|"]
    for rows in tables:
        # A title or a comment may stand above the table.
        body = list(dropwhile(lambda row: not any(map(is_index, row)) or len(row) < 2, rows))
        numbered = sum(len(row) > 1 and any(map(is_index, row)) for row in body)
        above = rows[: len(rows) - len(body)]
        if 2 * numbered > len(body) and (is_table or numbered >= len(above)):
            if body[0][0] == "" and body[1:] and body[1][0]:  # pandas's header, as in `,0`
                above, body = body[:1], body[1:]
            header = above[-1] if above else []
            return _indexed(header, _with_commas(text, header) or body)
    if not is_table:
        return None
    names = _unindexed(max(tables, key=lambda rows: sum(map(len, rows))))
    if names and "" in names:
        raise ValueError(f"class {names.index('')} has no label")
    return names


def _with_commas(text: str, header: list[str]) -> list[list[str]] | None:
    """Rows such as `0,tench, Tinca tinca`, where only the first comma separates columns."""
    lines = text.splitlines()
    rows = [line.strip().split(",", 1) for line in lines if re.match(r"\s*[0-9]+,[^\s\"]", line)]
    is_whole = len(rows) == sum(bool(line.strip()) for line in lines) - bool(header)
    in_names = all(re.fullmatch(r"[^,]+(, [^,]+)*", name) for _, name in rows)
    return rows if is_whole and in_names and len(header) < 3 else None


def _rows(text: str, delimiter: str) -> list[list[str]]:
    rows = [row for _, row in split_rows(text, delimiter)]
    for row in rows:
        while not row[-1]:
            row.pop()
    return rows


def _columns(header: list[str], body: list[list[str]]) -> list[Column]:
    """Returns each column that holds anything, or that is headed as the names."""
    return [c for c in columns_of(header, body) if any(c.cells) or c.is_headed(NAME_HEADING)]


def _indexed(header: list[str], body: list[list[str]]) -> Names:
    columns = _columns(header, body)
    numeric = [c for c in columns if 2 * sum(map(is_index, c.cells)) > len(body)] or columns
    counts = [column for column in numeric if column.is_headed(COUNT_HEADING)]
    if counts == numeric:  # line order is no fallback, since such tables are sorted by count
        raise ValueError(f"`{counts[0].heading}` holds counts, not indices. Add an `index` column")
    numeric = [column for column in numeric if column not in counts]
    complete = [
        column
        for column in numeric
        if all(map(is_index, column.cells))
        and sorted(map(float, column.cells)) == list(range(len(body)))
    ]
    headed = [column for column in numeric if column.is_headed(INDEX_HEADING)]
    # pandas writes its own row numbers under an empty heading.
    index, *rivals = (
        [column for column in headed if column in complete]
        or headed
        or [column for column in complete if column.heading]
        or complete
        or numeric[:1]
    )
    if any(rival.cells != index.cells for rival in rivals):
        raise ValueError("two columns could be the indices. Head them `index` and `name`")
    names = _names([column for column in columns if column not in (index, *counts)])
    return in_order(list(zip(index.cells, names, strict=True)))


def _unindexed(rows: list[list[str]]) -> Names | None:
    header = columns_of(rows[0], []) if rows else []
    heads_names = any(column.is_headed(NAME_HEADING) for column in header)
    if len(rows) == 1:
        if heads_names and any(column.is_headed(INDEX_HEADING) for column in header):
            raise ValueError("it has headings and no rows")
        return tuple(rows[0])
    if heads_names:
        return _names(_columns(rows[0], rows[1:]))
    if {len(row) for row in rows} != {1}:
        return _names(_columns([], rows))
    return None if all(row[0][0].isdigit() for row in rows) else tuple(row[0] for row in rows)


def _names(columns: list[Column]) -> Names:
    worded = [column for column in columns if not all(map(is_index, column.cells))] or columns
    for heading in NAME_HEADINGS:
        if headed := [column for column in worded if column.is_headed(heading)]:
            return tuple(headed[0].cells)
    if len(worded) != 1:
        raise ValueError(
            "it is not clear which column holds the names. Head that one `name`, "
            "and put quotes around a name that has a comma"
        )
    return tuple(worded[0].cells)
